//! The latency and token metrics of one request: queue time, time to first token (TTFT) and time per output token.

use std::sync::Arc;
use std::time::Instant;

use metrics::{counter, histogram};

use super::request_log::{Failure, RequestLog};
use crate::error::Error;

/// Counts `requests` as they ask to be admitted, and their refusal.
pub(crate) async fn counted<T>(requests: usize, admission: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    counter!("tgi_request_count").increment(requests as u64);
    RequestLog::current().iter().for_each(|log| log.stats.lock().is_counted = true);
    admission.await.inspect_err(|error| counter!("tgi_request_failure", "err" => error.label()).increment(1))
}

/// One that is dropped before it has succeeded or failed counts as a client that left.
pub(crate) struct RequestMetrics {
    log: Option<Arc<RequestLog>>,
    arrived: Instant,
    queued: Instant,
    started: Option<Instant>,
    first_token: Option<Instant>,
    input_tokens: usize,
    cached_tokens: usize,
    output_tokens: usize,
    /// This is `None` for a request that generates nothing.
    max_new_tokens: Option<usize>,
    failure: Option<Failure>,
}

impl RequestMetrics {
    /// Starts the metrics of a request that is valid and is being queued.
    pub(crate) fn open(input_tokens: usize, max_new_tokens: Option<usize>) -> Self {
        let (log, queued) = (RequestLog::current(), Instant::now());
        Self {
            arrived: log.as_ref().map_or(queued, |log| log.arrived),
            log,
            queued,
            started: None,
            first_token: None,
            input_tokens,
            cached_tokens: 0,
            output_tokens: 0,
            max_new_tokens,
            failure: Some(Failure { label: "dropped", cause: None }),
        }
    }

    pub(crate) fn start(&mut self, cached_tokens: usize) {
        (self.started, self.cached_tokens) = (Some(Instant::now()), cached_tokens);
        counter!("penstock_prompt_tokens").increment(self.input_tokens as u64);
        counter!("penstock_prefix_hit_tokens").increment(cached_tokens as u64);
    }

    pub(crate) fn add_token(&mut self) {
        self.output_tokens += 1;
        if self.first_token.is_none() {
            let now = *self.first_token.insert(Instant::now());
            histogram!("penstock_first_token_duration").record(now - self.arrived);
        }
    }

    pub(crate) fn close(mut self, result: Result<(), &Error>) {
        self.failure = result.err().map(|error| Failure { label: error.label(), cause: Some(error.to_string()) });
    }

    fn record_success(&self, now: Instant) {
        let started = self.started.unwrap_or(self.queued);
        counter!("tgi_request_success").increment(1);
        histogram!("tgi_request_duration").record(now - self.arrived);
        histogram!("tgi_request_validation_duration").record(self.queued - self.arrived);
        histogram!("tgi_request_queue_duration").record(started - self.queued);
        histogram!("tgi_request_inference_duration").record(now - started);
        histogram!("tgi_request_input_length").record(self.input_tokens as f64);
        if let Some(most) = self.max_new_tokens {
            let per_token = (now - started).as_secs_f64() / self.output_tokens.max(1) as f64;
            histogram!("tgi_request_mean_time_per_token_duration").record(per_token);
            histogram!("tgi_request_generated_tokens").record(self.output_tokens as f64);
            histogram!("tgi_request_max_new_tokens").record(most as f64);
        }
    }

    fn report(&self, log: &RequestLog, failure: Option<Failure>, now: Instant) {
        let marks = [("validation", Some(self.arrived)), ("queue", Some(self.queued))];
        let marks = marks.into_iter().chain([("prefill", self.started), ("decode", self.first_token)]);
        let mut marks = marks.filter_map(|(name, from)| Some((name, from?))).peekable();
        while let Some((name, from)) = marks.next() {
            log.add_stage(name, from, marks.peek().map_or(now, |&(_, to)| to));
        }
        let mut stats = log.stats.lock();
        stats.input_tokens += self.input_tokens;
        stats.cached_tokens += self.cached_tokens;
        stats.output_tokens += self.output_tokens;
        stats.first_token = stats.first_token.into_iter().chain(self.first_token).min();
        // A failure makes its request's other generations leave.
        stats.failure = stats.failure.take().or(failure);
    }
}

impl Drop for RequestMetrics {
    fn drop(&mut self) {
        let (now, failure) = (Instant::now(), self.failure.take());
        counter!("penstock_generated_tokens").increment(self.output_tokens as u64);
        match &failure {
            None => self.record_success(now),
            Some(failure) => counter!("tgi_request_failure", "err" => failure.label).increment(1),
        }
        if let Some(log) = &self.log {
            self.report(log, failure, now);
        }
    }
}
