//! The one place where a model's thought is parted from its answer.

use crate::Reply;

const OPEN: &str = "<think>";
const CLOSE: &str = "</think>";

impl Reply {
    /// The reply of a model that wrote `whole`. `thinking` says that its prompt ended inside a thought.
    pub fn written(whole: &str, thinking: bool) -> Self {
        let (closed, rest) = match whole.rsplit_once(CLOSE) {
            Some(parts) => parts,
            None if thinking => (whole, ""),
            None if whole.contains(OPEN) => ("", whole),
            None => return Self::text(whole),
        };
        let (answer, unclosed) = rest.split_once(OPEN).unwrap_or((rest, ""));
        let thought = format!("{}\n{unclosed}", closed.trim().trim_start_matches(OPEN)).trim().into();
        Self { thought, whole: whole.into(), ..Self::text(answer.trim_start()) }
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
