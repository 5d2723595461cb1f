//! A LoRA that is not merged: because requests choose among several, or because its base was saved quantized and would
//! have to be rounded again.

use crate::tensor::{Dtype, Tensor};

/// With it, a matrix `W` acts as `W + b · a`. The update is computed in two steps: *shrink* takes a row to the rank, and
/// *expand* takes that to the row's results.
#[derive(Clone)]
pub struct LoraWeights {
    /// It is `[rank, inputs]`. For a fused matrix it stacks those of all the parts.
    pub a: Tensor,
    /// It is `[outputs, rank]`, with one part's outputs after another's, and zeros in the ranks of other parts.
    pub b: Tensor,
    /// DoRA's factor for each result, which is otherwise one. The results are a matmul's sums, or a table's columns.
    pub scales: Vec<f32>,
    /// What is then added to each result, where the adapter has trained a bias. Only a plain matmul takes these.
    pub shifts: Option<Vec<f32>>,
    /// A table is only looked up, and any other matrix is only multiplied.
    pub is_table: bool,
    /// The type that its base is multiplied in, which both factors are rounded to.
    pub dtype: Dtype,
}

impl LoraWeights {
    pub fn rank(&self) -> usize {
        self.a.rows()
    }

    /// What a row is multiplied by, or for a table what is looked up.
    pub fn shrink(&self) -> Tensor {
        if self.is_table { &self.b } else { &self.a }.to_dtype(self.dtype)
    }

    /// It is `[results, rank]`.
    pub fn expand(&self) -> Tensor {
        if self.is_table { self.a.transposed() } else { self.b.clone() }.to_dtype(self.dtype)
    }

    /// Whether any of its scales is not one.
    pub fn is_scaled(&self) -> bool {
        self.scales.iter().any(|&scale| scale != 1.0)
    }

    /// Whether it is for a matrix of this shape.
    pub fn fits(&self, outputs: usize, inputs: usize) -> bool {
        (self.b.rows(), self.b.columns(), self.a.columns()) == (outputs, self.rank(), inputs)
            && self.scales.len() == if self.is_table { inputs } else { outputs }
            && self.shifts.as_ref().is_none_or(|shifts| shifts.len() == outputs && !self.is_table)
    }
}
