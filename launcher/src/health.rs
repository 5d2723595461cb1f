//! `penstock health`: the image's health check.

use std::process::ExitCode;

use clap::Args;
use penstock_protocol::LoadError;

#[derive(Args)]
pub struct HealthFlags {}

pub fn run(_: &HealthFlags) -> Result<ExitCode, LoadError> {
    Err(LoadError::new("`penstock health` is not built yet", "Ask /health."))
}
