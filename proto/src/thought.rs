//! The one place where a model's thought is parted from its answer.

use crate::Reply;

const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";

impl Reply {
    /// The reply of a model that wrote `whole`. `thinking` says that its prompt ended inside a thought.
    pub fn written(whole: &str, thinking: bool) -> Self {
        let (thought, answer) = match whole.rsplit_once(CLOSE) {
            Some(parts) => parts,
            None if thinking || whole.trim_start().starts_with(OPEN) => (whole, ""),
            None => return Self::text(whole),
        };
        let thought = thought.trim().trim_start_matches(OPEN).trim_start().into();
        Self { thought, whole: whole.into(), ..Self::text(answer.trim_start()) }
    }

    /// All that the model wrote.
    pub fn as_written(&self) -> &str {
        if self.whole.is_empty() { &self.text } else { &self.whole }
    }

    /// The same reply, with its thought parted from its answer if the sender has not done that.
    pub fn parted(self) -> Self {
        if !self.whole.is_empty() {
            return self;
        }
        let Self { text, thought, whole, .. } = Self::written(&self.text, false);
        Self { text, thought, whole, ..self }
    }
}
