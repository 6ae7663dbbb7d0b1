//! Regular expressions as Python's `re` reads them, since that is where users write and try theirs.

use fancy_regex::{Assertion, Error, Expr, RegexBuilder};
use troupe_rows::text::normalized;

/// The engine limits only backtracking, so repeating an empty match such as `\b` often enough would hang it.
const MAX_REPEATS: usize = 65_535;

/// A fraction of a second. It counts steps, so that a score does not depend on the machine.
const MAX_BACKTRACKS: usize = 20_000_000;

enum Engine {
    Linear(regex::Regex),
    /// For look-around, back-references and the like.
    Backtracking(fancy_regex::Regex),
}

pub(crate) struct Pattern {
    translated: String,
    engine: Engine,
    /// The capture groups, in the order of their closing parentheses.
    groups: Vec<usize>,
    /// It selects all that it matches, and looks at nothing around that.
    pub is_bare: bool,
}

impl Pattern {
    pub fn new(source: &str) -> Result<Self, String> {
        let explain = |error| match error {
            // Its position is in the translation, which the user never saw.
            Error::ParseError(_, cause) => format!("`{source}` is not a regular expression: {cause}"),
            error => format!("`{source}` is not a regular expression: {error}"),
        };
        // In a TOML string with double quotes, `\b` is a backspace, and such a pattern would match no reply.
        if source.contains('\u{8}') {
            return Err("this holds a backspace; write the pattern in single quotes, so that `\\b` stays".into());
        }
        let translated = translate(&normalized(source));
        let mut expr = Expr::parse_tree(&translated).map_err(explain)?.expr;
        if least_repeats(&expr) > MAX_REPEATS {
            return Err(format!("`{source}` must repeat something more than {MAX_REPEATS} times, which is the limit"));
        }
        let (mut groups, anchor) = (Vec::new(), anchor(&expr));
        close_groups(&expr, &mut 0, &mut groups);
        let selects_all = groups.is_empty() || is_one_group(&expr);
        let engine = match linear(&mut expr) {
            Some(regex) => Engine::Linear(regex),
            None => {
                let mut builder = RegexBuilder::new(&format!("{anchor}{translated}"));
                Engine::Backtracking(builder.backtrack_limit(MAX_BACKTRACKS).build().map_err(explain)?)
            }
        };
        let is_bare = selects_all && matches!(engine, Engine::Linear(_));
        Ok(Self { translated: translate(source), engine, groups, is_bare })
    }

    pub fn as_str(&self) -> &str {
        &self.translated
    }

    /// The first match, or its last group if it has one: of those that took part, the last to close, like Python's
    /// `lastindex`. Too much backtracking is an error.
    pub fn extract<'t>(&self, text: &'t str) -> Result<Option<&'t str>, String> {
        let mut groups = self.groups.iter().rev().copied().chain([0]);
        Ok(match &self.engine {
            Engine::Linear(regex) => {
                regex.captures(text).and_then(|found| groups.find_map(|group| Some(found.get(group)?.as_str())))
            }
            Engine::Backtracking(regex) => (regex.captures(text).map_err(|error| error.to_string())?)
                .and_then(|found| groups.find_map(|group| Some(found.get(group)?.as_str()))),
        })
    }
}

fn is_one_group(expr: &Expr) -> bool {
    let Expr::Concat(parts) = expr else { return matches!(expr, Expr::Group(_)) };
    let parts: Vec<_> = parts.iter().filter(|part| !matches!(part, Expr::Assertion(_))).collect();
    matches!(parts[..], [Expr::Group(_)])
}

/// `expr` on the engine that runs in linear time, if it needs nothing that this lacks.
fn linear(expr: &mut Expr) -> Option<regex::Regex> {
    fn lower(expr: &mut Expr) -> bool {
        match expr {
            // fancy-regex would backtrack for these, and prints only the parts that it would not.
            Expr::Assertion(boundary @ (Assertion::WordBoundary | Assertion::NotWordBoundary)) => {
                let inner = if *boundary == Assertion::WordBoundary { r"\b" } else { r"\B" };
                *expr = Expr::Delegate { inner: inner.into(), size: 0, casei: false };
                true
            }
            Expr::Assertion(other) => matches!(
                other,
                Assertion::StartText | Assertion::EndText | Assertion::StartLine { .. } | Assertion::EndLine { .. }
            ),
            Expr::Concat(parts) | Expr::Alt(parts) => parts.iter_mut().all(lower),
            Expr::Group(child) | Expr::Repeat { child, .. } => lower(child),
            other => matches!(other, Expr::Empty | Expr::Any { .. } | Expr::Literal { .. } | Expr::Delegate { .. }),
        }
    }
    let mut source = String::new();
    lower(expr).then(|| expr.to_str(&mut source, 0))?;
    regex::Regex::new(&source).ok()
}

/// Where a match must start. One that opens with `.*` and fails need not be tried again within that `.*`'s reach.
fn anchor(expr: &Expr) -> &'static str {
    let Expr::Concat(parts) = expr else { return "" };
    match parts.iter().find(|part| **part != Expr::Empty) {
        Some(Expr::Repeat { child, hi: usize::MAX, .. }) if **child == Expr::Any { newline: true } => r"\A",
        Some(Expr::Repeat { child, hi: usize::MAX, .. }) if **child == Expr::Any { newline: false } => "(?m:^)",
        _ => "",
    }
}

fn children(expr: &Expr) -> Vec<&Expr> {
    match expr {
        Expr::Concat(parts) | Expr::Alt(parts) => parts.iter().collect(),
        Expr::Group(child) | Expr::LookAround(child, _) | Expr::AtomicGroup(child) | Expr::Repeat { child, .. } => {
            vec![child]
        }
        Expr::Conditional { condition, true_branch, false_branch } => vec![condition, true_branch, false_branch],
        _ => Vec::new(),
    }
}

fn close_groups(expr: &Expr, opened: &mut usize, closed: &mut Vec<usize>) {
    let group = matches!(expr, Expr::Group(_)).then(|| {
        *opened += 1;
        *opened
    });
    children(expr).into_iter().for_each(|child| close_groups(child, opened, closed));
    closed.extend(group);
}

/// The largest product of the lower bounds of nested repetitions.
fn least_repeats(expr: &Expr) -> usize {
    let inner = children(expr).into_iter().map(least_repeats).max().unwrap_or(1);
    if let Expr::Repeat { lo, .. } = *expr { inner.saturating_mul(lo.max(1)) } else { inner }
}

/// Rewrites what both dialects accept but read differently.
fn translate(source: &str) -> String {
    let mut out = String::new();
    let mut chars = source.chars().peekable();
    let mut in_class = false;
    while let Some(c) = chars.next() {
        match c {
            '\\' => match chars.next() {
                Some('Z') => out.push_str(r"\z"),
                Some('<') => out.push_str(r"\x3c"),
                Some('>') => out.push_str(r"\x3e"),
                next => out.extend([c].into_iter().chain(next)),
            },
            // Python has no nested classes or set operations.
            '[' | '&' | '~' if in_class => out.extend(['\\', c]),
            '[' => {
                in_class = true;
                out.extend([Some(c), chars.next_if_eq(&'^'), chars.next_if_eq(&']')].into_iter().flatten());
            }
            ']' => {
                in_class = false;
                out.push(c);
            }
            // Python's `$` also matches before a final newline. Taking that newline, which scoring trims anyway,
            // needs no look-ahead and so keeps the pattern on the engine that runs in linear time.
            '$' if !in_class => out.push_str(r"(?:$|\n\z)"),
            _ => out.push(c),
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extracts_what_python_does() {
        for (pattern, text, expected) in [
            (r"\d+", "a 12 b 34", Some("12")),
            (r"\d+", "none", None),
            (r"(?i)\b(pin|refund)\b", "spin, REFUND, pin", Some("REFUND")),
            (r"(-?\d[\d,]*)\D*$", "3 eggs make 1,200 dollars.", Some("1,200")),
            (r"(\w+)=(\w+)", "a=b", Some("b")),
            (r"(\d+(\.\d+)?)", "pay 2.50", Some("2.50")),
            (r"(\d+(\.?\d*))", "pay 2", Some("2")),
            (r"(yes)|(no)", "yes", Some("yes")),
            (r"x(y)?", "x", Some("x")),
            (r"(?P<n>\d)(?P=n)", "1 22", Some("2")),
            (r"(?<=is )\w+(?!\w|\?)", "is it? is so", Some("so")),
            (r"(\d+)$", "1 2\n", Some("2")),
            (r"(\d+)$", "1\n2 x", None),
            (r"(?m)(\d+)$", "1\n2", Some("1")),
            (r"(\d+)\Z", "2\n", None),
            (r"\<a\>(.*)\</a\>", "<a>x</a>", Some("x")),
            (r"\[([^[\]]+)]", "[[x]]", Some("x")),
            (r"[]$&~]+", "a]$&~", Some("]$&~")),
            (r"\$(\d{,2})", "$123", Some("12")),
            (r"\\boxed{(.*?)}", r"\boxed{7}", Some("7")),
        ] {
            assert_eq!(Pattern::new(pattern).unwrap().extract(text).unwrap(), expected, "{pattern} on {text:?}");
        }
    }

    #[test]
    fn a_long_run_of_digits_does_not_exhaust_a_plain_pattern() {
        let reply = format!("{} and 7", "0".repeat(20_000));
        assert_eq!(Pattern::new(r"(-?\d[\d,]*)\D*$").unwrap().extract(&reply).unwrap(), Some("7"));
    }

    #[test]
    fn everyday_patterns_read_a_long_reply_to_its_end() {
        let wrong = "I am thinking about it. ".repeat(5000);
        for pattern in [
            r"(?s).*\b(yes|no)\b",
            r"(?is)\b.*?\\boxed{(.*)}|\b(yes|no)\b\W*$",
            r"(?s).*(?<!\w)(yes|no)(?!\w)",
            r".*(?<=\s)(yes|no)",
            r"\b(yes|no)\b(?!.*\b(?:yes|no)\b)",
        ] {
            let pattern = Pattern::new(pattern).unwrap();
            assert_eq!(pattern.extract(&wrong), Ok(None));
            assert_eq!(pattern.extract(&format!("{wrong}yes")), Ok(Some("yes")));
        }
    }

    #[test]
    fn endless_repetition_of_an_empty_match_is_refused() {
        for pattern in [r"(\b){4294967296}a", r"(?=((\b){300}){300})", r"((\b){4294967296}){4294967296}"] {
            assert!(Pattern::new(pattern).is_err_and(|error| error.contains("the limit")), "{pattern}");
        }
        assert!(Pattern::new(r"(\b){300}(a{0,300}){300}").is_ok());
    }
}
