//! The flags of the HTTP server: its address, access control, connection limits, traces and platforms.

use std::net::IpAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use axum::http::HeaderValue;
use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, ValueEnum, value_parser};
use penstock_protocol::LoadError;
use penstock_router::api::sagemaker::Parameters;
use penstock_router::http::listener::ConnectionLimits;
use penstock_router::http::{AllowedHost, AllowedOrigin, BodyLimits, Browsers};
use penstock_router::service::Task;

use super::seconds::Seconds;

/// A smaller number was surely not meant as bytes.
const LEAST_ROUTER_MEMORY: u64 = 1 << 20;

#[derive(Args)]
pub struct ServerFlags {
    /// The address or the name to listen on; 0.0.0.0 is every interface. HOSTNAME also sets it, unless that holds the
    /// machine's name [default: --default-address].
    #[arg(long)]
    pub hostname: Option<String>,
    /// Where to listen if --hostname and HOSTNAME do not say. It is for images, whose HOSTNAME the runtime overwrites.
    #[arg(long, env, value_name = "IP", default_value = "127.0.0.1")]
    pub default_address: IpAddr,
    /// The port to listen on.
    #[arg(long, short, env, default_value = "3000")]
    pub port: u16,
    /// Require `Authorization: Bearer KEY` or `x-api-key: KEY` on the routes that generate or tokenize. Of several
    /// keys, any will do.
    #[arg(long, env, hide_env_values = true, num_args = 1.., action = ArgAction::Set)]
    pub api_key: Vec<String>,
    /// A file of API keys, each with a name, a weight, limits and the models that it may use. `penstock key` adds to it, and
    /// changes hold without a restart.
    #[arg(long, env, value_name = "FILE")]
    pub api_keys_file: Option<PathBuf>,
    /// An origin that browsers may call from, `SCHEME://*` or `*`; repeat it for more. Without API keys, pages on
    /// localhost and desktop apps always may [default with API keys: any].
    #[arg(long, env, value_name = "ORIGIN", value_delimiter = ',')]
    cors_allow_origin: Vec<AllowedOrigin>,
    /// A name that browsers may call this server by, such as its proxy's, or `*`; repeat it for more. Localhost and IP
    /// addresses always do [default on a network: any].
    #[arg(long, env, value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<AllowedHost>,
    /// Seconds that running requests get after SIGTERM or SIGINT.
    #[arg(long, short, env, default_value = "90")]
    pub graceful_termination_timeout: u64,
    /// The first of those seconds, in which /health fails but new requests are still served, so that a proxy can
    /// notice.
    #[arg(long, env, value_name = "SECONDS", default_value = "0")]
    pub drain_delay: Seconds,
    /// Follow vLLM on OpenAI's routes: a final assistant message is not continued, a decoder's completion has 16 tokens
    /// unless it says otherwise, and a thought is also given as `reasoning`. `penstock serve MODEL` implies it.
    #[arg(long, env = "PENSTOCK_VLLM_DEFAULTS", value_parser = BoolishValueParser::new())]
    pub vllm_defaults: bool,
    /// What vLLM's flags expect of the model.
    #[arg(long, hide = true)]
    pub runner: Option<Runner>,
    /// A field that TGI's routes read in a body that has no `inputs`, so that records can be sent as they are.
    #[arg(long, env)]
    pub input_key: Option<String>,
    /// The memory for the responses that /v1/responses stores, for `previous_response_id`. With 0 it stores none.
    #[arg(long, env, value_name = "BYTES", default_value = "134217728")]
    pub response_store_bytes: usize,
    /// What replies say in `x-compute-type` [default: `cpu`, or the GPUs, as in `1-nvidia-a10g`].
    #[arg(long, env)]
    pub compute_type: Option<HeaderValue>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Runner {
    Generate,
    Pooling,
}

impl Runner {
    /// vLLM would convert a model to another task. Here its files decide, so a model of the other kind is refused.
    pub fn check(self, task: &Task) -> Result<(), LoadError> {
        if task.pools() == (self == Self::Pooling) {
            return Ok(());
        }
        Err(LoadError::new(
            format!("--runner, --convert or --task asks for another task, and the model was saved for {}", task.name()),
            "Leave out the flag. To embed or classify with a decoder, save it with sentence-transformers or with a \
             classification head.",
        ))
    }
}

impl ServerFlags {
    /// Which browsers may call a server that listens on `address`.
    pub fn browsers(&self, address: IpAddr) -> Browsers {
        let (mut hosts, on_loopback) = (self.allow_host.clone(), address.to_canonical().is_loopback());
        if on_loopback || !hosts.is_empty() {
            hosts.extend(self.hostname.as_ref().and_then(|name| name.parse().ok()));
        }
        Browsers::new(self.cors_allow_origin.clone(), hosts, on_loopback)
    }
}

#[derive(Args, Clone, Copy)]
pub struct ConnectionFlags {
    /// The largest request body, also once it is inflated.
    #[arg(long, env, value_name = "BYTES", default_value = "2000000")]
    pub payload_limit: usize,
    /// The largest body that has images or audio. All else in it still counts against --payload-limit.
    #[arg(long, env, value_name = "BYTES", default_value = "1073741824")]
    media_payload_limit: usize,
    /// The longest recording that may be uploaded. 0 is no limit.
    #[arg(long, env, value_name = "SECONDS", default_value = "86400")]
    max_audio_seconds: Seconds,
    /// The memory for all requests' bodies, tokenizing, grammars and replies. Past it, requests wait or get 429 [default:
    /// an eighth of the free memory, from 512 MiB to 4 GiB, and at least eight times --payload-limit].
    #[arg(long, env, value_name = "BYTES", value_parser = value_parser!(u64).range(LEAST_ROUTER_MEMORY..))]
    max_router_memory: Option<u64>,
    /// How deeply a body's lists and objects may be nested.
    #[arg(long, env, default_value = "127", value_parser = value_parser!(u8).range(1..=BodyLimits::DEEPEST as i64))]
    max_json_depth: u8,
    /// The most items in one of a body's lists or objects, such as messages or tools. Numbers are not counted.
    #[arg(long, env, default_value = "100000")]
    max_list_length: usize,
    /// The most open connections. One more closes the one that has been idle longest, or else waits.
    #[arg(long, env, default_value = "4096")]
    pub max_connections: NonZeroUsize,
    /// How long a request's headers may take to arrive, and then its body. 0 is no limit, here and below.
    #[arg(long, env, value_name = "SECONDS", default_value = "120")]
    pub read_timeout: Seconds,
    /// How long a client may go without reading any of its reply.
    #[arg(long, env, value_name = "SECONDS", default_value = "120")]
    pub write_timeout: Seconds,
    /// How long a connection may wait for its next request. Keep it above a proxy's.
    #[arg(long, env, value_name = "SECONDS", default_value = "620")]
    pub idle_timeout: Seconds,
}

impl ConnectionFlags {
    pub fn limits(&self) -> ConnectionLimits {
        ConnectionLimits {
            max_connections: self.max_connections.get(),
            read_timeout: self.read_timeout.duration(),
            write_timeout: self.write_timeout.duration(),
            idle_timeout: self.idle_timeout.duration(),
        }
    }

    /// The router's memory budget on a machine that has `available` bytes free.
    pub fn router_memory(&self, available: usize) -> usize {
        // One request may hold 9/16 of the budget, and has its body twice over while it is parsed, with its nodes.
        let usual = (available / 8).clamp(512 << 20, 4 << 30).max(self.payload_limit.saturating_mul(8));
        self.max_router_memory.map_or(usual, |bytes| bytes as usize).min(usize::MAX / 4)
    }

    pub fn body_limits(&self) -> BodyLimits {
        BodyLimits {
            time: self.read_timeout.duration(),
            depth: self.max_json_depth.into(),
            items: self.max_list_length,
            media_bytes: self.media_payload_limit,
            audio_seconds: self.max_audio_seconds.limit().map(|time| time.as_secs_f64()),
        }
    }
}

#[derive(Args)]
pub struct TraceFlags {
    /// Send traces to this OpenTelemetry collector, over gRPC, such as http://localhost:4317.
    #[arg(long, env, value_name = "URL", hide_env_values = true)]
    pub otlp_endpoint: Option<String>,
    /// The service that traces are filed under.
    #[arg(long, env, value_name = "NAME", default_value = "penstock")]
    pub otlp_service_name: String,
}

#[derive(Args)]
pub struct PlatformFlags {
    /// Parameters for the records of /invocations that leave them out, as JSON or as in
    /// `truncation=true,max_new_tokens=20`.
    #[arg(long, env, value_name = "PARAMETERS")]
    pub invocation_parameters: Option<Parameters>,
    /// A folder in Triton's layout, NAME/VERSION/, in place of --model-id. The newest version is served.
    #[arg(long, env, value_name = "FOLDER")]
    pub model_repository: Option<String>,
    /// The model's name on the /v2 routes, and which of a repository's to serve [default: the hub id, or the folder's
    /// name].
    #[arg(long, env, value_name = "NAME")]
    pub model_name: Option<String>,
}
