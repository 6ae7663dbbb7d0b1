//! Errors, in each API's own form.

use axum::http::StatusCode;
use serde_json::{Value, json};
use troupe_proto::Refusal;

use crate::Api;

/// Why a request has no answer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    /// Clients try again after 429 and 5xx.
    pub status: StatusCode,
    /// OpenAI's name for the cause.
    pub code: Option<&'static str>,
    /// For a person.
    pub message: String,
    /// The field to blame.
    pub param: Option<String>,
}

impl Error {
    /// One with any `status`.
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let code = (status == StatusCode::UNAUTHORIZED).then_some("invalid_api_key");
        Self { status, code, message: message.into(), param: None }
    }

    /// The request is wrong.
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// It asks for a model that there is not.
    pub fn no_model(message: impl Into<String>) -> Self {
        Self { code: Some("model_not_found"), ..Self::new(StatusCode::NOT_FOUND, message) }
    }

    pub(crate) fn body(&self, api: Api) -> Value {
        let Self { status, code, message, param } = self;
        let is_anthropic = api == Api::Messages;
        let kind = match status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 if is_anthropic => "not_found_error",
            413 if is_anthropic => "request_too_large",
            429 => "rate_limit_error",
            500.. if is_anthropic => "api_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        match is_anthropic {
            true => json!({"type": "error", "error": {"type": kind, "message": message}}),
            false => json!({"error": {"message": message, "type": kind, "param": param, "code": code}}),
        }
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { reason, too_long }: Refusal) -> Self {
        Self { code: too_long.then_some("context_length_exceeded"), ..Self::invalid(reason) }
    }
}
