//! The flags of serving. They take in every flag and variable of TGI's launcher: honoured, harmless, or refused by name.

use std::net::{IpAddr, Ipv4Addr};
use std::num::{NonZeroU32, NonZeroUsize};
use std::path::PathBuf;

use axum::http::HeaderValue;
use clap::builder::BoolishValueParser;
use clap::{Args, ValueEnum};
use penstock_protocol::{LoadError, Precision, Quantization};

use crate::speculation::SpeculationFlags;

#[derive(Args)]
pub struct Flags {
    #[command(flatten, next_help_heading = "Model")]
    pub model: ModelFlags,
    #[command(flatten, next_help_heading = "Compute")]
    pub compute: ComputeFlags,
    #[command(flatten, next_help_heading = "Speculation")]
    pub speculation: SpeculationFlags,
    #[command(flatten, next_help_heading = "Limits")]
    pub limits: LimitFlags,
    #[command(flatten, next_help_heading = "Server")]
    pub server: ServerFlags,
    /// Log JSON lines.
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    pub json_output: bool,
    #[command(flatten)]
    refused: RefusedFlags,
    #[command(flatten)]
    harmless: HarmlessFlags,
}

#[derive(Args)]
pub struct ModelFlags {
    /// A hub id such as `google/flan-t5-small`, a folder, or a .tar.gz. It may hold a LoRA adapter.
    #[arg(long, env)]
    pub model_id: Option<String>,
    /// A branch, a tag, a commit or `refs/pr/N` of a hub model.
    #[arg(long, env)]
    pub revision: Option<String>,
    /// The base of an adapter, in place of the one that it names.
    #[arg(long, env)]
    pub base_model_id: Option<String>,
    /// The most that an archive may unpack to, in bytes.
    #[arg(long, env, default_value = "256000000000")]
    pub max_archive_bytes: u64,
    /// The type to hold weights in [default: the one they were saved in].
    #[arg(long, env)]
    dtype: Option<Dtype>,
    /// Round the weights to `int8` or `int4` while they load.
    #[arg(long, env)]
    quantize: Option<String>,
    /// The hub cache [default: $HF_HUB_CACHE, $HF_HOME/hub or ~/.cache/huggingface/hub].
    #[arg(long, env)]
    pub huggingface_hub_cache: Option<String>,
    /// A folder to take the weight files from.
    #[arg(long, env)]
    pub weights_cache_override: Option<String>,
    /// A file to use in place of the model's `tokenizer_config.json`.
    #[arg(long, env)]
    pub tokenizer_config_path: Option<PathBuf>,
    /// Read a special token's text in a chat message as that token, which lets a message forge a turn.
    #[arg(long, env)]
    pub allow_special_tokens_in_chat: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Dtype {
    Float32,
    #[value(alias = "b-float16")]
    Bfloat16,
    Float16,
}

impl ModelFlags {
    pub fn precision(&self) -> Option<Precision> {
        self.dtype.map(|dtype| match dtype {
            Dtype::Float32 => Precision::Float32,
            Dtype::Bfloat16 => Precision::Bfloat16,
            Dtype::Float16 => Precision::Float16,
        })
    }

    pub fn quantization(&self) -> Result<Option<Quantization>, LoadError> {
        let known = |name: &str| {
            Quantization::ALL.into_iter().find(|it| it.to_string() == name).ok_or_else(|| {
                let remedy = "Leave out the flag and unset its variable, or give it int8 or int4, which take any \
                              unquantized checkpoint.";
                LoadError::new(format!("this build does not support --quantize {name:?}"), remedy)
            })
        };
        // Compose files often set a variable to nothing.
        self.quantize.as_deref().filter(|name| !name.is_empty()).map(known).transpose()
    }
}

#[derive(Args)]
pub struct ComputeFlags {
    /// Where to compute. `auto` takes NVIDIA GPUs if they can serve, and otherwise the CPU.
    #[arg(long, env, default_value = "auto")]
    pub device: Device,
    /// Compute threads on the CPU [default: the physical cores that the process may use].
    #[arg(long, env = "PENSTOCK_THREADS")]
    pub threads: Option<NonZeroUsize>,
    /// Force one set of kernels, and so the CPU: avx512-vnni, avx512, avx2-vnni, avx2, neon-dotprod, neon,
    /// portable or reference [default: the fastest that the processor has].
    #[arg(long, env = "PENSTOCK_KERNELS")]
    pub kernels: Option<String>,
    /// Processes to split the model over [default: 1]. Each takes a GPU, or they divide the threads.
    #[arg(long, env)]
    pub num_shard: Option<NonZeroUsize>,
    #[arg(long, env, hide = true)]
    pub sharded: Option<bool>,
    /// The share of each GPU's memory to take, above 0 and at most 1 [default: 0.9].
    #[arg(long, env)]
    pub cuda_memory_fraction: Option<String>,
    /// 0 turns CUDA graphs off. With any other value, each batch size gets a graph when it recurs.
    #[arg(long, env)]
    pub cuda_graphs: Option<String>,
    /// Make a reply on a GPU the same to the last bit in any batch, as it always is on the CPU. It costs speed.
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    pub batch_invariant: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Args)]
pub struct LimitFlags {
    /// The longest prompt or source [default: as long as the total allows].
    #[arg(long, env)]
    pub max_input_tokens: Option<NonZeroUsize>,
    /// The older name of --max-input-tokens.
    #[arg(long, env, conflicts_with = "max_input_tokens")]
    pub max_input_length: Option<NonZeroUsize>,
    /// The longest prompt and output together; of an encoder-decoder, the longest output with its start token
    /// [default: the least that the model, its tokenizer and the cache allow].
    #[arg(long, env)]
    pub max_total_tokens: Option<NonZeroUsize>,
    /// Tokens that the KV cache holds, for all requests together [default: sized from the free memory].
    #[arg(long, env)]
    pub max_batch_total_tokens: Option<NonZeroUsize>,
    /// Prompt tokens read in one step. Running streams wait that long for their next token [default: 512 on the CPU,
    /// 2048 on GPUs].
    #[arg(long, env)]
    pub max_batch_prefill_tokens: Option<NonZeroUsize>,
    /// Requests in one step.
    #[arg(long, env)]
    pub max_batch_size: Option<NonZeroUsize>,
    /// Generations running or queued. The next is answered 429.
    #[arg(long, env, default_value = "128")]
    pub max_concurrent_requests: NonZeroUsize,
    /// The largest `n` or `best_of`.
    #[arg(long, env, default_value = "128")]
    pub max_best_of: NonZeroU32,
    /// The largest `num_beams`.
    #[arg(long, env, default_value = "32")]
    pub max_beams: NonZeroUsize,
    /// The most stop strings in a request.
    #[arg(long, env, default_value = "32")]
    pub max_stop_sequences: usize,
    /// The largest `top_n_tokens` or `top_logprobs`.
    #[arg(long, env, default_value = "20")]
    pub max_top_n_tokens: usize,
    /// The most prompts in one call to /v1/completions.
    #[arg(long, env, default_value = "128")]
    pub max_client_batch_size: NonZeroUsize,
}

#[derive(Args)]
pub struct ServerFlags {
    /// The address to listen on. Anything but an IP address means 0.0.0.0.
    #[arg(long, env, default_value = "0.0.0.0")]
    hostname: String,
    #[arg(long, short, env, default_value = "3000")]
    pub port: u16,
    /// Require `Authorization: Bearer KEY` or `x-api-key: KEY` on the routes that generate or tokenize.
    #[arg(long, env, hide_env_values = true)]
    pub api_key: Option<String>,
    /// An origin that browsers may call from; repeat it for more [default: any].
    #[arg(long, env)]
    pub cors_allow_origin: Vec<HeaderValue>,
    /// The largest request body, in bytes.
    #[arg(long, env, default_value = "2000000")]
    pub payload_limit: usize,
    /// Seconds that running requests get after SIGTERM or SIGINT.
    #[arg(long, short, env, default_value = "90")]
    pub graceful_termination_timeout: u64,
    /// A field that TGI's routes read in a body that has no `inputs`, so that records can be sent as they are.
    #[arg(long, env)]
    pub input_key: Option<String>,
    /// Refuse structured output, and the tool calls that need it.
    #[arg(long, env, value_parser = BoolishValueParser::new())]
    pub disable_grammar_support: bool,
    /// What replies say in `x-compute-type` [default: `cpu`, or the GPUs, as in `1-nvidia-a10g`].
    #[arg(long, env)]
    pub compute_type: Option<HeaderValue>,
    /// Texts that the routes for tokenizing and counting work on at once.
    #[arg(long, env, default_value = "2")]
    pub validation_workers: usize,
}

impl ServerFlags {
    /// Docker and Kubernetes put the container's name in `HOSTNAME`.
    pub fn address(&self) -> IpAddr {
        self.hostname.parse().unwrap_or_else(|_| {
            tracing::warn!("the hostname {:?} is no IP address, so the server listens on 0.0.0.0", self.hostname);
            Ipv4Addr::UNSPECIFIED.into()
        })
    }
}

/// Declares a struct of flags that are parsed and kept out of `--help`.
macro_rules! hidden_flags {
    ($(#[$doc:meta])* $name:ident { values: $($value:ident)*; switches: $($switch:ident)*; $($rest:tt)* }) => {
        $(#[$doc])*
        #[derive(Args)]
        struct $name {
            $(#[arg(long, env, hide = true)] $value: Option<String>,)*
            $(#[arg(long, env, hide = true, value_parser = BoolishValueParser::new())] $switch: bool,)*
            $($rest)*
        }
    };
}

hidden_flags!(
    /// TGI's flags that would change the result.
    RefusedFlags {
        values: kv_cache_dtype rope_scaling rope_factor lora_adapters;
        switches: ngrok;
    }
);

hidden_flags!(
    /// TGI's flags that tune or wire up its own parts, or that ask for what is always so.
    HarmlessFlags {
        values: waiting_served_ratio max_waiting_tokens shard_uds_path master_addr master_port prometheus_port
            otlp_endpoint otlp_service_name usage_stats watermark_gamma watermark_delta ngrok_authtoken ngrok_edge
            ngrok_domain ngrok_username ngrok_password;
        switches: enable_cuda_graphs disable_custom_kernels trust_remote_code disable_usage_stats disable_crash_reports
            enable_prefill_logprobs;
        #[arg(long, short, hide = true)]
        env: bool,
    }
);

impl Flags {
    /// Refuses what cannot be honoured, and warns of what will not happen.
    pub fn check(&self) -> Result<(), LoadError> {
        let refused = &self.refused;
        let given = |value: &Option<String>| value.as_ref().is_some_and(|value| !value.is_empty());
        self.model.quantization()?;
        let unsupported = [
            ("--kv-cache-dtype", given(&refused.kv_cache_dtype)),
            ("--rope-scaling", given(&refused.rope_scaling)),
            ("--rope-factor", given(&refused.rope_factor)),
            ("--lora-adapters", given(&refused.lora_adapters)),
            ("--ngrok", refused.ngrok),
        ];
        if let Some((flag, _)) = unsupported.iter().find(|(_, given)| *given) {
            return Err(LoadError::new(
                format!("this build does not support {flag}"),
                "Leave out the flag, and unset its variable.",
            ));
        }
        if self.server.api_key.as_deref() == Some("") {
            return Err(LoadError::new(
                "--api-key (API_KEY) is empty",
                "Give it a key, or unset it to serve without one.",
            ));
        }
        self.speculation.warn();
        if given(&self.harmless.otlp_endpoint) {
            tracing::warn!("--otlp-endpoint has no effect: this build sends no traces");
        }
        Ok(())
    }
}
