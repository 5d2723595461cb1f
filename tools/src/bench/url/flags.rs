//! The flags of `penstock bench --url`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use penstock_protocol::LoadError;
use serde_json::{Map, Value};

use super::load::{Arrivals, Load, SendLimit};
use crate::bench::flags::count;

const DEFAULT_DURATION: Duration = Duration::from_secs(20);
const MAX_REQUESTS: usize = 1_000_000;
const MAX_STAGES: usize = 32;
/// The fields that the figures depend on.
const OWN_FIELDS: [&str; 8] = ["model", "prompt", "messages", "stream", "max_tokens", "n", "best_of", "echo"];

#[derive(Args)]
pub struct UrlFlags {
    /// Measure the OpenAI-style server at this address, with or without /v1, in place of a model in this process.
    #[arg(long)]
    pub url: Option<String>,
    /// The model to ask for [default: the one that /v1/models lists].
    #[arg(long)]
    pub model: Option<String>,
    /// Sent as `Authorization: Bearer KEY`, and never printed.
    #[arg(long, env, hide_env_values = true)]
    pub api_key: Option<String>,
    /// Use /v1/chat/completions in place of /v1/completions.
    #[arg(long)]
    pub chat: bool,
    /// Requests per second, sent whether or not the earlier ones have ended. Several make a sweep.
    #[arg(long, value_delimiter = ',', conflicts_with = "concurrency")]
    #[arg(value_parser = |text: &str| number(text, "requests a second"))]
    rate: Vec<f64>,
    /// How the requests of a --rate are spaced [default: poisson].
    #[arg(long)]
    arrivals: Option<Arrivals>,
    /// The seed of the Poisson arrivals [default: 0].
    #[arg(long)]
    seed: Option<u64>,
    /// Requests in flight, each followed by another when it ends. Several make a sweep [default: 1].
    #[arg(long, value_delimiter = ',', value_parser = count(16384))]
    concurrency: Vec<usize>,
    /// The most requests to send at each load.
    #[arg(long, value_parser = count(MAX_REQUESTS as u64))]
    requests: Option<usize>,
    /// Seconds to send for at each load [default: 20, unless --requests is given].
    #[arg(long, value_parser = seconds)]
    duration: Option<Duration>,
    /// Tokens in each prompt of random words, with the chat template's.
    #[arg(long, default_value = "128", value_parser = count(1 << 20), conflicts_with = "prompts")]
    pub prompt_tokens: usize,
    /// A file with a prompt on each line. In a .jsonl file, a line is a string or {"prompt": string}.
    #[arg(long, value_name = "FILE")]
    pub prompts: Option<PathBuf>,
    /// Tokens in each reply.
    #[arg(long, default_value = "64", value_parser = count(1 << 20))]
    pub output_tokens: usize,
    /// A JSON object with more fields for each request, such as {"temperature": 0.7}. Null removes a field.
    #[arg(long, value_name = "JSON", value_parser = fields)]
    pub extra_body: Option<Map<String, Value>>,
    /// Requests to send one by one before any is measured.
    #[arg(long, default_value = "1")]
    pub warmup: u16,
    /// Seconds after which a request counts as failed.
    #[arg(long, default_value = "300", value_parser = seconds)]
    pub timeout: Duration,
    /// Plot the figures in this file.
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
}

fn number(text: &str, what: &str) -> Result<f64, String> {
    let number = text.trim().parse().ok().filter(|number| (0.001..=100_000.0).contains(number));
    number.ok_or_else(|| format!("it must be a number of {what} from 0.001 to 100000"))
}

fn seconds(text: &str) -> Result<Duration, String> {
    number(text, "seconds").map(Duration::from_secs_f64)
}

fn fields(text: &str) -> Result<Map<String, Value>, String> {
    let fields: Map<_, _> = serde_json::from_str(text).map_err(|error| format!("it must be a JSON object: {error}"))?;
    match OWN_FIELDS.iter().find(|&&name| fields.contains_key(name)) {
        Some(name) => Err(format!("it cannot set `{name}`, which the measurement depends on")),
        None => Ok(fields),
    }
}

impl UrlFlags {
    pub fn send_limit(&self) -> SendLimit {
        let duration = self.duration.or(self.requests.is_none().then_some(DEFAULT_DURATION));
        SendLimit { requests: self.requests.unwrap_or(MAX_REQUESTS), duration }
    }

    /// The load of each stage, in the order given.
    pub fn loads(&self) -> Result<Vec<Load>, LoadError> {
        let refuse = |cause: String, remedy: &str| Err(LoadError::new(cause, remedy));
        let (arrivals, send_limit) = (self.arrivals.unwrap_or(Arrivals::Poisson), self.send_limit());
        if self.arrivals.is_some() && self.rate.is_empty() {
            return refuse("--arrivals has no effect without --rate".into(), "Give --rate, or leave it out.");
        }
        if self.seed.is_some() && (self.rate.is_empty() || arrivals == Arrivals::Steady) {
            return refuse("--seed has no effect without Poisson arrivals at a --rate".into(), "Leave it out.");
        }
        if self.rate.len().max(self.concurrency.len()) > MAX_STAGES {
            return refuse(format!("a sweep has at most {MAX_STAGES} loads"), "Split it into several runs.");
        }
        if let Some(streams) = self.concurrency.iter().find(|&&streams| streams > send_limit.requests) {
            let cause = format!("--requests {} can never reach --concurrency {streams}", send_limit.requests);
            return refuse(cause, "Send several times as many requests as are in flight.");
        }
        let seconds = send_limit.duration.filter(|_| self.requests.is_none()).unwrap_or_default().as_secs_f64();
        if let Some(rate) = self.rate.iter().find(|&rate| rate * seconds > MAX_REQUESTS as f64) {
            let cause = format!("--rate {rate} for {seconds} seconds is more than {MAX_REQUESTS} requests");
            return refuse(cause, "Lower --rate or --duration.");
        }
        let seed = (arrivals == Arrivals::Poisson).then(|| self.seed.unwrap_or(0));
        let open = self.rate.iter().map(|&rate| Load::Open { rate, arrivals, seed });
        let closed = self.concurrency.iter().map(|&concurrency| Load::Closed { concurrency });
        let loads: Vec<Load> = open.chain(closed).collect();
        Ok(if loads.is_empty() { vec![Load::Closed { concurrency: 1 }] } else { loads })
    }
}
