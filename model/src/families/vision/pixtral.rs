//! Pixtral's tower, which is a bidirectional Llama over the patches of a whole image.

use penstock_ops::Activation;
use penstock_protocol::{PatchGrid, Sides};

use super::common::{Stage, Text, Tower, convolution, layer, plain, rope_base, side};
use crate::config::Config;
use crate::families::common::{Linear, activation, even_heads};
use crate::families::llama::rms_norm_eps;
use crate::families::moe::gated_mlp;
use crate::spec::{VectorSlot, inv_freq};

const EPS: f32 = 1e-5;

/// Mistral 3 merges each square of patches by a projection, and takes that through an MLP.
pub(super) fn mistral3(config: &Config, vision: &Config, text: &Text) -> Tower {
    let (width, inner) = (vision.size("hidden_size", 1024), vision.size("intermediate_size", 4096));
    let heads = even_heads(vision, "num_attention_heads", 16, width);
    if config.peek("vision_feature_layer").is_some_and(|layer| layer != -1) {
        config.unsupported("vision_feature_layer", "It projects the output of the tower's last layer, which is -1.");
    }
    let layers = (0..vision.layers("num_hidden_layers", 24)).map(|index| {
        let at = |name: &str| format!("vision_tower.transformer.layers.{index}.{name}");
        let [queries, keys, values, output] =
            ["q", "k", "v", "o"].map(|name| Linear::new(&at(&format!("attention.{name}_proj")), width, width, false));
        let norms = ["attention_norm", "ffn_norm"].map(|name| VectorSlot::rms_norm(&at(name), width, EPS));
        let mlp = gated_mlp(&at("feed_forward"), width, inner);
        layer(norms, heads, [queries.fused_with(keys).fused_with(values), output], mlp)
    });

    let (patch, merge) = (side(vision, "patch_size", 16), side(config, "spatial_merge_size", 2));
    let (outputs, bias) = (text.spec.hidden_size(), config.or("multimodal_projector_bias", false));
    let at = |name: &str| format!("multi_modal_projector.{name}");
    let merging = Linear::new(&at("patch_merger.merging_layer"), width, width * merge * merge, false);
    let projector = vec![
        Stage::Norm(VectorSlot::rms_norm(&at("norm"), width, rms_norm_eps(text.config))),
        Stage::Interleave,
        Stage::Linear(merging, Activation::Identity),
        Stage::Linear(
            Linear::new(&at("linear_1"), outputs, width, bias),
            activation(config, "projector_hidden_act", "gelu"),
        ),
        Stage::Linear(Linear::new(&at("linear_2"), outputs, outputs, bias), Activation::Identity),
    ];

    // The row takes every other frequency, and the column those between.
    let all = inv_freq(rope_base(vision, heads, 1e4), heads.head_dim / 2);
    let by_axis = [0, 1].into_iter().flat_map(|first| all.iter().skip(first).step_by(2).copied());
    let patches = convolution("vision_tower.patch_conv", width, &[patch, patch], false);
    let grid = PatchGrid { patch, merge, sides: Sides::Any };
    Tower {
        norm: Some(VectorSlot::rms_norm("vision_tower.ln_pre", width, EPS)),
        inv_freq: by_axis.collect(),
        ..plain(grid, patches, activation(vision, "hidden_act", "gelu"), layers.collect(), projector)
    }
}
