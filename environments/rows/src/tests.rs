use proptest::{
    collection::vec,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};
use serde_json::json;

use super::*;

/// Each row as its line, prompt and answer.
fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<Vec<(usize, String, String)>, String> {
    let path = Path::new(name);
    let read = parsed(path, bytes.as_ref()).map_err(|flaw| flaw.in_file(path).0)?;
    let text = |cell: &Cell| match read.value(cell) {
        Value::Untyped(text) => text.into_owned(),
        Value::Json(raw) => serde_json::from_str(raw).unwrap(),
    };
    Ok((0..read.count()).map(|row| read.row(row)).map(|row| (row[0].line(), text(&row[0]), text(&row[1]))).collect())
}

fn parsed(path: &Path, bytes: &[u8]) -> Result<Rows, Flaw> {
    parse(path, text::decode(bytes.into(), encoding_rs::UTF_8, "env.options.encoding")?, &["prompt", "answer"])
}

fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(order).collect()
}

#[test]
fn untidy_files_read_like_clean_ones() {
    let clean = "\u{feff}prompt,answer\n\"Café, €5?\",yes\n";
    let files: Vec<(&str, Vec<u8>, usize)> = vec![
        ("a.csv", "prompt,answer\r\n\"Café, €5?\",yes\r\n\x1a".into(), 2),
        ("a.csv", utf16(clean, u16::to_le_bytes), 2),
        ("a.csv", utf16(clean, u16::to_be_bytes), 2),
        ("a.CSV", "sep=;\n ANSWER ;Prompt\nyes;Café, €5?".into(), 3),
        ("a.csv", "sep=:\nprompt:answer\nCafé, €5?:yes".into(), 3),
        ("a.csv", "\"Tickets, Q3\n,,\nanswer\n\n,prompt,answer\n,,\n \n0, \"Café, €5?\" , yes,\n".into(), 8),
        ("a.csv", "prompt,answer,id,id,\n\"Café, €5?\",yes,1,2\n\u{feff}prompt,answer,id,id,\n".into(), 2),
        ("a.csv", "Prompt,prompt,answer\nno,\"Café, €5?\",yes\n".into(), 2),
        ("a.txt", "prompt\tanswer\tnote\nCafé, €5?\tyes\t\"So\" she said\n".into(), 2),
        ("a", "\n\n{\"Answer \": \"yes\", \"PROMPT\": \"Café, €5?\"}\n\n".into(), 3),
        ("a.jsonl", "[\n{\"answer\": \"yes\",\n\"prompt\": \"Café, €5?\"}]".into(), 3),
        ("a.json", "{\"tags\": [1], \"data\": [\n{\"prompt\": \"Café, €5?\", \"answer\": \"yes\"}]}".into(), 2),
    ];
    for (name, bytes, line) in files {
        let expected = vec![(line, "Café, €5?".into(), "yes".into())];
        assert_eq!(read(name, &bytes), Ok(expected), "{}", String::from_utf8_lossy(&bytes));
    }
}

#[test]
fn a_broken_file_names_its_line_and_cause() {
    let row = r#"{"prompt": "a", "answer": "b"}"#;
    let files: Vec<(Vec<u8>, &str, &str)> = vec![
        (
            "Title, 2026\n\nid;promt;answer\n1;a;b\n".into(),
            "a.csv:3:",
            "`id`, `promt`, `answer`, and the nearest is `promt`",
        ),
        ("Title\nq;a\n1;2\n".into(), "a.csv:2:", "the fields are `q`, `a`"),
        ("prompt,answer,answer\na,b,c\n".into(), "a.csv:1:", "2 fields are called `answer`"),
        ("prompt,answer\n\"a\nb\",c\n\nd,e,f\n".into(), "a.csv:5:", "3 cells but the header has 2"),
        ("prompt,answer,\na,b,c,\n".into(), "a.csv:2:", "3 cells but the header has 2"),
        ("prompt,answer\ra,b\rc\r".into(), "a.csv:3:", "1 cell but the header has 2"),
        ("prompt,answer\na,\"b\nc,d\n".into(), "a.csv:2:", "never closed"),
        ("prompt,answer\n\"a,b\n\"c\",d\n".into(), "a.csv:2:", "quote is not closed"),
        ("prompt\tanswer\n\"a\tb\n\"c\"\td\n".into(), "a.tsv:2:", "quote is not closed"),
        (b"prompt,answer\n\xc3\xa9,a\n\xe9,b\n".into(), "a.csv:3:", "not UTF-8"),
        (b"prompt,answer\n\xcf\xf0\xe8\xe2\xe5\xf2,a\n".into(), "a.csv:2:", "not UTF-8"),
        (b"prompt,answer\nCaf\xe9,a\n".into(), "a.csv:2:", "set env.options.encoding"),
        (utf16("prompt,answer\na,b\n", u16::to_le_bytes), "a.csv:1:", "set env.options.encoding"),
        ("prompt,answer,notes\nA thousand?,1,000\nFive?,5,\n".into(), "a.csv:2:", "a comma seems to split"),
        ("prompt,answer,notes\nFive?,5,easy\n3/2?,1,5\n".into(), "a.csv:3:", "a comma seems to split"),
        ("prompt,answer,notes\nWhere?,Paris, Texas\nFive?,5,easy\n".into(), "a.csv:2:", "a comma seems to split"),
        ("prompt,answer,notes\nSo, where?,Paris\nFive?,5,easy\n".into(), "a.csv:2:", "a comma seems to split"),
        ("prompt,answer,system\na,b,billing\na,b,You are terse.\n".into(), "a.csv:3:", "`system` would be left"),
        ("prompt,answer,images\na,b,[]\na,b,['c.png']\n".into(), "a.csv:3:", "`images` would be left"),
        ("prompt,answer\na\0,b\n".into(), "a.csv:2:", "NUL"),
        (format!("[\n{row},\n]").into(), "a.json:3:", "comma comes just before"),
        (format!("{row}\n{{\"prompt\": \"é\", }}").into(), "a.jsonl:2:", "comma comes just before"),
        (b"PK\x03\x04\x14\0".into(), "a.xlsx:1:", "save it as CSV"),
        (format!("{row}\n\n{{\"prompt\": \"a\",\n{row}\n").into(), "a.jsonl:3:", "ends too soon"),
        (format!("{{\"prompt\": \"a\"\n{row}\n").into(), "a.jsonl:1:", "ends too soon"),
        (format!("{row}\nprompt\n").into(), "a.jsonl:2:", "not valid JSON"),
        (format!("{row}\n[1]\n").into(), "a.jsonl:2:", "must be an object"),
        (format!("{row}\n{{}}\n").into(), "a.jsonl:2:", "no field `prompt`"),
        (r#"{"prompt": "a", "answer": "b", "answer": "c"}"#.into(), "a.jsonl:1:", "2 fields are called"),
        (format!("[\n{row},\n{row}\n{row}]").into(), "a.json:4:", "expected `,` or `]`"),
        (format!("[\n{row},\n\n").into(), "a.json:2:", "ends too soon"),
        (format!("[\n{row},\n\n{{\"prompt\": \"a\", \"answers\": 1}}]").into(), "a.json:4:", "nearest is `answers`"),
        (format!("{{\"train\": [{row}], \"test\": [{row}]}}").into(), "a.json:1:", "(`train`, `test`)"),
    ];
    for (bytes, place, cause) in files {
        let error = read(place.split(':').next().unwrap(), bytes).unwrap_err();
        assert!(error.starts_with(place) && error.contains(cause), "wanted {place} {cause}, got {error}");
    }
}

#[test]
fn joined_tables_follow_their_own_headers_and_sound_neighbours_are_no_spill() {
    for text in [
        "prompt,answer\nFrance?,5\nid,Answer,PROMPT\n7,6,Italy?\n",
        "prompt,answer,id\nFrance?,5,101\nItaly?,6,102\n",
        "prompt,answer,source\nFrance?,5,2019\nItaly?,6,quiz\n",
        "prompt,answer,level\nFrance?,5,1\nItaly?,6,\n",
        "prompt,answer,notes\nFrance?, 5, easy\nItaly?,6,hard\n",
        "prompt,answer,tools\nFrance?,\"5\",101\nItaly?,6,hammer\n",
    ] {
        let cells: Vec<_> =
            read("a.csv", text).unwrap().into_iter().map(|(_, prompt, answer)| prompt + &answer).collect();
        assert_eq!(cells, ["France?5", "Italy?6"], "{text}");
    }
    assert!(read("a.csv", "prompt,answer,topic\nFrance?,Paris,maps\nThe root of 81,9,sums\n").is_ok());
}

/// Why `cells` and `spill` check what the parser gives them.
#[test]
fn the_csv_crate_alone_would_misread_these() {
    let alone = |text: &str| -> Vec<String> {
        let mut reader = csv::ReaderBuilder::new().trim(csv::Trim::All).flexible(true).from_reader(text.as_bytes());
        reader.records().map(|record| Vec::from_iter(&record.unwrap()).join("|")).collect()
    };
    for (text, misread, cause) in [
        ("prompt,answer\na,\"b\nc,d\n", &["a|b\nc,d"][..], "never closed"),
        ("prompt,answer\n\"a,b\n\"c\",d\n", &["a,b\nc\"|d"], "not closed at the end"),
        ("prompt,answer,notes\na,1,000\nb,5,\n", &["a|1|000", "b|5|"], "seems to split"),
    ] {
        assert_eq!(alone(text), misread);
        assert!(read("a.csv", text).unwrap_err().contains(cause), "{text}");
    }
    let spaced = "prompt,answer\na, \"b, c\"\n";
    assert_eq!(alone(spaced), ["a|\"b|c\""]);
    assert_eq!(read("a.csv", spaced), Ok(vec![(2, "a".into(), "b, c".into())]));
}

#[test]
fn a_quotation_may_open_a_cell_between_tabs() {
    let rows = read("a.tsv", "prompt\tanswer\n\"So\" she said\t\"b\"\n");
    assert_eq!(rows, Ok(vec![(2, "\"So\" she said".into(), "b".into())]));
}

#[test]
fn a_declared_separator_may_have_several_bytes() {
    // The last byte of `ç` is that of `§`.
    let rows = read("a.csv", "sep=§\nprompt§answer\nç\"a§\"b§c\"\nd§ç");
    assert_eq!(rows, Ok(vec![(3, "ç\"a".into(), "b§c".into()), (4, "d".into(), "ç".into())]));
}

#[test]
fn what_python_prints_is_read_and_other_text_is_not() {
    for (printed, expected) in [
        (r#"['a', "it's" , 'x\'"\\\n\xe9\U0001f600',]"#, json!(["a", "it's", "x'\"\\\né😀"])),
        ("['a' 'b'\n 'c']", json!(["a", "b", "c"])),
        ("[ 1.  -2.5 1.e-05 nan]", json!([1.0, -2.5, 1e-5, null])),
        ("{'a': array(['b'], dtype='<U1'), 'c': np.int64(3), 'd': None}", json!({"a": ["b"], "c": 3, "d": null})),
    ] {
        assert_eq!(literal::to_json(printed).unwrap().parse::<serde_json::Value>().unwrap(), expected);
    }
    for text in ["[a, b]", "['a''b']", "[1, 2)", "[1] + [2]", "{1, 2}", "['a' ... 'z']", "[1/2]", &"[".repeat(9999)] {
        assert_eq!(literal::to_json(text), None, "{text}");
    }
}

/// `text` as some editor saves it.
fn saved(text: &str, line_end: &str, encoding: usize) -> Vec<u8> {
    let text = text.replace('\n', line_end);
    let marked = format!("\u{feff}{text}");
    match encoding {
        0 => text.into(),
        1 => marked.into(),
        2 => utf16(&marked, u16::to_le_bytes),
        _ => utf16(&marked, u16::to_be_bytes),
    }
}

const CELL: &str = "[a-cé😀\",;|\\[{#]([a-cé\",;| \t\n\\\\]{0,8}[a-c\",])?";
const LINE_ENDS: &[&str] = &["\n", "\r\n", "\r"];

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Config::with_cases(1000) })]

    #[test]
    fn what_a_csv_writer_wrote_is_read_back_with_its_lines(
        rows in vec((CELL, CELL, 0..3usize), 1..6),
        separator in select(&b",;\t"[..]),
        quoting in select(vec![csv::QuoteStyle::Necessary, csv::QuoteStyle::Always]),
        title in select(&["", "Export, May; 2026\n\n"][..]),
        line_end in select(LINE_ENDS),
        encoding in 0..4usize,
    ) {
        let record = |cells: [&str; 3]| {
            let mut writer = csv::WriterBuilder::new().delimiter(separator).quote_style(quoting).from_writer(vec![]);
            writer.write_record(cells).unwrap();
            String::from_utf8(writer.into_inner().unwrap()).unwrap()
        };
        let (mut text, mut expected) = (title.to_owned() + &record(["Answer", "id", " prompt"]), vec![]);
        for (prompt, answer, blank_lines) in rows {
            text += &"\n".repeat(blank_lines);
            let line = 1 + text.matches('\n').count();
            text += &record([&answer, "7", &prompt]);
            expected.push((line, prompt, answer));
        }
        prop_assert_eq!(read("a.csv", saved(&text, line_end, encoding)), Ok(expected));
    }

    #[test]
    fn json_is_read_back_with_its_lines(
        rows in vec((CELL, CELL, 0..3usize), 1..6),
        (open, between, close) in select(&[("", "\n", ""), ("[", ",", "\n]"), ("{\"rows\":\n[", ",\n", "]}")][..]),
        line_end in select(LINE_ENDS),
        encoding in 0..4usize,
    ) {
        let (mut text, mut expected) = (open.to_owned(), vec![]);
        for (prompt, answer, blank_lines) in rows {
            text += if expected.is_empty() { "" } else { between };
            text += &"\n".repeat(blank_lines);
            text += &json!({"prompt": prompt, "answer": answer}).to_string();
            expected.push((1 + text.matches('\n').count(), prompt, answer));
        }
        prop_assert_eq!(read("a.json", saved(&(text + close), line_end, encoding)), Ok(expected));
    }

    #[test]
    fn a_printed_list_is_read_back(items in vec("[a,'\"\\\\ \\]\né]{0,6}", 0..4), gap in select(&[", ", " ", "\n "][..])) {
        let print = |item: &String| format!("'{}'", item.replace('\\', r"\\").replace('\'', r"\'").replace('\n', r"\n"));
        let printed = format!("[{}]", Vec::from_iter(items.iter().map(print)).join(gap));
        prop_assert_eq!(literal::to_json(&printed), Some(json!(items).to_string()));
    }

    #[test]
    fn a_damaged_file_gives_rows_or_one_of_its_lines(
        (name, text) in select(&[
            ("a.csv", "sep=,\nprompt,answer\n\"é,\n\"\"b\",c\nd,e\n"),
            ("a.json", "{\"rows\": [\n{\"prompt\": \"é\",\n\"answer\": 1}\n]}\n"),
            ("a.jsonl", "{\"prompt\": \"é\", \"answer\": 1}\n{\"prompt\": [], \"answer\": \"\\n\"}\n"),
        ][..]),
        damage in vec((any::<prop::sample::Index>(), select(&b"\0\n\r\t \",;[]{}\\\xe9\xff"[..])), 1..4),
        kept in 1..100usize,
    ) {
        let mut bytes = text.as_bytes()[..kept.min(text.len())].to_vec();
        for (place, byte) in damage {
            *place.get_mut(&mut bytes) = byte;
        }
        let lines = 1..=1 + bytes.iter().filter(|byte| b"\r\n".contains(byte)).count();
        match parsed(Path::new(name), &bytes) {
            Ok(read) => prop_assert!(read.found.cells.iter().all(|cell| lines.contains(&cell.line()))),
            Err(flaw) => prop_assert!(flaw.line.is_some_and(|line| lines.contains(&line)), "{flaw:?}"),
        }
    }
}
