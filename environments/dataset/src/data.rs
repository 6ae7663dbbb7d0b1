//! The rows of `train` or `eval`. They are all checked at once, and read again when they are played, so that large
//! files take little more memory than their size.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use troupe_input::InputError;
use troupe_proto::Message;
use troupe_rows::{Cell, Flaw, Rows, Value};
use troupe_settings::RunFile;

use crate::{
    answers::{self, Answers},
    options::Options,
    prompt::Prompts,
    scoring::{Answer, Scoring},
};

pub(crate) struct Data {
    /// What the user calls it.
    pub name: PathBuf,
    files: Vec<File>,
    prompts: Arc<Prompts>,
    answer_field: String,
    /// They say that some answers may be impossible to earn.
    pub warnings: Vec<String>,
}

struct File {
    path: PathBuf,
    /// The cells of each are those of its prompt, and then its answer if there are any.
    rows: Rows,
    /// How many rows come before it.
    first: usize,
    unsure_of_marks: bool,
}

/// One row.
#[derive(Clone, Copy)]
pub(crate) struct Row<'a> {
    data: &'a Data,
    file: &'a File,
    index: usize,
}

impl Data {
    /// Reads the `paths` of `name`, to which the setting `key` leads.
    pub fn open(
        run: &RunFile,
        (key, name): (&str, &Path),
        paths: Vec<PathBuf>,
        (options, prompts, scoring): (&Options, &Arc<Prompts>, &Scoring),
    ) -> Result<Self, InputError> {
        let answer = options.has_answers().then_some(&options.answer_field);
        let fields = Vec::from_iter(prompts.fields().iter().chain(answer).map(String::as_str));
        let (mut files, mut first) = (Vec::new(), 0);
        for path in paths {
            let rows =
                Rows::read(run, key, &path, options.encoding.as_deref(), &fields).map_err(|InputError(cause)| {
                    let is_needless =
                        run.settings.has_scorers() && cause.contains(&format!("no field `{}`", options.answer_field));
                    InputError(
                        cause + if is_needless { ". If the rows have no answers, set answer_field = \"\"" } else { "" },
                    )
                })?;
            let shows_point = |row| scoring.shows_decimal_point(&rows.value(&rows.row(row)[fields.len() - 1]));
            let unsure_of_marks = rows.may_have_decimal_commas() && !(0..rows.count()).any(shows_point);
            let count = rows.count();
            files.push(File { path, rows, first, unsure_of_marks });
            first += count;
        }
        let (prompts, answer_field) = (prompts.clone(), options.answer_field.clone());
        let mut data = Self { name: name.into(), files, prompts, answer_field, warnings: Vec::new() };
        if first == 0 {
            return Err(data.error("it is empty, with no rows"));
        }
        data.warnings = data.check(scoring)?;
        Ok(data)
    }

    pub fn len(&self) -> usize {
        self.files.last().map_or(0, |last| last.first + last.rows.count())
    }

    pub fn row(&self, row: usize) -> Row<'_> {
        let file = &self.files[self.files.partition_point(|file| file.first <= row) - 1];
        Row { data: self, file, index: row - file.first }
    }

    /// An error in the whole of it.
    pub fn error(&self, cause: &str) -> InputError {
        match self.name.is_file() {
            true => Flaw::new(1, cause).in_file(&self.name),
            false => InputError(format!("{}: {cause}", self.name.display())),
        }
    }

    fn check(&self, scoring: &Scoring) -> Result<Vec<String>, InputError> {
        let [mut out_of_reach, mut as_lists, mut as_text] = [Tally::default(); 3];
        let mut finds_any = false;
        for row in (0..self.len()).map(|row| self.row(row)) {
            row.prompt()?;
            let Some(answers) = row.answers(scoring)? else { continue };
            let answer = row.read(&answers, scoring)?;
            if !scoring.accepts_itself(&answer, &answers) {
                out_of_reach.add(row);
                finds_any = finds_any || scoring.finds_something_in(&answer);
            }
            match answers.guess {
                Some(answers::Guess::List) => as_lists.add(row),
                Some(answers::Guess::Text) => as_text.add(row),
                None => {}
            }
        }
        // A pattern that finds no bare answer at all may just want words or tags around it.
        let wants_more = out_of_reach.count == self.len() && !finds_any && !scoring.has_bare_pattern();
        let warning = |tally: Tally, problem: &dyn Fn(String) -> (String, &'static str)| {
            let row = tally.first?;
            let (problem, hint) = problem(row.expected(scoring));
            let words = format!("{problem} ({} of {} rows are like this){hint}", tally.count, self.len());
            Some(row.error(row.answer_cell(), words).0)
        };
        let unearned = |answer: String| {
            let hint = if answer.contains(char::is_numeric) { "; numbers may need match = \"numeric\"" } else { "" };
            (format!("reply_pattern would reject the reply `{answer:.80}`, so that answer may never be earned"), hint)
        };
        let whole = |answer: String| {
            let hint = "; set answer_lists = true if it lists accepted answers, or false if it does not";
            (format!("`{answer:.80}` looks like a list, and is taken as one answer"), hint)
        };
        let apart = |answer: String| {
            let hint = "; set answer_lists = false if a reply should give the whole list, or true if it should not";
            (format!("the answer is taken as a list, so that any of `{answer:.80}` is right"), hint)
        };
        // Among mathematical answers, a few intervals are no surprise.
        let are_intervals = scoring.is_math() && as_text.count < self.len();
        Ok(Vec::from_iter(
            [
                warning(out_of_reach, &unearned).filter(|_| !wants_more),
                warning(as_text, &whole).filter(|_| !are_intervals),
                warning(as_lists, &apart).filter(|_| as_lists.count < self.len()),
            ]
            .into_iter()
            .flatten(),
        ))
    }
}

/// How many rows are of a kind, and the first.
#[derive(Clone, Copy, Default)]
struct Tally<'a> {
    count: usize,
    first: Option<Row<'a>>,
}

impl<'a> Tally<'a> {
    fn add(&mut self, row: Row<'a>) {
        (self.count, self.first) = (self.count + 1, self.first.or(Some(row)));
    }
}

impl<'a> Row<'a> {
    pub fn prompt(self) -> Result<Vec<Message>, InputError> {
        let (rows, prompts) = (&self.file.rows, &self.data.prompts);
        let (cells, tools) = (rows.row(self.index), rows.tools(self.index));
        let values: Vec<Value> = cells[..prompts.fields().len()].iter().map(|cell| rows.value(cell)).collect();
        prompts.read(&values, tools.map(|cell| rows.value(cell))).map_err(|cause| self.error(&cells[0], cause))
    }

    pub fn answer(self, scoring: &Scoring) -> Result<Option<Answer>, InputError> {
        self.answers(scoring)?.map(|answers| self.read(&answers, scoring)).transpose()
    }

    /// The answer, for a person to read.
    pub fn expected(self, scoring: &Scoring) -> String {
        self.answers(scoring).ok().flatten().map(|answers| scoring.shown(&answers).join(" | ")).unwrap_or_default()
    }

    fn answers(self, scoring: &Scoring) -> Result<Option<Answers>, InputError> {
        let read =
            || scoring.answers(&self.file.rows.value(self.answer_cell())).map_err(|cause| self.bad_answer(&cause));
        (!self.data.answer_field.is_empty()).then(read).transpose()
    }

    fn read(self, answers: &Answers, scoring: &Scoring) -> Result<Answer, InputError> {
        scoring.answer(answers, self.file.unsure_of_marks).map_err(|cause| self.bad_answer(&cause))
    }

    fn answer_cell(self) -> &'a Cell {
        &self.file.rows.row(self.index)[self.data.prompts.fields().len()]
    }

    fn bad_answer(self, cause: &str) -> InputError {
        self.error(self.answer_cell(), format!("the answer (field `{}`) {cause}", self.data.answer_field))
    }

    fn error(self, cell: &Cell, cause: String) -> InputError {
        self.file.rows.flaw(cell, cause).in_file(&self.file.path)
    }
}
