//! The towers that are SigLIP's ViT, which reads tiles of one size.

use penstock_ops::Activation;
use penstock_protocol::{PatchGrid, Sides};
use serde_json::json;

use super::common::{Stage, Text, Tower, convolution, layer, plain, side};
use crate::config::Config;
use crate::families::common::{Dense, Linear, activation, even_heads};
use crate::spec::{ImageAttention, MatrixSlot, Part, PatchPositions, VectorSlot, View};

/// Idefics3 and SmolVLM lay each square of patches side by side, and project that.
pub(super) fn idefics3(config: &Config, vision: &Config, text: &Text) -> Tower {
    let vision = &vision.with_defaults(json!({"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}));
    let (mut tower, merge) = (siglip(vision, "vision_model"), side(config, "scale_factor", 2));
    tower.grid = PatchGrid { merge, sides: Sides::Equal, ..tower.grid };
    let (outputs, inputs) = (text.spec.hidden_size(), tower.width() * merge * merge);
    let projection = Linear::new("connector.modality_projection.proj", outputs, inputs, false);
    tower.projector.extend([Stage::Concatenate, Stage::Linear(projection, Activation::Identity)]);
    tower
}

/// Gemma 3 averages each square of patches. In its decoder, an image's rows all see each other.
pub(super) fn gemma3(config: &Config, vision: &Config, text: &Text) -> Tower {
    let mut tower = siglip(vision, "vision_tower");
    let (patches, rows) = (patches_per_side(vision), config.size("mm_tokens_per_image", 256));
    let merge = (patches / rows.isqrt()).max(1);
    if rows * merge * merge != patches * patches {
        config.invalid("mm_tokens_per_image", &format!("it must be the square of a divisor of {patches}"));
    }
    tower.grid.merge = merge;
    let (width, at) = (tower.width(), |name: &str| format!("multi_modal_projector.{name}"));
    let mut norm = VectorSlot::rms_norm(&at("mm_soft_emb_norm"), width, vision.or("layer_norm_eps", 1e-6));
    norm.weight.0[0].views.push(View::Affine { times: 1.0, plus: 1.0 });
    let mut projection = Linear::new("", text.spec.hidden_size(), width, false);
    projection.weights.parts =
        vec![Part::new(at("mm_input_projection_weight"), [width, text.spec.hidden_size()]).viewed(View::Transposed)];
    let mean = Stage::Pool(((merge * merge) as f32).recip());
    tower.projector.extend([mean, Stage::Norm(norm), Stage::Linear(projection, Activation::Identity)]);
    tower.in_decoder.attention = ImageAttention::Bidirectional;
    tower
}

fn patches_per_side(vision: &Config) -> usize {
    (vision.count("image_size", 224, 1 << 14) / side(vision, "patch_size", 16)).max(1)
}

/// Its projector is only the final norm so far.
fn siglip(vision: &Config, module: &str) -> Tower {
    let (width, inner) = (vision.size("hidden_size", 768), vision.size("intermediate_size", 3072));
    let (heads, eps) = (even_heads(vision, "num_attention_heads", 12, width), vision.or("layer_norm_eps", 1e-6));
    let layers = (0..vision.layers("num_hidden_layers", 12)).map(|index| {
        let at = |name: &str| format!("{module}.encoder.layers.{index}.{name}");
        let [queries, keys, values, output] =
            ["q", "k", "v", "out"].map(|name| Linear::new(&at(&format!("self_attn.{name}_proj")), width, width, true));
        let mlp = Dense::new(
            Linear::new(&at("mlp.fc1"), inner, width, true),
            Linear::new(&at("mlp.fc2"), width, inner, true),
        );
        let norms = ["layer_norm1", "layer_norm2"].map(|name| VectorSlot::layer_norm(&at(name), width, eps));
        layer(norms, heads, [queries.fused_with(keys).fused_with(values), output], mlp)
    });
    let (patch, count) = (side(vision, "patch_size", 16), patches_per_side(vision));
    let grid = PatchGrid { patch, merge: 1, sides: Sides::Exactly(count) };
    let patches = convolution(&format!("{module}.embeddings.patch_embedding"), width, &[patch, patch], true);
    let table = MatrixSlot::table(&format!("{module}.embeddings.position_embedding"), count * count, width);
    let last = Stage::Norm(VectorSlot::layer_norm(&format!("{module}.post_layernorm"), width, eps));
    let activation = activation(vision, "hidden_act", "gelu_pytorch_tanh");
    Tower {
        positions: Some((table, PatchPositions::Nearest(count))),
        ..plain(grid, patches, activation, layers.collect(), vec![last])
    }
}
