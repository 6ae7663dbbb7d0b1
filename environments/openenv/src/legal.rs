//! Holding an action to the moves that an observation lists as legal.

use serde_json::{Value, json};

use crate::{
    action::{Actions, Content},
    options::Options,
    schema,
    wire::Frame,
};

const USUAL_FIELD: &str = "legal_actions";

/// `actions` with only the moves that `frame` lists, if it lists any that fit.
///
/// A field that the options name must be there and fit, unless the episode is done.
pub(crate) fn narrow(actions: &Actions, frame: &Frame, options: &Options) -> Result<Option<Actions>, String> {
    let named = options.legal_actions.as_deref();
    if named == Some("") || frame.done {
        return Ok(None);
    }
    let moves = frame.observation.get(named.unwrap_or(USUAL_FIELD)).and_then(Value::as_array);
    if moves.is_some_and(Vec::is_empty) {
        return Ok(None);
    }
    match (moves.and_then(|moves| Moves { moves, options }.of_actions(actions)), named) {
        (None, Some(name)) => Err(format!(
            "env.options.legal_actions: the observation has no list `{name}` of values for the action's one required \
             field"
        )),
        (narrowed, _) => Ok(narrowed),
    }
}

struct Moves<'a> {
    moves: &'a [Value],
    options: &'a Options,
}

impl Moves<'_> {
    fn of_actions(&self, actions: &Actions) -> Option<Actions> {
        Some(match actions {
            Actions::Written { tag, content: Content::Text { field, schema } } => {
                let content = Content::Text { field: field.clone(), schema: self.of_field(field, schema)? };
                Actions::Written { tag: tag.clone(), content }
            }
            Actions::Written { tag, content: Content::Json { schema } } => {
                Actions::Written { tag: tag.clone(), content: Content::Json { schema: self.of_object(schema)? } }
            }
            Actions::Called { tools, mcp: false } => {
                let (tool, schema) = tools.first()?;
                Actions::Called { tools: vec![(tool.clone(), self.of_object(schema)?)], mcp: false }
            }
            Actions::Called { mcp: true, .. } => return None,
        })
    }

    fn of_object(&self, schema: &Value) -> Option<Value> {
        let fields = schema["properties"].as_object()?;
        let name = match (&self.options.action_field, schema["required"].as_array().map(Vec::as_slice)) {
            (Some(name), _) => name.as_str(),
            (None, Some([name])) => name.as_str()?,
            (None, _) => fields.keys().next().filter(|_| fields.len() == 1)?.as_str(),
        };
        let mut narrowed = schema.clone();
        narrowed["properties"][name] = self.of_field(name, schema::resolve(fields.get(name)?, schema))?;
        narrowed["required"] = match schema["required"].as_array() {
            Some(names) if names.contains(&json!(name)) => names.clone().into(),
            names => names.into_iter().flatten().cloned().chain([json!(name)]).collect(),
        };
        Some(narrowed)
    }

    fn of_field(&self, name: &str, schema: &Value) -> Option<Value> {
        // Beside a field of free text, such a list may hold only verbs or hints.
        let takes_moves = self.options.legal_actions.is_some() || name.contains("action") || name.contains("move");
        let fits = |value: &Value| match (schema["enum"].as_array(), schema["type"].as_str()) {
            (Some(choices), _) => choices.contains(value),
            (None, Some("integer")) => value.is_i64(),
            (None, Some("string")) => value.is_string() && takes_moves,
            _ => false,
        };
        self.moves.iter().all(fits).then(|| json!({ "enum": self.moves }))
    }
}
