//! The fleet's part of the `troupe_learner_*` metrics. There are as many series with 10,000 actors as with one.

use troupe_episode::stats;
use troupe_proto::RunStatus;
use troupe_service::metrics::Sheet;

use super::{Fleet, roster::STATES};

impl Fleet {
    /// Adds the fleet's figures to `sheet`.
    pub fn write_metrics(&self, sheet: &mut Sheet) {
        let (status, wanted) = self.census();
        let (room, counts) = (status.room.as_ref().map_or(0, |room| room.actors), status.ledger.unwrap_or_default());
        let running = self.is_running();
        sheet.gauge("running", "1 until the run ends or the learner stops.", f64::from(running));
        sheet.gauge("step", "The last step that was trained.", status.step as f64);
        sheet.gauge("steps", "The steps that the run is to have.", status.steps as f64);
        sheet.gauges("actors", "Actors that are connected.", "state", real(by_state(&status)));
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

    /// The run's status, and how many actors are wanted.
    pub(super) fn census(&self) -> (RunStatus, u64) {
        let is_over = self.has_ended();
        let state = self.state.lock();
        let (status, rules) = (state.ledger.status(), &state.ledger.rules);
        let capacity = stats::mean(status.actors.iter().map(|actor| actor.capacity.into()));
        let wanted = state.demand.actors(rules.open_steps(), capacity.unwrap_or(rules.usual_capacity.into()));
        // Until a step has been measured, as after a restart, a fleet stays as it is.
        let wanted = wanted.unwrap_or(status.actors.len() as u64).min(rules.room().actors).max(1);
        (status, if is_over { 0 } else { wanted })
    }
}

/// How many actors are in each state.
pub(super) fn by_state(status: &RunStatus) -> [(&'static str, u64); 4] {
    STATES.map(|state| (state, status.actors.iter().filter(|actor| actor.state == state).count() as u64))
}

fn real<const N: usize>(counts: [(&str, u64); N]) -> [(&str, f64); N] {
    counts.map(|(name, count)| (name, count as f64))
}
