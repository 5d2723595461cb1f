//! `penstock batch`: a file of records, with no port opened.

use std::process::ExitCode;

use clap::Args;
use penstock_protocol::LoadError;

use crate::flags::EngineFlags;

#[derive(Args)]
pub struct BatchFlags {
    #[command(flatten)]
    pub engine: EngineFlags,
}

pub async fn run(_: BatchFlags) -> Result<ExitCode, LoadError> {
    Err(LoadError::new("`penstock batch` is not built yet", "Use the server."))
}
