//! A setting and the values that a sweep gives it: `KEY=A,B,C`.

use std::str::FromStr;

/// Each value is as `--set KEY=VALUE` would take it.
#[derive(Clone, Debug, PartialEq)]
pub struct Axis {
    pub key: String,
    pub values: Vec<String>,
}

impl FromStr for Axis {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, mut rest) = text.split_once('=').ok_or("write it as KEY=A,B,C")?;
        let mut values = Vec::new();
        loop {
            rest = rest.trim_start();
            // A list, a table or quoted text goes on to the first comma at which it is whole.
            let is_enclosed = rest.starts_with(['[', '{', '"', '\'']);
            let mut ends = rest.match_indices(',').map(|(end, _)| end).chain([rest.len()]);
            let end = ends.find(|&end| !is_enclosed || rest[..end].trim().parse::<toml::Value>().is_ok()).ok_or_else(
                || {
                    format!(
                        "value {} starts like a list, a table or quoted text, and is none; keep its quotes from the \
                     shell, as in 'KEY=[\"a\",\"b\"],\"c, d\"'",
                        values.len() + 1
                    )
                },
            )?;
            if rest[..end].trim().is_empty() {
                return Err(format!("value {} is missing; empty text is written \"\"", values.len() + 1));
            }
            values.push(rest[..end].trim().to_owned());
            match rest.get(end + 1..) {
                Some(more) => rest = more,
                None => return Ok(Self { key: key.trim().into(), values }),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_comma_between_values_parts_them() {
        let values =
            ["1e-4", "org/model", r#"["a", "b,]"]"#, "{ a = 1, b = [2, 3] }", r#""x, \"y""#, "'p,q'", "don't", "a=b"];
        for comma in [",", " , "] {
            assert_eq!(format!("k={}", values.join(comma)).parse::<Axis>().unwrap().values, values);
        }
        for (text, words) in
            [("k", "KEY=A,B,C"), ("k=", "1 is missing"), ("k=1,", "2 is missing"), ("k=1,[a,b]", "2 starts")]
        {
            assert!(text.parse::<Axis>().unwrap_err().contains(words), "{text}");
        }
    }
}
