//! What is known of one server: how many sessions it holds, and whether it is up. The time is always passed in.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{info, warn};

use crate::wire::Fault;

/// A server that is down is tried again after a pause that doubles, up to this.
pub(crate) const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A full server keeps no queue and gives no hint, so it is asked again this often.
const POLL_EVERY: Duration = Duration::from_millis(50);
/// A client that refilled every slot at once would starve the others, so this often it leaves one free for two polls.
const YIELD_EVERY: Duration = Duration::from_secs(2);
/// A learned limit is tested with one more session this often, since workers may have been added.
const GROW_EVERY: Duration = Duration::from_secs(30);
/// How often the log says that other clients hold every slot.
const REMIND_EVERY: Duration = Duration::from_secs(30);
/// A server that our abandoned calls have filled for this many time-outs is down.
pub(crate) const STUCK_AFTER: u32 = 2;

pub(crate) struct Capacity {
    name: String,
    /// The option `max_sessions`.
    given: usize,
    /// A limit that the server has shown, and when that last changed.
    learned: Option<(usize, Instant)>,
    cuts: u64,
    /// Our sessions, those still dialling included.
    open: usize,
    dialling: usize,
    /// How many may dial at once. It grows with each success, so a full or dead server sees one at a time.
    window: usize,
    paused_until: Instant,
    last_claim: Instant,
    last_yield: Instant,
    shut_out_since: Option<Instant>,
    /// The sessions that we dropped in the middle of a call. The server never says when one has returned.
    abandoned: usize,
    /// When the last of them was dropped, unless a session has been accepted since.
    stuck_since: Option<Instant>,
    has_worked: bool,
    outage: Option<Outage>,
}

struct Outage {
    began: Instant,
    last_failure: Instant,
    pause: Duration,
    fault: Fault,
}

impl Capacity {
    pub fn new(name: String, given: Option<u32>, now: Instant) -> Self {
        Self {
            name,
            given: given.map_or(usize::MAX, |given| given as usize),
            learned: None,
            cuts: 0,
            open: 0,
            dialling: 0,
            window: 1,
            paused_until: now,
            last_claim: now,
            last_yield: now,
            shut_out_since: None,
            abandoned: 0,
            stuck_since: None,
            has_worked: false,
            outage: None,
        }
    }

    pub fn is_up(&self) -> bool {
        self.outage.is_none()
    }

    pub fn has_room(&self, now: Instant) -> bool {
        self.open < self.limit() && self.dialling < self.window && now >= self.paused_until
    }

    pub fn paused_until(&self, now: Instant) -> Option<Instant> {
        Some(self.paused_until).filter(|&until| until > now)
    }

    /// Lower is better. Servers that are equally busy take turns.
    pub fn load(&self) -> (usize, Instant) {
        (self.open, self.last_claim)
    }

    /// Why an episode that began to wait at `since` should expect nothing of this server, if it should not.
    pub fn beyond_hope(&self, patience: Duration, since: Instant) -> Option<String> {
        let outage = self.outage.as_ref().filter(|outage| outage.last_failure + LONGEST_PAUSE >= since)?;
        let lasted = outage.last_failure - outage.began;
        match &outage.fault {
            fault @ Fault::Denied(_) if !self.has_worked => Some(format!("{}: {fault}", self.name)),
            fault if lasted >= patience => {
                Some(format!("{} has been down for longer than env.timeout_seconds ({patience:?}): {fault}", self.name))
            }
            _ => None,
        }
    }

    pub fn grow(&mut self, now: Instant) {
        if let Some((limit, changed)) = self.learned
            && self.open >= limit
            && now >= changed + GROW_EVERY
        {
            self.learned = Some((limit + 1, now));
        }
    }

    /// Takes a seat, and gives the number to pass to [`Self::evicted`].
    pub fn claim(&mut self, now: Instant) -> u64 {
        (self.open, self.dialling, self.last_claim) = (self.open + 1, self.dialling + 1, now);
        self.cuts
    }

    pub fn dialled(&mut self) {
        self.dialling -= 1;
    }

    pub fn release(&mut self, now: Instant) {
        if self.open >= self.limit() && self.is_up() && now >= self.last_yield + YIELD_EVERY {
            (self.paused_until, self.last_yield) = (now + 2 * POLL_EVERY, now);
        }
        self.open -= 1;
    }

    pub fn accepted(&mut self, now: Instant) {
        self.answered(now);
        self.window += 1;
        (self.shut_out_since, self.stuck_since) = (None, None);
    }

    pub fn abandoned(&mut self, now: Instant) {
        (self.abandoned, self.stuck_since) = (self.abandoned + 1, Some(now));
    }

    pub fn refused(&mut self, reported: Option<usize>, patience: Duration, now: Instant) {
        let held = self.open - self.dialling - 1;
        let is_overdue = self.stuck_since.is_some_and(|since| (now - since) / STUCK_AFTER >= patience);
        if is_overdue && held == 0 && self.abandoned >= reported.unwrap_or(1) {
            return self.failed(&Fault::Stuck, now);
        }
        self.answered(now);
        (self.window, self.paused_until) = (1, now + POLL_EVERY);
        if let Some(reported) = reported {
            if self.learned.is_none() {
                info!("{} holds {reported} sessions at once; further episodes will queue", self.name);
            }
            // Behind one address there may be several workers, each of which reports its own limit.
            self.learned = Some((reported.max(held).max(1), now));
        }
        let since = self.shut_out_since.get_or_insert(now);
        if held == 0 && now >= *since + REMIND_EVERY {
            warn!("still waiting for {}: other clients, or steps that never returned, hold its sessions", self.name);
            *since = now;
        }
    }

    /// The server dropped an episode to make room. One overload evicts many, and halves the limit only once.
    pub fn evicted(&mut self, cuts: u64, now: Instant) {
        if cuts == self.cuts {
            let limit = (self.open.min(self.limit()) / 2).max(1);
            info!("{} evicted an episode, so it now gets {limit} at once", self.name);
            (self.learned, self.cuts) = (Some((limit, now)), cuts + 1);
        }
    }

    pub fn failed(&mut self, fault: &Fault, now: Instant) {
        let (began, pause) = self.outage.as_ref().map_or((now, POLL_EVERY), |outage| (outage.began, outage.pause));
        if self.is_up() {
            warn!("{} is out of the pool, and will be tried again: {fault}", self.name);
        }
        let pause = LONGEST_PAUSE.min(2 * pause);
        self.outage = Some(Outage { began, last_failure: now, pause, fault: fault.clone() });
        (self.learned, self.window, self.paused_until) = (None, 1, now + pause);
    }

    fn answered(&mut self, now: Instant) {
        if self.outage.take().is_some() {
            info!("{} is back in the pool", self.name);
            self.paused_until = now;
        }
        self.has_worked = true;
    }

    fn limit(&self) -> usize {
        self.learned.map_or(self.given, |(learned, _)| learned.min(self.given))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Claims seats until there is no room, and has the server accept each.
    fn fill(server: &mut Capacity, now: Instant) -> usize {
        while server.has_room(now) && server.open < 100 {
            server.claim(now);
            server.dialled();
            server.accepted(now);
        }
        server.open
    }

    #[test]
    fn a_limit_is_learned_from_a_refusal_and_tested_again_later() {
        let now = Instant::now();
        let mut server = Capacity::new("it".into(), Some(4), now);
        server.claim(now);
        assert!(!server.has_room(now), "an unknown server is dialled once at a time");
        server.dialled();
        server.refused(Some(3), Duration::MAX, now);
        server.release(now);
        assert_eq!((fill(&mut server, now), fill(&mut server, now + POLL_EVERY)), (0, 3));
        for (round, expected) in [(1, 4), (2, 4)] {
            server.grow(now + round * GROW_EVERY);
            assert_eq!(fill(&mut server, now + round * GROW_EVERY), expected);
        }
    }

    #[test]
    fn a_client_that_holds_every_slot_leaves_one_free_now_and_then() {
        let now = Instant::now();
        let mut server = Capacity::new("it".into(), Some(1), now);
        for (when, refills_at_once) in [(now, true), (now + YIELD_EVERY, false), (now + YIELD_EVERY * 3 / 2, true)] {
            fill(&mut server, when);
            server.release(when);
            assert_eq!(server.has_room(when + POLL_EVERY), refills_at_once);
        }
    }

    #[test]
    fn a_full_server_is_down_only_if_our_abandoned_calls_explain_it() {
        let (now, patience) = (Instant::now(), Duration::from_secs(60));
        for (slots, waited, has_recovered, is_up) in
            [(1, 2, false, false), (1, 1, false, true), (2, 9, false, true), (1, 9, true, true)]
        {
            let mut server = Capacity::new("it".into(), None, now);
            server.abandoned(now);
            if has_recovered {
                server.accepted(now);
            }
            server.claim(now);
            server.dialled();
            server.refused(Some(slots), patience, now + waited * patience);
            assert_eq!(server.is_up(), is_up, "{slots}, {waited}");
        }
    }

    #[test]
    fn one_overload_halves_the_limit_once() {
        let now = Instant::now();
        let mut server = Capacity::new("it".into(), Some(32), now);
        fill(&mut server, now);
        (0..16).for_each(|_| server.evicted(0, now));
        assert_eq!(server.limit(), 16);
    }

    #[test]
    fn hope_ends_after_the_time_out_and_a_later_episode_tries_again() {
        let (now, patience) = (Instant::now(), Duration::from_secs(60));
        let mut server = Capacity::new("it".into(), None, now);
        for (when, hopeless) in [(now, false), (now + patience / 2, false), (now + patience, true)] {
            server.failed(&Fault::Down("refused".into()), when);
            assert_eq!(server.beyond_hope(patience, now).is_some(), hopeless);
        }
        assert_eq!(server.beyond_hope(patience, now + 2 * patience), None);
        server.accepted(now + 2 * patience);
        assert_eq!(server.beyond_hope(patience, now), None);
    }
}
