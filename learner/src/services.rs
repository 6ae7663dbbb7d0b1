//! The learner's server and its local actors, from their start to a clean end.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, anyhow, bail};
use tokio::{net::TcpListener, task::JoinSet, time};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use troupe_actor::{Access, Sampler};
use troupe_engine::{CpuOptions, Isa};
use troupe_episode::seed;
use troupe_input::InputError;
use troupe_proto::Baseline;
use troupe_service::{Credentials, Door, exit::Resumable, net, process};
use troupe_settings::CPU_EPISODES;

use crate::{
    fleet::{self, Fate, Fleet, Ledger, Played, Round, RoundId, Rules},
    grpo::reward,
    metrics::Metrics,
    output::{Setback, watch_evaluation},
    setup::{LOOPBACK, Setup},
};

/// How often a learner with no actor says so.
const REMIND_EVERY: Duration = Duration::from_secs(30);

pub(crate) struct Services<'a> {
    setup: &'a Setup,
    pub fleet: Arc<Fleet>,
    pub metrics: Arc<Metrics>,
    /// None of them ends while the run is well.
    tasks: JoinSet<anyhow::Result<()>>,
    interrupted: CancellationToken,
}

impl<'a> Services<'a> {
    /// Serves on `listener` while `work` runs, and then tells every peer how it ended.
    /// If another learner is to take the run up, they are left to wait for it.
    pub fn during<T>(
        setup: &'a Setup,
        listener: TcpListener,
        work: impl FnOnce(&mut Self) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let closing = CancellationToken::new();
        let mut services = Self::start(setup, listener, &closing)?;
        let outcome = work(&mut services);
        match &outcome {
            Err(error) if error.is::<Resumable>() || error.is::<Setback>() => {}
            outcome => services.fleet.end(outcome.as_ref().err().map(|error| format!("{error:#}"))),
        }
        let ended = Instant::now();
        if setup.serves_remote {
            // Whoever is still dialling must get one call through, or it would wait for ever.
            std::thread::sleep((2 * net::LONGEST_BACKOFF).saturating_sub(services.fleet.undisturbed_for()));
        }
        closing.cancel();
        services.fleet.close();
        setup.runtime.block_on(services.tasks.join_all());
        if let Some(exposition) = setup.exposition.as_ref().filter(|_| services.fleet.has_ended()) {
            setup.runtime.block_on(services.interrupted.run_until_cancelled(exposition.close_after_scrape(ended)));
        }
        outcome
    }

    /// Waits until every slot of a round is filled.
    pub fn wait_for(&mut self, id: RoundId) -> anyhow::Result<Round> {
        let round = self.take(id)?;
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

    fn take(&mut self, id: RoundId) -> anyhow::Result<Round> {
        self.setup.runtime.block_on(async {
            let began = Instant::now();
            loop {
                tokio::select! {
                    biased;
                    () = self.interrupted.cancelled() => bail!(Resumable(format!("interrupted in {id}; the same command takes it up again"))),
                    Some(ended) = self.tasks.join_next() => {
                        return Err(ended.context("a service crashed")?.err().unwrap_or_else(|| anyhow!("a service stopped")));
                    }
                    round = self.fleet.take(id) => return round,
                    () = time::sleep(REMIND_EVERY) => if self.fleet.actors() == 0 {
                        let seconds = began.elapsed().as_secs();
                        warn!("{id} has waited {seconds} s for an actor; start one with `actor --learner URL`");
                    },
                }
            }
        })
    }

    /// Plays the held-out tasks with `baseline`, or with the newest version if that is unspecified.
    pub fn evaluate(&mut self, baseline: Baseline) -> anyhow::Result<Round> {
        let id = self.fleet.open_evaluation(baseline);
        let _meter = watch_evaluation(&self.fleet, id);
        let round = self.wait_for(id)?;
        match round.groups.last() {
            Some(Played { fate: Fate::Failed(reason), .. }) if round.failed() == round.groups.len() => {
                bail!("no held-out task could be played; the last: {reason}")
            }
            _ => Ok(round),
        }
    }

    fn start(setup: &'a Setup, listener: TcpListener, closing: &CancellationToken) -> anyhow::Result<Self> {
        let _entered = setup.runtime.enter();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let incarnation = seed::derive("incarnation", &[now.as_nanos() as u64, std::process::id().into()]);
        let run = setup.describe_run(incarnation);
        let rules = Rules::new(&setup.settings, &setup.curriculum.scenarios(), setup.vocab(), &run);
        let fleet = Fleet::new(Ledger::new(rules));
        let files = setup.base().iter().flat_map(|base| base.int8.iter().chain([&base.tokenizer])).cloned().collect();
        let mut routes = fleet::routes(Arc::clone(&fleet), run, files, &setup.settings.fleet);
        let mut names = fleet::SERVICE_NAMES.to_vec();
        if let Some(hosted) = &setup.hosted {
            routes = routes.add_service(troupe_env_server::service(Arc::clone(hosted)));
            names.push(troupe_env_server::SERVICE_NAME);
        }
        let (interrupted, mut tasks) = (process::shutdown_on_signal()?, JoinSet::new());
        let mut serve = |door: Door, listener| {
            let (routes, names, shutdown) = (routes.clone(), names.clone(), closing.clone());
            tasks.spawn(async move { door.serve(listener, routes, &names, shutdown).await });
        };
        // Local actors have a door of their own, so the learner's certificate need not name loopback.
        let private = if setup.serves_remote {
            info!("listening on {}", setup.door.url(&listener)?);
            serve(setup.door.clone(), listener);
            setup.runtime.block_on(net::listen(LOOPBACK, false))?
        } else {
            listener
        };
        let access = Access { learner: Credentials::private()?, environments: setup.credentials.clone() };
        let local = net::endpoint(&net::local_url(&private)?)?;
        if setup.local_actors > 0 {
            serve(Door::new(&access.learner)?, private);
        }

        let (timed, shutdown) = (Arc::clone(&fleet), closing.clone());
        tasks.spawn(async move {
            shutdown.run_until_cancelled(timed.keep_time()).await;
            Ok(())
        });
        let (limits, sampler) = (&setup.settings.actor, setup.sampler()?);
        for index in 0..setup.local_actors {
            let actor = troupe_actor::Options {
                name: format!("local-{index}"),
                learner: local.clone(),
                environments: Vec::new(),
                episodes: limits.episodes.or(matches!(sampler, Sampler::Cpu).then_some(CPU_EPISODES)),
                cpu: CpuOptions { threads: setup.threads().1, kv_cache_bytes: setup.kv_cache(), isa: Isa::best() },
            };
            let (sampler, access, shutdown) = (sampler.clone(), access.clone(), closing.clone());
            tasks.spawn(async move {
                troupe_actor::run_with_access(actor, sampler, access, shutdown).await.context("the local actor failed")
            });
        }
        Ok(Self { setup, metrics: Metrics::expose(&fleet), fleet, tasks, interrupted })
    }
}
