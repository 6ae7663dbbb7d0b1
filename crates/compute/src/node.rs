//! All the learner's devices, which agree on a precision, a context and the size of a micro-batch.

use tracing::warn;
use troupe_base::{BaseModel, Teacher};
use troupe_engine::Engine;
use troupe_settings::{Precision, Settings};
use troupe_torch::{Hardware, Transformer};
use troupe_trainer::{Limits, at_once};

use crate::{
    Compute, Guest, Role,
    machine::{Places, is_among},
};

/// The model on each device.
pub struct Node {
    /// Those that train come first.
    devices: Vec<Compute>,
}

/// What a trainer needs on one device.
pub struct Replica {
    /// The frozen base.
    pub model: Transformer,
    /// If the run has one.
    pub teacher: Option<troupe_trainer::Teacher>,
}

impl Node {
    /// Loads nothing yet.
    pub fn new(base: &BaseModel, teacher: Option<Teacher>, settings: &Settings, places: &Places, guest: Guest) -> Self {
        let Places { training, sampling } = places;
        // The int8 engine is on the host, and is counted once.
        let sampling = if guest.shares_weights() { &sampling[..] } else { &training[..1] };
        let (teacher, others) = (teacher.map(Into::into), sampling.iter().filter(|it| !is_among(it, training)));
        let with = |settings: &Settings| {
            let compute = |hardware: &Hardware| {
                let (trains, samples) = (is_among(hardware, training), is_among(hardware, sampling));
                let role = Role { trains, guest: if samples { guest } else { Guest::Nobody } };
                Compute::in_role(base, teacher.clone().filter(|_| trains), settings, hardware, role)
            };
            Vec::from_iter(training.iter().chain(others.clone()).map(compute))
        };
        // A device that has one of these has all before it.
        let (own, mut settings) = (with(settings), settings.clone());
        settings.model.precision = [Precision::Float32, Precision::Float16]
            .into_iter()
            .find(|&precision| own.iter().any(|device| device.precision() == precision))
            .unwrap_or(Precision::Bfloat16);
        Self { devices: with(&settings) }
    }

    /// The one that they compute in.
    pub fn precision(&self) -> Precision {
        self.devices[0].precision()
    }

    /// Those that train, in the order of their replicas, and then the rest.
    pub fn hardware(&self) -> impl Iterator<Item = &Hardware> {
        self.devices.iter().map(|device| &device.hardware)
    }

    /// Those that [`Self::samplers`] are on, in that order.
    pub fn sampling(&self) -> impl Iterator<Item = &Hardware> {
        self.sharing().map(|device| &device.hardware)
    }

    fn sharing(&self) -> impl Iterator<Item = &Compute> {
        self.devices.iter().filter(|device| device.role.guest.shares_weights())
    }

    /// Those whose plans have the local actors' KV caches.
    fn caching(&self) -> impl Iterator<Item = &Compute> {
        self.sharing().chain(self.sharing().next().is_none().then(|| &self.devices[0]))
    }

    /// The longest context that they all hold, for the learner and for its actors, which may be `remote`.
    pub fn longest_context(&self, base: &BaseModel, remote: bool) -> usize {
        let trained = self.devices.iter().map(|device| device.plan(base).longest_trained());
        trained.chain(self.caching().map(|device| device.plan(base).longest_cached(remote))).min().unwrap_or(0)
    }

    /// Plans for a `context` from now on, and gives the bytes of KV cache that it needs.
    pub fn hold(&mut self, base: &BaseModel, context: usize) -> usize {
        self.devices.iter_mut().for_each(|device| device.hold(context));
        self.caching().map(|device| device.plan(base).kv_cache_for(context)).max().unwrap_or(0)
    }

    /// The bytes of the smallest of the local actors' KV caches.
    pub fn kv_cache(&self, base: &BaseModel) -> usize {
        self.caching().map(|device| device.kv_cache(base)).min().unwrap_or(0)
    }

    /// One for each device that trains, and how hard the weakest can be driven.
    pub fn replicas(&self, base: &BaseModel) -> anyhow::Result<(Vec<Replica>, Limits)> {
        if self.sharing().filter(|device| device.role.trains).count() > 1
            && let Some(reason) = self.devices[0].plan(base).reason_to_part()
        {
            warn!("{reason}. Set actor.device to some of the GPUs, which then sample while the rest train");
        }
        let loaded = at_once(self.devices.iter().filter(|device| device.role.trains), |device| {
            let (model, limits) = device.trainable(base)?;
            Ok((Replica { model, teacher: device.teacher()? }, limits))
        })?;
        let limits = loaded.iter().fold(loaded[0].1, |least, (_, limits)| least.and(*limits));
        Ok((loaded.into_iter().map(|(replica, _)| replica).collect(), limits))
    }

    /// What local actors sample with, unless that is a CPU engine of their own. Their grammars share `threads`.
    pub fn samplers(&self, base: &BaseModel, threads: usize) -> anyhow::Result<Vec<Engine>> {
        let threads = (threads / self.sharing().count().max(1)).max(1);
        Ok(at_once(self.sharing(), |device| device.sampler(base, threads))?.into_iter().flatten().collect())
    }
}
