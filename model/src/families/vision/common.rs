//! The config fields and modules that several vision towers share.

use penstock_ops::{Activation, Attention, Heads, Mask, Norm};
use penstock_protocol::PatchGrid;

use crate::config::Config;
use crate::families::common::{Dense, Linear};
use crate::families::rotary::RopeConfig;
use crate::spec::{self, Alias, MatrixSlot, ModelSpec, PixelOrder, SelfAttention, Sublayer, VectorSlot};

pub(super) type Tower = spec::Tower<MatrixSlot, VectorSlot>;
pub(super) type TowerLayer = spec::TowerLayer<MatrixSlot, VectorSlot>;
pub(super) type Stage = spec::Stage<MatrixSlot, VectorSlot>;

/// The text model that a tower feeds.
pub(super) struct Text<'a> {
    pub(super) config: &'a Config,
    pub(super) spec: &'a ModelSpec,
}

/// Reads the side of a patch, or of a square of patches. The limit keeps their products from overflowing.
pub(super) fn side(config: &Config, field: &str, default: usize) -> usize {
    config.count(field, default, 1 << 10)
}

/// A tower without positions, windows or DeepStack.
pub(super) fn plain(
    grid: PatchGrid,
    patches: Linear,
    activation: Activation,
    layers: Vec<TowerLayer>,
    projector: Vec<Stage>,
) -> Tower {
    Tower {
        grid,
        pixels: PixelOrder::Planar { frames: 1 },
        patches,
        positions: None,
        norm: None,
        inv_freq: Vec::new(),
        window: None,
        activation,
        layers,
        is_split: false,
        projector,
        deepstack: Vec::new(),
        in_decoder: Default::default(),
    }
}

/// A pre-norm layer. `input` is the fused QKV projection.
pub(super) fn layer(
    norms: [Norm<VectorSlot>; 2],
    heads: Heads,
    [input, output]: [Linear; 2],
    mlp: Dense,
) -> TowerLayer {
    let ([first, second], scores) = (norms, Attention::new(heads, Mask::Full));
    TowerLayer {
        attention: Sublayer::new(first, SelfAttention::new(input, scores, output)),
        is_windowed: false,
        mlp: Sublayer::new(second, mlp),
        clipping: None,
    }
}

/// A convolution whose stride is its `kernel`, as the linear layer that it is.
pub(super) fn convolution(module: &str, outputs: usize, kernel: &[usize], bias: bool) -> Linear {
    let mut linear = Linear::new(module, outputs, 3 * kernel.iter().product::<usize>(), bias);
    saved_as(&mut linear.weights.parts[0], [&[outputs, 3], kernel].concat());
    linear
}

/// Says that a part is saved under its own name, in another `shape` with the same values in order.
pub(super) fn saved_as(part: &mut spec::Part, shape: Vec<usize>) {
    part.alias = Some(Alias { name: part.name.clone(), shape, start: 0 });
}

/// The base of a tower's axial RoPE.
pub(super) fn rope_base(vision: &Config, heads: Heads, default: f64) -> f32 {
    if !heads.head_dim.is_multiple_of(4) {
        let cause = format!("{} describes heads of {} values", vision.origin(), heads.head_dim);
        vision.fault(cause, "Axial RoPE rotates them in pairs along two axes, so check the head size.");
    }
    let section = RopeConfig::section(vision);
    if let Some(section) =
        section.as_ref().filter(|it| !["axial", "default"].contains(&&*it.text("rope_type", "axial")))
    {
        section.unsupported("rope_type", "For a vision tower it implements axial.");
    }
    section.and_then(|it| it.positive("rope_theta")).or_else(|| vision.positive("rope_theta")).unwrap_or(default) as f32
}
