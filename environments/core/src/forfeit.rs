//! A cut-off reply ends its episode. Were it charged for one malformed turn only, running on for ever would be the
//! cheapest way to fail, and training would find it. So it is charged for every turn that it forfeits.

use std::sync::Arc;

use troupe_proto::{Baseline, Description, Observation, Reply, Task};

use crate::{EnvError, Environment, Episode, Place, Rng};

/// For an environment that takes a cut-off reply as malformed, and has a budget of turns.
pub fn on_cut_off(inner: Arc<dyn Environment>) -> Arc<dyn Environment> {
    Arc::new(Forfeiting(inner))
}

struct Forfeiting<T>(T);

#[tonic::async_trait]
impl Environment for Forfeiting<Arc<dyn Environment>> {
    fn describe(&self) -> Description {
        self.0.describe()
    }

    fn options(&self) -> toml::Table {
        self.0.options()
    }

    async fn start_queued(&self, task: &Task, place: &Place) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        let (episode, opening) = self.0.start_queued(task, place).await?;
        Ok((Box::new(Forfeiting(episode)), opening))
    }
}

#[tonic::async_trait]
impl Episode for Forfeiting<Box<dyn Episode>> {
    async fn step(&mut self, reply: Reply) -> Result<Observation, EnvError> {
        let mut answer = self.0.step(reply.clone()).await?;
        while reply.cut_off && !answer.done {
            let Observation { rewards, metrics, done, .. } = self.0.step(reply.clone()).await?;
            answer = rewards.iter().fold(answer, |answer, (name, &reward)| answer.reward(name, reward));
            answer.metrics.extend(metrics);
            answer.done = done;
        }
        Ok(answer)
    }

    async fn finish(&mut self) -> Result<Observation, EnvError> {
        self.0.finish().await
    }

    fn baseline(&mut self, policy: Baseline, rng: &mut Rng) -> Option<Reply> {
        self.0.baseline(policy, rng)
    }
}
