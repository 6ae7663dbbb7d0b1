//! The conversations of `warm_start.data`.

use std::path::Path;

use troupe_environment::Rng;
use troupe_episode::seed;
use troupe_input::InputError;
use troupe_proto::Message;
use troupe_rows::{Hub, Rows, source::Source, splits::Chosen};
use troupe_settings::{MAX_CONVERSATIONS, RunFile, WarmStart};

use crate::Conversation;

const KEY: &str = "warm_start.data";

/// In the order of their files. `settings` are left with a name that holds from any folder.
pub fn read(run: &RunFile, settings: &mut WarmStart) -> Result<Vec<Conversation>, InputError> {
    let WarmStart { data, subset, split, revision, encoding, episodes, .. } = settings;
    let written = Path::new(data.as_deref().unwrap_or_default());
    let source = Source::new(written, run.resolve(KEY, written));
    let Chosen { source, files, .. } =
        Chosen::new(run, [KEY, "warm_start."], source, [subset, split, revision], &Hub::from_env())?;
    *data = Some(source.name().display().to_string());

    let read = |path: &Path| Rows::read(run, KEY, path, encoding.as_deref(), &[]);
    let tables: Vec<_> = files.iter().map(|path| read(path)).collect::<Result<_, _>>()?;
    let mut places = Vec::from_iter(
        tables.iter().enumerate().flat_map(|(file, rows)| (0..rows.count()).map(move |row| (file, row))),
    );
    if let Some(count) = episodes {
        Rng::new(seed::derive("warm rows", &[run.settings.seed])).shuffle(&mut places);
        places.truncate(*count as usize);
        places.sort_unstable();
    }
    if places.is_empty() {
        return Err(run.error(KEY, format!("{} has no rows", source.name().display())));
    } else if places.len() > MAX_CONVERSATIONS as usize {
        let problem = format!("it has {} rows, and the limit is {MAX_CONVERSATIONS}", places.len());
        return Err(run.error(KEY, problem + "; warm_start.episodes draws fewer"));
    }
    let conversation = |(file, row): (usize, usize)| {
        let (rows, cell) = (&tables[file], &tables[file].row(row)[0]);
        let blame = |cause: &str| rows.flaw(cell, cause).in_file(&files[file]);
        let mut conversation = Conversation::read(rows.value(cell).written()).map_err(|cause| blame(&cause))?;
        run.settings.env.system_prompt.iter().for_each(|prompt| open_with(&mut conversation.prompt, prompt));
        Ok(Conversation { place: blame("").0.trim_end_matches([':', ' ']).into(), ..conversation })
    };
    places.into_iter().map(conversation).collect()
}

/// As `env.system_prompt` opens an episode, unless it is there already.
fn open_with(messages: &mut Vec<Message>, prompt: &str) {
    match messages.first_mut().filter(|first| first.role == "system") {
        Some(own) if own.content.starts_with(prompt) => {}
        Some(own) => own.content = format!("{prompt}\n\n{}", own.content),
        None => messages.insert(0, Message::new("system", prompt)),
    }
}
