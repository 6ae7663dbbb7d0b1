//! Rows from CSV and TSV.
//!
//! The `csv` crate accepts any quoting, so one unclosed quote would swallow the rows after it in silence. It also
//! splits a quoted cell that has a space before it. Hence the small scanner here, which the tests hold to that crate.

use std::cmp::Reverse;

use super::{Cell, Fields, Flaw, Rows, Value, find_field, is_field, quote, text::newlines};

const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];
/// How many lines of titles and notes may come before the header.
const MAX_TITLE_LINES: usize = 50;

pub(super) fn read(text: &str, fields: Fields) -> Result<Rows, Flaw> {
    let mut scanner = find_header(text, fields);
    let (header_line, header) = (scanner.line, scanner.record()?);
    let names: Vec<&str> = header.iter().map(|name| name.trim()).collect();
    let [first, second] = fields.map(|field| find_field(&names, field).map_err(|cause| Flaw::new(header_line, cause)));
    let places = [first?, second?];
    let named = names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);

    let mut rows = Vec::new();
    while !scanner.rest.is_empty() {
        let (start, cells) = (scanner, scanner.record()?);
        // Joining exports repeats their header.
        if is_blank(&cells) || cells == header {
            continue;
        }
        // A cell under no name is most often the second half of one that lacks its quotes.
        if !cells.get(named..).is_some_and(is_blank) {
            let filled = cells.iter().rposition(|cell| !cell.trim().is_empty()).map_or(0, |last| last + 1);
            return Err(start.ragged(if filled > named { filled } else { cells.len() }, named));
        }
        rows.push(places.map(|place| Cell { line: start.line, value: Value::Untyped(cells[place].clone()) }));
    }
    Ok(Rows { rows, semicolons: scanner.separator == ';' })
}

fn is_blank(cells: &[String]) -> bool {
    cells.iter().all(|cell| cell.trim().is_empty())
}

/// A scanner at the header: the first line that, split on some separator, names the most `fields`. If none does, the
/// first that looks like the top of a table, so that the error can list the columns.
fn find_header<'a>(text: &'a str, fields: Fields) -> Scanner<'a> {
    let declared = declared_separator(text);
    let separators = declared.as_ref().map_or(&SEPARATORS[..], std::slice::from_ref);
    let top = Scanner { rest: text, line: 1, separator: ',' };
    let has_words = |at: &Scanner| at.rest.lines().next().is_some_and(|line| line.contains(char::is_alphanumeric));
    let starts = std::iter::successors(Some(top), Scanner::next_line).skip(declared.is_some().into()).filter(has_words);
    let candidates = starts
        .take(MAX_TITLE_LINES + 1)
        .flat_map(|at| separators.iter().map(move |&separator| Scanner { separator, ..at }));
    let likeness = |candidate: &Scanner| {
        let mut scanner = *candidate;
        let names = scanner.record().unwrap_or_default();
        let found = fields.iter().filter(|field| names.iter().any(|name| is_field(name, field))).count();
        let several = names.iter().filter(|name| !name.is_empty()).count() > 1;
        // A line with every field is the header even when the row below it is broken.
        let tops_a_table = found == fields.len() || scanner.record().is_ok_and(|next| next.len() == names.len());
        Reverse((several, found, tops_a_table))
    };
    candidates.min_by_key(likeness).unwrap_or(top)
}

/// The separator in a first line of the form `sep=;`, which Excel understands.
fn declared_separator(text: &str) -> Option<char> {
    let (key, value) = text.lines().next()?.trim_matches(['"', ' ']).split_once('=')?;
    let separator = value.chars().next().filter(|&first| first != '"' && value.chars().all(|c| c == first))?;
    key.eq_ignore_ascii_case("sep").then_some(separator)
}

#[derive(Clone, Copy)]
struct Scanner<'a> {
    rest: &'a str,
    line: usize,
    separator: char,
}

impl<'a> Scanner<'a> {
    fn next_line(&self) -> Option<Self> {
        self.rest.split_once('\n').map(|(_, rest)| Self { rest, line: self.line + 1, ..*self })
    }

    fn record(&mut self) -> Result<Vec<String>, Flaw> {
        let mut cells = vec![self.cell()?];
        while let Some(rest) = self.rest.strip_prefix(self.separator) {
            self.rest = rest;
            cells.push(self.cell()?);
        }
        *self = self.next_line().unwrap_or(*self);
        Ok(cells)
    }

    /// Reads up to the next separator or line end. Space around a cell counts only inside quotes.
    fn cell(&mut self) -> Result<String, Flaw> {
        let ends = [self.separator, '\n'];
        let skip_space = |text: &'a str| text.trim_start_matches(|c: char| c.is_whitespace() && !ends.contains(&c));
        if let Some(body) = skip_space(self.rest).strip_prefix('"') {
            let (inside, after) = split_at_closing_quote(body).ok_or_else(|| self.flaw("a quote is never closed"))?;
            let after = skip_space(after);
            if after.is_empty() || after.starts_with(ends) {
                (self.rest, self.line) = (after, self.line + newlines(inside));
                return Ok(inside.replace("\"\"", "\""));
            }
            // Tab-separated files are often written with no quoting, so a cell there may just open with a quotation.
            if self.separator != '\t' || inside.contains(ends) {
                return Err(self.flaw("a quote is not closed at the end of its cell (inside a cell, write \" as \"\")"));
            }
        }
        let (cell, rest) = self.rest.split_at(self.rest.find(ends).unwrap_or(self.rest.len()));
        self.rest = rest;
        Ok(cell.trim().to_owned())
    }

    fn ragged(&self, cells: usize, columns: usize) -> Flaw {
        let advice =
            if cells > columns { format!(" (quote a cell that holds {:?})", self.separator) } else { "".into() };
        let plural = if cells == 1 { "" } else { "s" };
        self.flaw(&format!("this row has {cells} cell{plural} but the header has {columns}{advice}"))
    }

    fn flaw(&self, cause: &str) -> Flaw {
        Flaw::new(self.line, format!("{cause}, in {}", quote(self.rest.lines().next().unwrap_or_default())))
    }
}

/// What is before and after the first quote that is not doubled.
fn split_at_closing_quote(body: &str) -> Option<(&str, &str)> {
    let mut rest = body;
    loop {
        let (_, after) = rest.split_once('"')?;
        match after.strip_prefix('"') {
            Some(more) => rest = more,
            None => return Some((&body[..body.len() - after.len() - 1], after)),
        }
    }
}
