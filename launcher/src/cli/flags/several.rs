//! The flags for serving several models, and for when a model is in memory.

use std::num::NonZeroUsize;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args};

use super::seconds::Seconds;

#[derive(Args)]
pub struct SeveralFlags {
    /// A YAML or JSON file that lists models, each with flags of its own. The other flags are their defaults.
    #[arg(long, env, value_name = "FILE")]
    pub models_file: Option<String>,
    /// The memory for the weights and caches of all the models on the CPU [default: what is free at the start].
    #[arg(long, env, value_name = "BYTES")]
    pub models_memory: Option<NonZeroUsize>,
}

// What a model of a server has beside its `EngineFlags`.
#[derive(Args)]
pub struct ServedFlags {
    /// The names that requests call the model by. The first labels its metrics [default: --model-id].
    #[arg(long, env, value_name = "NAME", num_args = 1.., action = ArgAction::Set)]
    pub served_model_name: Vec<String>,
    /// Check a model at the start, but load it only when a request needs it. While it is idle, it gives way to another
    /// model that lacks room.
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    pub load_on_demand: bool,
    /// Unload a model that has had no request for this long, until the next one. 0 is never.
    #[arg(long, env, value_name = "SECONDS", default_value = "0")]
    pub unload_after: Seconds,
}

impl ServedFlags {
    /// Whether the model is in memory for as long as the server runs.
    pub fn stays_loaded(&self) -> bool {
        !self.load_on_demand && self.unload_after.limit().is_none()
    }
}
