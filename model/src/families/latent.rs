//! Multi-head latent attention (MLA), as DeepSeek names and sizes it.

use penstock_ops::{Attention, Heads, MAX_HEAD_SIZE, MAX_LATENT_SIZE, Mask, RopeStyle};
use serde_json::Value;

use super::common::Linear;
use super::llama::{Biases, add_rope, without_rope};
use super::rotary::RopeConfig;
use crate::config::Config;
use crate::spec::{Latent, MatrixSlot, ModelSpec, QueryRank, SelfAttention, VectorSlot, View};

/// The norms of the two latents do not follow `rms_norm_eps`.
const EPS: f32 = 1e-6;
/// Each head has two matrices of its own in each layer.
const MAX_HEADS: usize = 256;

/// Builds Llama with latent attention. `query_rank` is the default of `q_lora_rank`, which is null for none.
pub(super) fn with_latent_attention(config: &Config, query_rank: usize, style: RopeStyle) -> ModelSpec {
    let (rank, rope) = (config.count("kv_lora_rank", 512, MAX_HEAD_SIZE), config.size("qk_rope_head_dim", 64));
    if rank + rope > MAX_LATENT_SIZE {
        config.unsupported("qk_rope_head_dim", &format!("With `kv_lora_rank` it may add up to {MAX_LATENT_SIZE}."));
    }
    let (nope, value) = (config.size("qk_nope_head_dim", 128), config.size("v_head_dim", 128));
    let has_query_rank = config.peek("q_lora_rank") != Some(&Value::Null);
    let query_rank = has_query_rank.then(|| config.size("q_lora_rank", query_rank));
    let num_heads = config.count("num_attention_heads", 32, MAX_HEADS);

    // Llama's heads are replaced below, and serve only to size RoPE.
    let mut base = config.clone();
    base.set("head_dim", rope.min(MAX_HEAD_SIZE));
    base.set("num_key_value_heads", 1);
    let mut spec = without_rope(&base, Biases::default());
    let fields = RopeConfig::new(config, rope, 1).partial("partial_rotary_factor", 1.0);
    if fields.rotary_dim != rope {
        let section = fields.section.as_ref().filter(|section| section.has("partial_rotary_factor"));
        section.unwrap_or(config).unsupported("partial_rotary_factor", "RoPE rotates all of `qk_rope_head_dim`.");
    }
    let scale = ((nope + rope) as f32).sqrt().recip() * fields.section.as_ref().map_or(1.0, yarn_mscale).powi(2);
    add_rope(&mut spec, |_, positions| RopeConfig { positions, ..fields });
    spec.network.main.rotaries[0].style = style;

    let (hidden_size, bias) = (spec.hidden_size(), config.or("attention_bias", false));
    let heads = Heads { num_heads, num_kv_heads: 1, head_dim: rank + rope, value_dim: rank, latent: true, index: None };
    for (index, attention) in spec.network.main.attentions_mut() {
        let at = |module: &str| format!("model.layers.{index}.self_attn.{module}");
        let norm = |module: &str, width: usize| VectorSlot::rms_norm(&at(module), width, EPS);
        let queries = |module: &str, inputs: usize| Linear::new(&at(module), num_heads * (nope + rope), inputs, false);
        // Each head has the rows for its key, and then those for its value.
        let up = |head: usize, first: usize, rows: usize, view: Option<View>| {
            let mut slot = MatrixSlot::table(&at("kv_b_proj"), num_heads * (nope + value), rank);
            let start = head * (nope + value) + first;
            slot.parts[0].views.extend([View::Range(start..start + rows)].into_iter().chain(view));
            slot
        };
        let latent = Latent {
            query_rank: query_rank.map(|rank| QueryRank {
                rank,
                linear: Linear::new(&at("q_a_proj"), rank, hidden_size, bias),
                norm: norm("q_a_layernorm", rank),
            }),
            queries: query_rank.map_or_else(|| queries("q_proj", hidden_size), |rank| queries("q_b_proj", rank)),
            norm: norm("kv_a_layernorm", rank),
            keys: (0..num_heads).map(|head| up(head, 0, nope, Some(View::Transposed))).collect(),
            values: (0..num_heads).map(|head| up(head, nope, value, None)).collect(),
        };
        let input = Linear::new(&at("kv_a_proj_with_mqa"), rank + rope, hidden_size, bias);
        let output = Linear::new(&at("o_proj"), hidden_size, num_heads * value, bias);
        let plain = SelfAttention::new(input, Attention { scale, ..Attention::new(heads, Mask::Causal) }, output);
        *attention = SelfAttention { latent: Some(Box::new(latent)), rotary: Some(0), ..plain };
    }
    spec
}

/// Under any RoPE scaling, `mscale_all_dim` scales whole queries and keys, and not only the part that is rotated.
fn yarn_mscale(section: &Config) -> f32 {
    let is_scaled = section.text("rope_type", &section.text("type", "default")) != "default";
    let all_dim = section.or("mscale_all_dim", 0.0);
    if !is_scaled || all_dim == 0.0 {
        return 1.0;
    }
    section.require("factor");
    (0.1 * all_dim * section.positive("factor").unwrap_or(1.0).max(1.0).ln() + 1.0) as f32
}
