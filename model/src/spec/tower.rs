//! A vision tower: a vision transformer (ViT) over an image's patches, and the projector that takes its output to the
//! decoder's embeddings.

use penstock_ops::{Activation, Heads, Norm};
use penstock_protocol::{PatchGrid, Token};

use super::attention::SelfAttention;
use super::feed_forward::Dense;
use super::layer::Sublayer;
use super::slots::{Linear, MatrixSlot, Role, Scalar, VectorSlot};

pub struct Tower<M, V> {
    pub grid: PatchGrid,
    pub pixels: PixelOrder,
    /// It embeds a patch's pixels.
    pub patches: Linear<M, V>,
    pub positions: Option<(M, PatchPositions)>,
    /// It normalizes the embeddings.
    pub norm: Option<Norm<V>>,
    /// The inverse frequencies of axial RoPE. The first half turn by a patch's row, and the others by its column.
    pub inv_freq: Vec<f32>,
    /// The side of the squares that the windowed layers attend within, counted in output rows.
    pub window: Option<usize>,
    pub activation: Activation,
    pub layers: Vec<TowerLayer<M, V>>,
    /// Whether each shard has only a part of each layer. A tower with too few heads is whole on every shard.
    pub is_split: bool,
    pub projector: Vec<Stage<M, V>>,
    /// DeepStack: further projectors, each for the output of the layer with that index. The first one's rows are added
    /// to the output of the decoder's first layer, the second one's to that of its second, and so on.
    pub deepstack: Vec<(usize, Vec<Stage<M, V>>)>,
    pub in_decoder: ImageTokens,
}

/// How a patch's pixels become one row of inputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PixelOrder {
    /// Channel after channel, as a convolution has them. A model that also reads video takes each channel once for each
    /// of so many frames.
    Planar { frames: usize },
    /// Pixel after pixel, with each value taken from 0..1 to -1..1, as in Gemma 4.
    Interleaved,
}

/// Which rows of a table of learned positions a patch gets. The first two have a square table with this side.
#[derive(Clone, Copy)]
pub enum PatchPositions {
    /// The row of the cell that the patch's corner lies in.
    Nearest(usize),
    /// A bilinear interpolation, with the corners aligned.
    Bilinear(usize),
    /// The sum of a row for its column and one for its row. The table has so many of the first, then of the second.
    ByAxis(usize),
}

pub struct TowerLayer<M, V> {
    pub attention: Sublayer<SelfAttention<M, V>, V>,
    pub is_windowed: bool,
    pub mlp: Sublayer<Dense<M, V>, V>,
    pub clipping: Option<Box<Clipping<M, V>>>,
}

/// Gemma 4's small models clamp the input and the output of each projection. The gate's output is clamped before its
/// activation, so the MLP's `up` is not fused with it.
pub struct Clipping<M, V> {
    pub gate: Linear<M, V>,
    /// The gate's outputs.
    pub inner: usize,
    /// Those of the queries, keys, values, attention's output, gate, up and down.
    pub bounds: [Bounds; 7],
}

/// The least and the greatest value of a projection's input, and of its output.
#[derive(Clone)]
pub struct Bounds {
    pub(crate) input: [Scalar; 2],
    pub(crate) output: [Scalar; 2],
}

/// A step of a projector. One of its steps merges each square of patches to one row.
pub enum Stage<M, V> {
    Norm(Norm<V>),
    Linear(Linear<M, V>, Activation),
    /// Lays the patches side by side (pixel shuffle).
    Concatenate,
    /// Lays the patches' first values side by side, then their second ones, and so on, as torch's `unfold` does.
    Interleave,
    /// Adds the patches up, and multiplies the sum by this factor.
    Pool(f32),
    /// Subtracts the first matrix's one row, and multiplies by the second's.
    Standardize([M; 2]),
}

/// How the decoder treats the rows of an image.
#[derive(Clone, Default)]
pub struct ImageTokens {
    /// M-RoPE: the axis that turns each pair of the decoder's RoPE. It is empty if images take positions as text does.
    pub axes: Vec<Axis>,
    pub attention: ImageAttention,
    /// The token that stands for them in per-layer embeddings.
    pub filler: Token,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Axis {
    Time,
    Height,
    Width,
}

/// The layers in which an image's rows see the later rows of that image too.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ImageAttention {
    #[default]
    Causal,
    Bidirectional,
    /// Only those with a sliding window.
    BidirectionalInWindows,
}

impl Bounds {
    pub fn input(&self) -> [f32; 2] {
        self.input.each_ref().map(|bound| bound.value)
    }

    pub fn output(&self) -> [f32; 2] {
        self.output.each_ref().map(|bound| bound.value)
    }
}

impl<M, V> Tower<M, V> {
    pub fn heads(&self) -> Heads {
        self.layers[0].attention.body.heads()
    }

    pub fn stages(&self) -> impl Iterator<Item = &Stage<M, V>> {
        self.projector.iter().chain(self.deepstack.iter().flat_map(|(_, stages)| stages))
    }
}

impl<M, V> TowerLayer<M, V> {
    pub fn matrices(&self) -> impl Iterator<Item = &M> {
        let mlp = [&self.mlp.body.up, &self.mlp.body.down].into_iter().chain(self.clipping.iter().map(|it| &it.gate));
        self.attention.body.matrices().chain(mlp.map(|linear| &linear.weights))
    }
}

impl Tower<MatrixSlot, VectorSlot> {
    pub fn width(&self) -> usize {
        self.patches.weights.outputs()
    }

    /// For each patch, the most values of a narrow activation, and of a projection's input or output in a layer.
    pub fn widths(&self) -> [usize; 2] {
        let of_stages = self.stages().map(|stage| match stage {
            Stage::Linear(linear, _) => linear.weights.outputs().div_ceil(self.grid.merge.pow(2)),
            _ => 0,
        });
        let TowerLayer { attention: Sublayer { body: attention, .. }, mlp, .. } = &self.layers[0];
        let narrow = of_stages.fold(self.width().max(attention.output.weights.inputs()), usize::max);
        let wide = [attention.input.weights.outputs(), mlp.body.down.weights.inputs(), self.patches.weights.inputs()];
        [narrow, wide.into_iter().fold(narrow, usize::max)]
    }

    pub(crate) fn assign_roles(&mut self) {
        self.patches.weights.role = Role::Stem;
        self.positions.iter_mut().for_each(|(table, _)| table.role = Role::PositionEmbedding);
        for TowerLayer { attention, mlp, clipping, .. } in &mut self.layers {
            let linears = [&mut attention.body.input, &mut attention.body.output, &mut mlp.body.up, &mut mlp.body.down];
            let gate = clipping.as_mut().map(|it| &mut it.gate);
            linears.into_iter().chain(gate).for_each(|linear| linear.weights.role = Role::Tower);
        }
        for stage in self.projector.iter_mut().chain(self.deepstack.iter_mut().flat_map(|(_, stages)| stages)) {
            match stage {
                Stage::Linear(linear, _) => linear.weights.role = Role::Stem,
                Stage::Standardize(rows) => rows.iter_mut().for_each(|row| row.role = Role::Factors),
                Stage::Norm(_) | Stage::Concatenate | Stage::Interleave | Stage::Pool(_) => {}
            }
        }
    }
}
