//! Throughput and latency metrics, computed from the requests' outcomes. These types are the JSON report.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Map, Value};

use super::load::{Load, Outcome};
use super::reply::Reply;

#[derive(Serialize)]
pub struct Report {
    pub version: &'static str,
    pub url: String,
    pub model: String,
    /// The length that was asked for. It is None for a file's prompts, which have their own lengths.
    pub prompt_tokens: Option<usize>,
    pub output_tokens: usize,
    /// The fields of each request, besides its model, its prompt and its length.
    pub fields: Map<String, Value>,
    pub stages: Vec<Stage>,
    pub notes: Vec<String>,
}

/// The figures at one load. Its tokens and times are those of the requests that completed.
#[derive(Serialize)]
pub struct Stage {
    #[serde(flatten)]
    pub load: Load,
    pub seconds: f64,
    pub completed: usize,
    pub failed: usize,
    pub failures: Vec<Failures>,
    pub prompt_tokens: Option<usize>,
    pub cached_prompt_tokens: Option<usize>,
    pub output_tokens: usize,
    /// The chunks that brought tokens.
    pub chunks: usize,
    pub replies_without_usage: usize,
    /// The replies that ended before the length asked for.
    pub short_replies: usize,
    pub requests_per_second: f64,
    pub prompt_tokens_per_second: Option<f64>,
    pub output_tokens_per_second: f64,
    /// Time to first token (TTFT).
    pub first_token_ms: Option<Percentiles>,
    /// Inter-token latency (ITL), measured between chunks.
    pub inter_token_ms: Option<Percentiles>,
    /// Time per output token (TPOT), after the first.
    pub per_token_ms: Option<Percentiles>,
    /// End-to-end latency.
    pub request_ms: Option<Percentiles>,
    pub send_delay_ms: Option<Percentiles>,
}

#[derive(Serialize)]
pub struct Failures {
    pub cause: String,
    pub count: usize,
    pub example: String,
}

#[derive(Clone, Copy, Serialize)]
pub struct Percentiles {
    pub mean: f64,
    pub min: f64,
    pub p50: f64,
    pub p90: f64,
    pub p95: f64,
    pub p99: f64,
    pub max: f64,
}

impl Percentiles {
    /// The names of the percentiles that the table and the plot show.
    pub const SHOWN: [&str; 3] = ["p50", "p90", "p99"];

    pub fn shown(self) -> [f64; 3] {
        [self.p50, self.p90, self.p99]
    }

    /// In milliseconds. A percentile that falls between two times is interpolated.
    fn of(times: impl Iterator<Item = Duration>) -> Option<Self> {
        let mut times: Vec<f64> = times.map(|time| time.as_nanos() as f64 / 1e6).collect();
        times.sort_by(f64::total_cmp);
        let last = times.len().checked_sub(1)?;
        let [min, p50, p90, p95, p99, max] = [0.0, 0.5, 0.9, 0.95, 0.99, 1.0].map(|share| {
            let rank = share * last as f64;
            let (below, above) = (times[rank as usize], times[rank.ceil() as usize]);
            below + (above - below) * rank.fract()
        });
        Some(Self { mean: times.iter().sum::<f64>() / times.len() as f64, min, p50, p90, p95, p99, max })
    }
}

impl Stage {
    /// The names of the times that the table and the plot show.
    pub const TIMES: [&str; 3] = ["first token", "inter-token", "whole request"];

    pub fn times(&self) -> [Option<Percentiles>; 3] {
        [self.first_token_ms, self.inter_token_ms, self.request_ms]
    }

    pub fn new(load: Load, outcomes: &[Outcome], time: Duration, tokens_asked: usize) -> Self {
        let replies = || outcomes.iter().filter_map(|outcome| outcome.reply.as_ref().ok());
        let mut failures = BTreeMap::new();
        for failure in outcomes.iter().filter_map(|outcome| outcome.reply.as_ref().err()) {
            let none = || Failures { cause: failure.cause.to_string(), count: 0, example: failure.detail.clone() };
            failures.entry(failure.cause).or_insert_with(none).count += 1;
        }
        let total = |count: fn(&Reply) -> Option<u32>| replies().map(|it| Some(count(it)? as usize)).sum();
        let (seconds, completed) = (time.as_secs_f64(), replies().count());
        let prompt_tokens: Option<usize> = total(|reply| reply.usage.prompt);
        let output_tokens: usize = replies().map(Reply::output_tokens).sum();
        let per_token = |reply: &Reply| match reply.arrivals[..] {
            [first, .., last] => (last - first).checked_div(reply.output_tokens().saturating_sub(1) as u32),
            _ => None,
        };
        Self {
            load,
            seconds,
            completed,
            failed: outcomes.len() - completed,
            failures: failures.into_values().collect(),
            prompt_tokens,
            cached_prompt_tokens: total(|reply| reply.usage.cached),
            output_tokens,
            chunks: replies().map(|reply| reply.arrivals.len()).sum(),
            replies_without_usage: replies().filter(|reply| reply.usage.output.is_none()).count(),
            short_replies: replies().filter(|reply| reply.output_tokens() < tokens_asked).count(),
            requests_per_second: completed as f64 / seconds,
            prompt_tokens_per_second: prompt_tokens.map(|tokens| tokens as f64 / seconds),
            output_tokens_per_second: output_tokens as f64 / seconds,
            first_token_ms: Percentiles::of(replies().map(|reply| reply.arrivals[0])),
            inter_token_ms: Percentiles::of(
                replies().flat_map(|it| it.arrivals.windows(2).map(|pair| pair[1] - pair[0])),
            ),
            per_token_ms: Percentiles::of(replies().filter_map(per_token)),
            request_ms: Percentiles::of(replies().map(|reply| reply.end)),
            send_delay_ms: Percentiles::of(outcomes.iter().map(|outcome| outcome.delay)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::failure::{Cause, Failure};
    use super::super::reply::Usage;
    use super::*;

    #[test]
    fn a_stages_figures_follow_from_its_replies_and_leave_out_its_failures() {
        let reply = |arrivals: &[u64], output| {
            let (arrivals, usage) = (arrivals.iter().copied(), Usage { prompt: Some(10), cached: None, output });
            Ok(Reply { arrivals: arrivals.map(Duration::from_millis).collect(), end: Duration::from_secs(1), usage })
        };
        let busy = || Err(Failure::new(Cause::Status(429), "busy"));
        let replies = [reply(&[100, 110, 140], Some(5)), busy(), reply(&[200, 220], None), busy()];
        let outcomes = replies.map(|reply| Outcome { delay: Duration::ZERO, reply });
        let stage = Stage::new(Load::Closed { concurrency: 2 }, &outcomes, Duration::from_secs(2), 5);

        assert_eq!([stage.completed, stage.failed, stage.failures[0].count], [2, 2, 2]);
        assert_eq!([stage.chunks, stage.short_replies, stage.replies_without_usage], [5, 1, 1]);
        assert_eq!([stage.requests_per_second, stage.output_tokens_per_second], [1.0, 3.5]);
        assert_eq!((stage.prompt_tokens_per_second, stage.cached_prompt_tokens), (Some(10.0), None));
        assert_eq!(stage.first_token_ms.unwrap().shown(), [150.0, 190.0, 199.0]);
        let ends = |percentiles: Option<Percentiles>| percentiles.map(|it| [it.min, it.p50, it.mean, it.max]).unwrap();
        assert_eq!(ends(stage.inter_token_ms), [10.0, 20.0, 20.0, 30.0]);
        assert_eq!(ends(stage.per_token_ms), [10.0, 15.0, 15.0, 20.0]);
    }
}
