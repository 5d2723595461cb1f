//! The server's limits: those that the flags give, and for the rest the most that the model and the machine allow.

use std::num::NonZeroUsize;

use indicatif::HumanBytes;
use penstock_model::{Model, ModelKind};
use penstock_protocol::{CacheLayout, LoadError};
use penstock_router::service::RequestLimits;
use penstock_scheduler::{Limits as BatchLimits, Speculation};

use crate::cli::flags::LimitFlags;
use crate::machine::cgroup::Cgroup;

/// On the CPU, more cache than this is taken only if one request needs it. The prefix cache would fill all that it is given.
const USUAL_CACHE_BYTES: usize = 4 << 30;
/// The length of a model that neither its config nor its tokenizer bounds.
const USUAL_LENGTH: usize = 2048;
/// Prompt tokens in one step. A GPU needs many to be kept busy, and is quickly done with them.
const CPU_PREFILL_TOKENS: usize = 512;
const GPU_PREFILL_TOKENS: usize = 2048;
const PROMPTS: usize = 128;
/// Texts in one request to a model that has only an encoder, as in OpenAI's API.
const TEXTS: usize = 2048;
/// Sequences in one step, counting beams and choices.
const SEQUENCES: usize = 1024;
/// Block numbers and positions are 32-bit.
const MOST_TOKENS: usize = 1 << 30;

/// What the limits depend on, besides the flags. With GPUs, the bytes are those on one of them.
pub struct Capacity {
    pub kind: ModelKind,
    pub positions: Option<usize>,
    pub tokenizer_length: Option<usize>,
    pub layout: CacheLayout,
    pub block_bytes: usize,
    /// What is free once the weights are loaded.
    pub spare_bytes: usize,
    pub on_gpu: bool,
    pub speculation: Speculation,
}

/// What a model is to run on.
#[derive(Clone, Copy)]
pub struct Machine {
    /// What is free on the host, or the most that the server may take of each GPU.
    pub memory: usize,
    pub shards: usize,
    pub on_gpu: bool,
}

impl Capacity {
    /// Of GPUs it is the most that can be hoped for, until their shards have measured it.
    pub fn of(
        model: &Model,
        draft: Option<&Model>,
        speculation: Speculation,
        tokenizer_length: Option<usize>,
        Machine { memory, shards, on_gpu }: Machine,
    ) -> Result<Self, LoadError> {
        let models = || [model].into_iter().chain(draft);
        for (most, name) in models().map(Model::max_shards).zip(["this model", "the draft model"]) {
            if shards > most {
                let cause =
                    format!("--num-shard is {shards}, and {name} splits over at most {most}: each needs a query head");
                return Err(LoadError::new(cause, "Lower --num-shard."));
            }
        }
        let parts = if on_gpu { shards } else { 1 };
        let weights = models().map(Model::weight_bytes).sum::<usize>() / parts;
        let spare_bytes = memory.checked_sub(weights).ok_or_else(|| {
            let [weights, memory] = [weights, memory].map(|bytes| HumanBytes(bytes as u64));
            let precision = model.held_as();
            let (cause, remedy) = match on_gpu {
                true => (
                    format!(
                        "the weights take {weights} of a GPU in {precision}, and at most {memory} is free for them"
                    ),
                    "Raise --num-shard or --cuda-memory-fraction, or serve with --device cpu.",
                ),
                false => (
                    format!("the weights take {weights} in {precision}, and {memory} of memory is free"),
                    "Give the server more memory.",
                ),
            };
            LoadError::new(
                cause,
                format!("{remedy} A 16-bit --dtype halves float32 weights, and --quantize shrinks any."),
            )
        })?;
        // The draft model's cache holds as many tokens as the other, so each block carries a share of it.
        let all_groups: usize = models().map(|it| it.block_bytes(shards) * it.cache_layout().groups.len()).sum();
        let layout = model.cache_layout();
        let block_bytes = all_groups.div_ceil(layout.groups.len()) / parts;
        Ok(Self {
            kind: model.kind(),
            positions: model.positions(),
            tokenizer_length,
            layout,
            block_bytes,
            spare_bytes,
            on_gpu,
            speculation,
        })
    }

    fn check_positions(&self, flag: &str, tokens: usize) -> Result<(), LoadError> {
        self.positions.filter(|&positions| tokens > positions).map_or(Ok(()), |positions| {
            let cause = format!("{flag} needs {tokens} positions, and the model has {positions}");
            Err(LoadError::new(cause, format!("Lower {flag}, or leave it out.")))
        })
    }

    /// A GPU's cache is all taken at the start, so it must fit. `need_less` begins the remedy.
    fn check_gpu(&self, tokens: usize, need_less: &str) -> Result<(), LoadError> {
        let blocks = tokens.div_ceil(self.layout.block_tokens) * self.layout.groups.len();
        let needed = blocks.saturating_mul(self.block_bytes);
        if needed <= self.spare_bytes {
            return Ok(());
        }
        let [needed, free] = [needed, self.spare_bytes].map(|bytes| HumanBytes(bytes as u64));
        Err(LoadError::new(
            format!("a KV cache for {tokens} tokens takes {needed} of a GPU, and {free} is free for it"),
            format!(
                "To make it fit, {need_less}raise --num-shard or --cuda-memory-fraction, lower \
                 --max-batch-prefill-tokens, or choose a 16-bit --dtype."
            ),
        ))
    }
}

pub fn derive(flags: &LimitFlags, capacity: &Capacity) -> Result<(RequestLimits, BatchLimits), LoadError> {
    let given = |flag: Option<NonZeroUsize>| flag.map(|value| value.get().min(MOST_TOKENS));
    let (input, total) = (given(flags.max_input_tokens.or(flags.max_input_length)), given(flags.max_total_tokens));
    let (size, groups) = (capacity.layout.block_tokens, capacity.layout.groups.len());
    // A decoder's prompt shares its limit with at least one new token. A source has a limit of its own.
    let (shared, sides) = if capacity.kind != ModelKind::Decoder { (0, 2) } else { (1, 1) };
    let native = capacity.positions.into_iter().chain(capacity.tokenizer_length).min().unwrap_or(USUAL_LENGTH);
    let native = native.max(input.map_or(0, |input| shared * (input + 1))).min(MOST_TOKENS);

    if capacity.kind == ModelKind::Pooling {
        return for_passages(flags, capacity, input.unwrap_or(native.min(total.unwrap_or(native))));
    }

    let blocks = match given(flags.max_batch_total_tokens) {
        Some(tokens) => tokens.div_ceil(size) * groups,
        None if capacity.on_gpu => (capacity.spare_bytes / capacity.block_bytes).min(MOST_TOKENS / size),
        None => {
            let one_request = sides * total.unwrap_or(native).max(input.unwrap_or(0)).div_ceil(size) * groups;
            let wanted = one_request.max(USUAL_CACHE_BYTES / capacity.block_bytes).min(MOST_TOKENS / size);
            wanted.min(capacity.spare_bytes / 4 * 3 / capacity.block_bytes)
        }
    };
    // An encoder-decoder always needs a block for its other side.
    let pooled = (blocks / groups).saturating_sub(sides - 1) * size;
    if capacity.on_gpu {
        let one_request = total.max(input.map(|input| input + shared)).map(|tokens| tokens + (sides - 1) * size);
        match (given(flags.max_batch_total_tokens), one_request) {
            (Some(tokens), _) => capacity.check_gpu(tokens, "lower --max-batch-total-tokens, "),
            (None, Some(tokens)) => capacity.check_gpu(tokens, "lower --max-total-tokens and --max-input-tokens, "),
            (None, None) => capacity.check_gpu(sides * size, ""),
        }?;
    }
    let more_cache = match flags.max_batch_total_tokens {
        Some(_) => "raise --max-batch-total-tokens",
        None => "give the server more memory, or choose a 16-bit --dtype",
    };
    if pooled == 0 {
        return Err(LoadError::new(
            "there is no room for a KV cache beside the weights",
            format!("To make room, {more_cache}."),
        ));
    }
    let total = total.unwrap_or(native.min(pooled).max(input.map_or(0, |input| shared * (input + 1))));
    let input = input.unwrap_or(if capacity.kind != ModelKind::Decoder { native.min(pooled) } else { total - 1 });

    for (flag, tokens) in [("--max-input-tokens", input + shared), ("--max-total-tokens", total)] {
        capacity.check_positions(flag, tokens)?;
        if tokens > pooled {
            let cause = format!("{flag} needs room for {tokens} tokens, and the KV cache has room for {pooled}");
            return Err(LoadError::new(cause, format!("Lower {flag}, or {more_cache}.")));
        }
    }
    if total < 2 || shared * input >= total {
        let cause =
            format!("--max-total-tokens ({total}) leaves no room for output after --max-input-tokens ({input})");
        return Err(LoadError::new(cause, "Raise the first, or lower the second."));
    }

    let requests = request_limits(flags, input, total);
    let batch = BatchLimits {
        layout: capacity.layout.clone(),
        blocks,
        prefill_tokens: prefill_tokens(flags, capacity).min(blocks * size),
        // Each choice counts as a request, and each beam does not.
        sequences: requests.concurrent_requests.saturating_mul(requests.beams).min(SEQUENCES),
        requests: flags.max_batch_size.map_or(usize::MAX, NonZeroUsize::get),
    };
    Ok((requests, batch))
}

/// For a model that has only an encoder, and reads passages of at most `length` tokens.
fn for_passages(
    flags: &LimitFlags,
    capacity: &Capacity,
    length: usize,
) -> Result<(RequestLimits, BatchLimits), LoadError> {
    capacity.check_positions("--max-input-tokens", length)?;
    let prompts = flags.max_client_batch_size.map_or(TEXTS, NonZeroUsize::get);
    let (layout, prefill_tokens) = (capacity.layout.clone(), prefill_tokens(flags, capacity).min(MOST_TOKENS));
    // No pool is made of them. They stand for the most that a step holds.
    let blocks = prefill_tokens.max(length).div_ceil(layout.block_tokens);
    let batch = BatchLimits { layout, blocks, prefill_tokens, sequences: 1, requests: usize::MAX };
    Ok((RequestLimits { prompts, ..request_limits(flags, length, length) }, batch))
}

fn request_limits(flags: &LimitFlags, input: usize, total: usize) -> RequestLimits {
    RequestLimits {
        concurrent_requests: flags.max_concurrent_requests.get(),
        input_tokens: input,
        total_tokens: total,
        choices: flags.max_best_of.get().min(SEQUENCES as u32),
        beams: flags.max_beams.get().min(SEQUENCES),
        stop_sequences: flags.max_stop_sequences,
        top_tokens: flags.max_top_n_tokens,
        prompts: flags.max_client_batch_size.map_or(PROMPTS, NonZeroUsize::get),
    }
}

fn prefill_tokens(flags: &LimitFlags, capacity: &Capacity) -> usize {
    let usual = if capacity.on_gpu { GPU_PREFILL_TOKENS } else { CPU_PREFILL_TOKENS };
    flags.max_batch_prefill_tokens.map_or(usual, usize::from)
}

/// The memory that this process could still take, by the machine's count and its container's.
pub fn available_memory() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    system.available_memory().min(Cgroup::own().room().unwrap_or(u64::MAX)) as usize
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use penstock_protocol::AttentionType;

    use super::*;

    fn decoder() -> Capacity {
        let layout = CacheLayout { block_tokens: 16, groups: vec![AttentionType::Full], rope_length: None };
        Capacity {
            kind: ModelKind::Decoder,
            positions: Some(8192),
            tokenizer_length: None,
            layout,
            block_bytes: 1 << 20,
            spare_bytes: 64 << 30,
            on_gpu: false,
            speculation: Speculation::default(),
        }
    }

    fn t5() -> Capacity {
        Capacity { kind: ModelKind::EncoderDecoder, positions: None, tokenizer_length: Some(512), ..decoder() }
    }

    /// The longest input, the longest total, and the tokens in the cache; or the cause of the refusal.
    fn limits(capacity: Capacity, flags: &str) -> Result<(usize, usize, usize), String> {
        let cli = crate::cli::Cli::parse_from(["penstock"].into_iter().chain(flags.split_whitespace()));
        let (requests, batch) = derive(&cli.flags.engine.limits, &capacity).map_err(|error| error.cause)?;
        Ok((requests.input_tokens, requests.total_tokens, batch.blocks * 16))
    }

    #[test]
    fn the_defaults_are_the_least_that_the_model_the_tokenizer_and_the_cache_allow() {
        assert_eq!(limits(decoder(), ""), Ok((8191, 8192, 65_536)));
        assert_eq!(limits(decoder(), "--max-batch-total-tokens 256"), Ok((255, 256, 256)));
        assert_eq!(limits(Capacity { spare_bytes: 128 << 20, ..decoder() }, ""), Ok((1535, 1536, 1536)));
        assert_eq!(limits(Capacity { positions: Some(131_072), ..decoder() }, ""), Ok((131_071, 131_072, 131_072)));
    }

    #[test]
    fn a_source_has_a_limit_of_its_own_which_may_pass_the_tokenizers() {
        assert_eq!(limits(t5(), ""), Ok((512, 512, 65_536)));
        assert_eq!(limits(t5(), "--max-input-length 4000 --max-total-tokens 100"), Ok((4000, 100, 65_536)));
        assert_eq!(limits(t5(), "--max-batch-total-tokens 256"), Ok((240, 240, 256)));
    }

    #[test]
    fn a_gpu_gives_the_cache_all_its_room_and_refuses_more_with_the_bytes() {
        let gpu = |spare_bytes| Capacity { on_gpu: true, spare_bytes, ..decoder() };
        assert_eq!(limits(gpu(64 << 30), ""), Ok((8191, 8192, 1 << 20)));
        assert_eq!(limits(gpu(64 << 20), "--max-batch-total-tokens 1024"), Ok((1023, 1024, 1024)));
        for flags in ["--max-batch-total-tokens 1025", "--max-total-tokens 1025", "--max-input-tokens 1024"] {
            let cause = limits(gpu(64 << 20), flags).unwrap_err();
            assert!(cause.contains("65.00 MiB") && cause.contains("64.00 MiB"), "{cause}");
        }
        assert!(limits(gpu(1000), "").unwrap_err().contains("1.00 MiB"));
    }

    #[test]
    fn limits_that_contradict_each_other_are_refused_with_both_numbers() {
        for (flags, words) in [
            ("--max-total-tokens 9000", ["9000", "8192"]),
            ("--max-total-tokens 512 --max-batch-total-tokens 256", ["512", "256"]),
            ("--max-input-tokens 600 --max-total-tokens 512", ["600", "512"]),
        ] {
            let cause = limits(decoder(), flags).unwrap_err();
            assert!(words.iter().all(|word| cause.contains(word)), "{cause}");
        }
    }
}
