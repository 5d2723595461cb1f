//! Builds Qwen4's per-layer n-gram embeddings (PLE).

use std::collections::BTreeSet;
use std::ops::Range;

use penstock_ops::{Activation, Convolution, Fusion, MAX_HISTORY, Norm};
use penstock_protocol::Token;
use serde_json::Value;

use super::common::Linear;
use super::llama::rms_norm_eps;
use super::recurrent::convolution;
use crate::config::Config;
use crate::spec::{Alias, MAX_NGRAM, MatrixSlot, ModelSpec, NgramEmbedding, NgramHash, Part, Role, VectorSlot, View};

/// These count all layers together. They are far above any model's, and bound the work that a config can ask for.
const MAX_HEADS: usize = 2048;
const MAX_PARTS: usize = 1 << 15;
/// The step of SplitMix64, which makes the multipliers.
const GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;

/// An RMSNorm that adds one to its weight, and multiplies its output by `times`.
pub(super) fn zero_centered_norm(module: &str, width: usize, eps: f32, times: f64) -> Norm<VectorSlot> {
    let mut norm = VectorSlot::rms_norm(module, width, eps);
    norm.weight.0[0].views.push(View::Affine { times, plus: times });
    norm
}

/// The spec must have hyper-connections.
pub(super) fn add_ngram_embeddings(config: &Config, spec: &mut ModelSpec) {
    let (numbers, layers) = (config.or("ple_layer_ids", BTreeSet::<usize>::new()), spec.network.main.layers.len());
    if numbers.iter().any(|number| !(1..=layers).contains(number)) {
        return config.invalid("ple_layer_ids", &format!("it must list layers by their numbers from 1 to {layers}"));
    }
    if numbers.is_empty() {
        return;
    }
    let (hidden_size, eps, longest) =
        (spec.hidden_size(), rms_norm_eps(config), config.count("ngram_size", 3, MAX_NGRAM));
    if longest < 2 {
        return config.invalid("ngram_size", "an n-gram has at least two tokens");
    }
    let heads = (longest - 1) * config.count("heads_per_ngram", 8, (MAX_HEADS / numbers.len() / (longest - 1)).max(1));
    let width = config.size("ple_embed_dim", hidden_size);
    if !width.is_multiple_of(heads) {
        return config.invalid("ple_embed_dim", &format!("it must be a multiple of the {heads} n-gram heads"));
    }
    let table = SavedTable {
        width: width / heads,
        padding: config.size("make_ngram_vocab_size_divisible_by", 128),
        parts: config.count("split_ngram_parts", 512, MAX_PARTS / numbers.len()),
    };
    let (taps, eos) = (config.count("ple_conv_kernel_size", 4, MAX_HISTORY / longest + 1), first_eos(config));
    let mut primes = (config.length("ngram_vocab_size_base", 20_000_000) as u32..).filter(|&number| is_prime(number));
    let (seed, vocabulary) = (config.or("seed", 1234_i64) as u64, spec.network.main.embedding.tokens.outputs() as u64);
    let hyper = spec.network.main.hyper.as_mut().expect("the embeddings are added to residual streams");
    let all = hyper.count * hidden_size;
    for (index, number) in (0..).zip(numbers) {
        let module = format!("layers.{}.ple.ple_embedding", number - 1);
        let at = |name: &str| format!("model.layers.{}.ple.{name}", number - 1);
        let sizes = Vec::from_iter(primes.by_ref().take(heads));
        let multiplier = |place: u64| {
            let random = split_mix(seed.wrapping_add(10_007 * index).wrapping_add(GAMMA.wrapping_mul(place)));
            (2 * (random % (i64::MAX as u64 / vocabulary / 2)) + 1) as i64
        };
        // A GGUF file lists them, and has no seed.
        let multipliers = config.or("ple_layer_multipliers", Vec::from_iter((1..=longest as u64).map(multiplier)));
        if multipliers.len() != longest {
            config.invalid("ple_layer_multipliers", &format!("it must list {longest} numbers"));
        }
        let (channels, norm) = (0..all, |name: &str| zero_centered_norm(&at(name), all, eps, 1.0));
        let plain = convolution(&at("conv1d"), &[channels], taps, false);
        hyper.connections[2 * (number - 1)].ngrams = Some(NgramEmbedding {
            tables: table.by_head(&at("ple_embedding.ngram_embedding"), &sizes),
            held: sizes.iter().map(|&size| 0..size).collect(),
            hash: NgramHash { module, multipliers, sizes, eos },
            key: Linear::new(&at("key_proj"), all, width, false),
            value: Linear::new(&at("value_proj"), hidden_size, width, false),
            key_norm: norm("norm_key"),
            query_norm: norm("norm_query"),
            convolution_norm: norm("norm_conv"),
            convolution: Convolution { dilation: longest, activation: Activation::Silu, ..plain },
        });
    }
}

/// A layer's heads follow each other in one table, which is saved in parts of equally many rows, or whole.
struct SavedTable {
    width: usize,
    /// Its rows are a multiple of this.
    padding: usize,
    parts: usize,
}

impl SavedTable {
    /// The last head takes the padding, so that no part is left unused.
    fn by_head(&self, module: &str, sizes: &[u32]) -> Vec<MatrixSlot> {
        let mut bounds = vec![0];
        sizes.iter().for_each(|&size| bounds.push(bounds[bounds.len() - 1] + size as usize));
        let (width, total) = (self.width, bounds[sizes.len()].next_multiple_of(self.padding));
        bounds[sizes.len()] = total;
        let each = total.div_ceil(self.parts);
        let part = |index: usize, rows: &Range<usize>| {
            let (first, end) = (index * each, total.min((index + 1) * each));
            let alias = Alias { name: format!("{module}.weight"), shape: vec![total, width], start: first * width };
            let saved = Part::new(format!("{module}.shard_{index}.weight"), [end - first, width]);
            Part { alias: Some(alias), ..saved }
                .viewed(View::Range(rows.start.max(first) - first..rows.end.min(end) - first))
        };
        let head = |rows: Range<usize>| MatrixSlot {
            parts: (rows.start / each..rows.end.div_ceil(each)).map(|index| part(index, &rows)).collect(),
            fusion: Fusion::Stacked,
            role: Role::default(),
        };
        bounds.windows(2).map(|pair| head(pair[0]..pair[1])).collect()
    }
}

fn first_eos(config: &Config) -> Token {
    let first = config.peek("eos_token_id").map(|ids| ids.get(0).unwrap_or(ids));
    first.and_then(Value::as_u64).and_then(|id| id.try_into().ok()).unwrap_or_else(|| {
        config.invalid("eos_token_id", "n-gram embeddings need the id of the token that ends a text");
        0
    })
}

fn is_prime(number: u32) -> bool {
    number > 1 && (2..=number.isqrt()).all(|divisor| !number.is_multiple_of(divisor))
}

fn split_mix(state: u64) -> u64 {
    let state = state.wrapping_add(GAMMA);
    let state = (state ^ state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let state = (state ^ state >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    state ^ state >> 31
}
