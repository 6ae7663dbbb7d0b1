//! The cells of a table, as they are written.
//!
//! The `csv` crate's parser says where each one ends. It accepts any quoting, so one unclosed quote would swallow the
//! rows after it in silence, and it splits a quoted cell that has a space before it. This file mends both.

use std::borrow::Cow;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

use crate::{Flaw, quote};

/// A cell with any space and quotes.
#[derive(Clone, Copy)]
pub(crate) struct Written<'a> {
    pub text: &'a str,
    is_quoted: bool,
}

impl<'a> Written<'a> {
    /// Space around a cell counts only inside quotes.
    pub fn inside(self) -> &'a str {
        let text = self.text.trim();
        if self.is_quoted { &text[1..text.len() - 1] } else { text }
    }

    pub fn value(self) -> Cow<'a, str> {
        unescaped(self.inside(), self.is_quoted)
    }

    pub fn is_blank(self) -> bool {
        self.value().trim().is_empty()
    }
}

pub(crate) fn unescaped(inside: &str, is_quoted: bool) -> Cow<'_, str> {
    if is_quoted && inside.contains('"') { inside.replace("\"\"", "\"").into() } else { inside.into() }
}

/// A place in a file.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub rest: &'a str,
    pub line: usize,
}

impl Place<'_> {
    pub fn next_line(&self) -> Option<Self> {
        self.rest.split_once('\n').map(|(_, rest)| Self { rest, line: self.line + 1 })
    }

    pub fn flaw(&self, cause: &str) -> Flaw {
        Flaw::new(self.line, format!("{cause}, in {}", quote(self.rest.lines().next().unwrap_or_default())))
    }
}

pub(crate) struct Records<'a> {
    pub at: Place<'a>,
    separator: char,
    parser: Reader,
}

impl<'a> Records<'a> {
    pub fn new(at: Place<'a>, separator: char) -> Self {
        let last_byte = separator.encode_utf8(&mut [0; 4]).as_bytes()[separator.len_utf8() - 1];
        Self { at, separator, parser: ReaderBuilder::new().delimiter(last_byte).build() }
    }

    /// The next record. A blank line has one cell.
    pub fn read(&mut self) -> Result<Vec<Written<'a>>, Flaw> {
        let mut cells = vec![self.cell()?];
        while let Some(rest) = self.at.rest.strip_prefix(self.separator) {
            self.at.rest = rest;
            cells.push(self.cell()?);
        }
        self.at = self.at.next_line().unwrap_or(self.at);
        Ok(cells)
    }

    fn cell(&mut self) -> Result<Written<'a>, Flaw> {
        let (at, ends) = (self.at, [self.separator, '\n']);
        let body = at.rest.trim_start_matches(|c: char| c.is_whitespace() && !ends.contains(&c));
        // The parser would pass over a blank line.
        let length = if body.starts_with('\n') { 0 } else { self.length(body) };
        let (text, rest) = at.rest.split_at(at.rest.len() - body.len() + length);
        let has_lone_quote = |text: &str| text.split("\"\"").any(|part| part.contains('"'));
        let is_quoted = match text.trim().strip_prefix('"') {
            None => false,
            Some(opened) if opened.strip_suffix('"').is_some_and(|inside| !has_lone_quote(inside)) => true,
            Some(opened) if !has_lone_quote(opened) => return Err(at.flaw("a quote is never closed")),
            // Tab-separated files are often written with no quoting, so a cell there may just open with a quotation.
            Some(_) if self.separator == '\t' && !text.contains(ends) => false,
            _ => return Err(at.flaw("a quote is not closed at the end of its cell (inside a cell, write \" as \"\")")),
        };
        self.at = Place { rest, line: at.line + text.matches('\n').count() };
        Ok(Written { text, is_quoted })
    }

    /// The length of the cell that `text` starts with. The parser's copy is dropped, so that the file is held once.
    fn length(&mut self, text: &str) -> usize {
        let (mut read, copy) = (0, &mut [0; 64]);
        while read < text.len() {
            let (result, more, _) = self.parser.read_field(&text.as_bytes()[read..], copy);
            read += more;
            if let ReadFieldResult::Field { .. } = result {
                match text.get(..read).and_then(|cell| cell.strip_suffix([self.separator, '\n'])) {
                    Some(cell) => return cell.len(),
                    // Its separator is one byte, which another character shares. This puts it back inside a cell.
                    None => _ = self.parser.read_field(b"-", copy),
                }
            }
        }
        text.len()
    }
}
