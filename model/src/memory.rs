//! The memory plan: how many KV cache blocks and state slots fit beside the weights, and so how long a request may be.

use indicatif::HumanBytes;
use penstock_ops::Mask;
use penstock_protocol::{CacheLayout, ImageLimits, LoadError, WorkerSize};

use crate::kind::ModelKind;
use crate::model::Model;
use crate::step_defaults::StepDefaults;

/// On the CPU, a larger KV cache is taken only if one request needs it, since the prefix cache would fill any size.
const DEFAULT_CACHE_BYTES: usize = 4 << 30;
/// The context length of a model that neither its config nor its tokenizer bounds.
const DEFAULT_LENGTH: usize = 2048;
/// The same for the source of an encoder whose attention is all local, as LongT5's is.
const LOCAL_ENCODER_LENGTH: usize = 16_384;
/// A model with recurrent layers gets at most one state slot for every so many tokens of its KV cache.
const TOKENS_PER_SLOT: usize = 64;
/// However small `--max-batch-total-tokens` is, a chat needs these for its state and its snapshots.
const FEWEST_SLOTS: usize = 8;
/// On the CPU, the default cache grows to hold this many large states. That is enough for 32 beams.
const USUAL_SLOTS: usize = 48;
/// Block numbers and positions are 32-bit.
const MAX_TOKENS: usize = 1 << 30;
const WITHOUT_TOWER: &str = " --max-images 0 leaves out the vision tower.";

/// The token limits that the flags give. The plan chooses those that are left out.
#[derive(Clone, Copy, Default)]
pub struct RequestedLimits {
    pub input_tokens: Option<usize>,
    pub total_tokens: Option<usize>,
    /// `--max-batch-total-tokens`, which is the size of the KV cache.
    pub cache_tokens: Option<usize>,
    pub prefill_tokens: Option<usize>,
}

pub struct MemoryPlan {
    pub input_tokens: usize,
    pub total_tokens: usize,
    pub prefill_tokens: usize,
    pub blocks: usize,
    pub slots: usize,
    pub images: Option<ImageLimits>,
}

/// What the plan depends on, besides the flags. With GPUs, the bytes are those on one of them.
pub struct Capacity {
    pub kind: ModelKind,
    pub positions: Option<usize>,
    pub tokenizer_length: Option<usize>,
    /// Without it, an input has the same limits as an output.
    pub source: Option<SourceCapacity>,
    /// It is `None` unless a vision tower is to be loaded.
    pub images: Option<ImageLimits>,
    /// What the tower's buffers take for the largest tiles. On a GPU they are no part of the spare bytes.
    pub tower_bytes: usize,
    pub layout: CacheLayout,
    pub block_bytes: usize,
    /// One sequence's recurrent state. It is zero for a model without recurrent layers.
    pub slot_bytes: usize,
    /// The memory that is free once the weights are loaded.
    pub spare_bytes: usize,
    pub on_gpu: bool,
    pub defaults: StepDefaults,
}

/// The limits on an encoder-decoder's source.
#[derive(Clone, Copy)]
pub struct SourceCapacity {
    positions: Option<usize>,
    /// The length that the model and its tokenizer allow.
    native: usize,
    /// The length whose activations fit in the memory that the KV cache leaves, since a source is encoded in one pass.
    encodable: usize,
}

impl SourceCapacity {
    fn of(model: &Model, tokenizer_length: Option<usize>, spare_bytes: usize) -> Option<Self> {
        let encoder = model.spec.network.encoder.as_ref().filter(|_| model.kind() == ModelKind::EncoderDecoder)?;
        let is_local = encoder.attentions().all(|attention| attention.scores.mask != Mask::Full);
        let usual = if is_local { LOCAL_ENCODER_LENGTH } else { DEFAULT_LENGTH };
        let positions = model.input_positions();
        // A window of audio always fills the encoder.
        let tokenizer_length = tokenizer_length.filter(|_| encoder.embedding.stem.is_none());
        let native = positions.into_iter().chain(tokenizer_length).min().unwrap_or(usual).min(MAX_TOKENS);
        let slots = model.spec.network.slots().matrices;
        let projections = slots.iter().filter(|slot| slot.role.is_in_layers());
        let widest = projections.map(|slot| slot.inputs().max(slot.outputs())).max().unwrap_or(0);
        // A row is in three buffers as wide as the stream, in two as wide as a projection, and in the scratch cache.
        let row = 3 * encoder.embedding.tokens.inputs() + 2 * widest + 2 * encoder.heads().kv_width();
        Some(Self { positions, native, encodable: (spare_bytes / 4 / (row * size_of::<f32>())).max(DEFAULT_LENGTH) })
    }
}

/// What a model is to run on.
#[derive(Clone, Copy)]
pub struct Machine {
    /// The host's free memory, or the most that the server may take of each GPU.
    pub memory: usize,
    pub shards: usize,
    pub on_gpu: bool,
}

impl Capacity {
    /// For GPUs this is an upper bound, until their shards have measured their free memory.
    pub fn of(
        model: &Model,
        draft: Option<&Model>,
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
        let weights = models().map(|model| match shards {
            1 => model.weight_bytes(),
            _ if on_gpu => model.shard_weight_bytes(shards).into_iter().max().unwrap_or(0),
            _ => model.shard_weight_bytes(shards).into_iter().sum(),
        });
        let towers = model.planned_tower_bytes(shards).into_iter();
        let tower = if on_gpu { towers.max().unwrap_or(0) } else { towers.sum() };
        let weights = weights.sum::<usize>() + tower;
        let spare_bytes = memory.checked_sub(weights).ok_or_else(|| {
            let [weights, memory] = [weights, memory].map(|bytes| HumanBytes(bytes as u64));
            let precision = model.dtype_name();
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
            let without_tower = if tower > 0 { WITHOUT_TOWER } else { "" };
            LoadError::new(cause, format!("{remedy} {}{without_tower}", model.how_to_shrink()))
        })?;
        // On the CPU, the tower's buffers are in the quarter that the KV cache leaves, and are touched only as needed.
        let images = match on_gpu {
            true => model.image_limits(spare_bytes / 3, usize::MAX),
            false => model.image_limits(spare_bytes / 5 / shards, spare_bytes / 20 / shards),
        };
        let tower_bytes = images.map_or(0, |(_, bytes)| bytes * shards / parts);
        // The draft model's cache holds as many tokens as the other, so each block carries a share of it.
        // A draft head has a block for each of the other's.
        let groups = |it: &Model| if it.features().is_some() { model } else { it }.cache_groups.groups.len();
        let all_groups: usize = models().map(|it| it.block_bytes(shards) * groups(it)).sum();
        let layout = model.cache_layout();
        let block_bytes = all_groups.div_ceil(layout.groups.len()) / parts;
        let draft_states = draft.map_or(0, |it| it.state_bytes(shards) * WorkerSize::DRAFT_SLOTS / parts);
        Ok(Self {
            kind: model.kind(),
            positions: model.positions(),
            tokenizer_length,
            source: SourceCapacity::of(model, tokenizer_length, spare_bytes),
            images: images.map(|(limits, _)| limits),
            tower_bytes,
            layout,
            block_bytes,
            slot_bytes: model.state_bytes(shards) / parts,
            spare_bytes: spare_bytes.saturating_sub(draft_states + if on_gpu { tower_bytes } else { 0 }),
            on_gpu,
            defaults: if on_gpu { StepDefaults::on_gpu(spare_bytes) } else { StepDefaults::CPU },
        })
    }

    /// Takes no more than `spare_bytes` beside the weights, since other models have the rest.
    pub fn keep_to(&mut self, spare_bytes: usize) {
        let part = (spare_bytes as f64 / self.spare_bytes.max(1) as f64).min(1.0);
        if let Some(source) = &mut self.source {
            source.encodable = ((source.encodable as f64 * part) as usize).max(DEFAULT_LENGTH);
        }
        if let Some(images) = self.images.as_mut().filter(|_| !self.on_gpu) {
            images.cached_rows = (images.cached_rows as f64 * part) as usize;
        }
        self.spare_bytes = spare_bytes;
        if self.on_gpu {
            self.defaults = StepDefaults::on_gpu(spare_bytes);
        }
    }

    /// The longest source that the model and its tokenizer allow, whatever the memory.
    pub fn native_source_length(&self) -> Option<usize> {
        self.source.map(|source| source.native)
    }

    /// The context length of the model and its tokenizer, whatever the memory.
    pub fn native_length(&self) -> usize {
        self.positions.into_iter().chain(self.tokenizer_length).min().unwrap_or(DEFAULT_LENGTH).min(MAX_TOKENS)
    }

    pub fn plan(&self, requested: RequestedLimits) -> Result<MemoryPlan, LoadError> {
        let RequestedLimits { input_tokens, total_tokens, cache_tokens, prefill_tokens } = requested;
        let [input, total, cache_tokens, prefill_tokens] =
            [input_tokens, total_tokens, cache_tokens, prefill_tokens].map(|flag| flag.map(|it| it.min(MAX_TOKENS)));
        // An image whose rows attend to each other must fit in one chunk.
        let whole_image = self.images.filter(|images| images.is_bidirectional).map_or(0, |images| images.most_rows());
        let prefill_tokens = prefill_tokens.unwrap_or(self.defaults.prefill_tokens).max(whole_image);
        let (layout, block_tokens) = (&self.layout, self.layout.block_tokens);
        let is_decoder = self.kind == ModelKind::Decoder;
        // A decoder's prompt shares its limit with at least one new token. A source has a limit of its own.
        let (new_tokens, sides) = if is_decoder { (1, 1) } else { (0, 2) };
        let min_total = input.map_or(0, |input| new_tokens * (input + 1));
        let native = self.native_length().max(min_total).min(MAX_TOKENS);

        if self.kind == ModelKind::Pooling {
            let length = input.unwrap_or(native.min(total.unwrap_or(native)));
            check_positions("--max-input-tokens", length, self.positions)?;
            // A pooling model keeps no KV cache, so its blocks only stand for the most that a step holds.
            let blocks = prefill_tokens.max(length).div_ceil(block_tokens);
            return Ok(MemoryPlan {
                input_tokens: length,
                total_tokens: length,
                prefill_tokens,
                blocks,
                slots: 0,
                images: None,
            });
        }

        let native_input = self.source.map_or(native, |source| source.native.min(source.encodable));
        let in_every_group = |tokens: usize| tokens.div_ceil(block_tokens) * layout.groups.len();
        let asked = total.max(input.map(|input| input + new_tokens));
        let slots = self.slots(cache_tokens, asked, prefill_tokens);
        let states = slots * self.slot_bytes;
        let room = self.room().saturating_sub(states);
        let blocks = match cache_tokens {
            Some(tokens) => in_every_group(tokens),
            None if self.on_gpu => (room / self.block_bytes).min(MAX_TOKENS / block_tokens),
            None => {
                let tokens = total.unwrap_or(native).max(input.unwrap_or(0));
                let one_request = layout.peak_blocks(tokens, prefill_tokens)
                    + layout.source_blocks(tokens.max(input.unwrap_or(native_input)));
                let usual = (DEFAULT_CACHE_BYTES - states.min(DEFAULT_CACHE_BYTES / 2)) / self.block_bytes;
                one_request.max(usual).min(MAX_TOKENS / block_tokens).min(room / self.block_bytes)
            }
        };
        let prefill_tokens = prefill_tokens.min(blocks * block_tokens).max(1);
        // An encoder-decoder always needs a block in each group of its other side.
        let other_side = (sides - 1) * block_tokens;
        let longest_output = layout.longest_sequence(blocks.saturating_sub(layout.source_groups), prefill_tokens);
        let source_blocks = blocks.saturating_sub(layout.groups.len()).checked_div(layout.source_groups);
        let longest = source_blocks.map_or(longest_output, |blocks| longest_output.min(blocks * block_tokens));
        if self.on_gpu {
            let check_request =
                |tokens, need_less| self.check_gpu(tokens, layout.peak_blocks(tokens, prefill_tokens), room, need_less);
            match (cache_tokens, asked) {
                (Some(tokens), _) => self.check_gpu(tokens, blocks, room, "lower --max-batch-total-tokens, "),
                (None, Some(tokens)) => {
                    check_request(tokens + other_side, "lower --max-total-tokens and --max-input-tokens, ")
                }
                (None, None) => check_request(sides * block_tokens, ""),
            }?;
        }
        let more_cache = match cache_tokens {
            Some(_) => "raise --max-batch-total-tokens",
            None => "give the server more memory, or choose a 16-bit --dtype",
        };
        if longest == 0 {
            let remedy = format!("To make room, {more_cache}.");
            return Err(LoadError::new("there is no room for a KV cache beside the weights", remedy));
        }
        let total = total.unwrap_or(native.min(longest).max(min_total));
        let input = input.unwrap_or(if is_decoder { total - 1 } else { native_input.min(longest) });

        let input_positions = self.source.map_or(self.positions, |source| source.positions);
        let mut limits = [
            ("--max-input-tokens", input + new_tokens, input_positions),
            ("--max-total-tokens", total, self.positions),
        ];
        // A decoder's default input follows from the total, so an error has to name the flag that was given.
        if input_tokens.is_none() {
            limits.reverse();
        }
        for (flag, tokens, positions) in limits {
            check_positions(flag, tokens, positions)?;
            if tokens > longest {
                let cause = format!("{flag} needs room for {tokens} tokens, and the KV cache has room for {longest}");
                return Err(LoadError::new(cause, format!("Lower {flag}, or {more_cache}.")));
            }
        }
        if total < 2 || is_decoder && input >= total {
            let cause =
                format!("--max-total-tokens ({total}) leaves no room for output after --max-input-tokens ({input})");
            return Err(LoadError::new(cause, "Raise the first, or lower the second."));
        }
        let images =
            self.images.map(|images| images.lowered(input.saturating_mul(images.grid.merge.pow(2)), prefill_tokens));
        Ok(MemoryPlan { input_tokens: input, total_tokens: total, prefill_tokens, blocks, slots, images })
    }

    /// The most that blocks and slots take by default.
    fn room(&self) -> usize {
        if self.on_gpu { self.spare_bytes } else { self.spare_bytes / 4 * 3 }
    }

    /// How many slots of recurrent state to keep. They bound how many sequences run at once, and the blocks bound how
    /// long those are, so each gets about half of the room. The length that the flags have `asked` for comes first.
    fn slots(&self, cache_tokens: Option<usize>, asked: Option<usize>, chunk: usize) -> usize {
        if self.slot_bytes == 0 {
            return 0;
        }
        let (room, layout) = (self.room(), &self.layout);
        let token_bytes = (layout.groups.len() * self.block_bytes).div_ceil(layout.block_tokens);
        let one_request = layout.peak_blocks(asked.unwrap_or(self.native_length()), chunk) * self.block_bytes;
        // Blocks are of no use once every slot has enough of them for the longest request.
        let half = (room / 2).max(room / (self.slot_bytes + one_request) * self.slot_bytes);
        let share = match (cache_tokens, asked) {
            (Some(tokens), _) if self.on_gpu => {
                room.saturating_sub(tokens.next_multiple_of(layout.block_tokens) * token_bytes)
            }
            (Some(tokens), _) => room.saturating_sub(tokens * token_bytes).max(room / 4),
            (None, Some(_)) => room.saturating_sub(one_request).min(half),
            (None, None) => room.saturating_sub(one_request).clamp(room / 4, half),
        };
        let with_tokens = self.slot_bytes + TOKENS_PER_SLOT * token_bytes;
        let usual = match self.on_gpu {
            true => room / with_tokens,
            false => (DEFAULT_CACHE_BYTES / with_tokens.max(2 * self.slot_bytes)).max(USUAL_SLOTS),
        };
        let wanted = usual.min(cache_tokens.unwrap_or(MAX_TOKENS) / TOKENS_PER_SLOT).max(FEWEST_SLOTS);
        wanted.min(share / self.slot_bytes).max(1)
    }

    /// A GPU's KV cache is allocated whole at the start, so the `blocks` for these `tokens` must fit in `room`.
    /// `need_less` begins the remedy.
    fn check_gpu(&self, tokens: usize, blocks: usize, room: usize, need_less: &str) -> Result<(), LoadError> {
        let needed = blocks.saturating_mul(self.block_bytes);
        if needed <= room {
            return Ok(());
        }
        let [needed, free] = [needed, room].map(|bytes| HumanBytes(bytes as u64));
        let without_tower = if self.images.is_some() { WITHOUT_TOWER } else { "" };
        Err(LoadError::new(
            format!("a KV cache for {tokens} tokens takes {needed} of a GPU, and {free} is free for it"),
            format!(
                "To make it fit, {need_less}raise --num-shard or --cuda-memory-fraction, lower \
                 --max-batch-prefill-tokens, or choose a 16-bit --dtype.{without_tower}"
            ),
        ))
    }
}

fn check_positions(flag: &str, tokens: usize, positions: Option<usize>) -> Result<(), LoadError> {
    positions.filter(|&positions| tokens > positions).map_or(Ok(()), |positions| {
        let cause = format!("{flag} needs {tokens} positions, and the model has {positions}");
        Err(LoadError::new(cause, format!("Lower {flag}, or leave it out.")))
    })
}

#[cfg(test)]
mod tests {
    use penstock_protocol::AttentionType::{Full, SlidingWindow};

    use super::*;

    fn decoder() -> Capacity {
        let layout = CacheLayout { block_tokens: 16, groups: vec![Full], source_groups: 0, rope_length: None };
        Capacity {
            kind: ModelKind::Decoder,
            positions: Some(8192),
            tokenizer_length: None,
            source: None,
            tower_bytes: 0,
            images: None,
            layout,
            block_bytes: 1 << 20,
            slot_bytes: 0,
            spare_bytes: 64 << 30,
            on_gpu: false,
            defaults: StepDefaults::CPU,
        }
    }

    fn t5() -> Capacity {
        let layout = CacheLayout { source_groups: 1, ..decoder().layout };
        Capacity { kind: ModelKind::EncoderDecoder, layout, positions: None, tokenizer_length: Some(512), ..decoder() }
    }

    /// The longest input, the longest total, and the tokens in the cache; or the cause of the refusal.
    fn limits(capacity: Capacity, flags: &str) -> Result<(usize, usize, usize), String> {
        plan(capacity, flags).map(|plan| (plan.input_tokens, plan.total_tokens, plan.blocks * 16))
    }

    fn plan(capacity: Capacity, flags: &str) -> Result<MemoryPlan, String> {
        let flag = |name: &str| flags.split(' ').skip_while(|word| *word != name).nth(1).map(|it| it.parse().unwrap());
        let requested = RequestedLimits {
            input_tokens: flag("--max-input-tokens"),
            total_tokens: flag("--max-total-tokens"),
            cache_tokens: flag("--max-batch-total-tokens"),
            prefill_tokens: None,
        };
        capacity.plan(requested).map_err(|error| error.cause)
    }

    /// The slots and the longest total of a hybrid with 262k positions, whose blocks and slots take so many KiB. All
    /// must fit in the spare `mebibytes`.
    fn hybrid([block, slot]: [usize; 2], mebibytes: usize, on_gpu: bool, flags: &str) -> (usize, usize) {
        let (block_bytes, slot_bytes, spare_bytes) = (block << 10, slot << 10, mebibytes << 20);
        let capacity = Capacity { positions: Some(262_144), block_bytes, slot_bytes, spare_bytes, on_gpu, ..decoder() };
        let plan = plan(capacity, flags).unwrap();
        assert!(plan.blocks * block_bytes + plan.slots * slot_bytes <= spare_bytes);
        (plan.slots, plan.total_tokens)
    }

    const SMALL_HYBRID: [usize; 2] = [192, 19 << 10];
    const LARGE_HYBRID: [usize; 2] = [1024, 150 << 10];

    #[test]
    fn on_the_cpu_states_take_half_of_the_default_cache_or_a_quarter_of_a_small_machine() {
        assert_eq!(hybrid(SMALL_HYBRID, 64 << 10, false, ""), (107, 262_144));
        assert_eq!(hybrid(LARGE_HYBRID, 64 << 10, false, ""), (48, 262_144));
        assert_eq!(hybrid(SMALL_HYBRID, 2048, false, ""), (20, 98_640));
        assert_eq!(hybrid(SMALL_HYBRID, 2048, false, "--max-total-tokens 8192"), (40, 8192));
        assert_eq!(hybrid(SMALL_HYBRID, 2048, false, "--max-total-tokens 128000"), (1, 128_000));
        let slots = |tokens| hybrid(SMALL_HYBRID, 64 << 10, false, &format!("--max-batch-total-tokens {tokens}")).0;
        assert_eq!([64, 2048, 100_000].map(slots), [8, 32, 107]);
    }

    #[test]
    fn on_a_gpu_states_take_what_the_longest_request_or_the_flags_leave() {
        assert_eq!(hybrid(LARGE_HYBRID, 60 << 10, true, ""), (204, 262_144));
        assert_eq!(hybrid(LARGE_HYBRID, 20 << 10, true, ""), (34, 246_080));
        assert_eq!(hybrid(LARGE_HYBRID, 20 << 10, true, "--max-total-tokens 32768"), (68, 32_768));
        assert_eq!(hybrid(LARGE_HYBRID, 20 << 10, true, "--max-batch-total-tokens 65536"), (109, 65_536));
        // A state as small as a few blocks gets one slot for every 64 tokens.
        assert_eq!(hybrid([192, 256], 10 << 10, true, ""), (10_240, 262_144));
        let full = Capacity { slot_bytes: 150 << 20, spare_bytes: 100 << 20, on_gpu: true, ..decoder() };
        assert!(limits(full, "").unwrap_err().contains("0 B is free"));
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
        assert_eq!(limits(t5(), "--max-input-tokens 4000 --max-total-tokens 100"), Ok((4000, 100, 65_536)));
        assert_eq!(limits(t5(), "--max-batch-total-tokens 256"), Ok((240, 240, 256)));
        // Of 32 blocks, the decoder needs two, and the rest hold ten for each of the source's three groups.
        let layout = CacheLayout { groups: vec![SlidingWindow(128), Full], source_groups: 3, ..t5().layout };
        assert_eq!(limits(Capacity { layout, ..t5() }, "--max-batch-total-tokens 256"), Ok((160, 160, 512)));
    }

    #[test]
    fn a_sliding_window_takes_only_its_own_room_of_the_longest_context() {
        let with = |groups, on_gpu| {
            let layout = CacheLayout { groups, ..decoder().layout };
            let defaults = if on_gpu { StepDefaults::on_gpu(400 << 20) } else { StepDefaults::CPU };
            Capacity { layout, on_gpu, defaults, spare_bytes: 400 << 20, ..decoder() }
        };
        let (mixed, flags) = (|| vec![SlidingWindow(128), Full], "--max-batch-total-tokens 2048");
        // Of 256 blocks, the window and a chunk of 512 tokens take at most 41.
        assert_eq!(limits(with(mixed(), false), flags), Ok((3439, 3440, 4096)));
        assert_eq!(limits(with(vec![SlidingWindow(128)], false), flags), Ok((8191, 8192, 2048)));
        // The default cache grows past 4 GiB only by the 8,192 blocks and the 41 that one request holds.
        let long = Capacity { positions: Some(131_072), spare_bytes: 64 << 30, ..with(mixed(), false) };
        assert_eq!(limits(long, ""), Ok((131_071, 131_072, (8192 + 41) * 16)));
        // Of a GPU's 400 blocks, the window and a chunk of 2048 take at most 137.
        assert_eq!(limits(with(mixed(), true), "--max-total-tokens 4208"), Ok((4207, 4208, 6400)));
        assert!(limits(with(mixed(), true), "--max-total-tokens 4209").unwrap_err().contains("401.00 MiB"));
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
            ("--max-total-tokens 9000", ["--max-total-tokens needs 9000", "8192"]),
            ("--max-input-tokens 9000", ["--max-input-tokens needs 9001", "8192"]),
            ("--max-total-tokens 512 --max-batch-total-tokens 256", ["--max-total-tokens needs room for 512", "256"]),
            ("--max-input-tokens 600 --max-total-tokens 512", ["600", "512"]),
        ] {
            let cause = limits(decoder(), flags).unwrap_err();
            assert!(words.iter().all(|word| cause.contains(word)), "{cause}");
        }
    }
}
