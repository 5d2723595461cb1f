//! The engine's metrics. Counters and histograms are registered at the start, so that they are listed before any use.

use std::collections::VecDeque;
use std::time::Instant;

use metrics::{Counter, Gauge, Histogram, counter, gauge, histogram};
use penstock_protocol::{Entry, Step, StepOutput, Want};
use penstock_scheduler::{Event, Limits, Load, RequestId};

/// The queue's length has TGI's name, and also the one that the Gateway API Inference Extension reads by default.
fn waiting() -> [Gauge; 3] {
    let for_capacity = gauge!("vllm:num_requests_waiting_by_reason", "reason" => "capacity");
    [gauge!("tgi_queue_size"), gauge!("vllm:num_requests_waiting"), for_capacity]
}

/// The loop hears of a request only between steps, and a server that is stuck in one must not look idle.
pub(super) fn note_arrival() {
    waiting().iter().for_each(|gauge| gauge.increment(1));
}

/// TGI's two kinds of step. Here a step with any prefill chunk counts as a prefill, even if it also decodes.
#[derive(Clone, Copy)]
enum Method {
    Prefill,
    Decode,
}

impl Method {
    fn of(step: &Step) -> Self {
        let is_prefill = |entry: &Entry| entry.tokens.len() > 1 || matches!(entry.want, Want::Pool { .. });
        let encodes = !step.sources.is_empty() || !step.encodes.is_empty();
        if encodes || step.entries.iter().any(is_prefill) { Self::Prefill } else { Self::Decode }
    }
}

pub(super) struct EngineMetrics {
    pub(super) inter_token_latency: [Histogram; 2],
    step_tokens: Histogram,
    /// The drafts that were checked, their tokens, and those of them that were accepted.
    speculation: [Counter; 3],
    /// The accepted tokens at each position of a draft. Only positions that a draft has reached are listed.
    accepted_at: Vec<Counter>,
    pub(super) poison_requests: Counter,
    encoded_images: Counter,
    skipped: Histogram,
    admitted: Histogram,
    joins: Counter,
    joining: Histogram,
    steps: [StepMetrics; 2],
    load: LoadMetrics,
    in_flight: VecDeque<StepInFlight>,
    groups: usize,
    block_tokens: usize,
    blocks: usize,
    slots: usize,
    tokens: usize,
    is_running: bool,
}

struct StepMetrics {
    count: Counter,
    success: Counter,
    failure: Counter,
    whole: Histogram,
    planning: Histogram,
    forward: Histogram,
    absorbing: Histogram,
}

struct LoadMetrics {
    waiting: [Gauge; 3],
    running: [Gauge; 2],
    blocks: Gauge,
    tokens: Gauge,
    usage: Gauge,
    slots: Gauge,
    snapshots: Gauge,
    preemptions: [Counter; 2],
    /// The drafted and the accepted tokens, from n-grams and then from the draft model.
    drafts: [[Counter; 2]; 3],
}

impl LoadMetrics {
    fn new() -> Self {
        Self {
            waiting: waiting(),
            running: ["tgi_batch_current_size", "vllm:num_requests_running"].map(|name| gauge!(name)),
            blocks: gauge!("penstock_kv_blocks_in_use"),
            tokens: gauge!("tgi_batch_current_max_tokens"),
            usage: gauge!("vllm:kv_cache_usage_perc"),
            slots: gauge!("penstock_state_slots_in_use"),
            snapshots: gauge!("penstock_state_snapshots"),
            preemptions: ["penstock_preemptions", "vllm:num_preemptions_total"].map(|name| counter!(name)),
            drafts: ["ngrams", "grammar", "model"].map(|from| {
                ["penstock_drafted_tokens", "penstock_accepted_tokens"].map(|name| counter!(name, "from" => from))
            }),
        }
    }
}

struct StepInFlight {
    method: Method,
    began: Instant,
    planned: Instant,
    joined_a_batch: bool,
}

impl EngineMetrics {
    pub(super) fn new(limits: &Limits) -> Self {
        let (size, blocks) = (limits.layout.block_tokens, limits.blocks / limits.layout.groups.len().max(1));
        gauge!("tgi_batch_max_total_tokens").set((blocks * size) as f64);
        gauge!("penstock_kv_blocks").set(limits.blocks as f64);
        gauge!("penstock_state_slots").set(limits.slots as f64);
        gauge!("vllm:cache_config_info", "block_size" => size.to_string(), "num_gpu_blocks" => blocks.to_string())
            .set(1);
        Self {
            inter_token_latency: ["penstock_inter_token_duration", "vllm:inter_token_latency_seconds"]
                .map(|name| histogram!(name)),
            step_tokens: histogram!("vllm:iteration_tokens_total"),
            speculation: ["drafts", "draft_tokens", "accepted_tokens"]
                .map(|name| counter!(format!("vllm:spec_decode_num_{name}_total"))),
            accepted_at: Vec::new(),
            poison_requests: counter!("penstock_fatal_requests"),
            encoded_images: counter!("penstock_encoded_images"),
            skipped: histogram!("tgi_request_skipped_tokens"),
            admitted: histogram!("tgi_batch_next_size"),
            joins: counter!("tgi_batch_concat", "reason" => "chunking"),
            joining: histogram!("tgi_batch_concat_duration", "method" => "decode"),
            steps: ["prefill", "decode"].map(|method| StepMetrics {
                count: counter!("tgi_batch_inference_count", "method" => method),
                success: counter!("tgi_batch_inference_success", "method" => method),
                failure: counter!("tgi_batch_inference_failure", "method" => method),
                whole: histogram!("tgi_batch_inference_duration", "method" => method),
                planning: histogram!("tgi_batch_filter_duration", "method" => method),
                forward: histogram!("tgi_batch_forward_duration", "method" => method),
                absorbing: histogram!("tgi_batch_decode_duration", "method" => method),
            }),
            load: LoadMetrics::new(),
            in_flight: VecDeque::new(),
            groups: limits.layout.groups.len().max(1),
            block_tokens: size,
            blocks: limits.blocks,
            slots: limits.slots,
            tokens: blocks * size,
            is_running: false,
        }
    }

    pub(super) fn set_blocks(&mut self, blocks: usize) {
        (self.blocks, self.tokens) = (blocks, blocks / self.groups * self.block_tokens);
        gauge!("tgi_batch_max_total_tokens").set(self.tokens as f64);
        gauge!("penstock_kv_blocks").set(blocks as f64);
    }

    pub(super) fn set_load(&mut self, load: Load) {
        let metrics = &self.load;
        metrics.waiting.iter().for_each(|gauge| gauge.set(load.waiting as f64));
        metrics.running.iter().for_each(|gauge| gauge.set(load.running as f64));
        let share = load.blocks_in_use as f64 / self.blocks.max(1) as f64;
        metrics.blocks.set(load.blocks_in_use as f64);
        metrics.tokens.set((share * self.tokens as f64).round());
        // A gateway reads this to find a replica with room, and requests wait for slots as they do for blocks.
        metrics.usage.set(share.max(load.slots_in_use as f64 / self.slots.max(1) as f64));
        metrics.slots.set(load.slots_in_use as f64);
        metrics.snapshots.set(load.snapshots as f64);
        metrics.preemptions.iter().for_each(|counter| counter.absolute(load.preemptions));
        let drafts = [load.from_ngrams, load.from_grammar, load.from_model];
        for ([drafted, accepted], counts) in metrics.drafts.iter().zip(drafts) {
            drafted.absolute(counts.drafted);
            accepted.absolute(counts.accepted);
        }
        self.is_running = load.running > 0;
    }

    /// Notes a step whose planning `began` at that time and has just ended.
    pub(super) fn begin_step(&mut self, step: &Step, began: Instant) {
        let method = Method::of(step);
        self.steps[method as usize].count.increment(1);
        self.step_tokens.record(step.entries.iter().map(|entry| entry.tokens.len()).sum::<usize>() as f64);
        self.encoded_images.increment(step.encodes.iter().filter(|encode| encode.image.is_some()).count() as u64);
        self.in_flight.push_back(StepInFlight {
            method,
            began,
            planned: Instant::now(),
            joined_a_batch: self.is_running,
        });
    }

    pub(super) fn note_drafts(&mut self, output: &StepOutput) {
        let drafted =
            output.outcomes.iter().filter_map(|(_, outcome)| outcome.as_ref().ok().filter(|it| it.drafted > 0));
        for outcome in drafted {
            self.skipped.record(outcome.accepted.len() as f64);
            let counts = [1, outcome.drafted, outcome.accepted.len()];
            self.speculation.iter().zip(counts).for_each(|(counter, count)| counter.increment(count as u64));
            let at = |position: usize| counter!("vllm:spec_decode_num_accepted_tokens_per_pos_total", "position" => position.to_string());
            self.accepted_at.extend((self.accepted_at.len()..outcome.drafted).map(at));
            self.accepted_at.iter().take(outcome.accepted.len()).for_each(|counter| counter.increment(1));
        }
    }

    /// Counts the requests that the oldest step in flight admitted, from its `events`.
    pub(super) fn note_starts(&self, events: &[(RequestId, Event)]) {
        let started = events.iter().filter(|(_, event)| matches!(event, Event::Started { .. })).count();
        let Some(flight) = self.in_flight.front().filter(|_| started > 0) else { return };
        self.admitted.record(started as f64);
        if flight.joined_a_batch {
            self.joins.increment(1);
            self.joining.record(flight.planned - flight.began);
        }
    }

    /// Notes that the oldest step in flight, which was `answered` at that time, has been absorbed.
    pub(super) fn end_step(&mut self, answered: Instant) {
        let Some(StepInFlight { method, began, planned, .. }) = self.in_flight.pop_front() else { return };
        let (step, now) = (&self.steps[method as usize], Instant::now());
        step.success.increment(1);
        step.whole.record(now - began);
        step.planning.record(planned - began);
        step.forward.record(answered - planned);
        step.absorbing.record(now - answered);
    }

    pub(super) fn fail_steps(&mut self) {
        self.in_flight.drain(..).for_each(|flight| self.steps[flight.method as usize].failure.increment(1));
    }
}
