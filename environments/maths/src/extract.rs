//! Finds the result in a text. Candidates that stand side by side are taken together, so that a hedge is a list.

use std::{ops::Range, sync::LazyLock};

use regex::Regex;

use crate::{LONGEST, words};

/// How many bytes at the end of a reply are searched for an expression that has no box.
const TAIL: usize = 4 * LONGEST;
/// The most bytes between two candidates that stand side by side.
const WIDEST_GAP: usize = 40;

fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is valid")
}

/// What the last box holds, with the candidates beside it. It is empty if that box is not closed.
pub fn boxed(text: &str) -> Option<String> {
    static OR: LazyLock<Regex> = LazyLock::new(|| regex(r"^(?:[\s$,(]|\\[)\]])*or\b"));
    let mut start = last_box(text)?;
    let Some(last) = contents(text, start) else { return Some(String::new()) };
    let mut result = text[last.clone()].to_owned();

    let after = text[last.end..].strip_prefix('}').unwrap_or_default();
    if let Some(or) = OR.find(after) {
        let after = &after[or.end()..];
        let after = &after[..after.floor_char_boundary(LONGEST)];
        let other = expressions(after).into_iter().next().filter(|it| prose(&after[..it.start]).next().is_none());
        result.extend(other.into_iter().flat_map(|other| [" or ", &after[other]]));
    }

    let mut seen = vec![&text[last]];
    while result.len() <= LONGEST
        && seen.len() <= LONGEST
        && let Some(earlier) = last_box(&text[..start])
        && let Some(inside) = contents(&text[..start], earlier)
        && let Some(joint) = joint(&text[inside.end..start])
    {
        let candidate = &text[inside];
        if !seen.contains(&candidate) {
            result = [candidate, joint, &result].concat();
        }
        seen.push(candidate);
        start = earlier;
    }
    Some(result)
}

/// Where the last `\boxed` or `\fbox` starts.
fn last_box(text: &str) -> Option<usize> {
    text.rmatch_indices('\\')
        .map(|(at, _)| at)
        .find(|&at| ["\\boxed", "\\fbox"].iter().any(|it| text[at..].starts_with(it)))
}

/// What is inside the box that starts here.
fn contents(text: &str, start: usize) -> Option<Range<usize>> {
    let rest = text[start + 1..].trim_start_matches(|it: char| it.is_ascii_alphabetic()).trim_start();
    let start = text.len() - rest.len();
    if !rest.starts_with('{') {
        return Some(start..start + rest.find(|it: char| it == '$' || it.is_whitespace()).unwrap_or(rest.len()));
    }
    let (mut depth, mut is_escaped) = (0_usize, false);
    for (at, byte) in rest.bytes().enumerate() {
        match byte {
            b'{' if !is_escaped => depth += 1,
            b'}' if !is_escaped && depth == 1 => return Some(start + 1..start + at),
            b'}' if !is_escaped => depth -= 1,
            _ => {}
        }
        is_escaped = byte == b'\\' && !is_escaped;
    }
    None
}

/// The words of a text, less commands and variables.
fn prose(text: &str) -> impl Iterator<Item = &str> {
    let runs = text.split(|it: char| !it.is_alphabetic() && it != '\\');
    runs.filter_map(|run| run.split('\\').next()).filter(|word| word.chars().nth(1).is_some())
}

/// What joins two candidates, if only this gap is between them and they stand side by side.
fn joint(gap: &str) -> Option<&'static str> {
    if gap.len() > WIDEST_GAP {
        return None;
    }
    if prose(gap).any(|word| word.eq_ignore_ascii_case("or")) {
        return Some(" or ");
    }
    (prose(gap).all(|word| word == "and") && !gap.contains(|it: char| it.is_ascii_digit())).then_some(", ")
}

/// What follows the last `####`, `answer is` or the like, or else the whole text.
pub fn stated(text: &str) -> &str {
    static MARK: LazyLock<Regex> = LazyLock::new(|| regex(r"(?i-u)####|<answer>|answer(?: is\b:?|\**:)"));
    let rest = &text[MARK.find_iter(text).last().map_or(0, |mark| mark.end())..];
    let rest = rest.trim_end().strip_suffix("</answer>").unwrap_or(rest);
    rest.trim_start_matches(is_decoration).trim_end_matches(|it| is_decoration(it) || it == '.')
}

fn is_decoration(character: char) -> bool {
    character.is_whitespace() || matches!(character, '*' | '`' | '"' | '#' | ':')
}

/// The last expression, with the candidates beside it. It is empty if there is none.
pub fn last_expression(text: &str) -> String {
    let cut = text.ceil_char_boundary(text.len().saturating_sub(TAIL));
    // The tail may start inside a formula.
    let is_inside = text[..cut].matches("$$").count() % 2 == 1;
    let text = text[cut..].split_once("$$").filter(|_| is_inside).map_or(&text[cut..], |(_, rest)| rest);
    let mut found = expressions(text);
    let Some(mut last) = found.pop() else { return String::new() };
    let mut result = text[last.clone()].to_owned();
    while let Some(earlier) = found.pop()
        && let gap = &text[earlier.end..last.start]
        // Formulas that only follow each other are steps.
        && (gap.contains(',') || prose(gap).next().is_some())
        && !(gap.contains(',') && is_next_step(&text[earlier.clone()], &text[last.clone()]))
        && let Some(joint) = joint(gap)
    {
        result = [&text[earlier.clone()], joint, &result].concat();
        last = earlier;
    }
    result
}

/// Whether `later` is an equation about something else, as in "`2x = 4`, or `x = 2`".
fn is_next_step(earlier: &str, later: &str) -> bool {
    later.split_once('=').is_some_and(|(subject, _)| earlier.split('=').next().map(str::trim) != Some(subject.trim()))
}

/// The formulas of a text, and what is left between its words.
fn expressions(text: &str) -> Vec<Range<usize>> {
    static PIECE: LazyLock<Regex> = LazyLock::new(|| {
        regex(
            r"(?sx)
              \$\$(.+?)\$\$ | \\\[(.+?)\\\] | \\\((.+?)\\\)
            | \\begin\{(?:align|equation|gather)\*?\}(.+?)\\end\{(?:align|equation|gather)\*?\}
              # Prices are no formula: `$5 and $6`, `$5+$6`.
            | \$((?:\\.|[^$\\\n])+)\$(?-u:\B)
            | (?<command> \\(?:begin|end|text[a-z]*|mbox|mathrm)\{[^{}]*\} | \\[a-zA-Z]+ | \\. | [ap]\.m\. )
            | (?<word> (?-u:\b)[a-zA-Z][a-zA-Z']+(?-u:\b) )
            | </?[a-zA-Z_]{2,}> | <\|[a-z_]+\|> | [.:?!]\**(?:\s|$) | [\n\u{3000}-\u{9fff}\u{ff00}-\u{ffef}]",
        )
    });
    let (mut found, mut start) = (Vec::new(), 0);
    for piece in PIECE.captures_iter(text) {
        let whole = piece.get_match();
        let is_term = text[whole.end()..].trim_start_matches(' ').starts_with(['+', '^']) && whole.len() <= 3;
        let is_kept = piece.name("word").is_some_and(|word| {
            let before = text[start..word.start()].trim_end();
            let follows_number = before.ends_with(|it: char| it.is_ascii_digit());
            let is_prefix = word.as_str() == "pi" || words::function(word.as_str()).is_some();
            is_term || is_prefix || before.ends_with('+') || (follows_number && words::is_mathematical(word.as_str()))
        });
        if is_kept || piece.name("command").is_some() {
            continue;
        }
        found.push(trimmed(text, start..whole.start()));
        found.extend((1..=5).find_map(|group| piece.get(group)).map(|formula| formula.range()));
        start = whole.end();
    }
    found.push(trimmed(text, start..text.len()));
    found.retain(|range| is_expression(&text[range.clone()]));
    found
}

/// Without the punctuation and the lone letters that belong to the sentence around it.
fn trimmed(text: &str, range: Range<usize>) -> Range<usize> {
    static BEFORE: LazyLock<Regex> = LazyLock::new(|| regex(r#"^(?:[\s*`"\#:,;=>)_]|\u{2022})*(?:[aAI] +([\d$]))?"#));
    static AFTER: LazyLock<Regex> = LazyLock::new(|| regex(r#"(?:([\d%]) +[aI])?[\s*`",;(_]*$"#));
    let start =
        BEFORE.captures(&text[range.clone()]).map_or(0, |it| it.get(1).map_or(it.get_match().end(), |it| it.start()));
    let (start, rest) = (range.start + start, &text[range.start + start..range.end]);
    let end = AFTER.captures(rest).map_or(rest.len(), |it| it.get(1).map_or(it.get_match().start(), |it| it.end()));
    let rest = &rest[..end];
    start..start + rest.strip_suffix(')').filter(|rest| !rest.contains(['(', '['])).unwrap_or(rest).len()
}

/// Whether it is more than a name or punctuation.
fn is_expression(text: &str) -> bool {
    text.contains(|it: char| it.is_ascii_digit() || matches!(it, 'π' | '∞' | '∅'))
        || text.contains("pi")
        || (text.contains(['\\', '+', '-', '/', '^', '=']) && text.contains(char::is_alphabetic))
}
