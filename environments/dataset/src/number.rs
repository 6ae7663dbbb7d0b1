//! Numbers as people write them, held exactly, so that two long integers are never rounded into one.

use std::str::FromStr;

use bigdecimal::BigDecimal;

/// Bounds a number's length and its exponent, and with them the work that a reply such as `9e999999999` can cause.
const MAX_DIGITS: usize = 4096;
const CURRENCIES: [char; 9] = ['$', '€', '£', '¥', '₹', '₩', '₽', '₺', '¢'];
const GROUP_MARKS: [char; 7] = [',', ' ', '\u{a0}', '\u{2009}', '\u{202f}', '\'', '’'];

/// Reads the likes of `-$1,000.50` and `1e3`. The decimal mark is a point. Sentence punctuation may follow.
pub(crate) fn parse(text: &str) -> Option<BigDecimal> {
    if text.len() > MAX_DIGITS {
        return None;
    }
    let text = text.trim().replace('\u{2212}', "-");
    let text = without_currency(text.strip_suffix(['.', ',']).unwrap_or(&text));
    let sign = if text.starts_with('-') { "-" } else { "" };
    let text = without_currency(text.strip_prefix(['-', '+']).unwrap_or(text));
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let exponent = exponent.parse::<i64>().ok().filter(|exponent| exponent.unsigned_abs() <= MAX_DIGITS as u64)?;
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let digits = ungroup(whole)? + fraction;
    if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    BigDecimal::from_str(&format!("{sign}{digits}e{}", exponent - fraction.len() as i64)).ok().map(|n| n.normalized())
}

/// Whether `text` is another number where the point and the comma swap roles, as `1,500` and `1.500` are.
pub(crate) fn depends_on_locale(text: &str) -> bool {
    let bare = text.trim_matches(|c: char| !c.is_ascii_digit());
    let is_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    bare.split_once(['.', ',']).is_some_and(|(before, after)| {
        before.len() <= 3 && !before.starts_with('0') && after.len() == 3 && is_digits(before) && is_digits(after)
    })
}

fn without_currency(text: &str) -> &str {
    text.trim_matches(CURRENCIES).trim()
}

/// Removes thousands marks, which must sit where they belong: `1,5` is not 15. Indian `1,00,000` is allowed.
fn ungroup(whole: &str) -> Option<String> {
    let groups: Vec<&str> = whole.split(GROUP_MARKS).collect();
    let regular = match groups.as_slice() {
        [first, middle @ .., last] => {
            let all = |width| middle.iter().all(|group| group.len() == width);
            (1..=3).contains(&first.len()) && !first.starts_with('0') && (all(3) || all(2)) && last.len() == 3
        }
        _ => true,
    };
    regular.then(|| groups.concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_has_its_value() {
        for (value, spellings) in [
            (
                "1000",
                &["1000", "1,000", "1000.0", "+1 000", "$1,000.00", "1000 €", "1e3", "1.0E+03", "1,000.", "1000,"][..],
            ),
            ("-0.5", &["-.5", "−0.50", "-$0.5", "$-0.5", "-5e-1"]),
            ("0", &["0", "-0", "0.00", "0e9"]),
            ("100000", &["1,00,000", "100'000", "0100000"]),
        ] {
            for spelling in spellings {
                assert_eq!(parse(spelling), Some(value.parse().unwrap()), "{spelling}");
            }
        }
    }

    #[test]
    fn what_is_not_one_number_is_refused() {
        let wrong =
            ["", "-", ".", "$", "e3", "1e", "1,5", "0,500", "1234,567", "1.000,5", "1.2.3", "1 2", "--1", "1/2"];
        for text in wrong.into_iter().chain(["50%", "NaN", "inf", "1_0", "12 apples", "9e999999999", "١٢"]) {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    #[test]
    fn only_one_mark_before_three_digits_depends_on_the_locale() {
        assert!(["1,500", "1.500", "-$12,345"].into_iter().all(depends_on_locale));
        assert!(!["1500", "0.500", "1.5", "1,500.5", "1,500,000", "1234.567"].into_iter().any(depends_on_locale));
    }
}
