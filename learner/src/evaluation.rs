//! Playing without training: `learner eval` and `--dry-run`.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, bail};
use half::bf16;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use troupe_base::BaseModel;
use troupe_input::InputError;
use troupe_proto::Baseline;
use troupe_settings::RunFile;
use troupe_warm::{Conversation, Source};
use troupe_weights::Weights;

use troupe_insight::{
    comparison::{Comparison, Scores},
    held_out::Exposure,
    ranking::Ranking,
    report,
};
use troupe_run::{EvalDirectory, EvalRecord, transcript};
use troupe_service::terminal;

use crate::{
    host::Options,
    services::Services,
    setup::{Purpose, Setup},
    subject::Subject,
    trainee::{self, Stored},
};

/// The name of an adapter in the table. Several are numbered.
const ADAPTER: &str = "adapter";
/// Episodes in a dry run.
const DRY_RUN_TASKS: u64 = 3;

/// Who plays in an evaluation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum PolicyKind {
    /// The base model, and any adapters
    Model,
    /// The environment's random policy
    Random,
    /// The environment's heuristic policy
    Heuristic,
}

/// A policy that is to be scored.
struct Entrant {
    name: String,
    baseline: Baseline,
    /// A baseline has no values, and the shape of the policy before it.
    adapter: Stored,
}

/// Scores `policies`, or all that there are, on the same held-out tasks, and prints the table.
pub fn evaluate(
    run: &RunFile,
    options: &Options,
    adapters: &[PathBuf],
    policies: &[PolicyKind],
    out: Option<&Path>,
) -> anyhow::Result<()> {
    let with_model = policies.is_empty() || policies.contains(&PolicyKind::Model);
    if !adapters.is_empty() && !with_model {
        bail!(InputError::new("--adapter has no effect without --policy model"));
    }
    let purpose = if with_model { Purpose::Playing(adapters.first().map(PathBuf::as_path)) } else { Purpose::Nothing };
    let (mut setup, listener) = Setup::new(run, options, purpose)?;
    // Nothing trains, so the actors have every core.
    setup.settings.train.max_staleness = Some(0);
    require_held_out(run, &setup)?;
    let earlier = adapters.iter().filter_map(|adapter| setup.identity().stored_in(&adapter.join("..")));
    let earlier = earlier.min_by_key(|earlier| earlier.context().unwrap_or(u32::MAX));
    setup.settle_context(run, earlier.as_ref())?;
    let mut exposure = Exposure::default();
    let init = setup.settings.lora.init.as_deref().map(Path::new);
    adapters.iter().map(PathBuf::as_path).chain(init).for_each(|adapter| exposure.inherit(adapter));
    let entrants = entrants(run, &setup, adapters, policies)?;
    // An actor holds adapters of one shape, so each change of shape starts the actors again.
    let heats: Vec<_> = entrants.chunk_by(|a, b| a.adapter.layout == b.adapter.layout).collect();
    if heats.len() > 1 && setup.host.serves_remote {
        bail!(InputError::new(
            "--adapter: remote actors hold adapters of one rank, alpha and targets, and these differ; leave out --bind"
        ));
    }
    let mut directory = out.map(EvalDirectory::create).transpose()?;

    let (mut scores, mut listener, stop) = (Vec::new(), Some(listener), CancellationToken::new());
    let mut unconstrained = None;
    for heat in heats {
        setup.subject.reshape(heat[0].adapter.layout.clone());
        let listener = listener.take().map_or_else(|| setup.host.listen(options), Ok)?;
        Services::during(&setup, listener, &stop, |services| {
            for Entrant { name, baseline, adapter } in heat {
                info!("evaluating {name}");
                let began = Instant::now();
                services.fleet.publish(0, Weights::new(adapter.values.clone()));
                let round = services.evaluate(*baseline)?;
                exposure.observe(&round);
                let own = Scores::new(name, &round, &setup.settings);
                if let Some(directory) = &mut directory {
                    let counted = own.counted(&exposure.sort());
                    let record = EvalRecord::new(&round, name, counted, &setup.settings, began.elapsed());
                    directory.log(&record, &round, &setup.settings)?;
                }
                scores.push(own);
            }
            let subject = Comparison::subject_of(&scores);
            // The subject's heat is the last, unless several adapters are ranked.
            if adapters.len() < 2 && scores.len() == entrants.len() && scores[subject].had_forms {
                services.fleet.publish(0, Weights::new(entrants[subject].adapter.values.clone()));
                unconstrained = services.evaluate_unconstrained()?;
            }
            Ok(())
        })?;
    }
    let written = if adapters.len() > 1 {
        let (trained, others): (Vec<_>, Vec<_>) = scores.into_iter().partition(|it| it.policy.starts_with(ADAPTER));
        let trained: Vec<_> = adapters.iter().cloned().zip(trained).collect();
        let ranking = Ranking::of_adapters(&trained, &others, &exposure.sort());
        terminal::print(&ranking);
        out.map(|out| ranking.write(out))
    } else {
        let mut comparison = Comparison::new(&scores, &exposure.sort());
        if let Some(round) = &unconstrained {
            comparison.add_unconstrained(&scores, Scores::new("", round, &setup.settings), &exposure.sort());
        }
        terminal::print(&comparison);
        out.map(|out| comparison.write(out))
    };
    written.transpose()?;
    out.inspect(|out| report::leave(out, &CancellationToken::new()));
    Ok(())
}

/// In the order of the table.
fn entrants(
    run: &RunFile,
    setup: &Setup,
    adapters: &[PathBuf],
    policies: &[PolicyKind],
) -> anyhow::Result<Vec<Entrant>> {
    let (base, choices) = (setup.subject.base(), &setup.env.description.choices);
    let model = |name: &str, adapter| Entrant { name: name.into(), baseline: Baseline::Unspecified, adapter };
    let mut entrants = Vec::new();
    for (place, folder) in adapters.iter().enumerate() {
        let name = if adapters.len() > 1 { format!("{ADAPTER}-{}", place + 1) } else { ADAPTER.into() };
        entrants.push(model(&name, trainee::stored_weights(&setup.subject, choices, folder)?));
        let blame = |problem: &dyn Display| InputError(format!("--adapter {}: {problem}", folder.display()));
        if adapters[..place].iter().any(|earlier| earlier.canonicalize().ok() == folder.canonicalize().ok()) {
            bail!(blame(&"it is given twice"));
        }
        // The model was opened with the first, which checked that one.
        if let Some(base) = base.filter(|_| place > 0) {
            let own = BaseModel::open(run, Some(folder), false).with_context(|| folder.display().to_string())?;
            if own.hashes() != base.hashes() || own.chat.format().stop_ids != base.chat.format().stop_ids {
                let first = adapters[0].display();
                bail!(blame(&format!(
                    "its chat template or stop tokens are not those of {first}; evaluate them apart"
                )));
            }
        }
    }
    let own_shape = base.map(|base| base.start.layout.clone());
    // An adapter of another shape did not begin from the start.
    let start = base.and_then(|base| base.start.values.as_ref());
    if let Some(values) =
        start.filter(|_| entrants.is_empty() || entrants.iter().any(|it| it.adapter.layout == own_shape))
    {
        let values = values.iter().copied().map(bf16::from_f32).collect();
        entrants.insert(0, model("start", Stored { layout: own_shape.clone(), values }));
    }
    let shape_of = |entrant: Option<&Entrant>| entrant.map_or(own_shape.clone(), |it| it.adapter.layout.clone());
    if !matches!(setup.subject, Subject::Nobody) {
        let layout = shape_of(entrants.first());
        let values = vec![bf16::ZERO; layout.as_ref().map_or(choices.len(), |layout| layout.parameters)];
        entrants.insert(0, model("base", Stored { layout, values }));
    }
    for (kind, baseline) in [(PolicyKind::Random, Baseline::Random), (PolicyKind::Heuristic, Baseline::Heuristic)] {
        if policies.contains(&kind)
            || (policies.is_empty() && setup.env.description.baselines().any(|own| own == baseline))
        {
            require_baseline(run, setup, baseline)?;
            let adapter = Stored { layout: shape_of(entrants.last()), values: Vec::new() };
            entrants.push(Entrant { name: baseline.label().into(), baseline, adapter });
        }
    }
    Ok(entrants)
}

/// Plays a few tasks with the random policy, through an actor and the environment, and prints them.
pub fn dry_run(run: &RunFile) -> anyhow::Result<()> {
    let (mut setup, listener) = Setup::new(run, &Options::default(), Purpose::DryRun)?;
    if let Some(Source::Rows(conversations)) = &setup.source {
        let first = conversations.first().map(Conversation::to_row).unwrap_or_default();
        terminal::print(format!(
            "The warm start has {} conversations. The first is:\n{first:#}\n",
            conversations.len()
        ));
    }
    if setup.env.description.scenarios.is_empty() {
        return Ok(());
    }
    require_baseline(run, &setup, Baseline::Random)?;
    setup.settings.eval.tasks = DRY_RUN_TASKS;
    let round = Services::during(&setup, listener, &CancellationToken::new(), |services| {
        services.fleet.publish(0, Weights::new([]));
        services.evaluate(Baseline::Random)
    })?;
    terminal::print(transcript::readable(&round, &setup.settings));
    if round.failed() > 0 {
        bail!("{} of the {} episodes could not be played", round.failed(), round.groups.len());
    } else if round.episodes().all(|episode| episode.metrics.get("errors").is_some_and(|&count| count > 0.0)) {
        warn!("every episode had an error. If random replies cannot be to blame for it, a run will meet it too");
    }
    Ok(())
}

fn require_held_out(run: &RunFile, setup: &Setup) -> Result<(), InputError> {
    let has_any = setup.curriculum.scenarios().iter().any(|scenario| scenario.eval_tasks > 0);
    if has_any { Ok(()) } else { Err(run.error("env.name", "the environment has no held-out tasks to play")) }
}

fn require_baseline(run: &RunFile, setup: &Setup, baseline: Baseline) -> Result<(), InputError> {
    let problem = format!("`{}` has no {} policy", setup.env.description.name, baseline.label());
    if setup.env.description.baselines().any(|own| own == baseline) {
        Ok(())
    } else {
        Err(run.error("env.name", problem))
    }
}
