//! Lays out a starter's run file, with each setting under its description from the schema.

use serde_json::Value;
use troupe_environment::Starter;
use troupe_settings::schema::{Entry, Unset, without_links};

use super::SCHEMA_FILE;

const WIDTH: usize = 100;
/// A longer list of choices is left to the editor.
const MOST_CHOICES: usize = 8;

/// What most runs come to change, in the file's order. A starter's own settings are shown as well.
const SHOWN: &[(&str, &[&str])] = &[
    ("", &["seed", "device"]),
    ("env", &[]),
    ("env.options", &[]),
    ("model", &["quantization"]),
    ("lora", &["rank", "alpha"]),
    ("warm_start", &[]),
    ("train", &["steps", "group_size", "groups_per_step", "learning_rate", "lr_schedule"]),
    ("objective", &["loss", "beta"]),
    ("sampling", &["temperature", "max_new_tokens", "max_turns"]),
    ("eval", &["every", "tasks"]),
];

pub(super) fn write(name: &str, starter: &Starter, schema: &Value) -> String {
    let mut page = format!("#:schema ./{SCHEMA_FILE}\n\n");
    page += &comment(&format!("{}.", starter.purpose));
    page.extend(starter.first.map(|first| comment(&format!("First, {first}"))));
    page += "#\n";
    page += &comment(
        "Paths are relative to this file. A setting that is commented out has its default, and `--set train.steps=20` \
         overrides one for a run. docs/reference/settings.md lists them all.",
    );
    // Servers of `env.urls` have their own options and system prompt.
    let options = schema["definitions"].get(name);
    for &(table, usual) in SHOWN {
        let own = match (table, options) {
            ("", _) => schema,
            ("env.options", Some(options)) => options,
            ("env.options", None) => continue,
            ("warm_start", _) if starter.value("warm_start.policy").is_none() => continue,
            _ => &schema["properties"][table],
        };
        if !table.is_empty() {
            page += "\n";
            page.extend(own["description"].as_str().map(comment));
            page += &format!("[{table}]\n");
        }
        let usual = match table {
            "env" if options.is_some() => &["system_prompt", "reward_weights"],
            "env" => &["reward_weights", "timeout_seconds"],
            _ => usual,
        };
        let is_shown = |entry: &Entry| match table {
            "env.options" => !entry.meaning.is_empty(),
            _ => usual.contains(&entry.name),
        };
        let settings = Entry::all(own).into_iter().filter_map(|entry| {
            let chosen = starter.value(&format!("{table}.{}", entry.name));
            (chosen.is_some() || is_shown(&entry)).then(|| setting(&entry, chosen))
        });
        page += if table.is_empty() { "\n" } else { "" };
        page += &settings.collect::<Vec<_>>().join("\n");
    }
    page
}

fn setting(entry: &Entry, chosen: Option<&str>) -> String {
    let (name, mut text) = (entry.name, entry.meaning.clone());
    let choices = entry.choices();
    if (1..=MOST_CHOICES).contains(&choices.len()) {
        text += &format!(" Choices: {}.", choices.join(", "));
    }
    if let Unset::Words(words) = &entry.unset {
        text += &format!(" Default: {words}.");
    }
    comment(&text)
        + &match (chosen, &entry.unset) {
            (Some(value), _) => format!("{name} = {value}\n"),
            (None, Unset::Value(value)) => format!("# {name} = {value}\n"),
            (None, _) => format!("# {name} =\n"),
        }
}

fn comment(markdown: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    for word in without_links(markdown).split_whitespace() {
        match lines.last_mut() {
            Some(line) if line.chars().count() + word.chars().count() < WIDTH => *line += &format!(" {word}"),
            _ => lines.push(format!("# {word}")),
        }
    }
    lines.into_iter().map(|line| line + "\n").collect()
}
