//! A spec's leaves: which tensors fill a weight, and how.

use std::ops::Range;
use std::rc::Rc;

use candle_core::{DType, Tensor};
use penstock_kernels::{Fusion, Norm, NormKind};

use super::{Absent, Linear};

/// One tensor of the checkpoint.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    /// As transformers names it in the whole model.
    pub name: String,
    pub shape: Vec<usize>,
    pub views: Vec<View>,
    pub alias: Option<Alias>,
    /// What stands in if the checkpoint lacks it.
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
    Rows(Rc<[u32]>),
    Range(Range<usize>),
    Columns(Range<usize>),
    /// From this many heads, each with its query, key and value rows together, to all queries, all keys, all values.
    HeadsApart(usize),
    Affine {
        times: f64,
        plus: f64,
    },
}

impl Part {
    pub fn new(name: impl Into<String>, shape: impl Into<Vec<usize>>) -> Self {
        Self { name: name.into(), shape: shape.into(), views: Vec::new(), alias: None, absent: None }
    }

    /// Its name, and its alias if that is all of one tensor.
    pub fn whole_names(&self) -> impl Iterator<Item = &String> {
        [&self.name]
            .into_iter()
            .chain(self.alias.iter().filter(|alias| alias.shape == self.shape).map(|alias| &alias.name))
    }

    pub fn viewed(mut self, view: View) -> Self {
        self.views.push(view);
        self
    }

    pub fn viewed_shape(&self) -> Vec<usize> {
        let mut shape = self.shape.clone();
        for view in &self.views {
            match view {
                View::Transposed => shape.reverse(),
                View::Rows(rows) => shape[0] = rows.len(),
                View::Range(rows) => shape[0] = rows.len(),
                View::Columns(columns) => shape[1] = columns.len(),
                View::HeadsApart(_) | View::Affine { .. } => {}
            }
        }
        shape
    }

    /// Of a matrix that is only cut and transposed: the stored rows and columns that are kept, and the part that they are.
    pub fn window(&self) -> Option<([Range<usize>; 2], Part)> {
        let &[rows, columns] = &self.shape[..] else { return None };
        let (mut window, mut transposed) = ([0..rows, 0..columns], false);
        for view in &self.views {
            let (kept, dimension) = match view {
                View::Range(kept) => (kept, usize::from(transposed)),
                View::Columns(kept) => (kept, usize::from(!transposed)),
                View::Transposed => {
                    transposed = !transposed;
                    continue;
                }
                View::Rows(_) | View::HeadsApart(_) | View::Affine { .. } => return None,
            };
            window[dimension] = window[dimension].start + kept.start..window[dimension].start + kept.end;
        }
        let views = transposed.then_some(View::Transposed).into_iter().collect();
        let part = Part { views, ..Part::new(&*self.name, [window[0].len(), window[1].len()]) };
        (part.shape != self.shape).then_some((window, part))
    }

    pub fn view(&self, stored: Tensor) -> candle_core::Result<Tensor> {
        self.views.iter().try_fold(stored, |tensor, view| match view {
            View::Transposed => tensor.t(),
            View::Rows(rows) => tensor.index_select(&Tensor::new(&rows[..], tensor.device())?, 0),
            View::Range(rows) => tensor.narrow(0, rows.start, rows.len()),
            View::Columns(columns) => tensor.narrow(1, columns.start, columns.len()),
            View::HeadsApart(heads) => tensor.reshape((*heads, 3, ()))?.transpose(0, 1)?.reshape(tensor.shape()),
            View::Affine { times, plus } => tensor.to_dtype(DType::F32)?.affine(*times, *plus),
        })
    }
}

/// Parts that are each `[outputs, inputs]` once viewed.
#[derive(Clone, Debug, PartialEq)]
pub struct MatrixSlot {
    pub parts: Vec<Part>,
    pub fusion: Fusion,
}

/// The values of its parts, end to end.
#[derive(Clone, Debug, PartialEq)]
pub struct VectorSlot(pub Vec<Part>);

impl MatrixSlot {
    /// The `weight` of the module called `module`.
    pub fn table(module: &str, rows: usize, width: usize) -> Self {
        Self { parts: vec![Part::new(format!("{module}.weight"), [rows, width])], fusion: Fusion::Stacked }
    }

    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|part| part.viewed_shape()[0]).sum()
    }

    pub fn inputs(&self) -> usize {
        self.parts[0].viewed_shape()[1]
    }
}

impl VectorSlot {
    pub fn new(name: impl Into<String>, len: usize) -> Self {
        Self(vec![Part::new(name, [len])])
    }

    pub fn rms_norm(module: &str, width: usize, eps: f32) -> Norm<Self> {
        Norm { kind: NormKind::Rms, eps, weight: Self::new(format!("{module}.weight"), width), bias: None }
    }

    pub fn layer_norm(module: &str, width: usize, eps: f32) -> Norm<Self> {
        let bias = Some(Self::new(format!("{module}.bias"), width));
        Norm { kind: NormKind::Layer, bias, ..Self::rms_norm(module, width, eps) }
    }
}

impl Linear<MatrixSlot, VectorSlot> {
    /// The torch `Linear` called `module`.
    pub fn new(module: &str, outputs: usize, inputs: usize, bias: bool) -> Self {
        let bias = bias.then(|| VectorSlot::new(format!("{module}.bias"), outputs));
        Self { weights: MatrixSlot::table(module, outputs, inputs), bias }
    }

    /// One matmul for `self` and another module that reads the same input.
    pub fn beside(mut self, other: Self) -> Self {
        self.weights.parts.extend(other.weights.parts);
        if let (Some(bias), Some(other)) = (&mut self.bias, other.bias) {
            bias.0.extend(other.0);
        }
        self
    }

    /// `self`, activated, times `other`.
    pub fn gating(self, other: Self) -> Self {
        let mut both = self.beside(other);
        both.weights.fusion = Fusion::Gated;
        both
    }
}
