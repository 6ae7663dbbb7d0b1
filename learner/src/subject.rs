//! Whose replies are scored.

use std::{collections::BTreeMap, time::Duration};

use tracing::info;
use troupe_actor::Local;
use troupe_base::{BaseModel, Start};
use troupe_compute::Node;
use troupe_input::InputError;
use troupe_model::LoraLayout;
use troupe_settings::RunFile;
use troupe_torch::Hardware;

use crate::host::Host;

pub(crate) enum Subject {
    Language(Box<BaseModel>, Node),
    /// A softmax over the environment's choices.
    Tabular,
    /// Only the environment's own policies play.
    Nobody,
}

impl Subject {
    pub fn base(&self) -> Option<&BaseModel> {
        if let Self::Language(base, _) = self { Some(base) } else { None }
    }

    /// Has a language model take adapters of this `layout`, in place of the run file's.
    pub fn reshape(&mut self, layout: Option<LoraLayout>) {
        if let (Self::Language(base, _), Some(layout)) = (self, layout) {
            base.start = Start { layout, values: None };
        }
    }

    /// The bytes of each local actor's KV cache.
    pub fn kv_cache(&self) -> usize {
        if let Self::Language(base, node) = self { node.kv_cache(base) } else { 0 }
    }

    /// What local actors sample with, unless that is a CPU engine of their own.
    pub fn samplers(&self, threads: usize) -> anyhow::Result<Vec<Local>> {
        let Self::Language(base, node) = self else { return Ok(Vec::new()) };
        Ok(node.samplers(base, threads)?.into_iter().map(Local::new).collect())
    }

    /// Where each of those is.
    pub fn sampling(&self) -> Vec<&Hardware> {
        if let Self::Language(_, node) = self { node.sampling().collect() } else { Vec::new() }
    }

    /// How long each device worked, from the times of the replicas and the samplers. A CPU alone has no entry.
    pub fn busy(&self, trained: &[Duration], sampled: impl Iterator<Item = Duration>) -> BTreeMap<String, Duration> {
        let (Self::Language(_, node), mut busy) = (self, BTreeMap::new()) else { return BTreeMap::new() };
        if node.hardware().count() > 1 || node.hardware().any(|hardware| hardware.gpu.is_some()) {
            for (hardware, time) in node.hardware().zip(trained.iter().copied()).chain(node.sampling().zip(sampled)) {
                *busy.entry(hardware.label()).or_default() += time;
            }
        }
        busy
    }

    /// Fixes a language model's context: the run file's, or else the one `kept` by the run that this goes on from, or
    /// else the most that fits. It decides rewards, so the KV cache must suit it and not the other way round.
    pub fn settle_context(&mut self, run: &RunFile, kept: Option<u32>, host: &Host) -> Result<Option<u32>, InputError> {
        let Self::Language(base, node) = self else { return Ok(None) };
        let (limit, fits) = (base.limit(), node.longest_context(base, host.serves_remote) as u32);
        let (context, reason) = match (run.settings.sampling.max_context, kept) {
            (Some(given), _) if given > limit => {
                return Err(run.error("sampling.max_context", format!("the model's limit is {limit}")));
            }
            (Some(given), _) => (given, "sampling.max_context"),
            (None, Some(kept)) => (kept, "as when the run began"),
            (None, None) if fits == limit => (fits, "the model's"),
            (None, None) if fits == 0 => (limit.min(4096), "a usual one, since the KV cache holds no episode at all"),
            (None, None) => (fits, "the most that the KV cache and the learner hold; sampling.max_context sets it"),
        };
        let [needed, held] =
            [node.hold(base, context as usize), node.kv_cache(base)].map(|bytes| bytes.div_ceil(1 << 20));
        if host.local_actors > 0 && held < needed {
            let problem = format!("the run's context of {context} tokens ({reason}) needs at least {needed}");
            return Err(run.error("actor.kv_cache_mib", problem));
        }
        info!("the context limit is {context} tokens ({reason})");
        Ok(Some(context))
    }
}
