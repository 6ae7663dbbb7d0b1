//! Finds a cell that a comma without quotes has split. Its row has the right length if it also leaves out a last,
//! optional cell, so only the rest of the column can show that a part has spilt into it.

use crate::{Flaw, quote};

/// What is known of the column after one that is read.
#[derive(Default)]
pub(crate) struct Neighbour<'a> {
    rows: usize,
    has_words: bool,
    /// Cells that follow a comma as a clause does, with a space.
    spaced: Kind<'a>,
    numbers: Kind<'a>,
    /// The first of those that could be the thousands of the cell before.
    thousands: Option<(usize, &'a str)>,
}

/// How many cells are of a kind, and the line and text of the first that may have spilt.
#[derive(Default)]
struct Kind<'a> {
    count: usize,
    suspect: Option<(usize, &'a str)>,
}

impl<'a> Neighbour<'a> {
    /// Takes in a row, in which `cell` and then `next` are written so, with their quotes and space.
    /// `is_read` says that `next` is one of the fields too.
    pub fn note(&mut self, (line, row): (usize, &'a str), [cell, next]: [&str; 2], is_read: bool) {
        self.rows += 1;
        let suspect = (!cell.trim_end().ends_with('"') && !next.trim_start().starts_with('"')).then_some((line, row));
        let digits = next.bytes().take_while(u8::is_ascii_digit).count();
        if next.starts_with(' ') && !next.trim().is_empty() {
            self.spaced.count += 1;
            // A row that has a space after every comma was typed so.
            let stands_out = row.matches(", ").count() < row.trim_end().trim_end_matches(',').matches(',').count();
            self.spaced.suspect = self.spaced.suspect.or(suspect.filter(|_| stands_out));
        } else if digits > 0 && !next.contains(char::is_alphabetic) {
            self.numbers.count += 1;
            let suspect = suspect.filter(|_| cell.ends_with(|last: char| last.is_ascii_digit()));
            // A field that is read may hold any kind of thing, but hardly a number such as `000`.
            let suspect = suspect.filter(|_| digits <= 3 && (!is_read || digits == 3 && next.starts_with('0')));
            self.numbers.suspect = self.numbers.suspect.or(suspect);
            self.thousands = self.thousands.or(suspect.filter(|_| digits == 3));
        } else {
            self.has_words |= !next.trim().is_empty();
        }
    }

    pub fn check(&self) -> Result<(), Flaw> {
        let is_unusual = |kind: &Kind| 2 * kind.count <= self.rows;
        let split_number = if self.has_words { self.numbers.suspect } else { self.thousands };
        let found = split_number.filter(|_| is_unusual(&self.numbers));
        found.or(self.spaced.suspect.filter(|_| is_unusual(&self.spaced))).map_or(Ok(()), |(line, row)| {
            let advice = "put quotes around the whole cell or, if they are two, around each";
            Err(Flaw::new(line, format!("a comma seems to split one cell in two, in {}; {advice}", quote(row))))
        })
    }
}
