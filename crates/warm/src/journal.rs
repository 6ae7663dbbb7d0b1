//! Keeps each episode as soon as it is played, since a stronger model's cost money.

use std::{
    collections::HashMap,
    fs::File,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::Context;
use serde_json::{Value, json};
use troupe_environment::EnvError;
use troupe_run::{Follower, layout::PLAYED};

use crate::{Conversation, conversation::Played};

/// The episodes that this command has played before, by their place, and the file that gets the rest.
pub struct Journal {
    known: HashMap<u64, (Played, Vec<Conversation>)>,
    key: String,
    path: PathBuf,
    file: File,
}

impl Journal {
    /// That in the run directory `folder`. Episodes that were played under another `key` are passed over.
    pub fn open(folder: &Path, key: String) -> anyhow::Result<Self> {
        let path = folder.join(PLAYED);
        let read = |line: Value| {
            let rows = line["rows"].as_array().filter(|_| line["key"] == key)?.iter();
            let conversations: Vec<_> =
                rows.map(|row| Conversation::read(&row.to_string()).ok()).collect::<Option<_>>()?;
            let played = conversations.first()?.played.clone()?;
            let conversations =
                conversations.into_iter().map(|it| Conversation { place: played.place(), ..it }).collect();
            Some((line["place"].as_u64()?, (played, conversations)))
        };
        let (mut lines, mut known) = (Follower::new(path.clone()), HashMap::new());
        while let Some(line) = lines.read()? {
            known.extend(read(line));
        }
        // A kill may have cut its last line short.
        let file =
            File::options().create(true).append(true).open(&path).and_then(|mut file| writeln!(file).map(|()| file));
        Ok(Self { known, key, file: file.with_context(|| format!("cannot write {}", path.display()))?, path })
    }

    pub(crate) fn get(&self, place: usize) -> Option<(Played, Vec<Conversation>)> {
        self.known.get(&(place as u64)).cloned()
    }

    pub(crate) fn add(&self, place: usize, conversations: &[Conversation]) -> Result<(), EnvError> {
        let rows = Value::from_iter(conversations.iter().map(Conversation::to_row));
        let line = format!("{}\n", json!({"key": self.key, "place": place, "rows": rows}));
        let failed = |error| EnvError::Refused(format!("cannot write {}: {error}", self.path.display()));
        (&self.file).write_all(line.as_bytes()).map_err(failed)
    }
}
