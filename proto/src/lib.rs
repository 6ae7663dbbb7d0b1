//! The troupe.v1 gRPC protocol. The `.proto` files beside this crate are its reference.
//!
//! It must not know the rest of Troupe. Its messages stop at the edge of the learner, which has its own types.

#[allow(missing_docs, clippy::all)]
mod generated {
    tonic::include_proto!("troupe.v1");
}

mod thought;
mod transcript;

pub use generated::*;

/// The protocol's descriptors, for server reflection.
pub const DESCRIPTOR: &[u8] = tonic::include_file_descriptor_set!("descriptor");

/// Raised when an actor and a learner of different releases can no longer work together.
pub const PROTOCOL: u32 = 2;

/// The largest message that any service accepts.
pub const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// The most ids that a [`Kept`] lists.
pub const MAX_KEPT: usize = 256;

/// In a transcript, the role that marks a [`Branch`].
pub const BRANCH: &str = "branch";
/// The one that gives the reason of a [`Refusal`].
pub const REFUSAL: &str = "refusal";
/// The one that gives the last words of an agent that died.
pub const DEATH: &str = "error";

/// How often a server says that an episode is still waiting.
pub const WAITING_EVERY: std::time::Duration = std::time::Duration::from_secs(1);

impl From<play_request::Request> for PlayRequest {
    fn from(request: play_request::Request) -> Self {
        Self { request: Some(request), ..Self::default() }
    }
}

impl Message {
    /// A message from `role`.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), fields: String::new() }
    }

    /// Its content and then any other fields, for a person or a judge to read.
    pub fn text(&self) -> String {
        let gap = if self.content.is_empty() || self.fields.is_empty() { "" } else { "\n" };
        format!("{}{gap}{}", self.content, self.fields)
    }
}

impl Turn {
    /// The offset within the reply of each token that was sampled, and so is trained.
    pub fn sampled(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.log_probs.len()).filter(|&offset| self.kept.get(offset).is_none_or(|kept| !kept.forced))
    }
}

impl Mask {
    /// Whether `id` is in the set.
    pub fn contains(&self, id: u32) -> bool {
        self.words.get(id as usize / 32).is_some_and(|word| word >> (id % 32) & 1 == 1)
    }
}

impl Episode {
    /// How many tokens the model wrote, over all turns.
    pub fn completion_tokens(&self) -> usize {
        self.turns.iter().map(|turn| turn.log_probs.len()).sum()
    }
}

impl Baseline {
    /// The name that logs and flags use.
    pub fn label(self) -> &'static str {
        match self {
            Self::Unspecified => "unspecified",
            Self::Random => "random",
            Self::Heuristic => "heuristic",
        }
    }
}

impl Reply {
    /// A complete reply that says `text`.
    pub fn text(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    /// In place of one to an agent's call.
    pub fn refusal(refusal: Refusal) -> Self {
        Self { refusal: Some(refusal), ..Self::default() }
    }

    /// A reply that calls the tool `name`, with `arguments` that print as a JSON object.
    pub fn call(name: &str, arguments: impl std::fmt::Display) -> Self {
        let tool_calls = vec![ToolCall { name: name.into(), arguments: arguments.to_string() }];
        Self { tool_calls, ..Self::text(format!("{name} {arguments}")) }
    }
}

impl ReplyForm {
    /// JSON that fits `schema`.
    pub fn json_schema(schema: impl std::fmt::Display) -> Self {
        Self { form: Some(reply_form::Form::JsonSchema(schema.to_string())) }
    }

    /// Text that matches `pattern` as a whole.
    pub fn regex(pattern: impl Into<String>) -> Self {
        Self { form: Some(reply_form::Form::Regex(pattern.into())) }
    }

    /// Exactly one of `choices`.
    pub fn choices(choices: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            form: Some(reply_form::Form::Choices(Choices { choices: choices.into_iter().map(Into::into).collect() })),
        }
    }

    /// One call of one of the episode's tools.
    pub fn tool_call() -> Self {
        Self { form: Some(reply_form::Form::ToolCall(AnyToolCall::default())) }
    }
}

impl Observation {
    /// Its messages for a transcript, after one that says so if they do not follow the last reply.
    pub fn shown(&self) -> Vec<Message> {
        let mark = self.call.as_ref().and_then(|call| call.branch).map(|Branch { turn, kept }| match kept {
            0 => "A new conversation starts.".into(),
            _ => format!("The conversation of turn {} goes on from its message {kept}.", u64::from(turn) + 1),
        });
        mark.map(|words| Message::new(BRANCH, words)).into_iter().chain(self.messages.iter().cloned()).collect()
    }

    /// An observation in which `role` says `content`.
    pub fn say(role: &str, content: impl Into<String>) -> Self {
        Self::default().then(role, content)
    }

    /// An observation that ends the episode.
    pub fn end() -> Self {
        Self { done: true, ..Self::default() }
    }

    /// Adds a message.
    pub fn then(mut self, role: &str, content: impl Into<String>) -> Self {
        self.messages.push(Message::new(role, content));
        self
    }

    /// Adds `value` to the reward `name`.
    pub fn reward(mut self, name: &str, value: f64) -> Self {
        *self.rewards.entry(name.into()).or_default() += value;
        self
    }

    /// Sets the metric `name`.
    pub fn metric(mut self, name: &str, value: f64) -> Self {
        self.metrics.insert(name.into(), value);
        self
    }

    /// Declares the form of the next reply.
    pub fn with_form(self, form: ReplyForm) -> Self {
        Self { form: Some(form), ..self }
    }

    /// Marks the last reply as one that could not be parsed.
    pub fn malformed(self) -> Self {
        Self { malformed: true, ..self }
    }
}

impl Scenario {
    /// How often to train on it, relative to the others, when no curriculum says otherwise.
    pub fn share(&self) -> f64 {
        if self.train_tasks == 0 { 0.0 } else { self.weight.unwrap_or(self.train_tasks as f64) }
    }
}
