use penstock_ops::{Mask, Norm, NormKind, RopeStyle};
use serde_json::json;

use super::common::{set_sliding_window, sliding_layers};
use super::heads::scale_logits;
use super::llama::{Biases, with_rope};
use crate::config::Config;
use crate::spec::{LayerLayout, ModelSpec, VectorSlot};

/// Cohere 2 runs attention and the feed-forward side by side, from one LayerNorm without a bias. Only its layers with a
/// window have RoPE.
pub(super) fn cohere2(config: &Config) -> ModelSpec {
    let config = config.with_defaults(json!({
        "vocab_size": 256_000, "hidden_size": 8192, "intermediate_size": 22_528, "num_hidden_layers": 40,
        "num_attention_heads": 64, "max_position_embeddings": 8192, "tie_word_embeddings": true, "sliding_window": 4096,
    }));
    let mut spec = with_rope(&config, Biases::of_attention(&config));
    let period = config.size("sliding_window_pattern", 4);
    let slides = sliding_layers(&config, &spec, |index| (index + 1) % period != 0);
    set_sliding_window(&config, &mut spec, |index| slides[index]);
    let (hidden_size, eps, stack) = (spec.hidden_size(), config.or("layer_norm_eps", 1e-5), &mut spec.network.main);
    let norm = |module: &str| Some(Norm { kind: NormKind::Layer, ..VectorSlot::rms_norm(module, hidden_size, eps) });
    (stack.layout, stack.final_norm) = (LayerLayout::ParallelResidual, norm("model.norm"));
    stack.rotaries[0].style = RopeStyle::GptJ;
    stack.attentions_mut().filter(|(_, it)| it.scores.mask == Mask::Causal).for_each(|(_, it)| it.rotary = None);
    for (index, layer) in stack.layers.iter_mut().enumerate() {
        let module = format!("model.layers.{index}.input_layernorm");
        (layer.mixer.norm, layer.feed_forward.norm) = (norm(&module), norm(&module));
    }
    scale_logits(&config, &mut spec, config.or("logit_scale", 0.0625));
    spec
}
