//! `learner init` and `learner schema`: a run file to start from, and what an editor needs to check it.

mod page;
mod starters;

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::bail;
use clap::builder::{PossibleValue, PossibleValuesParser};
use tracing::warn;
use troupe_env_server::run_file_schema;
use troupe_input::InputError;
use troupe_settings::schema;

use self::starters::STARTERS;
use crate::output;

/// Written beside the run file, so that an editor needs no network and the schema fits this build.
const SCHEMA_FILE: &str = "troupe.schema.json";

/// Which run file to write, and where.
#[derive(clap::Args, Debug)]
pub struct Args {
    /// What to train on
    #[arg(value_name = "ENV", value_parser = starter_names())]
    env: String,
    /// The file to write; one that exists is never replaced
    #[arg(long, value_name = "FILE", default_value = "run.toml")]
    out: PathBuf,
}

fn starter_names() -> PossibleValuesParser {
    PossibleValuesParser::new(STARTERS.iter().map(|starter| PossibleValue::new(starter.name).help(starter.purpose)))
}

/// Writes the run file and its schema, and says what to do next.
pub fn run(Args { env, out }: &Args) -> anyhow::Result<()> {
    let Some(starter) = STARTERS.iter().find(|starter| starter.name == env) else {
        bail!(InputError(format!("there is no environment `{env}`")));
    };
    let (schema_path, shown) = (out.with_file_name(SCHEMA_FILE), out.display());
    if out.is_dir() || out.as_os_str().as_encoded_bytes().ends_with(b"/") || *out == schema_path {
        bail!(InputError(format!("--out: name the run file itself, such as run.toml, and not {shown}")));
    }
    if !create(out, &page::write(starter, &run_file_schema()))? {
        bail!(InputError(format!("{shown} exists already, and was left as it is; name another file with --out")));
    }
    let text = schema_text();
    if !create(&schema_path, &text)? && fs::read_to_string(&schema_path).ok() != Some(text) {
        warn!("{0} is not this build's schema; `learner schema > {0}` replaces it", schema_path.display());
    }

    let config = quoted(&shown.to_string());
    let mut lines = vec![format!("Wrote {shown}.")];
    lines.extend(starter.first.map(|first| format!("\nFirst, {first}")));
    lines.push(format!("\n  learner --config {config} --dry-run   # see a few episodes, with no model"));
    lines.push(format!("  env-server check --config {config}    # audit the rewards"));
    lines.push(format!("  learner --config {config}             # train"));
    output::print(lines.join("\n"));
    Ok(())
}

/// Prints the schema of run files.
pub fn print_schema() -> anyhow::Result<()> {
    match io::stdout().write_all(schema_text().as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => bail!("cannot write the schema: {error}"),
        _ => Ok(()),
    }
}

fn schema_text() -> String {
    schema::for_editors(run_file_schema()) + "\n"
}

/// Writes a new file, or gives `false` if there is one.
fn create(path: &Path, text: &str) -> Result<bool, InputError> {
    let blame = |error| InputError(format!("cannot write {}: {error}", path.display()));
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(blame)?;
    let mut file = match File::create_new(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => return Ok(false),
        file => file.map_err(blame)?,
    };
    // Half a file would stand in the way of a second try.
    file.write_all(text.as_bytes()).inspect_err(|_| drop(fs::remove_file(path))).map_err(blame)?;
    Ok(true)
}

/// `word` as a shell needs it.
fn quoted(word: &str) -> String {
    let is_plain = word.chars().all(|c| c.is_alphanumeric() || "._-/".contains(c));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}
