//! What the agent sees in one turn. It is all that a decision needs, so no history is.

use serde_json::{Map, Value, json};
use troupe_proto::ReplyForm;

use crate::{
    plan::DEFER,
    world::{Job, Region, World},
};

/// The words for a slot, by its grade.
const GRADES: [&str; 4] = ["cleanest", "good", "fair", "dirty"];

/// Holds nothing that its text does not say, so a policy that reads it cannot cheat.
pub(crate) struct Board {
    pub now: usize,
    /// How many hours, from `now`, can be booked.
    pub bookable: usize,
    /// The jobs that wait for a decision.
    pub jobs: Vec<Job>,
    /// Forecasts whose first hour is `now`. In words, `carbon` holds grades.
    pub regions: Vec<Region>,
    in_words: bool,
}

impl Board {
    pub fn new(world: &World, now: usize, jobs: Vec<Job>) -> Self {
        let (bookable, in_words) = (world.stage.bookable, world.stage.in_words);
        let shown = bookable + jobs.iter().map(|job| job.hours - 1).max().unwrap_or(0);
        let window = |hours: &[usize]| hours.iter().skip(now).take(shown).copied().collect();
        let forecast =
            |region: &Region| Region { name: region.name, carbon: window(&region.carbon), free: window(&region.free) };
        let mut regions: Vec<_> = world.regions.iter().map(forecast).collect();
        if in_words {
            grade(&mut regions);
        }
        Self { now, bookable, jobs, regions, in_words }
    }

    pub fn text(&self) -> String {
        if self.in_words { self.words() } else { self.figures() }.join("\n")
    }

    fn words(&self) -> Vec<String> {
        let job = |job: &Job| {
            let when = if job.deadline == self.now { "must start at" } else { "can wait until" };
            format!("Job {} {when} {}.", job.name, job.deadline)
        };
        let hour = |ahead: usize| {
            let slot = |region: &Region| format!("{} {}", GRADES[region.carbon[ahead]], region.name);
            format!("Hour {}: {}", self.now + ahead, list(self.regions.iter().map(slot)))
        };
        self.jobs.iter().map(job).chain((0..self.bookable).map(hour)).collect()
    }

    fn figures(&self) -> Vec<String> {
        let shown = self.regions.first().map_or(0, |region| region.carbon.len());
        let hours = list((self.now..self.now + shown).map(|hour| hour.to_string()));
        let mut lines = vec![
            format!("Hour {}. Starts up to {} can be booked.", self.now, self.now + self.bookable - 1),
            format!("gCO2 per kWh/free GPUs at hours {hours}:"),
        ];
        for Region { name, carbon, free } in &self.regions {
            let slots = carbon.iter().zip(free).map(|(carbon, free)| format!("{carbon}/{free}"));
            lines.push(format!("{name} {}", list(slots)));
        }
        lines.push("Jobs:".into());
        for Job { name, gpus, hours, deadline, .. } in &self.jobs {
            lines.push(format!("{name}: {gpus} GPU for {hours}h, start by {deadline}"));
        }
        lines
    }

    /// Allows late and overfull bookings: avoiding them is the skill to learn.
    pub fn form(&self) -> ReplyForm {
        let object = |properties: Map<String, Value>| {
            let required: Vec<_> = properties.keys().cloned().collect();
            json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
        };
        let regions: Vec<_> = self.regions.iter().map(|region| region.name).collect();
        let starts: Vec<_> = (self.now..self.now + self.bookable).collect();
        let booking = object(Map::from_iter([
            ("region".into(), json!({"enum": regions})),
            ("start".into(), json!({"enum": starts})),
        ]));
        let order = json!({"anyOf": [booking, {"const": DEFER}]});
        ReplyForm::json_schema(object(self.jobs.iter().map(|job| (job.name.into(), order.clone())).collect()))
    }
}

/// Replaces each figure by its place among all those shown.
fn grade(regions: &mut [Region]) {
    let figures: Vec<_> = regions.iter().flat_map(|region| region.carbon.clone()).collect();
    for carbon in regions.iter_mut().flat_map(|region| &mut region.carbon) {
        *carbon = match figures.iter().filter(|&other| other < carbon).count() {
            0 => 0,
            1 => 1,
            2 | 3 => 2,
            _ => 3,
        };
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}
