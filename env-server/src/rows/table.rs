//! Rows from CSV and TSV.
//!
//! The `csv` crate accepts any quoting, so one unclosed quote would swallow the rows after it in silence. It also
//! splits a quoted cell that has a space before it. Hence the small scanner here, which the tests hold to that crate.

use std::{borrow::Cow, cmp::Reverse};

use super::{Cell, Fields, Flaw, check_unread, find_field, is_field, quote, spill::Neighbour};

const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];
/// How many lines of titles and notes may come before the header.
const MAX_TITLE_LINES: usize = 50;

/// A cell as it is written, with any space and quotes.
#[derive(Clone, Copy)]
struct Written<'a> {
    text: &'a str,
    is_quoted: bool,
}

impl<'a> Written<'a> {
    fn inside(self) -> &'a str {
        let text = self.text.trim();
        if self.is_quoted { &text[1..text.len() - 1] } else { text }
    }

    fn value(self) -> Cow<'a, str> {
        unescaped(self.inside(), self.is_quoted)
    }

    fn is_blank(self) -> bool {
        self.value().trim().is_empty()
    }
}

pub(super) fn unescaped(inside: &str, is_quoted: bool) -> Cow<'_, str> {
    if is_quoted && inside.contains('"') { inside.replace("\"\"", "\"").into() } else { inside.into() }
}

struct Header {
    /// Up to the last that is not empty.
    names: Vec<String>,
    places: [usize; 2],
}

impl Header {
    fn new(cells: &[Written], line: usize, fields: Fields) -> Result<Self, Flaw> {
        let named = cells.iter().rposition(|cell| !cell.is_blank()).map_or(0, |last| last + 1);
        let names: Vec<String> = cells[..named].iter().map(|cell| cell.value().trim().into()).collect();
        let listed: Vec<&str> = names.iter().map(String::as_str).collect();
        let [first, second] = fields.map(|field| find_field(&listed, field).map_err(|cause| Flaw::new(line, cause)));
        Ok(Self { places: [first?, second?], names })
    }
}

/// How many of `fields` are named among `cells`.
fn named_in(cells: &[Written], fields: Fields) -> usize {
    fields.iter().filter(|field| cells.iter().any(|cell| is_field(&cell.value(), field))).count()
}

/// The rows, and what separates their cells.
pub(super) fn read(text: &str, fields: Fields) -> Result<(Vec<[Cell; 2]>, char), Flaw> {
    let mut scanner = find_header(text, fields);
    let first_line = scanner.line;
    let mut header = Header::new(&scanner.record()?, first_line, fields)?;
    let (mut rows, mut neighbours) = (Vec::new(), <[Neighbour; 2]>::default());
    while !scanner.rest.is_empty() {
        let (start, cells) = (scanner, scanner.record()?);
        let (named, line) = (header.names.len(), start.line);
        let Some(last) = cells.iter().rposition(|cell| !cell.is_blank()) else { continue };
        // Joining exports repeats their header, and not always in the same order.
        if named_in(&cells, fields) == fields.len() {
            header = Header::new(&cells, line, fields)?;
            continue;
        }
        // A cell under no name is most often the second half of one that lacks its quotes.
        if last >= named || cells.len() < named {
            return Err(start.ragged(if last >= named { last + 1 } else { cells.len() }, named));
        }
        for (_, (name, cell)) in
            header.names.iter().zip(&cells).enumerate().filter(|(at, _)| !header.places.contains(at))
        {
            check_unread(name, &cell.value()).map_err(|cause| Flaw::new(line, cause))?;
        }
        if scanner.separator == ',' && !header.places.contains(&(named - 1)) {
            let row = (line, &start.rest[..start.rest.len() - scanner.rest.len()]);
            for (neighbour, place) in neighbours.iter_mut().zip(header.places) {
                neighbour.note(row, [cells[place].text, cells[place + 1].text], header.places.contains(&(place + 1)));
            }
        }
        rows.push(header.places.map(|place| Cell::new(text, cells[place].inside(), line)));
    }
    neighbours.iter().try_for_each(Neighbour::check)?;
    Ok((rows, scanner.separator))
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
        let found = named_in(&names, fields);
        let several = names.iter().filter(|name| !name.is_blank()).count() > 1;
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

    fn record(&mut self) -> Result<Vec<Written<'a>>, Flaw> {
        let mut cells = vec![self.cell()?];
        while let Some(rest) = self.rest.strip_prefix(self.separator) {
            self.rest = rest;
            cells.push(self.cell()?);
        }
        *self = self.next_line().unwrap_or(*self);
        Ok(cells)
    }

    /// Reads up to the next separator or line end. Space around a cell counts only inside quotes.
    fn cell(&mut self) -> Result<Written<'a>, Flaw> {
        let ends = [self.separator, '\n'];
        let skip_space = |text: &'a str| text.trim_start_matches(|c: char| c.is_whitespace() && !ends.contains(&c));
        if let Some(body) = skip_space(self.rest).strip_prefix('"') {
            let (inside, after) = split_at_closing_quote(body).ok_or_else(|| self.flaw("a quote is never closed"))?;
            let after = skip_space(after);
            if after.is_empty() || after.starts_with(ends) {
                let text = &self.rest[..self.rest.len() - after.len()];
                (self.rest, self.line) = (after, self.line + inside.matches('\n').count());
                return Ok(Written { text, is_quoted: true });
            }
            // Tab-separated files are often written with no quoting, so a cell there may just open with a quotation.
            if self.separator != '\t' || inside.contains(ends) {
                return Err(self.flaw("a quote is not closed at the end of its cell (inside a cell, write \" as \"\")"));
            }
        }
        let (text, rest) = self.rest.split_at(self.rest.find(ends).unwrap_or(self.rest.len()));
        self.rest = rest;
        Ok(Written { text, is_quoted: false })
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
