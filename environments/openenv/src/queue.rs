//! Who gets a session next, and on which server. It does no I/O.
//!
//! - Only the lowest rank that waits is ever seated, and no server has more seats than it is thought to hold.
//! - An episode never waits for a seat while it holds one, so there is no deadlock.
//! - A full server is waited for without limit, unless calls that we abandoned fill it, which counts as being down.
//! - Waiting ends in an error once every server has been down for too long.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout_at},
};

use crate::{
    capacity::{Capacity, LONGEST_PAUSE},
    wire::Fault,
};

pub(crate) struct Queue {
    state: Mutex<State>,
    /// How long every server may be down.
    patience: Duration,
}

struct State {
    servers: Vec<Capacity>,
    /// By rank, and then by arrival. Only the first is ever woken.
    waiting: BTreeMap<(u64, u64), Arc<Notify>>,
    arrivals: u64,
}

/// An episode's position, which it keeps when a server turns it away.
pub(crate) struct Ticket {
    key: (u64, u64),
    issued: Instant,
}

/// The right to one session on one server.
pub(crate) struct Seat {
    queue: Arc<Queue>,
    pub server: usize,
    /// The server has yet to accept or refuse it.
    dialling: AtomicBool,
    /// How often the server's limit had been cut when this was given.
    cuts: u64,
}

/// Leaves the queue when dropped, whether it was seated or its client went away.
struct Entry<'a>(&'a Queue, &'a Ticket);

impl Queue {
    pub fn new(servers: Vec<Capacity>, patience: Duration) -> Arc<Self> {
        Arc::new(Self { state: Mutex::new(State { servers, waiting: BTreeMap::new(), arrivals: 0 }), patience })
    }

    pub fn ticket(&self, rank: u64) -> Ticket {
        let mut state = self.state.lock();
        state.arrivals += 1;
        Ticket { key: (rank, state.arrivals), issued: Instant::now() }
    }

    /// Waits for a seat, and calls `on_wait` if it has to. An error says why no server will give one.
    pub async fn seat(self: &Arc<Self>, ticket: &Ticket, mut on_wait: impl FnMut()) -> Result<Seat, String> {
        let woken = Arc::new(Notify::new());
        self.state.lock().waiting.insert(ticket.key, woken.clone());
        let _entry = Entry(self, ticket);
        loop {
            let look_again = {
                let (mut state, now) = (self.state.lock(), Instant::now());
                let reasons = state.servers.iter().map(|server| server.beyond_hope(self.patience, ticket.issued));
                if let Some(reasons) = reasons.collect::<Option<Vec<_>>>() {
                    return Err(reasons.join("; "));
                }
                let is_first = state.waiting.keys().next() == Some(&ticket.key);
                if is_first && let Some((server, cuts)) = state.claim(now) {
                    return Ok(Seat { queue: self.clone(), server, dialling: AtomicBool::new(true), cuts });
                }
                let pauses = state.servers.iter().filter_map(|server| server.paused_until(now));
                is_first.then(|| pauses.min().unwrap_or(now + LONGEST_PAUSE))
            };
            on_wait();
            match look_again {
                Some(when) => drop(timeout_at(when, woken.notified()).await),
                None => woken.notified().await,
            }
        }
    }

    /// Whether a server that is not one of `tried` is thought to be up.
    pub fn has_another(&self, tried: &[usize]) -> bool {
        self.state.lock().servers.iter().enumerate().any(|(index, server)| server.is_up() && !tried.contains(&index))
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        state.waiting.values().take(1).for_each(|first| first.notify_one());
    }
}

impl State {
    /// Takes a seat on the least busy server that has one.
    fn claim(&mut self, now: Instant) -> Option<(usize, u64)> {
        self.servers.iter_mut().for_each(|server| server.grow(now));
        let ready = self.servers.iter_mut().enumerate().filter(|(_, server)| server.has_room(now));
        ready.min_by_key(|(_, server)| server.load()).map(|(index, server)| (index, server.claim(now)))
    }
}

impl Seat {
    pub fn accepted(&self) {
        self.settle(Capacity::accepted);
    }

    /// The server is full. `limit` is how many sessions it says that it holds.
    pub fn refused(&self, limit: Option<usize>) {
        self.settle(|server, now| server.refused(limit, self.queue.patience, now));
    }

    pub fn failed(&self, fault: &Fault) {
        self.settle(|server, now| server.failed(fault, now));
    }

    /// The session was dropped in the middle of a call, which keeps its slot on the server until it returns.
    pub fn abandoned(&self) {
        self.settle(Capacity::abandoned);
    }

    pub fn evicted(&self) {
        self.settle(|server, now| server.evicted(self.cuts, now));
    }

    fn settle(&self, change: impl FnOnce(&mut Capacity, Instant)) {
        self.queue.update(|state| {
            let server = &mut state.servers[self.server];
            if self.dialling.swap(false, Ordering::Relaxed) {
                server.dialled();
            }
            change(server, Instant::now());
        });
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.settle(Capacity::release);
    }
}

impl Drop for Entry<'_> {
    fn drop(&mut self) {
        self.0.update(|state| drop(state.waiting.remove(&self.1.key)));
    }
}
