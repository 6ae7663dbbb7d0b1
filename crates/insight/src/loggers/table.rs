//! `rewards.csv`: a row for each episode, from the ledger.

use std::{
    collections::BTreeSet,
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::ensure;
use tracing::warn;
use troupe_run::{
    LedgerReader,
    layout::TABLE,
    ledger::{Line, Results},
};

use super::{Logger, NOT_OURS, head};

const COLUMNS: &str = "step,split,group,episode,scenario,seed,version,fate,stop_reason,turns,tokens,reward,advantage";
/// Each new name costs a rewrite of the file, so an environment that makes names up must meet a limit.
const MAX_NAMES: usize = 100;
/// A spreadsheet shows and saves a longer number in rounded form.
const MAX_DIGITS: usize = 11;
const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

pub(super) struct Table {
    folder: PathBuf,
    ledger: LedgerReader,
    writer: csv::Writer<File>,
    /// The rewards that have a column.
    names: BTreeSet<String>,
    /// Whether the user has been told that some results are lost.
    warned: bool,
}

impl Table {
    fn begin(folder: &Path, names: &BTreeSet<String>) -> anyhow::Result<(LedgerReader, csv::Writer<File>)> {
        let mut writer = csv::Writer::from_path(folder.join(TABLE))?;
        let named = names.iter().map(|name| text(&format!("rewards/{name}")));
        writer.write_record(COLUMNS.split(',').map(String::from).chain(named))?;
        Ok((LedgerReader::new(folder), writer))
    }

    fn write(&mut self, group: &Line, results: &Results) -> csv::Result<()> {
        let count = |column: &[usize], place: usize| column.get(place).map(usize::to_string).unwrap_or_default();
        for (place, stop_reason) in results.stop_reason.iter().enumerate() {
            let fixed = [
                group.step.to_string(),
                group.split().label().into(),
                text(&group.group),
                place.to_string(),
                text(&group.task.scenario),
                seed(group.task.seed),
                group.version.to_string(),
                text(&group.fate),
                text(stop_reason),
                count(&results.turns, place),
                count(&results.tokens, place),
            ];
            let named = self.names.iter().map(|name| results.rewards.get(name));
            let numbers = [Some(&results.reward), Some(&results.advantage)].into_iter().chain(named);
            let numbers = numbers.map(|column| column.and_then(|column| *column.get(place)?));
            let numbers = numbers.map(|number| number.map(|number| format!("{number:?}")).unwrap_or_default());
            self.writer.write_record(fixed.into_iter().chain(numbers))?;
        }
        Ok(())
    }
}

impl Logger for Table {
    const FILE: &str = TABLE;

    fn open(folder: &Path) -> anyhow::Result<Self> {
        // A power cut may leave zeros.
        let start = head(&folder.join(TABLE), COLUMNS.len())?;
        ensure!(COLUMNS.as_bytes().starts_with(&start) || start.iter().all(|&byte| byte == 0), NOT_OURS);
        let names = BTreeSet::new();
        let (ledger, writer) = Self::begin(folder, &names)?;
        Ok(Self { folder: folder.into(), ledger, writer, names, warned: false })
    }

    fn advance(&mut self) -> anyhow::Result<bool> {
        let Some(mut group) = self.ledger.read()? else { return Ok(false) };
        if group.episodes.is_none() && !std::mem::replace(&mut self.warned, true) {
            warn!("{TABLE} will lack the episodes of {} and others, whose transcripts are gone", group.group);
        }
        let results = group.episodes.take().unwrap_or_default();
        let new = results.rewards.keys().filter(|name| !self.names.contains(*name));
        let new: Vec<_> = new.take(MAX_NAMES - self.names.len()).cloned().collect();
        if new.is_empty() {
            self.write(&group, &results)?;
        } else {
            self.names.extend(new);
            // Or the old writer would add what it holds to the new file.
            self.writer.flush()?;
            (self.ledger, self.writer) = Self::begin(&self.folder, &self.names)?;
        }
        Ok(true)
    }

    fn flush(&mut self, _last: bool) -> anyhow::Result<()> {
        Ok(self.writer.flush()?)
    }
}

fn seed(seed: u64) -> String {
    let digits = seed.to_string();
    if digits.len() > MAX_DIGITS { format!("'{digits}") } else { digits }
}

/// `value` on one line, with an apostrophe before whatever a spreadsheet might take for a formula, a number, a date or
/// a truth value. Some spreadsheets cut cells at semicolons, so each part between those is treated alike.
fn text(value: &str) -> String {
    let guard = |part: &str| {
        let word = part.split(|c: char| !c.is_alphabetic()).next().unwrap_or_default().to_lowercase();
        let is_month = word.len() >= 3 && MONTHS.iter().any(|month| month.starts_with(&word));
        let is_date = is_month && part.contains(|c: char| c.is_ascii_digit());
        let is_truth = ["true", "false"].contains(&part.trim().to_lowercase().as_str());
        let is_plain = part.is_empty() || !(word.is_empty() || is_date || is_truth);
        let shown = part.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.into() });
        (!is_plain).then(|| "'".to_owned()).into_iter().chain(shown).collect::<String>()
    };
    value.split(';').map(guard).collect::<Vec<_>>().join(";")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;

    #[test]
    fn text_stays_text() {
        for plain in ["easy", "train-7.1.0", "marketing-2", "may", "größe", "a=b, \"c\"", ""] {
            assert_eq!(text(plain), plain);
        }
        for risky in
            ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "＝1", "007", "1e5", "3/4", "MARCH1", "Sept 2", "TRUE", "'a"]
        {
            assert_eq!(text(risky), format!("'{risky}"));
        }
        assert_eq!(text("\t=1"), "'\\t=1");
        assert_eq!(text("a\r\n=1;=2;b"), "a\\r\\n=1;'=2;b");
        assert_eq!([seed(99_999_999_999), seed(u64::MAX)], ["99999999999", "'18446744073709551615"]);
    }

    #[test]
    fn a_reward_that_comes_late_gets_a_column_and_a_missing_one_stays_empty() {
        let folder = tempfile::tempdir().unwrap();
        let line = |step: u64, name: &str, reward: f64| {
            let episodes = json!({
                "reward": [reward, null], "rewards": {name: [reward, null]}, "advantage": [null, 0.0],
                "stop_reason": ["done", "done"], "turns": [1, 2], "tokens": [3, 4],
            });
            let task = json!({"scenario": "=A1", "seed": u64::MAX});
            json!({"step": step, "group": "train-0", "task": task, "version": 0, "fate": "trained",
                "attempts_failed": 0, "episodes": episodes})
        };
        let ledger = format!("{}\n{}\n", line(1, "z", -0.5), line(2, "a,b", -1e-7));
        fs::write(folder.path().join("ledger.jsonl"), ledger).unwrap();
        let mut table = Table::open(folder.path()).unwrap();
        while table.advance().unwrap() {}
        table.flush(true).unwrap();
        let task = "'=A1,'18446744073709551615,0,trained,done";
        let expected = [
            format!("{COLUMNS},\"rewards/a,b\",rewards/z"),
            format!("1,train,train-0,0,{task},1,3,-0.5,,,-0.5"),
            format!("1,train,train-0,1,{task},2,4,,0.0,,"),
            format!("2,train,train-0,0,{task},1,3,-1e-7,,-1e-7,"),
            format!("2,train,train-0,1,{task},2,4,,0.0,,"),
        ];
        assert_eq!(fs::read_to_string(folder.path().join(TABLE)).unwrap().lines().collect::<Vec<_>>(), expected);
    }
}
