//! An episode's actions on its server, and who is to blame for one that fails.
//!
//! A schema's verdict is taken as it stands. An exception, a time-out or a lost connection is the model's only if its
//! text does not point elsewhere, the action fails again each time its state is rebuilt, and another action works in that very state.

use std::{sync::Arc, time::Duration};

use serde_json::Value;
use troupe_environment::{EnvError, Place};

use crate::{
    Bridge,
    blame::{Call, Doubt, Verdict},
    session::Session,
    wire::{Fault, Frame},
};

/// The pauses before the two retrials, in which a passing failure can pass.
const PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_millis(750)];
/// How often an evicted episode is rebuilt for the sake of one action.
const MOST_REBUILDS: usize = 6;

pub(crate) enum Outcome {
    Accepted(Frame, Call),
    /// It changed nothing, and the episode can go on.
    Invalid(String),
    /// It breaks the environment every time, so the episode is over.
    Fatal(String),
}

pub(crate) struct Game {
    bridge: Arc<Bridge>,
    place: Place,
    arguments: Value,
    opening: Frame,
    /// The accepted actions, and their answers.
    history: Vec<(Value, Frame)>,
    session: Option<Session>,
}

impl Game {
    pub fn new(bridge: Arc<Bridge>, place: Place, arguments: Value, session: Session, opening: Frame) -> Self {
        Self { bridge, place, arguments, opening, history: Vec::new(), session: Some(session) }
    }

    /// Frees the session for the next episode.
    pub fn close(&mut self) {
        self.session = None;
    }

    pub fn has_begun(&self) -> bool {
        !self.history.is_empty()
    }

    /// The frame before the one that the latest accepted action gave.
    pub fn previous(&self) -> &Frame {
        self.history.iter().rev().nth(1).map_or(&self.opening, |(_, frame)| frame)
    }

    /// Takes `action`. `others` gives different ones, should the environment's health be in doubt.
    pub async fn act(&mut self, action: Value, others: impl FnOnce() -> Vec<Value>) -> Result<Outcome, EnvError> {
        let mut session = self.session.take().ok_or_else(|| EnvError::Failed("the episode is over".into()))?;
        // The client's own time-out is as long as ours, and must not end the episode before the blame is settled.
        let slow = async {
            tokio::time::sleep(session.endpoint.patience / 2).await;
            let _waiting = self.place.wait();
            std::future::pending().await
        };
        let mut answer = tokio::select! {
            answer = session.step(&action) => answer,
            never = slow => never,
        };
        for _ in 0..MOST_REBUILDS {
            if answer != Err(Fault::Evicted) {
                break;
            }
            let (_waiting, opening);
            _waiting = self.place.wait();
            drop(session);
            (session, opening) = self.bridge.pool.open(&self.arguments, &self.place).await?;
            answer = match self.replay(&session).await {
                Ok(same) if same && opening == self.opening => session.step(&action).await,
                Ok(_) => return Err(session.blame(Fault::Evicted)),
                Err(fault) => Err(fault),
            };
        }
        let outcome = match answer {
            Ok(frame) => {
                let call = match self.bridge.blame.call(&frame) {
                    Ok(call) => call,
                    Err(doubt) => self.resolve(doubt, &mut session, &action).await?,
                };
                if call == Call::Fine && (self.history.is_empty() || !tool_of(&action).is_empty()) {
                    self.bridge.proven.lock().insert(tool_of(&action).into(), action.clone());
                }
                self.history.push((action, frame.clone()));
                Outcome::Accepted(frame, call)
            }
            Err(Fault::Invalid(reason)) => Outcome::Invalid(reason),
            Err(rejection) if rejection.may_be_provoked() => {
                let _waiting = self.place.wait();
                let (blame, said) = (&self.bridge.blame, rejection.to_string());
                let verdict = match blame.judge_fault(&rejection, &action) {
                    Verdict::Ours(why) => Err(Fault::Broken(why.into())),
                    Verdict::Models => Ok(()),
                    Verdict::Open => {
                        let latest = self.history.last().map(|(accepted, _)| accepted.clone());
                        let others = latest.into_iter().chain(self.proven(&action)).chain(others());
                        self.confirm(&mut session, &action, others.collect()).await
                    }
                };
                verdict.map_err(|why| session.blame(blame.excuse(&said, &why.to_string())))?;
                blame.charge(&said);
                Outcome::Fatal(said)
            }
            Err(fault) => return Err(session.blame(fault)),
        };
        self.session = Some(session);
        Ok(outcome)
    }

    /// Repeats the accepted actions on a session that has just been reset, and says whether each had the same answer.
    async fn replay(&self, session: &Session) -> Result<bool, Fault> {
        let mut same = true;
        for (action, frame) in &self.history {
            same &= *frame
                == session.step(action).await.map_err(|fault| match fault {
                    Fault::Evicted => fault,
                    _ => Fault::Broken(format!("an action that had been accepted failed in a replay: {fault}")),
                })?;
        }
        Ok(same)
    }

    fn proven(&self, like: &Value) -> Option<Value> {
        self.bridge.proven.lock().get(tool_of(like)).cloned()
    }

    /// Succeeds if a tool's error is the model's. That another tool works says nothing of this one's back end, so only
    /// a call that this one has answered before can show it.
    async fn resolve(&self, doubt: Doubt, session: &mut Session, action: &Value) -> Result<Call, EnvError> {
        let _waiting = self.place.wait();
        match self.proven(action).filter(|proven| doubt.is_open && proven != action) {
            Some(proven) if self.confirm(session, action, vec![proven.clone()]).await.is_ok() => {
                self.bridge.blame.charge(&doubt.said);
                Ok(Call::Raised)
            }
            _ => Err(EnvError::Failed(self.bridge.blame.excuse(&doubt.said, doubt.why))),
        }
    }

    /// Succeeds if `action` is to blame. Another must work between the retrials, or an outage might just have ended.
    async fn confirm(&self, session: &mut Session, action: &Value, others: Vec<Value>) -> Result<(), Fault> {
        let [first, second] = PAUSES;
        self.retry(session, action, first).await?;
        self.control(session, action, others).await?;
        self.retry(session, action, second).await
    }

    /// Succeeds if `action` fails again.
    async fn retry(&self, session: &mut Session, action: &Value, pause: Duration) -> Result<(), Fault> {
        tokio::time::sleep(pause).await;
        self.restore(session).await?;
        match session.step(action).await {
            Err(again) if again.may_be_provoked() => match self.bridge.blame.judge_fault(&again, action) {
                Verdict::Ours(why) => Err(Fault::Broken(format!("then again ({again}), and {why}"))),
                Verdict::Models | Verdict::Open => Ok(()),
            },
            Ok(frame) if frame.tool_error().is_some() => Ok(()),
            Ok(_) => Err(Fault::Broken("the same action then succeeded".into())),
            Err(fault) => Err(fault),
        }
    }

    /// Succeeds if some action other than `action` works in its place.
    async fn control(&self, session: &mut Session, action: &Value, others: Vec<Value>) -> Result<(), Fault> {
        let mut tried = vec![action];
        for other in &others {
            if tried.contains(&other) {
                continue;
            }
            tried.push(other);
            self.restore(session).await?;
            match session.step(other).await {
                Ok(frame) if frame.tool_error().is_none() => return Ok(()),
                Ok(_) | Err(Fault::Invalid(_) | Fault::Refused | Fault::Raised(_)) => {}
                Err(fault) => return Err(fault),
            }
        }
        Err(Fault::Broken("so did every other action that was tried".into()))
    }

    /// Brings a new environment object to the episode's present state.
    async fn restore(&self, session: &mut Session) -> Result<(), Fault> {
        if session.reopen(&self.arguments).await? == self.opening && self.replay(session).await? {
            return Ok(());
        }
        Err(Fault::Broken("a replay of the episode went differently".into()))
    }
}

/// Empty if it is not a call of an MCP tool.
fn tool_of(action: &Value) -> &str {
    action["tool_name"].as_str().unwrap_or_default()
}
