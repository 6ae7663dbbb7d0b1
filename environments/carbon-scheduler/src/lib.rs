//! The `carbon-scheduler` environment: book compute jobs into the regions and hours with the cleanest electricity.
//!
//! It must not know of tokens, of libtorch, or of other environments.

mod board;
mod episode;
mod options;
mod plan;
mod policy;
#[cfg(test)]
mod tests;
mod world;

use std::sync::Arc;

use troupe_environment::{Environment, Fingerprint, Kind, Rng, Starter, env_options, forfeit, tasks};
use troupe_input::InputError;
use troupe_proto::Observation;
use troupe_settings::RunFile;

use self::{
    episode::Shift,
    options::Options,
    world::{STAGES, World},
};

/// Its entry in the registry.
pub const KIND: Kind = Kind {
    name: NAME,
    build: |run| build(run).map(forfeit::on_cut_off),
    options: troupe_settings::schema::of::<Options>,
    starter: Starter::ready("Book jobs into the cleanest regions and hours", include_str!("../starter.toml")),
};

const NAME: &str = "carbon-scheduler";
/// Raise it with any change to the tasks, their text or their scoring. The example's lessons.py copies that text.
const REVISION: &str = "1";

const INSTRUCTIONS: &str = "Book each job where and when power is cleanest. A job must start by its deadline and \
    needs free GPUs for its whole run. Reply in JSON, naming every job: {\"JOB\":{\"region\":\"REGION\",\"start\":HOUR}}, \
    or {\"JOB\":\"defer\"} to decide an hour later.";

/// Checks the options. Tasks are generated, so there is nothing to load.
fn build(run: &RunFile) -> Result<Arc<dyn Environment>, InputError> {
    let mut options: Options = run.env_options()?;
    let stages = env_options::scenarios(run, &mut options.scenarios, &STAGES, |stage| stage.name)?;
    if options.max_turns == 0 {
        return Err(run.error("env.options.max_turns", "must be at least 1, not 0"));
    }
    let mut fingerprint = Fingerprint::default();
    fingerprint.add(NAME).add(REVISION).add(INSTRUCTIONS).add(&options.max_turns.to_string());
    fingerprint.add(&format!("{stages:?}"));
    let scenarios = stages.iter().map(|stage| tasks::generated(stage.name));
    let description = tasks::describe(NAME, scenarios, &episode::REWARDS, &fingerprint);
    Ok(tasks::environment(description, env_options::resolved(run, &options)?, stages, move |stage, task| {
        let shift = Shift::new(World::generate(stage, &mut Rng::for_task(task)), options.max_turns);
        let opening = shift.ask(Observation::say("system", INSTRUCTIONS), "");
        Ok((shift, opening))
    }))
}
