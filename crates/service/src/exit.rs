//! How an error becomes an exit code.

use std::process::ExitCode;

use troupe_input::InputError;

use crate::terminal;

/// The run stopped early, and the same command resumes it. It means exit code 75.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Resumable(pub String);

impl Resumable {
    /// Its exit code.
    pub const CODE: u8 = 75;
}

/// Prints the error, if there is one, and chooses the exit code.
pub fn finish(result: anyhow::Result<()>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    let (label, code) = if error.chain().any(|cause| cause.is::<InputError>()) {
        ("error", 2)
    } else if error.chain().any(|cause| cause.is::<Resumable>()) {
        ("stopped", Resumable::CODE)
    } else {
        ("error", 1)
    };
    announce(label, &format!("{error:#}"), code);
    ExitCode::from(code)
}

/// Says why the process is about to end with `exit_code`.
pub(crate) fn announce(label: &str, cause: &str, exit_code: u8) {
    match (terminal::is_json(), label) {
        (true, "stopped") => tracing::warn!(target: terminal::OUTCOME, exit_code, "{cause}"),
        (true, _) => tracing::error!(target: terminal::OUTCOME, exit_code, "{cause}"),
        (false, _) => eprintln!("{label}: {}", troupe_input::secrets::scrub(cause)),
    }
}
