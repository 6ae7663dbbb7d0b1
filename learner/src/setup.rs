//! From a run file to the parts that training and evaluation both wire together, with all input checked.

use std::path::Path;

use anyhow::bail;
use tokio::net::TcpListener;
use troupe_base::{BaseModel, Teacher};
use troupe_compute::{
    Guest, Node,
    machine::{self, Places},
};
use troupe_input::InputError;
use troupe_proto::Description;
use troupe_run::Identity;
use troupe_settings::{CPU_EPISODES, CPU_MICRO_BATCH_TOKENS, ModelKind, RunFile, Settings};
use troupe_warm::Source;

use crate::{
    curriculum::Curriculum,
    environment::Env,
    host::{Host, Options},
    subject::Subject,
};

/// Only a command's own code sees it whole. No part knows of it.
pub(crate) struct Setup {
    /// With nothing left to choose, and no path that depends on where the run file is.
    pub settings: Settings,
    pub env: Env,
    pub curriculum: Curriculum,
    pub subject: Subject,
    pub host: Host,
    /// That of the warm start, if it is to train.
    pub source: Option<Source>,
    /// The hashes of that and of the teacher.
    given: [Option<String>; 2],
}

/// What a command does with the model.
#[derive(Clone, Copy)]
pub(crate) enum Purpose<'a> {
    Training,
    /// With an adapter, if one is to play.
    Playing(Option<&'a Path>),
    /// Only the environment's own policies play.
    Nothing,
    /// Likewise, but all that training would read without the model is checked.
    DryRun,
}

impl Setup {
    /// Checks the cheap things first.
    pub fn new(run: &RunFile, options: &Options, purpose: Purpose) -> anyhow::Result<(Self, TcpListener)> {
        let trains = matches!(purpose, Purpose::Training);
        let (with_model, with_source) =
            (trains || matches!(purpose, Purpose::Playing(_)), trains || matches!(purpose, Purpose::DryRun));
        let Settings { train, eval, env, warm_start, .. } = &run.settings;
        let is_plain =
            with_source && train.steps == 0 && warm_start.data.is_some() && env.name.is_empty() && env.is_built_in();
        let mut host = Host::new(options, &run.settings)?;
        if is_plain || trains && train.steps == 0 && eval.every == 0 {
            host.local_actors = 0;
        }
        let places = if with_model { Places::choose(run)? } else { Places::cpu() };
        let guest = Guest::of(&run.settings, places.on_gpu(), host.local_actors);
        let env = if is_plain { Env::none() } else { host.runtime.block_on(Env::find(run, &host.credentials))? };
        let curriculum = Curriculum::new(run, &env.description)?;
        let listener = host.listen(options)?;
        let mut settings = guest.with_staleness(run.settings.clone(), host.serves_remote || places.are_apart());
        if is_plain {
            settings.eval.every = 0;
        }
        let trained_on = Description { scenarios: curriculum.scenarios(), ..env.description.clone() };
        let source = with_source.then(|| Source::open(run, &trained_on, &mut settings.warm_start)).transpose()?;
        let ((source, source_hash), mut teacher_hash) = (source.flatten().unzip(), None);
        let subject = match run.settings.model.kind {
            ModelKind::Tabular if env.description.choices.is_empty() => {
                let name = &env.description.name;
                bail!(run.error("model.kind", format!("`{name}` has no fixed list of replies to choose from")));
            }
            _ if !with_model => Subject::Nobody,
            ModelKind::Tabular => Subject::Tabular,
            ModelKind::Language => {
                let adapter = if let Purpose::Playing(adapter) = purpose { adapter } else { None };
                let has_others = host.serves_remote || host.local_actors > 0 && !guest.shares_weights();
                let base = BaseModel::open(run, adapter, has_others)?;
                let teacher = trains.then(|| Teacher::open(run, &base, &mut settings)).transpose()?.flatten();
                teacher_hash = teacher.as_ref().map(|teacher| teacher.hash.clone());
                let node = Node::new(&base, teacher, &settings, &places, guest);
                settings.model.precision = node.precision();
                host.local_actors = host.local_actors.max(node.sampling().count());
                base.resolve(run, &mut settings);
                Subject::Language(Box::new(base), node)
            }
        };

        settings.device = places.setting();
        // What a GPU holds is left open, since it depends on what else is on that GPU when the run starts.
        if !places.on_gpu() {
            settings.train.micro_batch_tokens.get_or_insert(CPU_MICRO_BATCH_TOKENS);
            settings.actor.episodes.get_or_insert(CPU_EPISODES);
        }
        settings.threads.get_or_insert_with(troupe_service::process::cores);
        // A greedy tabular policy would repeat one reply for ever.
        let tabular = settings.model.kind == ModelKind::Tabular;
        settings.eval.temperature.get_or_insert(if tabular { settings.sampling.temperature } else { 0.0 });
        env.resolve(run, &mut settings);
        tch::set_num_threads(machine::split_threads(&settings, host.local_actors).0 as i32);
        Ok((Self { settings, env, curriculum, subject, host, source, given: [source_hash, teacher_hash] }, listener))
    }

    /// What tells this run from others.
    pub fn identity(&self) -> Identity {
        self.identity_under(&self.settings)
    }

    /// What would, if it had these `settings`.
    pub fn identity_under(&self, settings: &Settings) -> Identity {
        let identity = Identity::new(settings, &self.env.description.fingerprint, self.env.description.opaque);
        let (Some(base), [source, teacher]) = (self.subject.base(), self.given.clone()) else { return identity };
        identity.on_model(base.hashes(), base.limit(), [base.start.hash(), source, teacher])
    }

    /// Fixes the context limit, which is that of the `earlier` run if this goes on from one, and tries the prompts in it.
    pub fn settle_context(&mut self, run: &RunFile, earlier: Option<&Identity>) -> Result<(), InputError> {
        let context = self.subject.settle_context(run, earlier.and_then(Identity::context), &self.host)?;
        let Some((context, base)) = context.zip(self.subject.base()) else { return Ok(()) };
        self.settings.sampling.max_context = Some(context);
        if self.settings.device.is_cpu() {
            self.settings.actor.kv_cache_mib = Some(self.subject.kv_cache().div_ceil(1 << 20) as u32);
        }
        self.host.runtime.block_on(self.env.check_prompts(run, &base.chat, context))
    }
}
