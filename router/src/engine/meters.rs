//! The engine's metrics, looked up once rather than in every step.

use std::collections::VecDeque;
use std::time::Instant;

use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};
use penstock_protocol::{Step, StepOutput};
use penstock_scheduler::{Event, Limits, Load, RequestId};

/// Under TGI's name, and under the one that the Gateway API Inference Extension reads by default.
const WAITING: [&str; 2] = ["tgi_queue_size", "vllm:num_requests_waiting"];

/// The loop hears of a request only between steps, and a server that is stuck in one must not look idle.
pub(super) fn note_arrival() {
    WAITING.into_iter().for_each(|name| gauge!(name).increment(1));
}

/// TGI's two kinds of step. Here one that reads any prompt is a prefill, whatever else it does.
#[derive(Clone, Copy)]
pub(super) enum Method {
    Prefill,
    Decode,
}

impl Method {
    pub(super) fn of(step: &Step) -> Self {
        let reads = !step.sources.is_empty() || step.entries.iter().any(|entry| entry.tokens.len() > 1);
        if reads { Self::Prefill } else { Self::Decode }
    }
}

pub(super) struct Meters {
    pub(super) between_tokens: Histogram,
    pub(super) culprits: Counter,
    waiting: [Gauge; 2],
    running: [Gauge; 2],
    blocks_in_use: Gauge,
    tokens_in_use: Gauge,
    share_in_use: Gauge,
    preemptions: Counter,
    /// Drafted and accepted tokens, from n-grams and from the draft model.
    drafts: [(Counter, Counter); 2],
    skipped: Histogram,
    admitted: Histogram,
    joins: Counter,
    joining: Histogram,
    steps: [StepMeters; 2],
    in_flight: VecDeque<Flight>,
    blocks: usize,
    tokens: usize,
    last: Load,
}

struct StepMeters {
    count: Counter,
    success: Counter,
    failure: Counter,
    whole: Histogram,
    planning: Histogram,
    forward: Histogram,
    absorbing: Histogram,
}

struct Flight {
    method: Method,
    began: Instant,
    planned: Instant,
    had_company: bool,
}

impl Meters {
    pub(super) fn new(limits: &Limits) -> Self {
        let (size, blocks) = (limits.layout.block_tokens, limits.blocks / limits.layout.groups.len().max(1));
        gauge!("tgi_batch_max_total_tokens").set((blocks * size) as f64);
        gauge!("penstock_kv_blocks").set(limits.blocks as f64);
        gauge!("vllm:cache_config_info", "block_size" => size.to_string(), "num_gpu_blocks" => blocks.to_string())
            .set(1);
        Self {
            between_tokens: histogram!("penstock_inter_token_duration"),
            culprits: counter!("penstock_fatal_requests"),
            waiting: WAITING.map(|name| gauge!(name)),
            running: [gauge!("tgi_batch_current_size"), gauge!("vllm:num_requests_running")],
            blocks_in_use: gauge!("penstock_kv_blocks_in_use"),
            tokens_in_use: gauge!("tgi_batch_current_max_tokens"),
            share_in_use: gauge!("vllm:kv_cache_usage_perc"),
            preemptions: counter!("penstock_preemptions"),
            drafts: ["ngrams", "model"].map(|from| {
                (
                    counter!("penstock_drafted_tokens", "from" => from),
                    counter!("penstock_accepted_tokens", "from" => from),
                )
            }),
            skipped: histogram!("tgi_request_skipped_tokens"),
            admitted: histogram!("tgi_batch_next_size"),
            joins: counter!("tgi_batch_concat", "reason" => "chunking"),
            joining: histogram!("tgi_batch_concat_duration", "method" => "decode"),
            steps: ["prefill", "decode"].map(|method| StepMeters {
                count: counter!("tgi_batch_inference_count", "method" => method),
                success: counter!("tgi_batch_inference_success", "method" => method),
                failure: counter!("tgi_batch_inference_failure", "method" => method),
                whole: histogram!("tgi_batch_inference_duration", "method" => method),
                planning: histogram!("tgi_batch_filter_duration", "method" => method),
                forward: histogram!("tgi_batch_forward_duration", "method" => method),
                absorbing: histogram!("tgi_batch_decode_duration", "method" => method),
            }),
            in_flight: VecDeque::new(),
            blocks: limits.blocks,
            tokens: blocks * size,
            last: Load::default(),
        }
    }

    pub(super) fn show(&mut self, load: Load) {
        self.waiting.iter().for_each(|gauge| gauge.set(load.waiting as f64));
        self.running.iter().for_each(|gauge| gauge.set(load.running as f64));
        let share = load.blocks_in_use as f64 / self.blocks.max(1) as f64;
        self.blocks_in_use.set(load.blocks_in_use as f64);
        self.tokens_in_use.set((share * self.tokens as f64).round());
        self.share_in_use.set(share);
        self.preemptions.absolute(load.preemptions);
        for ((drafted, accepted), counts) in self.drafts.iter().zip([load.from_ngrams, load.from_model]) {
            drafted.absolute(counts.drafted);
            accepted.absolute(counts.accepted);
        }
        self.last = load;
    }

    /// A step has been planned, since `began`.
    pub(super) fn begin(&mut self, method: Method, began: Instant) {
        self.steps[method as usize].count.increment(1);
        self.in_flight.push_back(Flight { method, began, planned: Instant::now(), had_company: self.last.running > 0 });
    }

    pub(super) fn note_drafts(&self, output: &StepOutput) {
        let drafted =
            output.outcomes.iter().filter_map(|(_, outcome)| outcome.as_ref().ok().filter(|it| it.drafted > 0));
        drafted.for_each(|outcome| self.skipped.record(outcome.accepted.len() as f64));
    }

    /// For the events of the oldest step in flight.
    pub(super) fn note_starts(&self, events: &[(RequestId, Event)]) {
        let started = events.iter().filter(|(_, event)| matches!(event, Event::Started { .. })).count();
        let Some(flight) = self.in_flight.front().filter(|_| started > 0) else { return };
        self.admitted.record(started as f64);
        if flight.had_company {
            self.joins.increment(1);
            self.joining.record(flight.planned - flight.began);
        }
    }

    /// The oldest step in flight has been absorbed, since it was `answered`.
    pub(super) fn end(&mut self, answered: Instant) {
        let Some(Flight { method, began, planned, .. }) = self.in_flight.pop_front() else { return };
        let (meters, now) = (&self.steps[method as usize], Instant::now());
        meters.success.increment(1);
        meters.whole.record(now - began);
        meters.planning.record(planned - began);
        meters.forward.record(answered - planned);
        meters.absorbing.record(now - answered);
    }

    pub(super) fn fail(&mut self) {
        self.in_flight.drain(..).for_each(|flight| self.steps[flight.method as usize].failure.increment(1));
    }
}
