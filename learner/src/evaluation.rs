//! Playing without training: `learner eval` and `--dry-run`.

use std::{path::Path, time::Instant};

use anyhow::bail;
use half::bf16;
use tokio_util::sync::CancellationToken;
use tracing::info;
use troupe_input::InputError;
use troupe_proto::Baseline;
use troupe_settings::RunFile;
use troupe_weights::Weights;

use crate::{
    held_out::Exposure,
    output::{self, Comparison, EvalDirectory, EvalRecord, Identity, Scores},
    report,
    services::Services,
    setup::{Options, Setup},
    trainee,
};

/// Episodes in a dry run.
const DRY_RUN_TASKS: u64 = 3;

/// Who plays in an evaluation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum PolicyKind {
    /// The base model, and the adapter if there is one
    Model,
    /// The environment's random policy
    Random,
    /// The environment's heuristic policy
    Heuristic,
}

/// Scores `policies`, or all that there are, on the same held-out tasks, and prints the table.
pub fn evaluate(
    run: &RunFile,
    options: &Options,
    adapter: Option<&Path>,
    policies: &[PolicyKind],
    out: Option<&Path>,
) -> anyhow::Result<()> {
    let with_model = policies.is_empty() || policies.contains(&PolicyKind::Model);
    if adapter.is_some() && !with_model {
        bail!(InputError::new("--adapter has no effect without --policy model"));
    }
    let (mut setup, listener) = Setup::new(run, options, with_model, adapter)?;
    // Nothing trains, so the actors have every core.
    setup.settings.train.max_staleness = Some(0);
    require_held_out(run, &setup)?;
    let earlier = adapter.and_then(|adapter| Identity::stored_in(&adapter.join("..")));
    setup.settle_context(run, earlier.as_ref())?;
    let mut exposure = Exposure::default();
    let init = setup.settings.lora.init.as_deref().map(Path::new);
    adapter.into_iter().chain(init).for_each(|adapter| exposure.inherit(adapter));
    let start = setup.base().and_then(|base| Some((base.start.layout.clone(), base.start.values.clone()?)));
    let (base, trained) = trainee::stored_weights(&mut setup, adapter)?;
    // One engine plays them all, so the start must have the adapter's shape.
    let start = start.filter(|(layout, _)| setup.base().is_some_and(|base| base.start.layout == *layout));
    let mut entrants = Vec::new();
    if with_model {
        entrants.push(("base", Baseline::Unspecified, base));
        entrants.extend(
            start.map(|(_, values)| ("start", Baseline::Unspecified, values.into_iter().map(bf16::from_f32).collect())),
        );
        entrants.extend(trained.map(|weights| ("adapter", Baseline::Unspecified, weights)));
    }
    for (kind, baseline) in [(PolicyKind::Random, Baseline::Random), (PolicyKind::Heuristic, Baseline::Heuristic)] {
        if policies.contains(&kind) || (policies.is_empty() && setup.description.baselines().any(|own| own == baseline))
        {
            require_baseline(run, &setup, baseline)?;
            entrants.push((baseline.label(), baseline, Vec::new()));
        }
    }
    let mut directory = out.map(EvalDirectory::create).transpose()?;

    let scores = Services::during(&setup, listener, |services| {
        let score = |(name, baseline, weights)| {
            info!("evaluating {name}");
            let began = Instant::now();
            services.fleet.publish(0, Weights::new(weights));
            let round = services.evaluate(baseline)?;
            exposure.observe(&round);
            let scores = Scores::new(name, &round, &setup.settings);
            if let Some(directory) = &mut directory {
                directory.log(
                    &EvalRecord::new(&round, &scores, &exposure.sort(), &setup.settings, began.elapsed()),
                    &round,
                    &setup.settings,
                )?;
            }
            Ok(scores)
        };
        entrants.into_iter().map(score).collect::<anyhow::Result<Vec<_>>>()
    })?;
    let comparison = Comparison::new(&scores, &exposure.sort());
    output::print(&comparison);
    out.map_or(Ok(()), |out| comparison.write(out).map(|()| report::leave(out, &CancellationToken::new())))
}

/// Plays a few tasks with the random policy, through an actor and the environment, and prints them.
pub fn dry_run(run: &RunFile) -> anyhow::Result<()> {
    let (mut setup, listener) = Setup::new(run, &Options::default(), false, None)?;
    require_baseline(run, &setup, Baseline::Random)?;
    setup.settings.eval.tasks = DRY_RUN_TASKS;
    let round = Services::during(&setup, listener, |services| {
        services.fleet.publish(0, Weights::new([]));
        services.evaluate(Baseline::Random)
    })?;
    output::print(output::readable(&round, &setup.settings));
    if round.failed() > 0 {
        bail!("{} of the {} episodes could not be played", round.failed(), round.groups.len());
    }
    Ok(())
}

fn require_held_out(run: &RunFile, setup: &Setup) -> Result<(), InputError> {
    let has_any = setup.curriculum.scenarios().iter().any(|scenario| scenario.eval_tasks > 0);
    if has_any { Ok(()) } else { Err(run.error("env.name", "the environment has no held-out tasks to play")) }
}

fn require_baseline(run: &RunFile, setup: &Setup, baseline: Baseline) -> Result<(), InputError> {
    let problem = format!("`{}` has no {} policy", setup.description.name, baseline.label());
    if setup.description.baselines().any(|own| own == baseline) { Ok(()) } else { Err(run.error("env.name", problem)) }
}
