//! The port, and those who connect to it.

use std::net::{IpAddr, Ipv4Addr};
use std::num::NonZeroUsize;

use axum::http::HeaderValue;
use clap::{Args, value_parser};
use penstock_router::BodyLimits;

use super::Seconds;

#[derive(Args)]
pub struct ServerFlags {
    /// The address to listen on. Anything but an IP address means 0.0.0.0.
    #[arg(long, env, default_value = "0.0.0.0")]
    hostname: String,
    /// The port to listen on.
    #[arg(long, short, env, default_value = "3000")]
    pub port: u16,
    /// Require `Authorization: Bearer KEY` or `x-api-key: KEY` on the routes that generate or tokenize.
    #[arg(long, env, hide_env_values = true)]
    pub api_key: Option<String>,
    /// An origin that browsers may call from; repeat it for more [default: any].
    #[arg(long, env)]
    pub cors_allow_origin: Vec<HeaderValue>,
    /// Seconds that running requests get after SIGTERM or SIGINT.
    #[arg(long, short, env, default_value = "90")]
    pub graceful_termination_timeout: u64,
    /// The first of those seconds, in which /health fails but new requests are still served, so that a proxy can notice.
    #[arg(long, env, value_name = "SECONDS", default_value = "0")]
    pub drain_delay: Seconds,
    /// A field that TGI's routes read in a body that has no `inputs`, so that records can be sent as they are.
    #[arg(long, env)]
    pub input_key: Option<String>,
    /// What replies say in `x-compute-type` [default: `cpu`, or the GPUs, as in `1-nvidia-a10g`].
    #[arg(long, env)]
    pub compute_type: Option<HeaderValue>,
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

#[derive(Args, Clone, Copy)]
pub struct ConnectionFlags {
    /// The largest request body, also once it is inflated.
    #[arg(long, env, value_name = "BYTES", default_value = "2000000")]
    pub payload_limit: usize,
    /// How deep a body's lists and objects may lie within each other.
    #[arg(long, env, default_value = "127", value_parser = value_parser!(u8).range(1..=BodyLimits::DEEPEST as i64))]
    max_json_depth: u8,
    /// The most items in one of a body's lists or objects, such as messages or tools. Numbers are not counted.
    #[arg(long, env, default_value = "100000")]
    max_list_length: usize,
    /// Open connections. One more closes the one that has been idle longest, or else waits.
    #[arg(long, env, default_value = "4096")]
    pub max_connections: NonZeroUsize,
    /// How long a request's headers may take to arrive, and then its body. 0 is no limit, here and below.
    #[arg(long, env, value_name = "SECONDS", default_value = "120")]
    pub read_timeout: Seconds,
    /// How long a client may take nothing of its reply.
    #[arg(long, env, value_name = "SECONDS", default_value = "120")]
    pub write_timeout: Seconds,
    /// How long a connection may wait for its next request. Keep it above a proxy's.
    #[arg(long, env, value_name = "SECONDS", default_value = "620")]
    pub idle_timeout: Seconds,
}

impl ConnectionFlags {
    pub fn body_limits(&self) -> BodyLimits {
        BodyLimits {
            time: self.read_timeout.duration(),
            depth: self.max_json_depth.into(),
            items: self.max_list_length,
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
