//! A step's gradient, from every replica at once.
//!
//! The adapter and the optimizer live on the first one's device. The others are sent the adapter for each pass, and keep
//! nothing that a step changes.

use std::{
    any::Any,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tch::Tensor;
use troupe_torch::{Adapter, memory, wait_for};

use crate::{
    Gradient, Packed,
    batch::MicroBatch,
    replica::{Adapters, Inputs, Replica},
    sum::Sum,
};

/// libtorch or CUDA gave up on a replica's device, for another reason than its memory.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub struct DeviceFailure {
    /// Counted from 0.
    pub replica: usize,
    cause: String,
}

impl DeviceFailure {
    /// Runs `work` on that `replica`. tch reports a failure by panicking.
    pub fn catch<T>(replica: usize, work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| Err(Self::new(replica, &*panic).into()))
    }

    fn new(replica: usize, panic: &dyn Any) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        // The rest is a C++ backtrace, which the panic has printed.
        Self { replica, cause: text.and_then(|text| text.split("\\n").next()).unwrap_or("it panicked").into() }
    }
}

/// The sum of the shares of `packed`, in their order, on the first replica's device.
pub(crate) fn gradient(
    replicas: &[Mutex<Replica>],
    packed: &Packed,
    inputs: Inputs,
    (trained, reference): (&Adapter, Option<&Adapter>),
) -> anyhow::Result<Gradient> {
    let (began, mut tokens, is_shared) = (Instant::now(), 0, packed.0.len() > 1);
    // Each wait lays a failure, and the time, to the right device. One alone needs none.
    let settle = move |tensor: &Tensor| is_shared.then(|| wait_for(tensor));
    DeviceFailure::catch(0, || Ok(settle(trained.flat())))?;
    let prepare = |index: usize| {
        let (replica, batches) = (&replicas[index], packed.0.get(index).map_or(&[][..], Vec::as_slice));
        let (device, first) = (replica.lock().model.device(), tokens);
        tokens += batches.iter().map(MicroBatch::draws).sum::<usize>();
        let send = || Adapters { trained: trained.on(device), reference: reference.map(|it| it.on(device)) };
        Ok((index, batches, first, DeviceFailure::catch(index, || Ok(memory::within(send)?))?))
    };
    let shares = (0..packed.0.len().max(1)).map(prepare).collect::<anyhow::Result<Vec<_>>>()?;
    let summed = at_once(shares, |(index, batches, first, adapters)| {
        DeviceFailure::catch(index, || {
            let sum = replicas[index].lock().sum(batches, first, inputs, &adapters)?;
            settle(&sum.values);
            Ok((sum, began.elapsed()))
        })
    })?;
    let ((mut sums, mut busy), joined): ((Vec<_>, Vec<_>), _) = (summed.into_iter().unzip(), Instant::now());
    let sum = sums.remove(0);
    let add_up = || sums.into_iter().fold(sum, Sum::and).read(inputs.factor);
    let mut gradient = DeviceFailure::catch(0, || Ok(memory::within(add_up)?))?;
    busy[0] += joined.elapsed();
    busy.resize(replicas.len(), Duration::ZERO);
    gradient.pass.busy = busy;
    Ok(gradient)
}

/// Does `work` for each device on a thread of its own. The first stays on this one, whose heap keeps what is freed.
pub fn at_once<D: Send, T: Send>(
    devices: impl IntoIterator<Item = D>,
    work: impl Fn(D) -> anyhow::Result<T> + Sync,
) -> anyhow::Result<Vec<T>> {
    let (mut devices, work) = (devices.into_iter(), &work);
    let first = devices.next();
    thread::scope(|scope| {
        let others = Vec::from_iter(devices.map(|device| scope.spawn(move || work(device))));
        let others = others.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)));
        first.map(work).into_iter().chain(others).collect()
    })
}
