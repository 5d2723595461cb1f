//! T5: the original, the gated v1.1 and Flan, mT5, UMT5 and LongT5.

use penstock_ops::{Activation, Attention, Mask, RelativeBias};
use serde_json::json;

use super::classes::{CLASSIFIER, ENCODER, is_saved_as};
use super::common::{Dense, FeedForward, Layer, Linear, Stack, activation, heads, tied};
use super::heads::with_classification_head;
use crate::config::Config;
use crate::spec::{
    CrossAttention, DecoderStart, Embedding, Heads, LayerLayout, MatrixSlot, Mixer, ModelSpec, Part, SelfAttention,
    SideKeys, SideOrigin, Sublayer, VectorSlot, View,
};

/// A table of biases is kept for each distance up to `relative_attention_max_distance`, so that needs a bound.
const MAX_RELATIVE_DISTANCE: usize = 1 << 14;

pub(super) fn t5(config: &Config) -> ModelSpec {
    scaled(config, T5::read(config))
}

/// UMT5 is T5 at mT5's sizes, with position biases of its own in every layer.
pub(super) fn umt5(config: &Config) -> ModelSpec {
    let config = &with_mt5_sizes(config);
    scaled(config, T5 { shares_biases: false, ..T5::read(config) })
}

/// LongT5 is T5 with local attention in its encoder, to which transient global attention adds a key for each block.
pub(super) fn longt5(config: &Config) -> ModelSpec {
    let radius = config.or::<u32>("local_radius", 127) as usize;
    let (module, global_block) = match config.text("encoder_attention_type", "local").as_str() {
        "local" => ("LocalSelfAttention", None),
        "transient-global" => ("TransientGlobalSelfAttention", Some(config.size("global_block_size", 16))),
        _ => {
            config.unsupported("encoder_attention_type", "It implements local and transient-global.");
            ("LocalSelfAttention", None)
        }
    };
    let encoder = Mixing { module, mask: Mask::Band { before: radius, after: radius }, global_block };
    scaled(config, T5 { encoder, ..T5::read(config) })
}

fn scaled(config: &Config, t5: T5) -> ModelSpec {
    let mut spec = unscaled(config, t5);
    // Only the language head takes a scaled output.
    if spec.network.head.tokens().is_some()
        && config.or("scale_decoder_outputs", config.or("tie_word_embeddings", true))
    {
        let scale = View::Affine { times: (spec.hidden_size() as f64).sqrt().recip(), plus: 0.0 };
        spec.network.main.final_norm.iter_mut().for_each(|norm| norm.weight.0[0].views.push(scale.clone()));
    }
    spec
}

/// mT5 is T5 v1.1, and never scales its decoder's output.
pub(super) fn mt5(config: &Config) -> ModelSpec {
    let config = &with_mt5_sizes(config);
    unscaled(config, T5::read(config))
}

fn with_mt5_sizes(config: &Config) -> Config {
    config.with_defaults(json!({
        "vocab_size": 250_112, "d_ff": 1024, "num_layers": 8, "num_heads": 6, "feed_forward_proj": "gated-gelu",
    }))
}

fn unscaled(config: &Config, t5: T5) -> ModelSpec {
    let layers = config.layers("num_layers", 6);
    let classifies = is_saved_as(config, CLASSIFIER);
    let prefix = if classifies { "transformer." } else { "" };
    let encoder = t5.stack(&format!("{prefix}encoder"), layers, t5.encoder);
    if is_saved_as(config, ENCODER) {
        let tied = ["shared", "encoder.embed_tokens"].map(|module| format!("{module}.weight")).into();
        return ModelSpec { tied, overflows_float16: true, ..ModelSpec::of_encoder("", encoder) };
    }
    let decoder =
        t5.stack(&format!("{prefix}decoder"), config.layers("num_decoder_layers", layers), Mixing::plain(Mask::Causal));
    let tables = ["shared", "encoder.embed_tokens", "decoder.embed_tokens"].map(|module| format!("{prefix}{module}"));
    let tied = tied(config, true, &tables.each_ref().map(String::as_str));
    let spec = ModelSpec { overflows_float16: true, ..ModelSpec::new(prefix, Some(encoder), decoder, tied) };
    if !classifies {
        return spec;
    }
    let start = config.optional("decoder_start_token_id").unwrap_or_else(|| config.or("pad_token_id", 0));
    with_classification_head(&config.with_defaults(json!({"eos_token_id": 1})), spec, DecoderStart::Token(start))
}

struct T5 {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    heads: Heads,
    eps: f32,
    gated: bool,
    activation: Activation,
    buckets: Buckets,
    /// Whether the first layer's position biases serve every layer.
    shares_biases: bool,
    encoder: Mixing,
}

/// A stack's kind of self-attention.
#[derive(Clone, Copy)]
struct Mixing {
    module: &'static str,
    mask: Mask,
    global_block: Option<usize>,
}

impl Mixing {
    fn plain(mask: Mask) -> Self {
        Self { module: "SelfAttention", mask, global_block: None }
    }
}

/// How relative positions are bucketed into the rows of a table of attention biases.
pub(super) struct Buckets {
    pub(super) count: usize,
    pub(super) max_distance: usize,
}

impl T5 {
    fn read(config: &Config) -> Self {
        let config = &config.with_aliases(&[("hidden_size", "d_model"), ("num_attention_heads", "num_heads")]);
        let projection = config.text("feed_forward_proj", "relu");
        let default_activation =
            if projection == "gated-gelu" { "gelu_new" } else { projection.trim_start_matches("gated-") };
        let count = config.size("num_heads", 8);
        Self {
            vocab_size: config.size("vocab_size", 32_128),
            hidden_size: config.size("d_model", 512),
            intermediate_size: config.size("d_ff", 2048),
            heads: heads(config, count, count, config.size("d_kv", 64)),
            eps: config.or("layer_norm_epsilon", 1e-6),
            gated: config.or("is_gated_act", projection.starts_with("gated-")),
            activation: activation(config, "dense_act_fn", default_activation),
            buckets: Buckets {
                count: config.size("relative_attention_num_buckets", 32),
                max_distance: config.count("relative_attention_max_distance", 128, MAX_RELATIVE_DISTANCE),
            },
            shares_biases: true,
            encoder: Mixing::plain(Mask::Full),
        }
    }

    fn stack(&self, side: &str, layers: usize, mixing: Mixing) -> Stack {
        Stack {
            embedding: Embedding::new(MatrixSlot::table(
                &format!("{side}.embed_tokens"),
                self.vocab_size,
                self.hidden_size,
            )),
            rotaries: Vec::new(),
            layout: LayerLayout::PreNorm,
            activation: self.activation,
            layers: (0..layers).map(|index| self.layer(side, index, mixing)).collect(),
            final_norm: Some(VectorSlot::rms_norm(&format!("{side}.final_layer_norm"), self.hidden_size, self.eps)),
            hyper: None,
        }
    }

    fn layer(&self, side: &str, index: usize, Mixing { module: own, mask, global_block }: Mixing) -> Layer {
        let block = format!("{side}.block.{index}");
        let (is_decoder, attended) = (mask == Mask::Causal, self.heads.num_heads * self.heads.head_dim);
        let norm =
            |at: usize| VectorSlot::rms_norm(&format!("{block}.layer.{at}.layer_norm"), self.hidden_size, self.eps);
        let project = |module: &str| Linear::new(&format!("{block}.layer.{module}"), attended, self.hidden_size, false);
        let output = |module: &str| Linear::new(&format!("{block}.layer.{module}"), self.hidden_size, attended, false);
        let unscaled = |mask: Mask| Attention { scale: 1.0, ..Attention::new(self.heads, mask) };
        let biased = |table: &str, mask: Mask, block: usize| {
            let holder = if self.shares_biases { 0 } else { index };
            let name = format!("{side}.block.{holder}.layer.0.{own}.{table}.weight");
            let table = VectorSlot(vec![self.buckets.biases(&name, [self.buckets.count, self.heads.num_heads], mask)]);
            Attention {
                bias: Some(RelativeBias { table, max_distance: self.buckets.max_distance, block }),
                ..unscaled(mask)
            }
        };

        let [queries, keys, values] = ["q", "k", "v"].map(|part| project(&format!("0.{own}.{part}")));
        let input = queries.fused_with(keys).fused_with(values);
        let mut attention =
            SelfAttention::new(input, biased("relative_attention_bias", mask, 1), output(&format!("0.{own}.o")));
        attention.side = global_block.map(|size| {
            let norm = VectorSlot::rms_norm(
                &format!("{block}.layer.0.{own}.global_input_layer_norm"),
                self.hidden_size,
                self.eps,
            );
            let scores = biased("global_relative_attention_bias", Mask::Full, size);
            Box::new(SideKeys { origin: SideOrigin::Globals { block: size, norm }, scores })
        });
        let cross_attention = is_decoder.then(|| CrossAttention {
            queries: project("1.EncDecAttention.q"),
            source: project("1.EncDecAttention.k").fused_with(project("1.EncDecAttention.v")),
            scores: unscaled(Mask::Full),
            output: output("1.EncDecAttention.o"),
        });
        let last = if is_decoder { 2 } else { 1 };
        let dense = |module: &str| format!("{block}.layer.{last}.DenseReluDense.{module}");
        let up_proj = |module: &str| Linear::new(&dense(module), self.intermediate_size, self.hidden_size, false);
        let up = if self.gated { up_proj("wi_0").gating(up_proj("wi_1")) } else { up_proj("wi") };
        let down = Linear::new(&dense("wo"), self.hidden_size, self.intermediate_size, false);
        Layer {
            mixer: Sublayer::new(norm(0), Mixer::Attention(attention)),
            cross_attention: cross_attention.map(|body| Sublayer::new(norm(1), body)),
            feed_forward: Sublayer::new(norm(last), FeedForward::Dense(Dense::new(up, down))),
        }
    }
}

impl Buckets {
    /// The table called `name`, with a row for each head and a bias for each distance.
    pub(super) fn biases(&self, name: &str, shape: [usize; 2], mask: Mask) -> Part {
        let buckets =
            (-(self.max_distance as i64)..=self.max_distance as i64).map(|distance| self.bucket(distance, mask));
        Part::new(name, shape).viewed(View::Rows(buckets.collect())).viewed(View::Transposed)
    }

    /// The bucket of a key `distance` after its query. Some distances fall on a bucket's very edge, so this rounds as
    /// transformers does: in float32, step by step.
    fn bucket(&self, distance: i64, mask: Mask) -> u32 {
        let (buckets, first, distance) = match mask.is_causal() {
            false => (self.count / 2, if distance > 0 { self.count / 2 } else { 0 }, distance.unsigned_abs()),
            true => (self.count, 0, distance.min(0).unsigned_abs()),
        };
        let (exact, distance) = (buckets / 2, distance as usize);
        let share = (distance as f32 / exact as f32).ln() / (self.max_distance as f64 / exact as f64).ln() as f32;
        let far = exact.saturating_add((share * (buckets - exact) as f32) as usize).min(buckets.saturating_sub(1));
        (first + if distance < exact { distance } else { far }) as u32
    }
}
