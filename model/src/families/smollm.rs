use serde_json::json;

use super::common::{set_sliding_window, sliding_layers};
use super::llama::llama;
use crate::config::Config;
use crate::spec::ModelSpec;

/// SmolLM3 is Llama without RoPE in some layers (NoPE). Those may have a window.
pub(super) fn smollm3(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 128_256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16,
        "num_key_value_heads": 4, "max_position_embeddings": 32_768, "rope_theta": 2e6, "tie_word_embeddings": true,
    }));
    let mut spec = llama(config);
    let (layers, interval) = (spec.network.main.layers.len(), config.size("no_rope_layer_interval", 4));
    // Despite its name, the field has a one for each layer with RoPE.
    let listed = config.or("no_rope_layers", Vec::from_iter((1..=layers).map(|count| count % interval)));
    if listed.len() < layers {
        config.invalid("no_rope_layers", &format!("it must have an entry for each of the {layers} layers"));
    }
    let is_plain = |index: usize| listed.get(index) == Some(&0);
    spec.network.main.attentions_mut().filter(|(index, _)| is_plain(*index)).for_each(|(_, it)| it.rotary = None);
    let slides = sliding_layers(config, &spec, |index| config.or("use_sliding_window", false) && is_plain(index));
    set_sliding_window(config, &mut spec, |index| slides[index]);
    spec
}
