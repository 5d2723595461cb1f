//! T5: the original, and the gated v1.1 and Flan.

use penstock_kernels::{Activation, Attention, Mask, RelativeBias};
use penstock_protocol::LoadError;

use super::{Linear, activation, scores, tied};
use crate::Config;
use crate::spec::{
    CrossAttention, Embedding, FeedForward, Heads, Layer, MatrixSlot, ModelSpec, Network, Part, SelfAttention, Stack,
    Sublayer, VectorSlot, View, Wiring,
};

/// A table of biases is kept for each distance up to `relative_attention_max_distance`, so that needs a bound.
const FARTHEST: usize = 1 << 14;

struct T5 {
    vocabulary: usize,
    width: usize,
    inner: usize,
    heads: Heads,
    eps: f32,
    gated: bool,
    activation: Activation,
    buckets: usize,
    reach: usize,
}

pub(super) fn t5(config: &Config) -> Result<ModelSpec, LoadError> {
    let t5 = T5::read(config)?;
    let layers = config.layers("num_layers", 6)?;
    let encoder = t5.stack("encoder", layers, Mask::Full);
    let mut decoder = t5.stack("decoder", config.layers("num_decoder_layers", layers)?, Mask::Causal);
    if config.or("scale_decoder_outputs", config.or("tie_word_embeddings", true)?)? {
        let scale = View::Affine { times: (t5.width as f64).sqrt().recip(), plus: 0.0 };
        decoder.final_norm.iter_mut().for_each(|norm| norm.gain.0[0].views.push(scale.clone()));
    }
    let head = Linear::new("lm_head", t5.vocabulary, t5.width, false);
    Ok(ModelSpec {
        network: Network { encoder: Some(encoder), decoder, head },
        base_prefix: "",
        tied: tied(config, true, &["shared", "encoder.embed_tokens", "decoder.embed_tokens"])?,
        positions: None,
        overflows_float16: true,
    })
}

impl T5 {
    fn read(config: &Config) -> Result<Self, LoadError> {
        let projection = config.or("feed_forward_proj", "relu".to_owned())?;
        let default_activation =
            if projection == "gated-gelu" { "gelu_new" } else { projection.trim_start_matches("gated-") };
        let heads = config.size("num_heads", 8)?;
        Ok(Self {
            vocabulary: config.size("vocab_size", 32_128)?,
            width: config.size("d_model", 512)?,
            inner: config.size("d_ff", 2048)?,
            heads: Heads { queries: heads, cached: heads, size: config.size("d_kv", 64)? },
            eps: config.or("layer_norm_epsilon", 1e-6)?,
            gated: config.or("is_gated_act", projection.starts_with("gated-"))?,
            activation: activation(config, "dense_act_fn", default_activation)?,
            buckets: config.size("relative_attention_num_buckets", 32)?,
            reach: config.count("relative_attention_max_distance", 128, FARTHEST)?,
        })
    }

    fn stack(&self, side: &str, layers: usize, mask: Mask) -> Stack<MatrixSlot, VectorSlot> {
        let tokens = MatrixSlot::table(&format!("{side}.embed_tokens"), self.vocabulary, self.width);
        // The first layer's biases serve every layer.
        let name = format!("{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight");
        let buckets = (-(self.reach as i64)..=self.reach as i64).map(|distance| self.bucket(distance, mask));
        let biases = Part::new(name, [self.buckets, self.heads.queries]);
        let biases = biases.viewed(View::Rows(buckets.collect())).viewed(View::Transposed);
        Stack {
            embedding: Embedding { tokens, scale: 1.0, positions: None, norm: None },
            heads: self.heads,
            rotaries: Vec::new(),
            wiring: Wiring::NormBefore,
            layers: (0..layers).map(|index| self.layer(&format!("{side}.block.{index}"), mask, &biases)).collect(),
            final_norm: Some(VectorSlot::rms_norm(&format!("{side}.final_layer_norm"), self.width, self.eps)),
        }
    }

    fn layer(&self, block: &str, mask: Mask, biases: &Part) -> Layer<MatrixSlot, VectorSlot> {
        let (is_decoder, attended) = (mask == Mask::Causal, self.heads.queries * self.heads.size);
        let norm = |at: usize| VectorSlot::rms_norm(&format!("{block}.layer.{at}.layer_norm"), self.width, self.eps);
        let project = |module: &str| Linear::new(&format!("{block}.layer.{module}"), attended, self.width, false);
        let output = |module: &str| Linear::new(&format!("{block}.layer.{module}"), self.width, attended, false);
        let unscaled = |mask: Mask| Attention { scale: 1.0, ..scores(self.heads, mask) };

        let bias = Some(RelativeBias { table: VectorSlot(vec![biases.clone()]), reach: self.reach });
        let attention = SelfAttention {
            input: project("0.SelfAttention.q")
                .beside(project("0.SelfAttention.k"))
                .beside(project("0.SelfAttention.v")),
            rotary: None,
            scores: Attention { bias, ..unscaled(mask) },
            output: output("0.SelfAttention.o"),
        };
        let cross_attention = is_decoder.then(|| CrossAttention {
            queries: project("1.EncDecAttention.q"),
            source: project("1.EncDecAttention.k").beside(project("1.EncDecAttention.v")),
            scores: unscaled(Mask::Full),
            output: output("1.EncDecAttention.o"),
        });
        let last = if is_decoder { 2 } else { 1 };
        let dense = |module: &str| format!("{block}.layer.{last}.DenseReluDense.{module}");
        let widen = |module: &str| Linear::new(&dense(module), self.inner, self.width, false);
        let feed_forward = FeedForward {
            up: if self.gated { widen("wi_0").gating(widen("wi_1")) } else { widen("wi") },
            activation: self.activation,
            down: Linear::new(&dense("wo"), self.width, self.inner, false),
        };
        Layer {
            attention: Sublayer { norm: norm(0), body: attention },
            cross_attention: cross_attention.map(|body| Sublayer { norm: norm(1), body }),
            feed_forward: Sublayer { norm: norm(last), body: feed_forward },
        }
    }

    /// The bucket of a key `distance` after its query. Some distances fall on a bucket's very edge, so this rounds as
    /// transformers does: in float32, step by step.
    fn bucket(&self, distance: i64, mask: Mask) -> u32 {
        let (buckets, first, distance) = match mask {
            Mask::Full => (self.buckets / 2, if distance > 0 { self.buckets / 2 } else { 0 }, distance.unsigned_abs()),
            _ => (self.buckets, 0, distance.min(0).unsigned_abs()),
        };
        let (exact, distance) = (buckets / 2, distance as usize);
        let share = (distance as f32 / exact as f32).ln() / (self.reach as f64 / exact as f64).ln() as f32;
        let far = exact.saturating_add((share * (buckets - exact) as f32) as usize).min(buckets.saturating_sub(1));
        (first + if distance < exact { distance } else { far }) as u32
    }
}
