//! Finds the chat format in the files that Transformers 4 and 5 save.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use serde_json::{Map, Value};

use crate::{ChatError, Format};

/// The contents of `tokenizer.json`.
pub fn tokenizer(folder: &Path) -> Result<Vec<u8>, ChatError> {
    let path = folder.join("tokenizer.json");
    let missing = "no such file; saving the model's tokenizer with Transformers writes it";
    read(&path)?.map(String::into_bytes).ok_or_else(|| problem(&path, missing))
}

/// The source of the chat template in a folder as Transformers saves it. The folder needs no tokenizer.
pub fn checkpoint_template(folder: &Path) -> Result<String, ChatError> {
    let template = match read(&folder.join("chat_template.jinja"))? {
        Some(template) => template,
        None => Config::read(folder, "tokenizer_config.json")?.template()?.unwrap_or_default(),
    };
    if template.trim().is_empty() { Err(ChatError::NoTemplate(folder.into())) } else { Ok(template) }
}

/// The format, with the stop ids that the files give as numbers.
pub fn format(folder: &Path, template: Option<String>, arguments: Map<String, Value>) -> Result<Format, ChatError> {
    let template = match template {
        Some(template) if template.trim().is_empty() => return Err(ChatError::Template("it is empty".into())),
        Some(template) => template,
        None => checkpoint_template(folder)?,
    };

    let tokenizer_config = Config::read(folder, "tokenizer_config.json")?;
    let mut sources = [Config::read(folder, "special_tokens_map.json")?, tokenizer_config];
    // The later source wins. Transformers prefers the map only in files from before `added_tokens_decoder`.
    if sources[1].json["added_tokens_decoder"].is_null() {
        sources.reverse();
    }
    let special_tokens = sources.iter().flat_map(Config::special_tokens).collect();

    let mut stop_ids = Config::read(folder, "generation_config.json")?.end_ids()?;
    stop_ids.extend(Config::read(folder, "config.json")?.end_ids()?);
    Ok(Format { template, special_tokens, stop_ids, arguments, raw_prompts: false })
}

/// A JSON file of the checkpoint. One that does not exist reads as empty.
struct Config {
    path: PathBuf,
    json: Value,
}

impl Config {
    fn read(folder: &Path, name: &str) -> Result<Self, ChatError> {
        let path = folder.join(name);
        let text = read(&path)?.unwrap_or_else(|| "{}".into());
        let json = serde_json::from_str(&text).map(Value::Object).map_err(|error| problem(&path, error))?;
        Ok(Self { path, json })
    }

    fn template(&self) -> Result<Option<String>, ChatError> {
        let template = match &self.json["chat_template"] {
            Value::Null => return Ok(None),
            Value::Array(named) => {
                named.iter().find(|entry| entry["name"] == "default").and_then(|entry| entry["template"].as_str())
            }
            Value::Object(named) => named.get("default").and_then(Value::as_str),
            other => other.as_str(),
        };
        let expected = "chat_template must be text, or a list with a template named \"default\"";
        template.map(|template| Some(template.into())).ok_or_else(|| problem(&self.path, expected))
    }

    fn special_tokens(&self) -> impl Iterator<Item = (String, String)> {
        let tables = [&self.json, &self.json["extra_special_tokens"]];
        tables.into_iter().filter_map(Value::as_object).flatten().filter_map(|(name, token)| {
            let text = token.as_str().or_else(|| token["content"].as_str())?;
            name.ends_with("_token").then(|| (name.clone(), text.into()))
        })
    }

    fn end_ids(&self) -> Result<Vec<u32>, ChatError> {
        let given = &self.json["eos_token_id"];
        let ids = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
        // Some checkpoints write -1 for none.
        let ids = ids.iter().filter(|id| !id.is_null() && **id != -1);
        ids.map(|id| u32::try_from(id.as_u64()?).ok())
            .collect::<Option<_>>()
            .ok_or_else(|| problem(&self.path, format!("eos_token_id must be an id or a list of ids, not {given}")))
    }
}

/// The text of a file, if it exists.
fn read(path: &Path) -> Result<Option<String>, ChatError> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').into())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(problem(path, error)),
    }
}

fn problem(path: &Path, problem: impl ToString) -> ChatError {
    ChatError::File { path: path.into(), problem: problem.to_string() }
}
