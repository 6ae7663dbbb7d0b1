//! A thread pool for phases that last microseconds.
//!
//! Workers spin briefly between phases, then sleep, so an idle engine leaves its cores to the learner. The caller
//! works too, and waits only for workers that joined in, so a descheduled one delays nobody.

use std::{
    any::Any,
    hint, io,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc, Mutex, PoisonError, RwLock, TryLockError,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

const SPIN: Duration = Duration::from_micros(200);

type Job<'a> = &'a (dyn Fn() + Sync);

#[derive(Default)]
struct Shared {
    /// Workers run the job under a read lock, so taking the write lock waits for them.
    job: RwLock<Option<Job<'static>>>,
    phase: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    closed: AtomicBool,
}

/// Threads that share out the items of one phase at a time. By default there is only the caller's.
#[derive(Default)]
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// A pool of `threads`, the caller's included.
    pub fn new(threads: usize) -> io::Result<Self> {
        let mut pool = Self::default();
        for index in 1..threads {
            let shared = Arc::clone(&pool.shared);
            pool.workers.push(thread::Builder::new().name(format!("kernel-{index}")).spawn(move || shared.work())?);
        }
        Ok(pool)
    }

    /// How many there are, the caller's included.
    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `each` once for every item, and returns when all calls have.
    pub fn for_each<I: IntoIterator<IntoIter: Send>>(&self, items: I, each: impl Fn(I::Item) + Sync) {
        let items = Mutex::new(items.into_iter());
        let next = || items.lock().unwrap_or_else(PoisonError::into_inner).next();
        let job = || std::iter::from_fn(next).for_each(&each);

        struct Withdraw<'a>(&'a Shared);
        impl Drop for Withdraw<'_> {
            fn drop(&mut self) {
                self.0.set_job(None);
            }
        }
        let withdraw = Withdraw(&self.shared);
        // SAFETY: `withdraw` takes the job back before it goes out of scope, even on a panic, and that waits
        // for every worker that holds the reference.
        self.shared.set_job(Some(unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(&job) }));
        self.wake();
        job();
        drop(withdraw);
        let panic = self.shared.panic.lock().unwrap_or_else(PoisonError::into_inner).take();
        if let Some(panic) = panic {
            resume_unwind(panic);
        }
    }

    /// The same, with what the calls return, in the items' order.
    pub fn map<T: Send, U: Send>(&self, items: impl IntoIterator<Item = T>, each: impl Fn(T) -> U + Sync) -> Vec<U> {
        let mut slots: Vec<_> = items.into_iter().map(|item| (Some(item), None)).collect();
        self.for_each(&mut slots, |(item, result)| *result = item.take().map(&each));
        slots.into_iter().filter_map(|(_, result)| result).collect()
    }

    fn wake(&self) {
        self.shared.phase.fetch_add(1, Ordering::Release);
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, Ordering::Relaxed);
        self.wake();
        self.workers.drain(..).for_each(|worker| drop(worker.join()));
    }
}

impl Shared {
    fn set_job(&self, job: Option<Job<'static>>) {
        loop {
            match self.job.try_write() {
                Ok(mut slot) => return *slot = job,
                Err(TryLockError::Poisoned(slot)) => return *slot.into_inner() = job,
                Err(TryLockError::WouldBlock) => pause(|| self.job.try_write().is_ok()),
            }
        }
    }

    fn work(&self) {
        let mut seen = 0;
        while !self.closed.load(Ordering::Relaxed) {
            let idle_since = Instant::now();
            while self.phase.load(Ordering::Acquire) == seen {
                if idle_since.elapsed() < SPIN {
                    pause(|| self.phase.load(Ordering::Relaxed) != seen);
                } else {
                    thread::park();
                }
            }
            seen = self.phase.load(Ordering::Acquire);
            // A held write lock means that this phase is over.
            if let Ok(Some(job)) = self.job.try_read().as_deref()
                && let Err(panic) = catch_unwind(AssertUnwindSafe(job))
            {
                *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
            }
        }
    }
}

/// Spins until `ready` for a few microseconds, then offers the core to whoever else needs it.
fn pause(ready: impl Fn() -> bool) {
    for _ in 0..128 {
        if ready() {
            return;
        }
        hint::spin_loop();
    }
    thread::yield_now();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_visited_once_in_every_phase() {
        let pool = Pool::new(4).unwrap();
        let mut counts = vec![0; 37];
        for _ in 0..5000 {
            pool.for_each(counts.iter_mut(), |count| *count += 1);
        }
        assert_eq!(counts, [5000; 37]);
    }

    #[test]
    fn a_panic_on_a_worker_reaches_the_caller() {
        let (pool, both) = (Pool::new(2).unwrap(), std::sync::Barrier::new(2));
        let caller = thread::current().id();
        let result = catch_unwind(AssertUnwindSafe(|| {
            pool.for_each(0..2, |_| {
                both.wait();
                assert!(thread::current().id() == caller, "from the worker");
            });
        }));
        assert_eq!(result.unwrap_err().downcast_ref(), Some(&"from the worker"));
    }
}
