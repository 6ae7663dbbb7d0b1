//! A warm start's conversations, from a dataset's `rows` or from `play`, and the `course` of steps that is made of them.
//!
//! It must not know how a step is trained, or libtorch.

mod conversation;
mod course;
mod earlier;
mod journal;
mod play;
mod player;
mod rows;
mod script;

use std::{fs, io, path::Path};

use anyhow::Context;
use troupe_input::InputError;
use troupe_proto::{Baseline, Description};
use troupe_run::{files::write_atomically, json_lines, layout::CONVERSATIONS};
use troupe_settings::{RunFile, WarmStart};

pub use self::{conversation::Conversation, course::Course, journal::Journal, play::Stage, player::Player};

/// Where the conversations come from.
pub enum Source {
    /// Those of `warm_start.data`.
    Rows(Vec<Conversation>),
    /// They are yet to be played.
    Played(Box<Player>),
}

impl Source {
    /// That of `run`, if it has one, with a hash that tells it from others. `env` has only the scenarios that are
    /// trained on. Paths in `settings` become absolute.
    pub fn open(run: &RunFile, env: &Description, settings: &mut WarmStart) -> anyhow::Result<Option<(Self, String)>> {
        let mut hash = troupe_episode::Fingerprint::default();
        let player = if settings.data.is_some() {
            let conversations = rows::read(run, settings)?;
            conversations.iter().for_each(|conversation| _ = hash.add(&conversation.to_row().to_string()));
            return Ok(Some((Self::Rows(conversations), hash.finish().to_string())));
        } else if let Some(folder) = &mut settings.run {
            *folder = run.resolve("warm_start.run", &*folder).display().to_string();
            let best = earlier::best(run, Path::new(folder), env)?;
            best.iter().flat_map(|episode| &episode.turns).for_each(|turn| _ = hash.add(&turn.reply));
            Player::Earlier(best)
        } else if settings.url.is_some() {
            Player::remote(run)?
        } else if settings.policy.is_none() {
            return Ok(None);
        } else if env.baselines().any(|own| own == Baseline::Heuristic) {
            Player::Heuristic
        } else {
            let problem = format!("`{}` has no heuristic policy; use `data`, `url` or `run` in its place", env.name);
            return Err(run.error("warm_start.policy", problem).into());
        };
        Ok(Some((Self::Played(Box::new(player)), hash.finish().to_string())))
    }
}

/// Keeps conversations that were played in the run directory `folder`.
pub fn store(folder: &Path, conversations: &[Conversation]) -> anyhow::Result<()> {
    write_atomically(
        &folder.join(CONVERSATIONS),
        json_lines(conversations.iter().map(Conversation::to_row))?.as_bytes(),
    )
}

/// Those that are kept there, if any are.
pub fn stored(folder: &Path) -> anyhow::Result<Option<Vec<Conversation>>> {
    let path = folder.join(CONVERSATIONS);
    let text = match fs::read_to_string(&path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        text => text.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let read = |(line, number): (&str, usize)| {
        let place = format!("{}:{number}", path.display());
        let damaged = |cause| InputError(format!("{place}: {cause}; delete the file to have it played again"));
        Ok(Conversation { place: place.clone(), ..Conversation::read(line).map_err(damaged)? })
    };
    text.lines().zip(1..).map(read).collect::<anyhow::Result<_>>().map(Some)
}
