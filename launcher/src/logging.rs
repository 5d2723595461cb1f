//! Logs go to standard error, as text or as JSON lines.

use std::io::IsTerminal;
use std::process::ExitCode;

use penstock_protocol::LoadError;
use tracing_subscriber::EnvFilter;

pub fn start(json: bool) {
    // The libraries' own logs can quote prompts and tokens, so a bare level applies to Penstock's alone.
    let filter = match std::env::var("LOG_LEVEL").unwrap_or_default().to_lowercase().as_str() {
        "" => "error,penstock=info".to_owned(),
        "warning" => "error,penstock=warn".to_owned(),
        level @ ("trace" | "debug" | "info" | "warn" | "error") => format!("error,penstock={level}"),
        filter => format!("error,{filter}"),
    };
    let logs = tracing_subscriber::fmt().with_env_filter(EnvFilter::new(filter)).with_writer(std::io::stderr);
    match json {
        true => logs.json().flatten_event(true).init(),
        false => logs.with_target(false).with_ansi(std::io::stderr().is_terminal()).init(),
    }
}

pub fn fatal(error: &LoadError) -> ExitCode {
    tracing::error!("{error}");
    ExitCode::FAILURE
}
