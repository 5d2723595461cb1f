//! How a back end is to hold a weight matrix.

use crate::tensor::{Dtype, Tensor};

/// All that a back end needs to make a matrix.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    /// Each is `[outputs, inputs]`.
    pub parts: &'a [Tensor],
    pub fusion: Fusion,
    pub format: WeightFormat,
    /// The weight of the norm that feeds an `lm_head`. It shows which inputs are outliers, so quantization can smooth
    /// them.
    pub norm_weight: Option<&'a [f32]>,
}

impl<'a> Weights<'a> {
    pub fn new(parts: &'a [Tensor], fusion: Fusion, format: WeightFormat) -> Self {
        Self { parts, fusion, format, norm_weight: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightFormat {
    Float(Dtype),
    /// Floats that are never an embedding table, and whose inputs have no values thousands of times the rest. A back end
    /// may multiply them by Winograd's method, whose error follows the size of the whole row and not that of each term.
    FloatWithoutOutliers(Dtype),
    /// Integers, in a layout of the back end's own. A GPU multiplies them in the float type.
    Quantized(Bits, Dtype),
}

impl WeightFormat {
    pub fn new(dtype: Dtype, bits: Option<Bits>) -> Self {
        bits.map_or(Self::Float(dtype), |bits| Self::Quantized(bits, dtype))
    }

    pub fn dtype(self) -> Dtype {
        let (Self::Float(dtype) | Self::FloatWithoutOutliers(dtype) | Self::Quantized(_, dtype)) = self;
        dtype
    }

    /// The memory that the weights of one output take, with their scales.
    pub fn row_bytes(self, inputs: usize, on_gpu: bool) -> usize {
        let Self::Quantized(bits, _) = self else { return inputs * self.dtype().bytes() };
        let group = if on_gpu { Bits::GROUP } else { Bits::CPU_GROUP };
        inputs.div_ceil(group) * (if bits == Bits::Eight { group } else { group / 2 } + size_of::<u16>())
    }
}

/// The size of a quantized weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bits {
    Eight,
    Four,
}

impl Bits {
    /// This many of an output's weights share one 16-bit scale on a GPU.
    pub const GROUP: usize = 32;
    /// This many share one on the CPU.
    pub const CPU_GROUP: usize = 64;
}

/// How several weights that read the same input become one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fusion {
    /// The parts' outputs side by side.
    Stacked,
    /// Two parts of one shape: a gate, and what it multiplies. A bias lists the gate's values first.
    Gated,
}

/// The shape of one of a model's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatmulShape {
    /// A gated matrix counts the outputs of both its parts.
    pub outputs: usize,
    pub inputs: usize,
    pub fusion: Fusion,
    pub dtype: Dtype,
}
