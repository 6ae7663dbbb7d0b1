//! A conversation in the terminal.

use std::{
    io::{self, IsTerminal, Write},
    pin::pin,
};

use serde_json::json;
use tokio::sync::watch;
use tracing::warn;
use troupe_api::{Answer, Api, Ending, Error, Host, Part, Request};

use crate::{host::Models, load, source::Source};

/// Whom to talk to.
#[derive(clap::Args, Debug)]
pub struct Args {
    /// A run directory, or an adapter
    #[arg(value_name = "DIR")]
    source: String,
    /// The system prompt, such as the one that it was trained under
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Talk to the base model instead
    #[arg(long)]
    base: bool,
    /// Override a setting, such as device=cpu or eval.temperature=0.7; may be repeated
    #[arg(long = "set", value_name = "KEY=VALUE")]
    overrides: Vec<String>,
}

/// Answers each line of standard input, until that ends.
pub fn run(args: &Args) -> anyhow::Result<()> {
    let runtime = troupe_service::process::light_runtime()?;
    let models = load::models(&[Source::new(&args.source, &args.overrides)?], &runtime)?;
    let name = models.models().swap_remove(args.base.into());
    let opening = Vec::from_iter(args.system.iter().map(|text| json!({"role": "system", "content": text})));
    let (mut messages, is_person) = (opening.clone(), io::stdin().is_terminal());
    if is_person {
        eprintln!("This is {name}. /new starts again, and /quit or Ctrl-D ends.");
    }
    let prompt = || is_person.then(|| eprint!("\n> "));
    for line in std::iter::repeat_with(prompt).map_while(|_| io::stdin().lines().next()) {
        match line?.trim() {
            "" => {}
            "/quit" | "/exit" => break,
            "/new" => messages.clone_from(&opening),
            said => {
                messages.push(json!({"role": "user", "content": said}));
                let body = json!({"model": name, "messages": messages}).to_string();
                let replying = async { reply(&models, &Api::Chat.read(body.as_bytes(), models.items())?).await };
                match runtime.block_on(replying) {
                    Ok(message) => messages.push(message),
                    Err(Error { message, .. }) => {
                        warn!("{message}; /new starts again");
                        messages.pop();
                    }
                }
            }
        }
    }
    Ok(())
}

/// Prints the reply as it comes, with any thought on standard error, and gives it as a message.
async fn reply(models: &Models, request: &Request) -> Result<serde_json::Value, Error> {
    let (progress, mut watched) = watch::channel(Answer::default());
    let mut answering = pin!(models.answer(request.ask.clone(), 0, Some(progress)));
    let (mut thought, mut text) = (String::new(), String::new());
    let mut show = |answer: &Answer| {
        for part in &answer.parts {
            let (shown, whole, out): (_, _, &mut dyn Write) = match part {
                Part::Thought(whole) => (&mut thought, whole, &mut io::stderr()),
                Part::Text(whole) => {
                    (text.is_empty() && !thought.is_empty()).then(|| eprint!("\n\n"));
                    (&mut text, whole, &mut io::stdout())
                }
                Part::Call { .. } => continue,
            };
            // A closed pipe is no reason to panic.
            _ = write!(out, "{}", whole.strip_prefix(&*shown).unwrap_or(whole)).and_then(|()| out.flush());
            shown.clone_from(whole);
        }
    };
    let answer = loop {
        tokio::select! {
            answer = &mut answering => break answer?,
            Ok(()) = watched.changed() => show(&watched.borrow_and_update()),
        }
    };
    show(&answer);
    _ = writeln!(io::stdout());
    if answer.ending == Ending::Length {
        warn!("the reply was cut off; --set eval.max_new_tokens=N allows a longer one");
    }
    Ok(request.whole(&[answer])["choices"][0]["message"].take())
}
