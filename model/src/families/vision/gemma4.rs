//! Gemma 4's tower, whose layers are like its decoder's.

use std::sync::Arc;

use penstock_ops::{Activation, Heads};
use penstock_protocol::{PatchGrid, Sides};

use super::common::{Stage, Text, Tower, TowerLayer, layer, plain, rope_base, saved_as, side};
use crate::config::Config;
use crate::families::common::{Dense, Linear, activation, heads};
use crate::families::llama::rms_norm_eps;
use crate::spec::{
    Bounds, Clipping, ImageAttention, MatrixSlot, Part, PatchPositions, PixelOrder, Scalar, VectorSlot, View, inv_freq,
};

pub(super) fn gemma4(_: &Config, vision: &Config, text: &Text) -> Tower {
    let (width, eps) = (vision.size("hidden_size", 768), rms_norm_eps(vision));
    let (num_heads, num_kv_heads) = (vision.size("num_attention_heads", 12), vision.size("num_key_value_heads", 12));
    let heads = heads(vision, num_heads, num_kv_heads, vision.size("head_dim", 64));
    let layers = (0..vision.layers("num_hidden_layers", 16)).map(|index| block(vision, index, heads)).collect();

    let (patch, merge) = (side(vision, "patch_size", 16), side(vision, "pooling_kernel_size", 3));
    let mut projector = vec![Stage::Pool((width as f32).sqrt() / (merge * merge) as f32)];
    if vision.or("standardize", false) {
        projector.push(Stage::Standardize(["std_bias", "std_scale"].map(|name| {
            let row = Part::new(format!("vision_tower.{name}"), [width]).viewed(View::Transposed);
            MatrixSlot { parts: vec![row], ..MatrixSlot::table("", 1, width) }
        })));
    }
    let projection = Linear::new("embed_vision.embedding_projection", text.spec.hidden_size(), width, false);
    projector.push(Stage::Norm(VectorSlot::weightless_norm(width, eps)));
    projector.push(Stage::Linear(projection, Activation::Identity));

    let count = vision.size("position_embedding_size", 10_240);
    let mut table = MatrixSlot::table("", 2 * count, width);
    table.parts[0].name = "vision_tower.patch_embedder.position_embedding_table".into();
    saved_as(&mut table.parts[0], vec![2, count, width]);
    let patches = Linear::new("vision_tower.patch_embedder.input_proj", width, 3 * patch * patch, false);
    let grid = PatchGrid { patch, merge, sides: Sides::AtMost(count) };
    let mut tower = Tower {
        pixels: PixelOrder::Interleaved,
        positions: Some((table, PatchPositions::ByAxis(count))),
        inv_freq: inv_freq(rope_base(vision, heads, 100.0), heads.head_dim / 4).repeat(2),
        ..plain(grid, patches, activation(vision, "hidden_activation", "gelu_pytorch_tanh"), layers, projector)
    };
    if text.config.peek("use_bidirectional_attention").is_some_and(|it| it == "vision") {
        tower.in_decoder.attention = ImageAttention::BidirectionalInWindows;
    }
    tower.in_decoder.filler = text.config.or("pad_token_id", 0);
    if tower.in_decoder.filler as usize >= text.spec.network.main.embedding.tokens.outputs() {
        text.config.invalid("pad_token_id", "it must be below `vocab_size`");
    }
    tower
}

fn block(vision: &Config, index: usize, heads: Heads) -> TowerLayer {
    let (width, inner) = (vision.size("hidden_size", 768), vision.size("intermediate_size", 3072));
    let (size, eps) = (heads.head_dim, rms_norm_eps(vision));
    let at = |name: &str| format!("vision_tower.encoder.layers.{index}.{name}");
    let linear = |name: &str, outputs, inputs| Linear::new(&at(&format!("{name}_proj.linear")), outputs, inputs, false);
    let norm = |name: &str| VectorSlot::rms_norm(&at(name), width, eps);
    let rotated = |name: &str, count: usize| {
        let mut projection = linear(name, count * size, width);
        let mut norm = VectorSlot::rms_norm(&at(&format!("{name}_norm")), size, eps);
        projection.weights.parts[0].views.push(View::Rows(neox_order(count, size)));
        norm.weight.0[0].views.push(View::Rows(neox_order(1, size)));
        (projection, norm)
    };
    let (queries, query_norm) = rotated("self_attn.q", heads.num_heads);
    let (keys, key_norm) = rotated("self_attn.k", heads.num_kv_heads);
    let input = queries.fused_with(keys).fused_with(linear("self_attn.v", heads.num_kv_heads * size, width));
    let output = linear("self_attn.o", width, heads.num_heads * size);

    let [gate, up] = ["mlp.gate", "mlp.up"].map(|name| linear(name, inner, width));
    let (up, clipping) = if vision.or("use_clipped_linears", false) {
        let modules = ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"];
        (up, Some(Box::new(Clipping { gate, inner, bounds: modules.map(|name| bounds(&at(&format!("{name}_proj")))) })))
    } else {
        (gate.gating(up), None)
    };
    let norms = [norm("input_layernorm"), norm("pre_feedforward_layernorm")];
    let mut layer = layer(norms, heads, [input, output], Dense::new(up, linear("mlp.down", width, inner)));
    let attention = &mut layer.attention.body;
    attention.head_norms = Some([query_norm, key_norm]);
    attention.value_norm = Some(VectorSlot::weightless_norm(size, eps));
    attention.scores.scale = 1.0;
    layer.attention.output_norm = Some(norm("post_attention_layernorm"));
    layer.mlp.output_norm = Some(norm("post_feedforward_layernorm"));
    TowerLayer { clipping, ..layer }
}

/// Gemma 4 rotates a head's first half by the column and its second by the row, each within itself. In this order of
/// the quarters, one NeoX-style rotation does both. Queries and keys take the same order, so no score changes.
fn neox_order(heads: usize, size: usize) -> Arc<[u32]> {
    let quarter = size / 4;
    let starts = (0..heads).flat_map(|head| [2, 0, 3, 1].map(|index| head * size + index * quarter));
    starts.flat_map(|start| start as u32..(start + quarter) as u32).collect()
}

fn bounds(module: &str) -> Bounds {
    let [input, output] = ["input", "output"].map(|side| {
        ["min", "max"].map(|end| {
            let mut slot = VectorSlot::new(format!("{module}.{side}_{end}"), 1);
            saved_as(&mut slot.0[0], Vec::new());
            Scalar { slot, value: 0.0 }
        })
    });
    Bounds { input, output }
}
