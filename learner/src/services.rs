//! The learner's server and its local actors, from their start to a clean end.

use std::{
    fmt::Display,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, anyhow, bail};
use tokio::{net::TcpListener, task::JoinSet, time};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use troupe_actor::{Access, Local, Sampler};
use troupe_engine::{CpuOptions, Isa};
use troupe_input::InputError;
use troupe_proto::Baseline;
use troupe_service::{Credentials, Door, exit::Resumable, net, process};
use troupe_settings::CPU_EPISODES;

use troupe_compute::machine;
use troupe_episode::{Fate, Played, Round, RoundId, reward};
use troupe_fleet::Fleet;
use troupe_run::Setback;
use troupe_trainee::Trainee;
use troupe_weights::Weights;

use crate::{display::watch_evaluation, environment::Place, metrics::Metrics, rules, scoring, setup::Setup, trainee};

/// How often a learner with no actor says so.
const REMIND_EVERY: Duration = Duration::from_secs(30);

pub(crate) struct Services<'a> {
    setup: &'a Setup,
    pub fleet: Arc<Fleet>,
    pub metrics: Arc<Metrics>,
    /// One for each device that samples from the learner's own weights.
    samplers: Vec<Local>,
    /// None of them ends while the run is well.
    tasks: JoinSet<anyhow::Result<()>>,
    interrupted: CancellationToken,
}

impl<'a> Services<'a> {
    /// Serves on `listener` while `work` runs, and then tells every peer how it ended.
    /// If another learner is to take the run up, they are left to wait for it. A signal cancels `interrupted`.
    pub fn during<T>(
        setup: &'a Setup,
        listener: TcpListener,
        interrupted: &CancellationToken,
        work: impl FnOnce(&mut Self) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let closing = CancellationToken::new();
        let mut services = Self::start(setup, listener, &closing, interrupted.clone())?;
        let outcome = work(&mut services);
        match &outcome {
            Err(error) if error.is::<Resumable>() || error.is::<Setback>() => {}
            outcome => services.fleet.end(outcome.as_ref().err().map(|error| format!("{error:#}"))),
        }
        let ended = Instant::now();
        if setup.host.serves_remote {
            // Whoever is still dialling must get one call through, or it would wait for ever.
            std::thread::sleep((2 * net::LONGEST_BACKOFF).saturating_sub(services.fleet.undisturbed_for()));
        }
        closing.cancel();
        services.fleet.close();
        setup.host.runtime.block_on(services.tasks.join_all());
        if let Some(exposition) = setup.host.exposition.as_ref().filter(|_| services.fleet.has_ended()) {
            setup.host.runtime.block_on(services.interrupted.run_until_cancelled(exposition.close_after_scrape(ended)));
        }
        outcome
    }

    /// Makes the weights of `trainee` the newest version. The learner's own samplers have them at once.
    pub fn publish(&self, version: u64, trainee: &dyn Trainee) -> anyhow::Result<()> {
        let weights = Weights::new(trainee.weights());
        for (index, sampler) in self.samplers.iter().enumerate() {
            let runtime = &self.setup.host.runtime;
            trainee.lend(index, &mut |address| Ok(runtime.block_on(sampler.hand_over(weights.clone(), address))?))?;
        }
        self.fleet.publish(version, weights);
        Ok(())
    }

    /// How long each of those samplers has worked.
    pub fn sampled(&self) -> Vec<Duration> {
        self.samplers.iter().map(|sampler| sampler.engine.busy()).collect()
    }

    /// Waits until every slot of a round is filled.
    pub fn wait_for(&mut self, id: RoundId) -> anyhow::Result<Round> {
        let fleet = Arc::clone(&self.fleet);
        let remind = async {
            let began = Instant::now();
            loop {
                time::sleep(REMIND_EVERY).await;
                if fleet.actors() == 0 {
                    let seconds = began.elapsed().as_secs();
                    warn!("{id} has waited {seconds} s for an actor; start one with `actor --learner URL`");
                }
            }
        };
        let round = self.beside(&id, async {
            tokio::select! {
                round = fleet.take(id) => round,
                never = remind => never,
            }
        })?;
        for group in &round.groups {
            let outsized = |episode| reward::outsized(episode, &self.setup.settings.env.reward_weights);
            if let Some((name, reward)) = group.episodes.iter().find_map(outsized) {
                bail!(InputError(format!(
                    "the reward `{name}` was {reward:e} on task {} of `{}`, which with its weight is too large to \
                     compute with. If it stands for an infinity, give a number of the others' size in its place",
                    group.task.seed, group.task.scenario
                )));
            }
        }
        Ok(round)
    }

    /// Does the `work` of some `part` of the run, unless a signal comes or a service ends.
    pub fn beside<T>(
        &mut self,
        part: &dyn Display,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        self.setup.host.runtime.block_on(async {
            tokio::select! {
                biased;
                () = self.interrupted.cancelled() => Err(interrupted(part)),
                Some(ended) = self.tasks.join_next() => {
                    Err(ended.context("a service crashed")?.err().unwrap_or_else(|| anyhow!("a service stopped")))
                }
                done = work => done,
            }
        })
    }

    /// Fails if a signal has come during this `part` of the run.
    pub fn proceed(&self, part: &dyn Display) -> anyhow::Result<()> {
        if self.interrupted.is_cancelled() { Err(interrupted(part)) } else { Ok(()) }
    }

    /// Plays the held-out tasks with `baseline`, or with the newest version if that is unspecified.
    pub fn evaluate(&mut self, baseline: Baseline) -> anyhow::Result<Round> {
        self.play_held_out(self.fleet.open_evaluation(baseline, false))
    }

    /// Likewise the newest version with no reply forms, unless the environment cannot do without them.
    pub fn evaluate_unconstrained(&mut self) -> anyhow::Result<Option<Round>> {
        info!("evaluating without reply forms");
        match self.play_held_out(self.fleet.open_evaluation(Baseline::Unspecified, true)) {
            Err(error) if !error.is::<Resumable>() => {
                warn!("there is no score without reply forms: {error:#}");
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    fn play_held_out(&mut self, id: RoundId) -> anyhow::Result<Round> {
        let _meter = watch_evaluation(&self.fleet, id);
        let round = self.wait_for(id)?;
        match round.groups.last() {
            Some(Played { fate: Fate::Failed(reason), .. }) if round.failed() == round.groups.len() => {
                bail!("no held-out task could be played; the last: {reason}")
            }
            _ => Ok(round),
        }
    }

    fn start(
        setup: &'a Setup,
        listener: TcpListener,
        closing: &CancellationToken,
        interrupted: CancellationToken,
    ) -> anyhow::Result<Self> {
        let _entered = setup.host.runtime.enter();
        let Setup { settings, subject, env, curriculum, .. } = setup;
        let fleet = Fleet::new(rules::new(settings, subject, env, curriculum.scenarios()));
        let files = subject.base().into_iter().flat_map(|base| base.int8.iter().chain([&base.tokenizer]));
        let mut routes = fleet.routes(files.map(|file| (file.hash.clone(), file.path.clone())).collect());
        let mut names = troupe_fleet::SERVICE_NAMES.to_vec();
        if let Place::Hosted(hosted) = &env.place {
            routes = routes.add_service(troupe_environment::service(Arc::clone(hosted)));
            names.push(troupe_environment::SERVICE_NAME);
        } else if let Some(server) = env.child().map(|child| child.dial()).transpose()?.and_then(|mut it| it.pop()) {
            routes = routes.add_service(troupe_environment::relay(server));
            names.push(troupe_environment::SERVICE_NAME);
        }
        process::cancel_on_signal(interrupted.clone())?;
        let mut tasks = JoinSet::new();
        let mut serve = |door: Door, listener| {
            let (routes, names, shutdown) = (routes.clone(), names.clone(), closing.clone());
            tasks.spawn(async move { door.serve(listener, routes, &names, shutdown).await });
        };
        // Local actors have a door of their own, so the learner's certificate need not name loopback.
        let private = if setup.host.serves_remote {
            info!("listening on {}", setup.host.door.url(&listener)?);
            serve(setup.host.door.clone(), listener);
            setup.host.runtime.block_on(Door::default().listen(net::LOOPBACK, false))?
        } else {
            listener
        };
        let access = Access { learner: Credentials::private()?, environments: setup.host.credentials.clone() };
        let local = net::endpoint(&Door::default().url(&private)?)?;
        if setup.host.local_actors > 0 {
            serve(Door::new(&access.learner)?, private);
        }

        let timed = Arc::clone(&fleet);
        tasks.spawn(until(closing.clone(), async move {
            timed.keep_time().await;
            Ok(())
        }));
        tasks.spawn(until(closing.clone(), scoring::run(Arc::clone(&fleet), Arc::clone(&env.scorers))));
        if let Some(child) = env.child().cloned() {
            tasks.spawn(until(closing.clone(), async move { Err(child.failure().await.into()) }));
        }
        let (limits, samplers) = (&settings.actor, subject.samplers(settings.threads.unwrap_or(1))?);
        let mut in_turn = samplers.iter().zip(subject.sampling()).cycle();
        for index in 0..setup.host.local_actors {
            let own = in_turn.next();
            let sampler = own.map_or(Sampler::Cpu, |(local, _)| Sampler::Local(local.clone()));
            let watched = own.map(|(local, hardware)| (local.engine.clone(), trainee::failed(hardware)));
            let actor = troupe_actor::Options {
                name: format!("local-{index}"),
                learner: local.clone(),
                environments: Vec::new(),
                episodes: limits.episodes.or(matches!(sampler, Sampler::Cpu).then_some(CPU_EPISODES)),
                cpu: CpuOptions {
                    threads: machine::split_threads(settings, setup.host.local_actors).1,
                    kv_cache_bytes: subject.kv_cache(),
                    isa: Isa::best(),
                },
            };
            let (access, shutdown) = (access.clone(), closing.clone());
            tasks.spawn(async move {
                let outcome = troupe_actor::run(actor, sampler, access, shutdown).await;
                match watched.filter(|(engine, _)| engine.has_stopped()) {
                    Some((_, failed)) => outcome.context(failed),
                    None => outcome.context("the local actor failed"),
                }
            });
        }
        Ok(Self { setup, metrics: Metrics::expose(&fleet), fleet, samplers, tasks, interrupted })
    }
}

fn interrupted(part: &dyn Display) -> anyhow::Error {
    Resumable(format!("interrupted in {part}; the same command takes it up again")).into()
}

async fn until(closing: CancellationToken, work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    closing.run_until_cancelled(work).await.unwrap_or(Ok(()))
}
