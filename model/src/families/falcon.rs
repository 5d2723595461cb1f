use penstock_ops::Alibi;

use super::bloom::{Sizes, alibi};
use super::common::{activation, even_heads, heads};
use super::llama::add_rope;
use super::rotary::RopeConfig;
use crate::config::Config;
use crate::spec::{LayerLayout, ModelSpec};

/// Falcon is BLOOM with RoPE or ALiBi, with fewer KV heads, and with attention beside the feed-forward or before it.
pub(super) fn falcon(config: &Config) -> ModelSpec {
    let config = &config.with_aliases(&[("n_embed", "hidden_size")]);
    let (is_new, is_parallel) = (config.or("new_decoder_architecture", false), config.unless_off("parallel_attn"));
    let norms = match (is_new, is_parallel, config.optional::<usize>("num_ln_in_parallel_attn")) {
        (false, false, _) => ["input_layernorm", "post_attention_layernorm"],
        (true, true, None | Some(2)) => ["ln_attn", "ln_mlp"],
        (_, true, None | Some(1)) => ["input_layernorm"; 2],
        (true, false, _) => {
            config.invalid("parallel_attn", "`new_decoder_architecture` needs it to be true");
            ["input_layernorm"; 2]
        }
        (_, true, Some(_)) => {
            config.invalid("num_ln_in_parallel_attn", "it must be 1, or 2 with `new_decoder_architecture`");
            ["input_layernorm"; 2]
        }
    };
    let hidden_size = config.size("hidden_size", 4544);
    let all = even_heads(config, "num_attention_heads", 71, hidden_size);
    let kv_heads = match (is_new, config.unless_off("multi_query")) {
        (true, _) => config.size("num_kv_heads", all.num_heads),
        (false, true) => 1,
        (false, false) => all.num_heads,
    };
    let sizes = Sizes {
        vocab_size: config.size("vocab_size", 65_024),
        hidden_size,
        intermediate_size: config.size("ffn_hidden_size", 4 * hidden_size),
        layers: config.layers("num_hidden_layers", 32),
        heads: heads(config, all.num_heads, kv_heads, all.head_dim),
    };
    let mut spec = sizes.build(config, config.or("bias", false), norms);
    let (has_alibi, stack) = (config.or("alibi", false), &mut spec.network.main);
    stack.activation = activation(config, "activation", "gelu");
    stack.layout = if is_parallel { LayerLayout::ParallelResidual } else { LayerLayout::PreNorm };
    for (_, attention) in stack.attentions_mut() {
        // Unlike BLOOM's, its biases are scaled with the scores.
        let alibi = Alibi { scale: attention.scores.scale, rounds_to_bfloat16: true, ..alibi(sizes.heads) };
        (attention.scores.alibi, attention.rotary) = if has_alibi { (Some(alibi), None) } else { (None, Some(0)) };
    }
    if !has_alibi {
        spec.positions = Some(config.length("max_position_embeddings", 2048));
        add_rope(&mut spec, |size, positions| RopeConfig::new(config, size, positions));
    }
    spec
}
