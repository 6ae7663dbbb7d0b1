//! A ranking in the terminal. `report/assets/ranking.js` draws the same one.

use std::fmt;

use serde_json::Value;

use super::{Lift, Ranking, Row};
use crate::comparison::write_columns;

/// The most characters of a setting's value. Its end is kept, since that is where paths differ.
const WIDEST: usize = 48;

/// Whether every row is named by this setting, as a sweep's runs are.
pub(super) fn is_in_names(rows: &[Row], setting: &str) -> bool {
    rows.iter().all(|row| row.name.contains(&format!("{setting}=")))
}

fn value(value: &Value) -> String {
    let text: Vec<_> = value.to_string().trim_matches('"').chars().collect();
    let cut = text.len().saturating_sub(WIDEST);
    (cut > 0).then_some(&'…').into_iter().chain(&text[cut..]).collect()
}

fn lift(Lift { estimate, verdict }: Lift) -> String {
    // The long form would make the table too wide.
    let words = verdict.words().split(':').next().unwrap_or_default();
    estimate.map_or(words.into(), |estimate| format!("{estimate:+} ({words})"))
}

impl fmt::Display for Ranking {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut columns: Vec<(String, Vec<String>)> = Vec::new();
        let mut column = |title: &str, cell: &dyn Fn(&Row) -> Option<String>| {
            let cells: Vec<_> = self.rows.iter().map(|row| cell(row).unwrap_or_default()).collect();
            columns.extend(cells.iter().any(|cell| !cell.is_empty()).then(|| (title.into(), cells)));
        };
        column("set", &|row| row.set.filter(|_| self.sets.len() > 1).map(|set| set.to_string()));
        column("name", &|row| Some(row.name.clone()));
        for name in self.settings.iter().filter(|name| !is_in_names(&self.rows, name)) {
            column(name, &|row| row.settings.get(name).map(value));
        }
        column("tasks", &|row| Some(row.reward?.tasks.to_string()));
        // A problem's first words stand for it here, and it is given whole below.
        let brief = |row: &Row| Some(row.problem.as_ref()?.split(':').next()?.to_owned());
        column("reward", &|row| row.reward.map(|reward| reward.to_string()).or(brief(row)).or(Some("missing".into())));
        column(&format!("lift over {}", self.before), &|row| row.lift.map(lift));
        column("lift over the best", &|row| row.lift_over_best.map(lift).or(row.best.then(|| "the best".into())));

        let header = columns.iter().map(|(title, _)| title.clone()).collect();
        let lines = (0..self.rows.len()).map(|row| columns.iter().map(|(_, cells)| cells[row].clone()).collect());
        let title = if self.sets.iter().all(|set| set.held_out) { "Held-out reward" } else { "Reward" };
        writeln!(formatter, "{title}, with 95% intervals:")?;
        write_columns(formatter, &[header].into_iter().chain(lines).collect::<Vec<_>>())?;
        write!(formatter, "\n\n{}.", self.headline)?;
        for row in &self.rows {
            if let Some(problem) = row.problem.as_ref().filter(|problem| problem.contains(':')) {
                write!(formatter, "\n{}: {problem}", row.name)?;
            }
        }
        self.notes.iter().try_for_each(|note| write!(formatter, "\n{note}"))
    }
}
