//! One of a dataset's files. Its rows are all checked at once, and read again when they are played, so that a large
//! file takes little more memory than its size.

use std::path::Path;

use troupe_input::InputError;
use troupe_proto::Message;
use troupe_rows::{Flaw, Rows, text};
use troupe_settings::RunFile;

use crate::{
    options::Options,
    prompt,
    scoring::{Answer, Scoring},
};

pub(crate) struct File {
    rows: Rows,
    /// The names of the prompt's field and the answer's.
    fields: [String; 2],
    unsure_of_marks: bool,
    /// Says that some answers may be impossible to earn.
    pub warning: Option<String>,
}

impl File {
    /// Reads `path`, to which the setting `key` leads.
    pub fn open(
        run: &RunFile,
        key: &str,
        path: &Path,
        options: &Options,
        scoring: &Scoring,
    ) -> Result<Self, InputError> {
        let text = text::read(run, key, path, options.encoding.as_deref())?;
        let fields = [options.prompt_field.clone(), options.answer_field.clone()];
        let rows = troupe_rows::parse(path, text, [&fields[0], &fields[1]]).map_err(|flaw| flaw.in_file(path))?;
        let unsure_of_marks = rows.may_have_decimal_commas()
            && !rows.rows.iter().any(|[_, answer]| scoring.shows_decimal_point(&rows.value(answer)));
        let mut file = Self { rows, fields, unsure_of_marks, warning: None };
        file.warning = file.check(path, scoring).map_err(|flaw| flaw.in_file(path))?;
        Ok(file)
    }

    pub fn len(&self) -> usize {
        self.rows.rows.len()
    }

    pub fn prompt(&self, row: usize) -> Result<Vec<Message>, Flaw> {
        let ([cell, _], [field, _]) = (&self.rows.rows[row], &self.fields);
        prompt::read(self.rows.value(cell))
            .map_err(|cause| Flaw::new(cell.line(), format!("the prompt (field `{field}`) {cause}")))
    }

    pub fn answer(&self, row: usize, scoring: &Scoring) -> Result<Answer, Flaw> {
        let ([_, cell], [_, field]) = (&self.rows.rows[row], &self.fields);
        (scoring.answer(&self.rows.value(cell), self.unsure_of_marks))
            .map_err(|cause| Flaw::new(cell.line(), format!("the answer (field `{field}`) {cause}")))
    }

    /// The answer, for a person to read.
    pub fn expected(&self, row: usize, scoring: &Scoring) -> String {
        scoring.shown(&self.rows.value(&self.rows.rows[row][1]))
    }

    fn check(&self, path: &Path, scoring: &Scoring) -> Result<Option<String>, Flaw> {
        let (mut out_of_reach, mut finds_any) = (Vec::new(), false);
        for (row, [_, cell]) in self.rows.rows.iter().enumerate() {
            self.prompt(row)?;
            let answer = self.answer(row, scoring)?;
            if !scoring.accepts_itself(&answer, &self.rows.value(cell)) {
                out_of_reach.push((row, cell.line()));
                finds_any = finds_any || scoring.finds_something_in(&answer);
            }
        }
        // A pattern that finds no bare answer at all may just want words or tags around it.
        let wants_more = out_of_reach.len() == self.len() && !finds_any && !scoring.has_bare_pattern();
        Ok(out_of_reach.first().filter(|_| !wants_more).map(|&(row, line)| {
            let answer = self.expected(row, scoring);
            let hint = if answer.contains(char::is_numeric) { "; numbers may need match = \"numeric\"" } else { "" };
            format!(
                "{}:{line}: reply_pattern would reject the reply `{answer:.80}`, so that answer may never be earned \
                 ({} of {} rows are like this){hint}",
                path.display(),
                out_of_reach.len(),
                self.len()
            )
        }))
    }
}
