//! One episode: replies to actions, and frames to messages and rewards.

use std::sync::{Arc, Once};

use serde_json::{Value, json};
use tracing::warn;
use troupe_environment::{EnvError, Episode, Place, Rng};
use troupe_proto::{Baseline, Message, Observation, Reply, ReplyForm, Task};

use crate::{
    Bridge,
    action::{self, Actions},
    blame::Call,
    game::{Game, Outcome},
    legal, schema,
    score::Tally,
};

/// Random actions that are tried to learn whether an environment can take any.
const CONTROLS: u64 = 12;

pub(crate) struct Bridged {
    bridge: Arc<Bridge>,
    scenario: String,
    game: Game,
    actions: Actions,
    /// `actions`, held to the moves that the latest observation lists.
    legal: Option<Actions>,
    tally: Tally,
    turn: u32,
    /// The text of the latest observation, from which the random policy takes its words.
    seen: String,
}

impl Bridged {
    /// Waits for a session, and resets it with `arguments`.
    pub async fn start(
        bridge: Arc<Bridge>,
        task: &Task,
        arguments: Value,
        place: &Place,
    ) -> Result<(Self, Observation), EnvError> {
        let options = &bridge.options;
        let (mut session, mut frame) = bridge.pool.open(&arguments, place).await?;
        let given = options.action_schema.clone().map(Value::Object);
        let schema = schema::of_action(given.as_ref().or(session.profile.action_schema.as_ref()).unwrap_or(&json!({})));
        let mut listed = Vec::new();
        if action::may_have_tools(options, &schema) {
            // This may take a second session, for which there may be a wait.
            let _waiting = place.wait();
            listed = session.tools(&arguments, &mut frame).await.map_err(|fault| session.blame(fault))?;
        }
        if frame.done {
            return Err(session.blame("its reset is already `done`, which leaves nothing to reply to"));
        }
        let actions = Actions::new(options, schema, &listed).map_err(|problem| session.blame(problem))?;
        let legal = legal::narrow(&actions, &frame, options).map_err(EnvError::Refused)?;
        let seen = bridge.view.show(&frame, None, &task.scenario, 0).map_err(EnvError::Refused)?;

        let (mut tally, expected) = (Tally::default(), bridge.view.answer(&frame));
        let mut opening = Observation { tools: actions.tools(), expected, ..Observation::default() };
        let instructions = options.instructions.clone().unwrap_or_else(|| actions.instructions());
        if !instructions.is_empty() {
            opening.messages.push(Message::new("system", instructions));
        }
        opening.messages.push(Message::new("user", prompt(&seen)));
        bridge.scoring.measure(&frame, &mut tally, &mut opening).map_err(EnvError::Refused)?;

        let game = Game::new(bridge.clone(), place.clone(), arguments, session, frame);
        let episode = Self { bridge, scenario: task.scenario.clone(), game, actions, legal, tally, turn: 0, seen };
        episode.tally.report(&mut opening);
        opening.form = episode.form();
        Ok((episode, opening))
    }

    fn actions(&self) -> &Actions {
        self.legal.as_ref().unwrap_or(&self.actions)
    }

    /// Whether a reply with no call would end the episode. It never does before the first call.
    fn may_answer(&self) -> bool {
        self.bridge.options.end_on_answer && matches!(self.actions, Actions::Called { .. }) && self.game.has_begun()
    }

    fn form(&self) -> Option<ReplyForm> {
        self.actions().form().filter(|_| !self.may_answer())
    }

    /// Takes one of a reply's actions, and adds what came of it to `answer`.
    async fn take(&mut self, action: Value, answer: &mut Observation) -> Result<(), EnvError> {
        let Self { bridge, actions, legal, seen, tally, .. } = self;
        let role = if matches!(actions, Actions::Called { .. }) { "tool" } else { "user" };
        let others = || {
            let actions = legal.as_ref().unwrap_or(actions);
            let replies = (0..CONTROLS).map(|seed| actions.draw(seen, &mut Rng::new(seed)));
            replies.flat_map(|reply| actions.read(&reply)).flatten().collect()
        };
        let text = match self.game.act(action, others).await? {
            Outcome::Accepted(frame, call) => {
                bridge.scoring.credit(&frame, tally, answer).map_err(EnvError::Refused)?;
                match call {
                    Call::Fine => {}
                    Call::Wrong => bridge.scoring.strike(tally, answer),
                    Call::Raised => tally.errors += 1,
                }
                if frame.done && !answer.done {
                    bridge.scoring.close(tally, answer);
                }
                *legal = legal::narrow(actions, &frame, &bridge.options).map_err(EnvError::Refused)?;
                let previous = Some(self.game.previous());
                *seen = bridge.view.show(&frame, previous, &self.scenario, self.turn).map_err(EnvError::Refused)?;
                seen.clone()
            }
            Outcome::Invalid(reason) => {
                bridge.scoring.strike(tally, answer);
                format!("The action was rejected: {reason}")
            }
            Outcome::Fatal(reason) => {
                tally.errors += 1;
                bridge.scoring.forfeit(tally, answer);
                format!("The action was rejected: {reason}")
            }
        };
        answer.messages.push(Message::new(role, text));
        Ok(())
    }
}

#[tonic::async_trait]
impl Episode for Bridged {
    async fn step(&mut self, reply: Reply) -> Result<Observation, EnvError> {
        self.turn += 1;
        let mut answer = Observation::default();
        let is_plain = reply.tool_calls.is_empty() && reply.tool_call_error.is_empty() && !reply.cut_off;
        match self.actions().read(&reply) {
            _ if is_plain && self.may_answer() => self.bridge.scoring.close(&mut self.tally, &mut answer),
            Ok(actions) => {
                for action in actions {
                    if !answer.done {
                        self.take(action, &mut answer).await?;
                    }
                }
            }
            Err(problem) => {
                answer = Observation::say("user", problem);
                if !reply.cut_off {
                    self.bridge.scoring.strike(&mut self.tally, &mut answer);
                }
            }
        }
        if reply.cut_off && !answer.done {
            answer.malformed = true;
            self.bridge.scoring.forfeit(&mut self.tally, &mut answer);
        }
        self.tally.report(&mut answer);
        if answer.done {
            self.game.close();
            self.bridge.scoring.settle(&mut self.tally, &mut answer).map_err(EnvError::Refused)?;
        } else {
            answer.form = self.form();
        }
        Ok(answer)
    }

    async fn finish(&mut self) -> Result<Observation, EnvError> {
        let mut answer = Observation::default();
        self.bridge.scoring.finish(&mut self.tally, &mut answer);
        self.game.close();
        self.bridge.scoring.settle(&mut self.tally, &mut answer).map_err(EnvError::Refused)?;
        Ok(answer)
    }

    fn baseline(&mut self, policy: Baseline, rng: &mut Rng) -> Option<Reply> {
        (policy == Baseline::Random).then(|| self.actions().draw(&self.seen, rng))
    }
}

/// A chat needs a first message, even where a reset shows nothing.
fn prompt(seen: &str) -> &str {
    static WARNED: Once = Once::new();
    if !seen.trim().is_empty() {
        return seen;
    }
    WARNED.call_once(|| {
        warn!(
            "the OpenEnv server's reset shows no text, so the model is only told to begin; openenv-core drops an \
             observation's `metadata`, and env.options.template or env.system_prompt can state the task"
        );
    });
    "Begin."
}
