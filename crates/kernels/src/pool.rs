//! A thread pool for phases that last microseconds.
//!
//! Workers spin briefly between phases, then sleep, so an idle engine leaves its cores to the learner. The caller
//! works too, and waits only for workers that joined in, so a descheduled one delays nobody. An item may start a phase
//! of its own, which threads that have run out of items then help with.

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

/// Where one phase is offered.
#[derive(Default)]
#[repr(align(64))]
struct Slot {
    claimed: AtomicBool,
    /// Whether it may still have items.
    open: AtomicBool,
    /// Helpers run the job under a read lock, so taking the write lock waits for them.
    job: RwLock<Option<Job<'static>>>,
}

#[derive(Default)]
struct Shared {
    /// One for the outermost phase, and one for each thread's own.
    slots: Vec<Slot>,
    phases: AtomicUsize,
    /// Items of [`Pool::map`] that are not finished.
    busy: AtomicUsize,
    closed: AtomicBool,
}

/// Threads that share out a phase's items. By default there is only the caller's.
#[derive(Default)]
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
}

impl Pool {
    /// A pool of `threads`, the caller's included.
    pub fn new(threads: usize) -> io::Result<Self> {
        let shared = Shared { slots: (0..=threads).map(|_| Slot::default()).collect(), ..Shared::default() };
        let mut pool = Self { shared: Arc::new(shared), workers: Vec::new() };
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

    /// For an item of [`Self::map`], about how many other threads have nothing to do.
    pub fn idle(&self) -> usize {
        self.threads().saturating_sub(self.shared.busy.load(Ordering::Relaxed).max(1))
    }

    /// Calls `each` once for every item, and returns when all calls have. A panic in one reaches the caller.
    pub fn for_each<T: Send>(&self, items: impl IntoIterator<Item = T>, each: impl Fn(T) + Sync) {
        if self.workers.is_empty() {
            return items.into_iter().for_each(each);
        }
        // Each has a lock of its own, which nobody waits for. At one lock for all, many threads would go to sleep.
        let items = Vec::from_iter(items.into_iter().map(|item| Mutex::new(Some(item))));
        let (taken, panic) = (AtomicUsize::new(0), Mutex::new(None::<Box<dyn Any + Send>>));
        let next = || items.get(taken.fetch_add(1, Ordering::Relaxed))?.lock().ok()?.take();

        let free = |slot: &Slot| !slot.claimed.load(Ordering::Relaxed) && !slot.claimed.swap(true, Ordering::Acquire);
        let Some(index) = self.shared.slots.iter().position(free) else {
            return std::iter::from_fn(next).for_each(each);
        };
        let slot = &self.shared.slots[index];

        let job = || {
            if let Err(payload) = catch_unwind(AssertUnwindSafe(|| std::iter::from_fn(next).for_each(&each))) {
                *panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
                // Memory may have run out, and the items that are left would ask for more.
                taken.store(items.len(), Ordering::Relaxed);
            }
            slot.open.store(false, Ordering::Relaxed);
        };
        // SAFETY: no job unwinds, so this one is taken back below, and that waits for every thread that holds it.
        slot.set(Some(unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(&job) }), || ());
        slot.open.store(true, Ordering::Release);
        self.wake();
        job();
        // An inner phase ends in a moment, and its caller has an item to go on with.
        slot.set(None, || {
            if index == 0 {
                self.shared.help()
            }
        });
        slot.claimed.store(false, Ordering::Release);
        if let Some(payload) = panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(payload);
        }
    }

    /// The same, with what the calls return, in the items' order.
    pub fn offer<T: Send, U: Send>(&self, items: impl IntoIterator<Item = T>, each: impl Fn(T) -> U + Sync) -> Vec<U> {
        let mut places = Vec::from_iter(items.into_iter().map(|item| (Some(item), None)));
        self.for_each(&mut places, |(item, result)| *result = item.take().map(&each));
        places.into_iter().filter_map(|(_, result)| result).collect()
    }

    /// [`Self::offer`] for the outermost phase's long items, which [`Self::idle`] counts.
    pub fn map<T: Send, U: Send>(&self, items: impl IntoIterator<Item = T>, each: impl Fn(T) -> U + Sync) -> Vec<U> {
        let items = Vec::from_iter(items);
        // Items that have not begun count too, since a thread is on its way to each.
        self.shared.busy.store(items.len(), Ordering::Relaxed);
        self.offer(items, |item| {
            let result = each(item);
            self.shared.busy.fetch_sub(1, Ordering::Relaxed);
            result
        })
    }

    fn wake(&self) {
        self.shared.phases.fetch_add(1, Ordering::Release);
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

impl Slot {
    /// Replaces the job once nobody is running it, and does `meanwhile` until then.
    fn set(&self, job: Option<Job<'static>>, meanwhile: impl Fn()) {
        loop {
            match self.job.try_write() {
                Ok(mut held) => return *held = job,
                Err(TryLockError::Poisoned(held)) => return *held.into_inner() = job,
                Err(TryLockError::WouldBlock) => pause(|| {
                    meanwhile();
                    self.job.try_write().is_ok()
                }),
            }
        }
    }
}

impl Shared {
    /// Joins in every phase that has items left.
    fn help(&self) {
        for slot in self.slots.iter().filter(|slot| slot.open.load(Ordering::Acquire)) {
            // A held write lock means that this phase is over.
            if let Ok(Some(job)) = slot.job.try_read().as_deref() {
                job();
            }
        }
    }

    fn work(&self) {
        let mut seen = 0;
        while !self.closed.load(Ordering::Relaxed) {
            let idle_since = Instant::now();
            while self.phases.load(Ordering::Acquire) == seen {
                if idle_since.elapsed() < SPIN {
                    pause(|| self.phases.load(Ordering::Relaxed) != seen);
                } else {
                    thread::park();
                }
            }
            seen = self.phases.load(Ordering::Acquire);
            self.help();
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
    fn a_thread_without_an_item_helps_with_another_s_own_phase() {
        // Whichever thread takes the long item, its phase can end only if the other joins in.
        let (pool, both) = (Pool::new(2).unwrap(), std::sync::Barrier::new(2));
        for long in [0, 1].repeat(200) {
            let item = |index| {
                if index == long {
                    while pool.idle() == 0 {
                        thread::yield_now();
                    }
                    pool.for_each(0..2, |_| _ = both.wait());
                }
                index
            };
            assert_eq!(pool.map(0..2, item), [0, 1]);
        }
    }

    #[test]
    fn every_item_of_every_inner_phase_is_visited_once() {
        let (pool, mut counts) = (Pool::new(4).unwrap(), vec![[[0; 3]; 7]; 5]);
        for _ in 0..1000 {
            pool.for_each(&mut counts, |rows| pool.for_each(rows, |row| pool.for_each(row, |count| *count += 1)));
        }
        assert_eq!(counts, [[[1000; 3]; 7]; 5]);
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
