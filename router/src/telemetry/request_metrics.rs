//! The latency and token metrics of one request: queue time, time to first token (TTFT) and time per output token.

use std::sync::Arc;
use std::time::Instant;

use metrics::{Counter, counter, histogram};

use super::labels::ModelLabel;
use super::request_log::{Failure, RequestLog};
use crate::error::Error;
use crate::finish_reason::FinishReason;

const PROMPT_TOKENS: [&str; 3] =
    ["penstock_prompt_tokens", "vllm:prompt_tokens_total", "vllm:prefix_cache_queries_total"];
const CACHED_TOKENS: [&str; 3] =
    ["penstock_prefix_hit_tokens", "vllm:prompt_tokens_cached_total", "vllm:prefix_cache_hits_total"];
const GENERATED_TOKENS: &str = "vllm:generation_tokens_total";

/// Whatever its name says, vLLM's counter has every choice that ends.
fn finished(reason: &'static str) -> Counter {
    counter!("vllm:request_success_total", "finished_reason" => reason)
}

/// The prompt tokens that were computed, and those that the prefix cache had.
fn prompt_tokens_by_source() -> [Counter; 2] {
    ["local_compute", "local_cache_hit"]
        .map(|source| counter!("vllm:prompt_tokens_by_source_total", "source" => source))
}

pub(super) fn list_counters() {
    _ = prompt_tokens_by_source();
    PROMPT_TOKENS.into_iter().chain(CACHED_TOKENS).chain([GENERATED_TOKENS]).for_each(|name| _ = counter!(name));
    _ = ["stop", "length", "abort", "error"].map(finished);
}

/// Counts `requests` as they ask to be admitted, and their refusal.
pub(crate) async fn counted<T>(
    model: &ModelLabel,
    requests: usize,
    admission: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let count = |counter: &dyn Fn() -> Counter, by: usize| {
        let _model = model.enter();
        counter().increment(by as u64);
    };
    count(&|| counter!("tgi_request_count"), requests);
    RequestLog::current().iter().for_each(|log| log.stats.lock().is_counted = true);
    admission.await.inspect_err(|error| count(&|| counter!("tgi_request_failure", "err" => error.label()), 1))
}

/// One that is dropped before it has succeeded or failed counts as a client that left.
pub(crate) struct RequestMetrics {
    model: ModelLabel,
    log: Option<Arc<RequestLog>>,
    arrived: Instant,
    queued: Instant,
    started: Option<Instant>,
    first_token: Option<Instant>,
    input_tokens: usize,
    cached_tokens: usize,
    output_tokens: usize,
    /// The output tokens of each choice.
    lengths: Vec<usize>,
    unfinished_choices: u64,
    generated: Counter,
    /// This is `None` for a request that generates nothing.
    max_new_tokens: Option<usize>,
    failure: Option<Failure>,
}

impl RequestMetrics {
    /// Starts the metrics of a request that is valid and is being queued.
    pub(crate) fn open(model: &ModelLabel, input_tokens: usize, choices: usize, max_new_tokens: Option<usize>) -> Self {
        let _model = model.enter();
        let (log, queued) = (RequestLog::current(), Instant::now());
        Self {
            model: model.clone(),
            arrived: log.as_ref().map_or(queued, |log| log.arrived),
            log,
            queued,
            started: None,
            first_token: None,
            input_tokens,
            cached_tokens: 0,
            output_tokens: 0,
            lengths: vec![0; choices],
            unfinished_choices: choices as u64,
            generated: counter!(GENERATED_TOKENS),
            max_new_tokens,
            failure: Some(Failure { label: "dropped", cause: None }),
        }
    }

    pub(crate) fn start(&mut self, cached_tokens: usize) {
        let _model = self.model.enter();
        (self.started, self.cached_tokens) = (Some(Instant::now()), cached_tokens);
        PROMPT_TOKENS.into_iter().for_each(|name| counter!(name).increment(self.input_tokens as u64));
        CACHED_TOKENS.into_iter().for_each(|name| counter!(name).increment(cached_tokens as u64));
        let [computed, cached] = prompt_tokens_by_source();
        computed.increment((self.input_tokens - cached_tokens) as u64);
        cached.increment(cached_tokens as u64);
    }

    pub(crate) fn add_token(&mut self, choice: u32, finish_reason: Option<FinishReason>) {
        let _model = self.model.enter();
        self.output_tokens += 1;
        self.lengths[choice as usize] += 1;
        self.generated.increment(1);
        finish_reason.into_iter().for_each(|reason| self.finish_choice(reason));
        if self.first_token.is_none() {
            let now = *self.first_token.insert(Instant::now());
            histogram!("penstock_first_token_duration").record(now - self.arrived);
            histogram!("vllm:time_to_first_token_seconds").record(now - self.arrived);
        }
    }

    pub(crate) fn finish_choice(&mut self, reason: FinishReason) {
        let _model = self.model.enter();
        self.unfinished_choices -= 1;
        finished(if reason == FinishReason::Length { "length" } else { "stop" }).increment(1);
    }

    pub(crate) fn has_started(&self) -> bool {
        self.started.is_some()
    }

    pub(crate) fn output_tokens(&self) -> usize {
        self.output_tokens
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

    fn record_as_vllm(&self, now: Instant) {
        let (started, first_token) = (self.started.unwrap_or(self.queued), self.first_token.unwrap_or(now));
        histogram!("vllm:e2e_request_latency_seconds").record(now - self.arrived);
        histogram!("vllm:request_queue_time_seconds").record(started - self.queued);
        histogram!("vllm:request_inference_time_seconds").record(now - started);
        histogram!("vllm:request_prefill_time_seconds").record(first_token - started);
        histogram!("vllm:request_decode_time_seconds").record(now - first_token);
        histogram!("vllm:request_prompt_tokens").record(self.input_tokens as f64);
        histogram!("vllm:request_prefill_kv_computed_tokens").record((self.input_tokens - self.cached_tokens) as f64);
        let Some(most) = self.max_new_tokens else { return };
        let longest = self.lengths.iter().copied().max().unwrap_or(0);
        histogram!("vllm:request_params_n").record(self.lengths.len() as f64);
        histogram!("vllm:request_params_max_tokens").record(most as f64);
        histogram!("vllm:request_max_num_generation_tokens").record(longest as f64);
        self.lengths.iter().for_each(|&length| histogram!("vllm:request_generation_tokens").record(length as f64));
        if longest > 1 {
            let per_token = (now - first_token).as_secs_f64() / (longest - 1) as f64;
            histogram!("vllm:request_time_per_output_token_seconds").record(per_token);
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
        let _model = self.model.enter();
        let (now, failure) = (Instant::now(), self.failure.take());
        counter!("penstock_generated_tokens").increment(self.output_tokens as u64);
        match &failure {
            None => {
                self.record_success(now);
                self.record_as_vllm(now);
            }
            Some(failure) => counter!("tgi_request_failure", "err" => failure.label).increment(1),
        }
        // A request that generates nothing has no last token to end it.
        let ending = failure.as_ref().map_or("stop", |it| if it.cause.is_some() { "error" } else { "abort" });
        finished(ending).increment(self.unfinished_choices);
        if let Some(log) = &self.log {
            self.report(log, failure, now);
        }
    }
}
