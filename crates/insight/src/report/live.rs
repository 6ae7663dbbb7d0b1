//! What the live page is told. It follows the directory only while someone asks, and rests between looks.

use std::{
    collections::HashMap,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    ops::Range,
    path::PathBuf,
    time::{Duration, Instant, SystemTime},
};

use serde::{Deserialize, Serialize};
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};
use troupe_run::layout::REPORT;

use super::{
    groups,
    run::{Round, Run},
};
use crate::ranking::{Entrant, Ranking};

/// How long one look goes on, if there is much to catch up with.
const LOOK: Duration = Duration::from_millis(100);
/// The rest after a look, as a multiple of what it took: while catching up, and once up to date.
const RESTS: [u32; 2] = [3, 50];
const LONGEST_REST: Duration = Duration::from_secs(10);
/// An open page asks every second, or every other if it is hidden. One that is silent for this long has been closed.
pub(super) const SILENCE: Duration = Duration::from_secs(5);
/// Bytes of the index in one answer, and of episodes.
const MAX_ROWS: usize = 1 << 20;
const MAX_EPISODES: u64 = 256 << 20;

/// What a page already has.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Known {
    /// Tells it from the other pages that are open.
    pub page: u32,
    pub incarnation: String,
    pub revision: String,
    /// Bytes of the index.
    pub rows: usize,
}

#[derive(Serialize)]
pub(super) struct News<'a> {
    /// Another learner has rolled the logs back, so a page that knew this one starts again.
    pub incarnation: &'a str,
    pub revision: &'a str,
    /// Unless the page has this revision.
    pub run: Option<&'a RawValue>,
    /// Likewise: the other `runs`, and their `ranking` with this one.
    pub beside: Option<&'a RawValue>,
    pub rows: &'a str,
    pub next: usize,
    /// There is more to be had at once.
    pub behind: bool,
    /// The learner is about to exit.
    pub over: bool,
    /// Where it leaves its report.
    pub file: String,
}

pub(super) struct Live {
    run: Run,
    /// Finished runs to compare it with: those that are yet to be read, and the others with their summaries.
    unread: Vec<PathBuf>,
    others: Vec<(Entrant, Value)>,
    beside: Option<Box<RawValue>>,
    incarnation: String,
    summary: Option<Box<RawValue>>,
    revision: String,
    index: String,
    /// The first steps whose training and evaluation are not in the index.
    unindexed: [u64; 2],
    behind: bool,
    rests_until: Instant,
    /// When each page last asked, until it has had the last word.
    asked: HashMap<u32, Instant>,
    over: bool,
}

impl Live {
    pub fn new(run: Run) -> Self {
        Self {
            run,
            unread: Vec::new(),
            others: Vec::new(),
            beside: None,
            incarnation: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos().to_string(),
            summary: None,
            revision: String::new(),
            index: String::new(),
            unindexed: [1, 0],
            behind: false,
            rests_until: Instant::now(),
            asked: HashMap::new(),
            over: false,
        }
    }

    pub fn beside(self, unread: Vec<PathBuf>) -> Self {
        Self { unread, ..self }
    }

    pub fn news(&mut self, known: &Known) -> anyhow::Result<News<'_>> {
        let began = Instant::now();
        self.asked.retain(|_, asked| asked.elapsed() < SILENCE);
        self.asked.insert(known.page, began);
        if self.over || began >= self.rests_until {
            let looked = self.look(&|| began.elapsed() > LOOK);
            self.behind = matches!(looked, Ok(false));
            self.rests_until = Instant::now() + (began.elapsed() * RESTS[usize::from(!self.behind)]).min(LONGEST_REST);
            looked?;
        }
        let start = if known.incarnation == self.incarnation { known.rows } else { 0 };
        let unsent = self.index.get(start..).unwrap_or_default();
        let ends = unsent.match_indices('\n').map(|(end, _)| end + 1).find(|&end| end >= MAX_ROWS);
        let rows = &unsent[..ends.unwrap_or(unsent.len())];
        let behind = self.behind || rows.len() < unsent.len();
        if self.over && !behind {
            self.asked.remove(&known.page);
        }
        Ok(News {
            incarnation: &self.incarnation,
            revision: &self.revision,
            run: self.summary.as_deref().filter(|_| known.revision != self.revision),
            beside: self.beside.as_deref().filter(|_| known.revision != self.revision),
            rows,
            next: start + rows.len(),
            behind,
            over: self.over,
            file: self.run.path.join(REPORT).display().to_string(),
        })
    }

    /// The bytes at `place` in a round's transcripts.
    pub fn episodes(&self, round: &Round, place: Range<u64>) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (File::open(self.run.transcripts(round))?, Vec::new());
        file.seek(SeekFrom::Start(place.start))?;
        file.take(place.end.saturating_sub(place.start).min(MAX_EPISODES)).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Makes the next answer the last word. Nothing trains any more, so there are no more rests.
    pub fn end(&mut self) {
        self.over = true;
    }

    /// Whether an open page has yet to have everything.
    pub fn is_awaited(&self) -> bool {
        self.asked.values().any(|asked| asked.elapsed() < SILENCE)
    }

    /// Reads on until it is time to `pause`, and says whether it has caught up.
    fn look(&mut self, pause: &dyn Fn() -> bool) -> anyhow::Result<bool> {
        let caught_up = self.run.follow(pause)? && self.index_rounds(pause)?;
        let summary = self.run.summary();
        // One that has since been deleted is no loss to this page.
        for mut run in self.unread.drain(..).filter_map(|folder| Run::open(&folder).ok()) {
            run.follow(&|| false)?;
            let summary = run.summary();
            self.others.push((run.entrant(&summary), summary));
        }
        if !self.others.is_empty() {
            let (own, (mut entrants, runs)): (_, (Vec<_>, Vec<_>)) =
                (self.run.entrant(&summary), self.others.iter().map(|(entrant, summary)| (entrant, summary)).unzip());
            entrants.push(&own);
            self.beside = Some(to_raw_value(&json!({"runs": runs, "ranking": Ranking::of_runs(&entrants)}))?);
        }
        let summary = to_raw_value(&summary)?;
        self.revision = blake3::hash(summary.get().as_bytes()).to_string();
        self.summary = Some(summary);
        Ok(caught_up)
    }

    /// A round's transcripts are written before its line of the log, so those that the logs have reached are whole.
    fn index_rounds(&mut self, pause: &dyn Fn() -> bool) -> io::Result<bool> {
        let reached = [("train", Some(self.run.step)), ("eval", self.run.evaluated())];
        for (step, (label, last)) in self.unindexed.iter_mut().zip(reached) {
            while Some(*step) <= last {
                let path = self.run.transcripts(&Round { step: *step, label: label.into() });
                *step += 1;
                self.run.unread_episodes += groups::scan(&path, |group| {
                    self.index += &group.row(label, None, group.place.clone());
                    Ok(())
                })?;
                if pause() {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }
}
