//! The flags of serving. They take in every flag and variable of TGI's launcher: honoured, harmless, or refused by
//! name.

mod adapters;
mod compute;
mod images;
mod limits;
mod model;
mod seconds;
mod server;
mod several;
mod tgi;

use clap::Args;
use clap::builder::BoolishValueParser;
use penstock_protocol::LoadError;

pub use self::adapters::{AdapterFlags, AdapterPlace};
use self::compute::FailureFlags;
pub use self::compute::{ComputeFlags, Device, DeviceFlags};
pub use self::images::ImageFlags;
pub use self::limits::LimitFlags;
use self::limits::TextFlags;
pub use self::model::{GenerationConfig, ModelFlags};
pub use self::seconds::Seconds;
use self::server::{ConnectionFlags, PlatformFlags, ServerFlags};
pub use self::server::{Runner, TraceFlags};
pub use self::several::ServedFlags;
use self::several::SeveralFlags;
use self::tgi::{HarmlessFlags, RefusedFlags};
use crate::speculation::SpeculationFlags;

#[derive(Args)]
pub struct Flags {
    #[command(flatten)]
    pub engine: EngineFlags,
    #[command(flatten, next_help_heading = "Several models")]
    pub several: SeveralFlags,
    #[command(flatten)]
    pub served: ServedFlags,
    #[command(flatten, next_help_heading = "Server")]
    pub server: ServerFlags,
    #[command(flatten, next_help_heading = "Limits on bodies and connections")]
    pub connections: ConnectionFlags,
    #[command(flatten, next_help_heading = "Logs and traces")]
    pub traces: TraceFlags,
    #[command(flatten, next_help_heading = "SageMaker and Triton")]
    pub platforms: PlatformFlags,
}

// The flags that the server and `penstock batch` share.
#[derive(Args)]
pub struct EngineFlags {
    #[command(flatten, next_help_heading = "Model")]
    pub model: ModelFlags,
    #[command(flatten, next_help_heading = "Compute")]
    pub compute: ComputeFlags,
    #[command(flatten, next_help_heading = "Speculative decoding")]
    pub speculation: SpeculationFlags,
    #[command(flatten, next_help_heading = "Limits on tokens and requests")]
    pub limits: LimitFlags,
    #[command(flatten, next_help_heading = "Limits on schemas, templates and output")]
    pub text: TextFlags,
    #[command(flatten, next_help_heading = "When a shard fails")]
    pub failure: FailureFlags,
    /// Log JSON lines.
    #[arg(long, env, value_parser = BoolishValueParser::new(), help_heading = "Logs and traces", display_order = 900)]
    pub json_output: bool,
    #[command(flatten)]
    refused: RefusedFlags,
    #[command(flatten)]
    harmless: HarmlessFlags,
}

impl EngineFlags {
    /// Refuses what cannot be honoured, and warns of what will not happen.
    pub fn check(&self) -> Result<(), LoadError> {
        self.model.quantization()?;
        self.model.kv_cache_dtype()?;
        self.refused.check()?;
        self.speculation.warn();
        Ok(())
    }
}

impl Flags {
    pub fn check(&self) -> Result<(), LoadError> {
        self.engine.check()?;
        if self.server.api_key.iter().any(String::is_empty) {
            let variables = if self.server.vllm_defaults { "VLLM_API_KEY or API_KEY" } else { "API_KEY" };
            return Err(LoadError::new(
                format!("--api-key ({variables}) is empty"),
                "Give it a key, or unset it to serve without one.",
            ));
        }
        Ok(())
    }
}
