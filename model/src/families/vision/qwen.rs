//! Qwen's towers, which read an image of any size whole. The decoder gives its rows positions by M-RoPE.

use penstock_ops::{Activation, Heads, Norm};
use penstock_protocol::{PatchGrid, Sides};
use serde_json::json;

use super::common::{Stage, Text, Tower, TowerLayer, convolution, layer, plain, rope_base, side};
use crate::config::Config;
use crate::families::common::{Dense, Linear, activation, even_heads};
use crate::families::rotary::RopeConfig;
use crate::spec::{Axis, MatrixSlot, PatchPositions, PixelOrder, VectorSlot, inv_freq};

const EPS: f32 = 1e-6;
/// `x · sigmoid(1.702 x)`, which is gpt-oss's activation without its limit, as long as it gates nothing.
const QUICK_GELU: Activation = Activation::ClampedSwiglu { alpha: 1.702, limit: f32::MAX };

/// Qwen2-VL's layers are CLIP's, and all attend to the whole image. Its `hidden_size` is the decoder's.
pub(super) fn qwen2_vl(_: &Config, vision: &Config, text: &Text) -> Tower {
    let vision = &vision.with_defaults(json!({"depth": 32, "patch_size": 14}));
    let width = vision.size("embed_dim", 1280);
    let inner = width * vision.count("mlp_ratio", 4, 64);
    let activation = match vision.text("hidden_act", "quick_gelu").as_str() {
        "quick_gelu" => QUICK_GELU,
        other => activation(vision, "hidden_act", other),
    };
    let norm = |module: &str| VectorSlot::layer_norm(module, width, EPS);
    let tower = qwen(vision, width, activation, false, norm, |module| {
        let up = Linear::new(&format!("{module}.fc1"), inner, width, true);
        Dense::new(up, Linear::new(&format!("{module}.fc2"), width, inner, true))
    });
    joined_as_qwen2(tower, vision, norm, text)
}

/// Qwen2.5-VL has RMSNorm and SwiGLU, and most of its layers attend within windows.
pub(super) fn qwen2_5_vl(_: &Config, vision: &Config, text: &Text) -> Tower {
    let vision = &vision.with_defaults(json!({"depth": 32, "hidden_size": 3584, "patch_size": 14}));
    let (width, inner) = (vision.size("hidden_size", 1), vision.size("intermediate_size", 3420));
    let norm = |module: &str| VectorSlot::rms_norm(module, width, EPS);
    let mut tower = qwen(vision, width, activation(vision, "hidden_act", "silu"), false, norm, |module| {
        let linear = |name: &str, outputs, inputs| Linear::new(&format!("{module}.{name}_proj"), outputs, inputs, true);
        Dense::new(linear("gate", inner, width).gating(linear("up", inner, width)), linear("down", width, inner))
    });
    let whole = vision.or("fullatt_block_indexes", vec![7, 15, 23, 31]);
    tower.layers.iter_mut().enumerate().for_each(|(index, layer)| layer.is_windowed = !whole.contains(&index));
    let row_side = tower.grid.patch * tower.grid.merge;
    if vision.size("window_size", 112) < row_side {
        vision.invalid("window_size", &format!("it must be at least {row_side}"));
    }
    tower.window = Some(vision.size("window_size", 112) / row_side);
    joined_as_qwen2(tower, vision, norm, text)
}

/// Adds the projector and the M-RoPE that Qwen2-VL and Qwen2.5-VL share.
fn joined_as_qwen2(mut tower: Tower, vision: &Config, norm: impl Fn(&str) -> Norm<VectorSlot>, text: &Text) -> Tower {
    tower.projector = vec![Stage::Norm(norm("visual.merger.ln_q")), Stage::Concatenate];
    tower.projector.extend(merger(&tower, ["visual.merger.mlp.0", "visual.merger.mlp.2"], text));

    let (sections, pairs) = (sections(text, [16, 24, 24]), pairs(text));
    let axes = [Axis::Time, Axis::Height, Axis::Width].into_iter().zip(sections);
    tower.in_decoder.axes = axes.flat_map(|(axis, count)| std::iter::repeat_n(axis, count)).take(pairs + 1).collect();
    if tower.in_decoder.axes.len() != pairs {
        let cause = format!("config.json has an `mrope_section` of {sections:?}, and RoPE rotates {pairs} pairs");
        vision.fault(cause, "The sections must add up to half of the head size.");
    }
    tower
}

/// Qwen3-VL adds learned positions, and feeds the outputs of some layers to the decoder's first ones (DeepStack).
pub(super) fn qwen3_vl(_: &Config, vision: &Config, text: &Text) -> Tower {
    let mut tower = with_positions(vision, text, [24, 20, 20]);
    let taps: Vec<usize> = vision.or("deepstack_visual_indexes", vec![8, 16, 24]);
    for layer in 0..tower.layers.len() {
        let Some(index) = taps.iter().position(|&tap| tap == layer) else { continue };
        let at = |name: &str| format!("visual.deepstack_merger_list.{index}.{name}");
        let norm = VectorSlot::layer_norm(&at("norm"), tower.width() * tower.grid.merge.pow(2), EPS);
        let mut stages = vec![Stage::Concatenate, Stage::Norm(norm)];
        stages.extend(merger(&tower, [&at("linear_fc1"), &at("linear_fc2")], text));
        tower.deepstack.push((layer, stages));
    }
    tower
}

/// Qwen3.5's is Qwen3-VL's without DeepStack.
pub(super) fn qwen3_5(_: &Config, vision: &Config, text: &Text) -> Tower {
    with_positions(vision, text, [11, 11, 10])
}

fn with_positions(vision: &Config, text: &Text, usual_sections: [usize; 3]) -> Tower {
    let (width, inner) = (vision.size("hidden_size", 1152), vision.size("intermediate_size", 4304));
    let norm = |module: &str| VectorSlot::layer_norm(module, width, EPS);
    let mut tower = qwen(vision, width, activation(vision, "hidden_act", "gelu_pytorch_tanh"), true, norm, |module| {
        let up = Linear::new(&format!("{module}.linear_fc1"), inner, width, true);
        Dense::new(up, Linear::new(&format!("{module}.linear_fc2"), width, inner, true))
    });
    let count = vision.size("num_position_embeddings", 2304);
    tower.positions =
        Some((MatrixSlot::table("visual.pos_embed", count, width), PatchPositions::Bilinear(count.isqrt())));
    tower.projector = vec![Stage::Norm(norm("visual.merger.norm")), Stage::Concatenate];
    tower.projector.extend(merger(&tower, ["visual.merger.linear_fc1", "visual.merger.linear_fc2"], text));

    // The axes take turns, until the height and the width have had their share.
    let [_, height, width] = sections(text, usual_sections);
    let axis = |pair: usize| match pair % 3 {
        1 if pair / 3 < height => Axis::Height,
        2 if pair / 3 < width => Axis::Width,
        _ => Axis::Time,
    };
    tower.in_decoder.axes = (0..pairs(text)).map(axis).collect();
    tower
}

/// All but the projector. `norm` and `mlp` are given their module's name.
fn qwen(
    vision: &Config,
    width: usize,
    activation: Activation,
    has_patch_bias: bool,
    norm: impl Fn(&str) -> Norm<VectorSlot>,
    mlp: impl Fn(&str) -> Dense,
) -> Tower {
    let heads @ Heads { head_dim, .. } = even_heads(vision, "num_heads", 16, width);
    let block = |index: usize| -> TowerLayer {
        let at = |name: &str| format!("visual.blocks.{index}.{name}");
        let linears =
            [Linear::new(&at("attn.qkv"), 3 * width, width, true), Linear::new(&at("attn.proj"), width, width, true)];
        layer([norm(&at("norm1")), norm(&at("norm2"))], heads, linears, mlp(&at("mlp")))
    };
    let (patch, frames) = (side(vision, "patch_size", 16), side(vision, "temporal_patch_size", 2));
    let grid = PatchGrid { patch, merge: side(vision, "spatial_merge_size", 2), sides: Sides::Any };
    let patches = convolution("visual.patch_embed.proj", width, &[frames, patch, patch], has_patch_bias);
    Tower {
        pixels: PixelOrder::Planar { frames },
        inv_freq: inv_freq(rope_base(vision, heads, 1e4), head_dim / 4).repeat(2),
        ..plain(grid, patches, activation, (0..vision.layers("depth", 27)).map(block).collect(), Vec::new())
    }
}

/// The MLP that follows the merging of the patches.
fn merger(tower: &Tower, [first, second]: [&str; 2], text: &Text) -> [Stage; 2] {
    let width = tower.width() * tower.grid.merge.pow(2);
    [
        Stage::Linear(Linear::new(first, width, width, true), Activation::Gelu),
        Stage::Linear(Linear::new(second, text.spec.hidden_size(), width, true), Activation::Identity),
    ]
}

/// How many of the decoder's RoPE pairs turn by time, by height and by width.
fn sections(text: &Text, usual: [usize; 3]) -> [usize; 3] {
    RopeConfig::section(text.config).map_or(usual, |section| section.or("mrope_section", usual))
}

fn pairs(text: &Text) -> usize {
    text.spec.network.main.rotaries.first().map_or(0, |rotary| rotary.inv_freq.len())
}
