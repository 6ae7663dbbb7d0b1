//! Rows from CSV and TSV: which line is the header, and whether each row fits it.

use std::cmp::Reverse;

use crate::{
    Fields, Flaw, Found, Value,
    cells::{Place, Records, Written},
    fields::{find, inside_text, leads_to},
    no_field,
    spill::Neighbour,
};

const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];
/// How many lines of titles and notes may come before the header.
const MAX_TITLE_LINES: usize = 50;

struct Header<'a> {
    /// Up to the last that is not empty.
    names: Vec<String>,
    /// For each field, its column and the path to it in that.
    places: Vec<usize>,
    paths: Vec<&'a str>,
}

impl<'a> Header<'a> {
    fn new(cells: &[Written], line: usize, fields: Fields<'a>) -> Result<Self, Flaw> {
        let named = cells.iter().rposition(|cell| !cell.is_blank()).map_or(0, |last| last + 1);
        let names: Vec<String> = cells[..named].iter().map(|cell| cell.value().trim().into()).collect();
        let found = fields.iter().map(|field| find(&names, field).map_err(|cause| Flaw::new(line, cause)));
        let (places, paths) = found.collect::<Result<_, _>>()?;
        Ok(Self { names, places, paths })
    }
}

/// How many of `fields` are named among `cells`.
fn named_in(cells: &[Written], fields: Fields) -> usize {
    fields.iter().filter(|field| cells.iter().any(|cell| leads_to(&cell.value(), field))).count()
}

/// The rows, and what separates their cells.
pub(crate) fn read(text: &str, fields: Fields) -> Result<(Found, char), Flaw> {
    let (top, separator) = find_header(text, fields);
    let mut records = Records::new(top, separator);
    let mut header = Header::new(&records.read()?, top.line, fields)?;
    let (mut found, mut neighbours) = (Found::default(), Vec::from_iter(fields.iter().map(|_| Neighbour::default())));
    while !records.at.rest.is_empty() {
        let (start, cells) = (records.at, records.read()?);
        let (named, line) = (header.names.len(), start.line);
        let Some(last) = cells.iter().rposition(|cell| !cell.is_blank()) else { continue };
        // Joining exports repeats their header, and not always in the same order.
        if named_in(&cells, fields) == fields.len() {
            header = Header::new(&cells, line, fields)?;
            continue;
        }
        // A cell under no name is most often the second half of one that lacks its quotes.
        if last >= named || cells.len() < named {
            return Err(start.flaw(&ragged(if last >= named { last + 1 } else { cells.len() }, named, separator)));
        }
        for (_, (name, cell)) in
            header.names.iter().zip(&cells).enumerate().filter(|(at, _)| !header.places.contains(at))
        {
            found.unread(text, name, Value::Untyped(cell.value()), line).map_err(|cause| Flaw::new(line, cause))?;
        }
        if separator == ',' && !header.places.contains(&(named - 1)) {
            let row = (line, &start.rest[..start.rest.len() - records.at.rest.len()]);
            for (neighbour, &place) in neighbours.iter_mut().zip(&header.places) {
                neighbour.note(row, [cells[place].text, cells[place + 1].text], header.places.contains(&(place + 1)));
            }
        }
        for ((field, &place), path) in fields.iter().zip(&header.places).zip(&header.paths) {
            if path.is_empty() {
                found.add(text, cells[place].inside(), line);
            } else {
                let nested = inside_text(&cells[place].value(), path);
                found.add(text, &nested.map_err(|cause| Flaw::new(line, no_field(field, path, &cause)))?, line);
            }
        }
    }
    neighbours.iter().try_for_each(Neighbour::check)?;
    Ok((found, separator))
}

/// The header and its separator: the first line that, split on one, names the most `fields`. If none does, the
/// first that looks like the top of a table, so that the error can list the columns.
fn find_header<'a>(text: &'a str, fields: Fields) -> (Place<'a>, char) {
    let declared = declared_separator(text);
    let separators = declared.as_ref().map_or(&SEPARATORS[..], std::slice::from_ref);
    let top = Place { rest: text, line: 1 };
    let has_words = |at: &Place| at.rest.lines().next().is_some_and(|line| line.contains(char::is_alphanumeric));
    let starts = std::iter::successors(Some(top), Place::next_line).skip(declared.is_some().into()).filter(has_words);
    let candidates =
        starts.take(MAX_TITLE_LINES + 1).flat_map(|at| separators.iter().map(move |&separator| (at, separator)));
    let likeness = |&(at, separator): &(Place, char)| {
        let mut records = Records::new(at, separator);
        let names = records.read().unwrap_or_default();
        let found = named_in(&names, fields);
        let several = names.iter().filter(|name| !name.is_blank()).count() > 1;
        // A line with every field is the header even when the row below it is broken.
        let tops_a_table = found == fields.len() || records.read().is_ok_and(|next| next.len() == names.len());
        Reverse((several, found, tops_a_table))
    };
    candidates.min_by_key(likeness).unwrap_or((top, ','))
}

/// The separator in a first line of the form `sep=;`, which Excel understands.
fn declared_separator(text: &str) -> Option<char> {
    let (key, value) = text.lines().next()?.trim_matches(['"', ' ']).split_once('=')?;
    let separator = value.chars().next().filter(|&first| first != '"' && value.chars().all(|c| c == first))?;
    key.eq_ignore_ascii_case("sep").then_some(separator)
}

fn ragged(cells: usize, columns: usize, separator: char) -> String {
    let advice = if cells > columns { format!(" (quote a cell that holds {separator:?})") } else { "".into() };
    let plural = if cells == 1 { "" } else { "s" };
    format!("this row has {cells} cell{plural} but the header has {columns}{advice}")
}
