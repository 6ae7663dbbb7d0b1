//! What the three command lines have in common: `--log-format`, and `completions`.

use std::{
    env,
    ffi::OsString,
    io::{self, Write},
    process,
};

use clap::{Arg, Command, Parser, value_parser};
use clap_complete::Shell;

use crate::{exit, terminal};

const LOG_FORMAT: &str = "log-format";
const COMPLETIONS: &str = "completions";

/// Parses the process's arguments, and sets the log format. Help, completions and a wrong argument end the process.
pub fn parse<Args: Parser>() -> Args {
    let mut command = extend(Args::command());
    let mut words: Vec<OsString> = env::args_os().collect();
    // Read ahead of clap, so that its own complaints come in this format too.
    terminal::IS_JSON.get_or_init(|| asks_for_json(&words));
    put_subcommand_first(&command, &mut words);
    let matches = command.try_get_matches_from_mut(words).unwrap_or_else(|error| refuse(&error));
    if let Some(&shell) = matches.subcommand_matches(COMPLETIONS).and_then(|matches| matches.get_one::<Shell>("shell"))
    {
        drop(io::stdout().write_all(completions(extend(Args::command()), shell).as_bytes()));
        process::exit(0);
    }
    Args::from_arg_matches(&matches).unwrap_or_else(|error| refuse(&error.format(&mut command)))
}

/// The end of a help page: each command under a comment on what it does.
pub fn examples(examples: &[(&str, &str)]) -> String {
    let each: Vec<_> = examples.iter().map(|(purpose, command)| format!("  # {purpose}\n  {command}")).collect();
    format!("Examples:\n{}", each.join("\n\n"))
}

fn extend(command: Command) -> Command {
    let name = command.get_name();
    let install = |shell: &str, path: &str| format!("{name} completions {shell} > {path}");
    let completions = Command::new(COMPLETIONS)
        .about("Print a script that completes this program's flags in a shell")
        .arg(Arg::new("shell").value_name("SHELL").required(true).value_parser(value_parser!(Shell)).help("The shell"))
        .after_help(examples(&[
            ("Bash", &install("bash", &format!("~/.local/share/bash-completion/completions/{name}"))),
            ("Zsh, with ~/.zfunc in its fpath", &install("zsh", &format!("~/.zfunc/_{name}"))),
            ("Fish", &install("fish", &format!("~/.config/fish/completions/{name}.fish"))),
        ]));
    let log_format = Arg::new(LOG_FORMAT)
        .long(LOG_FORMAT)
        .global(true)
        .value_name("FORMAT")
        .value_parser(["text", "json"])
        .default_value("text")
        .display_order(500)
        .help("With json, every line on standard error is one JSON object; RUST_LOG sets the level");
    command.arg(log_format).subcommand(completions).subcommand_negates_reqs(true).args_conflicts_with_subcommands(true)
}

fn completions(mut command: Command, shell: Shell) -> String {
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(shell, &mut command, &name, &mut script);
    let script = String::from_utf8_lossy(&script);
    match shell {
        // clap_complete 4.6 spells a hyphen in the program's name in two ways, and so finds none of its subcommands.
        Shell::Bash => script.replace(&name.replace('-', "__subcmd__"), &name.replace('-', "__")),
        _ => script.into(),
    }
}

fn asks_for_json(words: &[OsString]) -> bool {
    words.iter().any(|word| word == "--log-format=json")
        || words.windows(2).any(|pair| pair[0] == "--log-format" && pair[1] == "json")
}

/// After any flag clap takes no subcommand, but `--log-format` belongs to them all.
fn put_subcommand_first(command: &Command, words: &mut [OsString]) {
    let place = match words.get(1).and_then(|word| word.to_str()) {
        Some("--log-format") => 3,
        Some(word) if word.starts_with("--log-format=") => 2,
        _ => return,
    };
    if words.get(place).is_some_and(|word| command.find_subcommand(word).is_some()) {
        words[1..=place].rotate_right(1);
    }
}

fn refuse(error: &clap::Error) -> ! {
    if !(terminal::is_json() && error.use_stderr()) {
        error.exit();
    }
    terminal::init_logging();
    let text = error.to_string();
    exit::announce("error", text.trim().trim_start_matches("error: "), 2);
    process::exit(2)
}
