//! A spec's leaves: which tensors fill a weight, and how.

use std::ops::Range;
use std::sync::Arc;

use penstock_ops::{Fusion, Heads, Norm, NormKind, Tensor};

use super::absent::Absent;

/// One tensor of the checkpoint.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    /// As transformers names it in the whole model.
    pub name: String,
    pub shape: Vec<usize>,
    /// If the tensor stacks a matrix for each expert, this is the one that the views apply to.
    pub expert: Option<usize>,
    /// Whether it may also be saved with its last two dimensions swapped.
    pub may_be_transposed: bool,
    pub views: Vec<View>,
    pub alias: Option<Alias>,
    /// The default that is taken if the checkpoint lacks it.
    pub absent: Option<Absent>,
}

/// Another place where a part may be saved: within a tensor of this name and shape, from its `start`th value on.
#[derive(Clone, Debug, PartialEq)]
pub struct Alias {
    pub name: String,
    pub shape: Vec<usize>,
    pub start: usize,
}

/// A step from a tensor as it is stored to the tensor that the forward pass wants.
#[derive(Clone, Debug, PartialEq)]
pub enum View {
    Transposed,
    Rows(Arc<[u32]>),
    Range(Range<usize>),
    /// The rows `kept` of every run of `period` rows.
    Periodic {
        period: usize,
        kept: Range<usize>,
    },
    Columns(Range<usize>),
    /// Every other column, from this one on.
    AlternateColumns(usize),
    /// Reorders QKV rows into all queries, all keys and all values. They are saved by KV head, each after its queries.
    DeinterleaveQkv(Heads),
    Affine {
        times: f64,
        plus: f64,
    },
    Reciprocal,
}

impl View {
    /// If it picks scattered ones among so many `rows`, returns those.
    pub(crate) fn listed_rows(&self, rows: usize) -> Option<Vec<u32>> {
        match self {
            View::Rows(rows) => Some(rows.to_vec()),
            View::Periodic { period, kept } => {
                Some((0..rows).filter(|row| kept.contains(&(row % period))).map(|row| row as u32).collect())
            }
            &View::DeinterleaveQkv(Heads { num_heads, num_kv_heads, head_dim, .. }) => {
                let group = num_heads / num_kv_heads;
                let of_all = |own: Range<usize>| {
                    (0..num_kv_heads).flat_map(move |kv_head| own.clone().map(move |head| kv_head * (group + 2) + head))
                };
                let blocks = [0..group, group..group + 1, group + 1..group + 2].into_iter().flat_map(of_all);
                Some(blocks.flat_map(|block| block * head_dim..(block + 1) * head_dim).map(|row| row as u32).collect())
            }
            View::Transposed
            | View::Range(_)
            | View::Columns(_)
            | View::AlternateColumns(_)
            | View::Affine { .. }
            | View::Reciprocal => None,
        }
    }
}

impl Part {
    pub fn new(name: impl Into<String>, shape: impl Into<Vec<usize>>) -> Self {
        Self {
            name: name.into(),
            shape: shape.into(),
            expert: None,
            may_be_transposed: false,
            views: Vec::new(),
            alias: None,
            absent: None,
        }
    }

    /// Its name, and its alias if that is all of one tensor.
    pub fn whole_names(&self) -> impl Iterator<Item = &String> {
        [&self.name]
            .into_iter()
            .chain(self.alias.iter().filter(|alias| alias.shape == self.shape).map(|alias| &alias.name))
    }

    /// Whether the model has it as `[inputs, outputs]`, like GPT-2's Conv1D and the experts of gpt-oss.
    pub(crate) fn is_transposed(&self) -> bool {
        matches!(self.views[..], [View::Transposed, ..] | [View::AlternateColumns(_), View::Transposed, ..])
    }

    pub fn viewed(mut self, view: View) -> Self {
        self.views.push(view);
        self
    }

    /// The same part, as if its expert's matrix were a tensor of its own.
    pub fn unstacked(&self) -> Option<(usize, Part)> {
        let expert = self.expert?;
        Some((
            expert,
            Part { views: self.views.clone(), ..Part::new(format!("{}.{expert}", self.name), &self.shape[1..]) },
        ))
    }

    pub fn viewed_shape(&self) -> Vec<usize> {
        let mut shape = self.shape[usize::from(self.expert.is_some())..].to_vec();
        for view in &self.views {
            match view {
                // A vector is read as one column.
                View::Transposed if shape.len() == 1 => shape.insert(0, 1),
                View::Transposed => shape.reverse(),
                View::Rows(rows) => shape[0] = rows.len(),
                View::Range(rows) => shape[0] = rows.len(),
                View::Periodic { period, kept } => shape[0] = shape[0] / period * kept.len(),
                View::Columns(columns) => shape = vec![shape[0], columns.len()],
                View::AlternateColumns(_) => shape[1] /= 2,
                View::DeinterleaveQkv(_) | View::Affine { .. } | View::Reciprocal => {}
            }
        }
        shape
    }

    /// If the views only slice and transpose a matrix, returns the stored rows and columns that are kept, and the part
    /// that is left to view. It lets a shard read only its own slice.
    pub fn window(&self) -> Option<([Range<usize>; 2], Part)> {
        let &[rows, columns] = &self.shape[..] else { return None };
        let (mut window, mut transposed) = ([0..rows, 0..columns], false);
        // Alternate columns are read in pairs, and told apart afterwards.
        let alternates = self.views.first().filter(|view| matches!(view, View::AlternateColumns(_)));
        let steps = [1, if alternates.is_some() { 2 } else { 1 }];
        for view in &self.views[usize::from(alternates.is_some())..] {
            let (kept, dimension) = match view {
                View::Range(kept) => (kept, usize::from(transposed)),
                View::Columns(kept) => (kept, usize::from(!transposed)),
                View::Transposed => {
                    transposed = !transposed;
                    continue;
                }
                View::Rows(_)
                | View::Periodic { .. }
                | View::AlternateColumns(_)
                | View::DeinterleaveQkv(_)
                | View::Affine { .. }
                | View::Reciprocal => {
                    return None;
                }
            };
            let (start, step) = (window[dimension].start, steps[dimension]);
            window[dimension] = start + step * kept.start..start + step * kept.end;
        }
        let views = alternates.cloned().into_iter().chain(transposed.then_some(View::Transposed)).collect();
        let part = Part { views, ..Part::new(&*self.name, [window[0].len(), window[1].len()]) };
        (part.shape != self.shape).then_some((window, part))
    }

    pub fn view(&self, stored: Tensor) -> Tensor {
        self.views.iter().fold(stored, |tensor, view| match view {
            View::Transposed => tensor.transposed(),
            View::Range(rows) if rows.len() == tensor.rows() => tensor,
            View::Range(rows) => tensor.select_rows(rows.clone()),
            View::Columns(columns) => tensor.select_columns(columns.clone()),
            &View::AlternateColumns(first) => tensor.alternate_columns(first),
            View::Rows(_) | View::Periodic { .. } | View::DeinterleaveQkv(_) => {
                tensor.select_rows(view.listed_rows(tensor.rows()).into_iter().flatten().map(|row| row as usize))
            }
            View::Reciprocal => {
                Tensor::new(tensor.values().to_f32().into_iter().map(f32::recip).collect(), tensor.columns())
            }
            &View::Affine { times, plus } => {
                let values = tensor.values().to_f32().into_iter().map(|value| value * times as f32 + plus as f32);
                Tensor::new(values.collect(), tensor.columns())
            }
        })
    }
}

/// Parts that are each `[outputs, inputs]` once viewed.
#[derive(Clone, Debug, PartialEq)]
pub struct MatrixSlot {
    pub parts: Vec<Part>,
    pub fusion: Fusion,
    /// A family leaves it at the default. It follows from the slot's place in the network, and is set when that is whole.
    pub role: Role,
}

/// What a matrix does, as far as that decides the format that it is held in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// Any projection of a layer that has no role of its own.
    #[default]
    Projection,
    /// The second matrix of a dense feed-forward.
    DownProjection,
    /// One of several that a grouped GEMM multiplies: an expert's, or a head's in latent attention.
    Grouped,
    MoeRouter,
    /// A router that stays float32 whatever the type of the other weights.
    Float32Router,
    /// The projection to a scan's decays and write strengths, whose errors add up over a sequence.
    TimeSteps,
    /// A projection that selects keys for attention, or that shares a sublayer's output among residual streams.
    Selector,
    TokenEmbedding,
    /// A table of positions or of token types.
    PositionEmbedding,
    /// The `lm_head`, or an embedding that shares its matrix.
    LmHead,
    /// A dense layer of a classifier's or an embedder's head.
    Pooler,
    /// A convolution over a spectrogram, or a projection into a vision tower or out of it.
    Stem,
    /// A projection in a layer of a vision tower.
    Tower,
    /// A row of factors for activations.
    Factors,
}

impl Role {
    /// Whether it is one of the matrices that make up the bulk of a layer.
    pub(crate) fn is_in_layers(self) -> bool {
        matches!(self, Self::Projection | Self::DownProjection | Self::Grouped)
    }

    /// Whether the matrix is so small, and its errors matter so much, that it is held in floats in a quantized model.
    pub(crate) fn stays_floats(self) -> bool {
        use Role::*;
        matches!(self, PositionEmbedding | MoeRouter | Float32Router | TimeSteps | Selector | Pooler | Stem | Factors)
    }
}

/// A vector that is the concatenation of its parts.
#[derive(Clone, Debug, PartialEq)]
pub struct VectorSlot(pub Vec<Part>);

/// A saved number that the host keeps. Its `value` is read when the spec is filled.
#[derive(Clone)]
pub struct Scalar {
    pub slot: VectorSlot,
    pub value: f32,
}

impl MatrixSlot {
    /// The `weight` of the module called `module`.
    pub fn table(module: &str, rows: usize, width: usize) -> Self {
        let parts = vec![Part::new(format!("{module}.weight"), [rows, width])];
        Self { parts, fusion: Fusion::Stacked, role: Role::default() }
    }

    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|part| part.viewed_shape()[0]).sum()
    }

    pub fn inputs(&self) -> usize {
        self.parts[0].viewed_shape()[1..].iter().product()
    }
}

impl VectorSlot {
    pub fn new(name: impl Into<String>, len: usize) -> Self {
        Self(vec![Part::new(name, [len])])
    }

    /// A vector that is never saved, and so has no name.
    pub fn constant(values: Absent, len: usize) -> Self {
        Self(vec![Part { absent: Some(values), ..Part::new("", [len]) }])
    }

    pub fn rms_norm(module: &str, width: usize, eps: f32) -> Norm<Self> {
        Norm { kind: NormKind::Rms, eps, weight: Self::new(format!("{module}.weight"), width), bias: None }
    }

    /// An RMSNorm that scales by nothing but the root mean square.
    pub fn weightless_norm(width: usize, eps: f32) -> Norm<Self> {
        Norm { kind: NormKind::Rms, eps, weight: Self::constant(Absent::Ones, width), bias: None }
    }

    pub fn layer_norm(module: &str, width: usize, eps: f32) -> Norm<Self> {
        let bias = Some(Self::new(format!("{module}.bias"), width));
        Norm { kind: NormKind::Layer, bias, ..Self::rms_norm(module, width, eps) }
    }
}

pub struct Linear<M, V> {
    pub weights: M,
    pub bias: Option<V>,
}

impl Linear<MatrixSlot, VectorSlot> {
    /// The torch `Linear` called `module`.
    pub fn new(module: &str, outputs: usize, inputs: usize, bias: bool) -> Self {
        let bias = bias.then(|| VectorSlot::new(format!("{module}.bias"), outputs));
        Self { weights: MatrixSlot::table(module, outputs, inputs), bias }
    }

    /// Fuses `self` with another module that reads the same input, so that one matmul serves both.
    pub fn fused_with(mut self, other: Self) -> Self {
        self.weights.parts.extend(other.weights.parts);
        if let (Some(bias), Some(other)) = (&mut self.bias, other.bias) {
            bias.0.extend(other.0);
        }
        self
    }

    /// Reads a QKV projection that is saved as [`View::DeinterleaveQkv`] describes.
    pub fn deinterleaved(mut self, heads: Heads) -> Self {
        let parts = self.weights.parts.iter_mut().chain(self.bias.iter_mut().flat_map(|bias| &mut bias.0));
        // One KV head is in order as it is, and then a shard can read only its own rows.
        parts.filter(|_| heads.num_kv_heads > 1).for_each(|part| part.views.push(View::DeinterleaveQkv(heads)));
        self
    }

    /// Fuses a gate projection with its up projection, as in SwiGLU.
    pub fn gating(self, other: Self) -> Self {
        let mut both = self.fused_with(other);
        both.weights.fusion = Fusion::Gated;
        both
    }
}
