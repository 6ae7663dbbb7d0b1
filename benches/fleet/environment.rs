//! An environment of one turn that takes a set time.

use std::{sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use troupe_environment::{EnvError, Environment, Episode, Place, SERVICE_NAME, service};
use troupe_proto::{Description, Observation, Reply, Scenario, Task};
use troupe_service::Door;

#[derive(Clone, Copy)]
struct Slow(Duration);

/// Serves it on loopback, and gives its address.
pub async fn serve(turn: Duration) -> String {
    let listener = Door::default().listen("127.0.0.1:0", false).await.unwrap();
    let url = Door::default().url(&listener).unwrap();
    tokio::spawn(Door::default().serve(
        listener,
        Routes::new(service(Arc::new(Slow(turn)))),
        &[SERVICE_NAME],
        CancellationToken::new(),
    ));
    url
}

#[tonic::async_trait]
impl Environment for Slow {
    fn describe(&self) -> Description {
        Description {
            name: "slow".into(),
            scenarios: vec![Scenario { name: "only".into(), train_tasks: 1000, eval_tasks: 0, weight: None }],
            reward_names: vec!["score".into()],
            choices: ('a'..='z').map(String::from).collect(),
            fingerprint: "1".into(),
            ..Description::default()
        }
    }

    async fn start_queued(&self, _: &Task, _: &Place) -> Result<(Box<dyn Episode>, Observation), EnvError> {
        Ok((Box::new(*self), Observation::say("user", "Go")))
    }
}

#[tonic::async_trait]
impl Episode for Slow {
    async fn step(&mut self, reply: Reply) -> Result<Observation, EnvError> {
        tokio::time::sleep(self.0).await;
        Ok(Observation::end().reward("score", reply.text.bytes().map(f64::from).sum()))
    }

    async fn finish(&mut self) -> Result<Observation, EnvError> {
        Ok(Observation::end())
    }
}
