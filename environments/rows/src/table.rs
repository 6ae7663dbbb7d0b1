//! Rows from CSV and TSV: which line is the header, and whether each row fits it.

use std::cmp::Reverse;

use crate::{
    Fields, Flaw, Found, Value,
    cells::{Place, Records, Written},
    fields::{find, inside_text, leads_to},
    json, no_field,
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
        if fields.is_empty() {
            names.iter().try_for_each(|name| find(&names, name).map(drop)).map_err(|cause| Flaw::new(line, cause))?;
        }
        Ok(Self { names, places, paths })
    }
}

/// How many of `fields` are named among `cells`.
fn named_in(cells: &[Written], fields: Fields) -> usize {
    fields.iter().filter(|field| cells.iter().any(|cell| leads_to(&cell.value(), field))).count()
}

/// The rows, and what separates their cells.
pub(crate) fn read(text: &str, fields: Fields) -> Result<(Found, char), Flaw> {
    let (top, separator) = if fields.is_empty() { find_top(text) } else { find_header(text, fields) };
    let mut records = Records::new(top, separator);
    let mut header = Header::new(&records.read()?, top.line, fields)?;
    let (mut found, mut neighbours) = (Found::default(), Vec::from_iter(fields.iter().map(|_| Neighbour::default())));
    while !records.at.rest.is_empty() {
        let (start, cells) = (records.at, records.read()?);
        let (named, line) = (header.names.len(), start.line);
        let Some(last) = cells.iter().rposition(|cell| !cell.is_blank()) else { continue };
        // Joining exports repeats their header, and not always in the same order.
        let is_header = match fields {
            [] => header.names.iter().all(|name| cells.iter().any(|cell| cell.value().trim() == name)),
            _ => named_in(&cells, fields) == fields.len(),
        };
        if is_header {
            header = Header::new(&cells, line, fields)?;
            continue;
        }
        // A cell under no name is most often the second half of one that lacks its quotes.
        if last >= named || cells.len() < named {
            return Err(start.flaw(&ragged(if last >= named { last + 1 } else { cells.len() }, named, separator)));
        }
        if fields.is_empty() {
            let values = cells.iter().map(|cell| serde_json::Value::from(cell.value()));
            found.add(text, &json::object(header.names.iter().map(String::as_str).zip(values)), line);
            continue;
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
    let likeness = |&(at, separator): &(Place, char)| {
        let mut records = Records::new(at, separator);
        let names = records.read().unwrap_or_default();
        let found = named_in(&names, fields);
        let several = names.iter().filter(|name| !name.is_blank()).count() > 1;
        // A line with every field is the header even when the row below it is broken.
        let tops_a_table = found == fields.len() || records.read().is_ok_and(|next| next.len() == names.len());
        Reverse((several, found, tops_a_table))
    };
    candidates(text).min_by_key(likeness).unwrap_or((Place { rest: text, line: 1 }, ','))
}

/// The same with no fields to go by: the first line with several names. Lines of one cell above it are titles, unless
/// more such follow it, as in a table of one column.
fn find_top(text: &str) -> (Place<'_>, char) {
    let widths = |(at, separator): (Place, char)| {
        let mut records = Records::new(at, separator);
        let rows = std::iter::from_fn(|| (!records.at.rest.is_empty()).then(|| records.read().ok()).flatten());
        let filled = rows.map(|cells| (cells.iter().filter(|cell| !cell.is_blank()).count(), cells.len()));
        Vec::from_iter(filled.filter(|&(filled, _)| filled > 0).take(MAX_TITLE_LINES))
    };
    let first = candidates(text).next().unwrap_or((Place { rest: text, line: 1 }, ','));
    let tops = candidates(text).filter_map(|top| match &widths(top)[..] {
        [(2.., width), rest @ ..]
            if top.0.line == first.0.line || rest.iter().all(|row| row.1 > 1) && !rest.is_empty() =>
        {
            Some((top, rest.iter().filter(|row| row.1 != *width).count(), *width))
        }
        _ => None,
    });
    tops.min_by_key(|&((at, _), ragged, width)| (at.line, ragged, Reverse(width))).map_or(first, |(top, ..)| top)
}

/// Each line that may be the header, with each separator that it may have.
fn candidates(text: &str) -> impl Iterator<Item = (Place<'_>, char)> {
    let declared = declared_separator(text);
    let separators = declared.map_or(SEPARATORS.to_vec(), |separator| vec![separator]);
    let has_words = |at: &Place| at.rest.lines().next().is_some_and(|line| line.contains(char::is_alphanumeric));
    let lines = std::iter::successors(Some(Place { rest: text, line: 1 }), Place::next_line);
    let starts = lines.skip(declared.is_some().into()).filter(has_words).take(MAX_TITLE_LINES + 1);
    starts.flat_map(move |at| separators.clone().into_iter().map(move |separator| (at, separator)))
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
