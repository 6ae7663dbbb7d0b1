//! The fleet's part of the `troupe_learner_*` metrics. There are as many series with 10,000 actors as with one.

use troupe_proto::LedgerStatus;
use troupe_service::metrics::Sheet;

use super::{Fleet, roster::STATES};

/// The ledger, counted.
pub(super) struct Census {
    pub version: u64,
    pub steps: u64,
    /// How many steps may be open at once.
    pub open_steps: u64,
    /// By state, in the order of [`STATES`].
    pub actors: [u64; 4],
    /// The episodes that the mean actor plays at once.
    pub capacity: f64,
    /// The most actors that can have a lease at once.
    pub room: u64,
    pub counts: LedgerStatus,
}

impl Fleet {
    /// Adds the fleet's figures to `sheet`.
    pub fn write_metrics(&self, sheet: &mut Sheet) {
        let (Census { version, steps, actors, room, counts, .. }, wanted) = self.census();
        let running = self.is_running();
        sheet.gauge("running", "1 until the run ends or the learner stops.", f64::from(running));
        sheet.gauge("step", "The last step that was trained.", version as f64);
        sheet.gauge("steps", "The steps that the run is to have.", steps as f64);
        sheet.gauges("actors", "Actors that are connected.", "state", STATES.into_iter().zip(actors.map(|n| n as f64)));
        sheet.gauge("actors_wanted", "How many actors the run can really use; 0 once it is over.", wanted as f64);
        sheet.gauge("actors_limit", "The most actors that could have a lease at once.", room as f64);
        let groups = [("waiting", counts.waiting), ("leased", counts.leased), ("queued", counts.queued)];
        sheet.gauges("open_groups", "Groups in the ledger.", "state", real(groups));
        let fates = [("trained", counts.trained), ("evaluated", counts.evaluated), ("dropped", counts.dropped)];
        sheet.counters("groups", "Groups that have left the ledger.", "fate", real(fates));
        let leases =
            [("granted", counts.leases), ("expired", counts.leases_expired), ("doubled", counts.leases_doubled)];
        sheet.counters("leases", "What has happened to leases.", "event", real(leases));
        let setbacks = [("failure", counts.episodes_failed), ("loss", counts.episodes_lost)];
        sheet.counters("setbacks", "Attempts at an episode that came to nothing.", "cause", real(setbacks));
    }

    /// With how many actors are wanted.
    pub(super) fn census(&self) -> (Census, u64) {
        let is_over = self.has_ended();
        let state = self.lock();
        let census = state.ledger.census();
        // Until a step has been measured, as after a restart, a fleet stays as it is.
        let wanted = state.demand.actors(census.open_steps, census.capacity).unwrap_or(census.actors.iter().sum());
        let wanted = if is_over { 0 } else { wanted.min(census.room).max(1) };
        (census, wanted)
    }
}

fn real<const N: usize>(counts: [(&str, u64); N]) -> [(&str, f64); N] {
    counts.map(|(name, count)| (name, count as f64))
}
