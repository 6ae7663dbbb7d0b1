//! The judge: a model behind an OpenAI-compatible server, which scores a group's transcripts by a rubric.

mod case;
mod shorten;
mod verdict;

use std::{
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use serde_json::json;
use tokio::sync::Semaphore;
use troupe_episode::{Scoring, seed};
use troupe_input::{InputError, secrets, text};
use troupe_proto::{Description, Score};
use troupe_remote::{Client, Patience, Pauses, Reminder, Server, Trouble};
use troupe_settings::RunFile;

use self::case::Case;
pub use self::verdict::read_verdict;
use crate::{Group, Miss};

/// The name of the judge's reward.
pub const REWARD: &str = "judge";
/// The metric that is 1 if the judge saw only a part of an episode.
const SHORTENED: &str = "judge/shortened";

/// After this many useless answers, a trivial case shows whether the group is to blame.
const CONTROL_EVERY: u64 = 4;
/// How many such cases settle that.
const CONTROLS: u32 = 3;

/// The judge of `[judge]`.
pub struct Judge {
    client: Client,
    /// As text, wherever it was written.
    pub rubric: String,
    settings: troupe_settings::Judge,
    room: Semaphore,
    /// Until it has given a verdict, a refusal is taken for a mistake in its settings, and not for an outage.
    has_worked: AtomicBool,
    reminder: Reminder,
}

impl Judge {
    pub(crate) fn new(run: &RunFile) -> Result<Option<Self>, InputError> {
        let settings = run.settings.judge.clone();
        let Some(written) = settings.rubric.as_deref().map(str::trim) else { return Ok(None) };
        // A name that is mistyped must not become the rubric.
        let is_name = written.chars().all(|it| it.is_ascii_graphic())
            && Path::new(written).extension().is_some_and(|it| !it.is_empty());
        let is_file = is_name || run.resolve("judge.rubric", written).is_file();
        let rubric = if is_file { text::read(&run.resolve("judge.rubric", written)) } else { Ok(written.into()) };
        // TOML keeps the line ends of a run file that was saved on Windows.
        let rubric = rubric.map_err(|error| run.error("judge.rubric", error))?.trim().replace("\r\n", "\n");
        if rubric.is_empty() {
            return Err(run.error("judge.rubric", "its file is empty"));
        }
        let server = Server {
            table: "judge",
            url: settings.url.as_deref().unwrap_or_default(),
            model: settings.model.as_deref().unwrap_or_default(),
            key_variable: &settings.key_variable,
            needs_key: settings.key_variable != troupe_settings::Judge::default().key_variable,
            insecure: settings.insecure,
            options: &settings.options,
        };
        let (client, room, (has_worked, reminder)) =
            (Client::new(run, &server)?, Semaphore::new(settings.concurrency), Default::default());
        Ok(Some(Self { client, rubric, settings, room, has_worked, reminder }))
    }

    pub(crate) fn describe(&self) -> Description {
        let troupe_settings::Judge { model, max_characters, options, .. } = &self.settings;
        let fingerprint = json!([model, self.rubric, max_characters, options]).to_string();
        Description { reward_names: vec![REWARD.into()], fingerprint, ..Description::default() }
    }

    /// Each episode's reward from 0 to 1, with its reason. Every call is added to `taken`.
    pub async fn score(&self, group: &Group, patience: Patience, taken: &mut Scoring) -> Result<Vec<Score>, Miss> {
        // It is held through the pauses, so that a server which is busy gets fewer calls.
        let _place = self.room.acquire().await;
        let (mut pauses, mut budget) = (Pauses::new(patience, &self.reminder), self.settings.max_characters);
        let (mut late, mut useless, mut garbled, mut passed, mut failed) = (0, 0, 0, 0, 0);
        loop {
            // The order outlasts a passing fault, and changes when the same question may keep getting the same answer.
            let case = Case::new(&group.episodes, seed::derive("judge", &[group.seed, garbled / 2]), budget);
            let limit = Duration::from_secs_f64(self.settings.timeout_seconds) * (1 << late.min(3));
            let trouble = match self.ask(&case, limit, taken).await {
                Ok(scores) => return Ok(scores),
                Err(trouble) => trouble,
            };
            let (problem, has_worked) = (format!("the judge {trouble}"), self.has_worked.load(Ordering::Relaxed));
            let shorter = case.shorter();
            match trouble {
                Trouble::Reworded => {}
                Trouble::TooLong(_) => {
                    let advice = "Shorten judge.rubric, lower train.group_size, or give the judge a longer context";
                    budget = shorter.ok_or(Miss::Refused(format!("{problem}, however short the group. {advice}")))?;
                }
                Trouble::Denied(_) => return Err(Miss::Refused(problem)),
                // It may be only this group that it will not read.
                Trouble::Rejected(_) if !has_worked && self.rejects_anything(limit, taken).await => {
                    return Err(Miss::Refused(format!("{problem}. Check judge.url, judge.model and judge.options")));
                }
                Trouble::Busy(_, asked) => pauses.after(problem, asked).await?,
                Trouble::Late(_)
                | Trouble::Rejected(_)
                | Trouble::Broken(_)
                | Trouble::Unreadable(_)
                | Trouble::CutOff(_) => {
                    late += u32::from(matches!(trouble, Trouble::Late(_)));
                    useless += 1;
                    garbled += u64::from(matches!(trouble, Trouble::Unreadable(_) | Trouble::CutOff(_)));
                    budget = shorter.filter(|_| matches!(trouble, Trouble::CutOff(_))).unwrap_or(budget);
                    if useless % CONTROL_EVERY == 0 {
                        match self.ask(&Case::trivial(), limit, taken).await {
                            Ok(_) => {
                                pauses = Pauses::new(patience, &self.reminder);
                                // The group's length may be what is wrong, and must not be what drops it.
                                match shorter
                                    .filter(|_| !matches!(trouble, Trouble::Unreadable(_) | Trouble::Rejected(_)))
                                {
                                    Some(shorter) => budget = shorter,
                                    None => passed += 1,
                                }
                            }
                            Err(Trouble::Unreadable(_) | Trouble::CutOff(_)) => failed += 1,
                            Err(_) => {}
                        }
                    }
                    if passed == CONTROLS {
                        return Err(Miss::Failed(format!("{problem}, {useless} times for this group alone")));
                    } else if failed >= CONTROLS && !self.has_worked.load(Ordering::Relaxed) {
                        return Err(Miss::Refused(format!(
                            "{problem}, even on a trivial case. Choose another judge.model"
                        )));
                    }
                    pauses.after(problem, Duration::ZERO).await?;
                }
            }
        }
    }

    async fn rejects_anything(&self, limit: Duration, taken: &mut Scoring) -> bool {
        matches!(self.ask(&Case::trivial(), limit, taken).await, Err(Trouble::Rejected(_)))
    }

    async fn ask(&self, case: &Case, limit: Duration, taken: &mut Scoring) -> Result<Vec<Score>, Trouble> {
        let question = json!([
            { "role": "system", "content": verdict::instructions(&self.rubric) },
            { "role": "user", "content": format!("{}\n\n{}", case.quoted, verdict::request(case.count)) },
        ]);
        let schema = json!({ "name": "verdict", "strict": true, "schema": verdict::schema(case.count) });
        let format = json!({ "type": "json_schema", "json_schema": schema });
        // These make a verdict repeatable and well formed.
        let optional = vec![("temperature", json!(0)), ("seed", json!(0)), ("response_format", format)];
        let (answer, is_cut_off) = self.client.complete([("messages", question)], optional, limit, taken).await?;
        let verdict = read_verdict(answer["content"].as_str().unwrap_or_default(), case.count);
        let verdict = verdict.map_err(|problem| match is_cut_off {
            true => Trouble::CutOff("ran out of tokens before its verdict was complete".into()),
            false => Trouble::Unreadable(format!("gave an unreadable verdict: {}", secrets::scrub_echo(&problem))),
        })?;
        self.has_worked.store(true, Ordering::Relaxed);
        let score = |&(place, is_shortened): &(usize, bool)| Score {
            rewards: [(REWARD.into(), verdict[place].0)].into(),
            metrics: [(SHORTENED.into(), is_shortened.into())].into(),
            reasons: [(REWARD.into(), verdict[place].1.clone())].into(),
        };
        Ok(case.places.iter().map(score).collect())
    }
}
