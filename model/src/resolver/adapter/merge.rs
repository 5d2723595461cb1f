//! The arithmetic of merging, in float32, so that a sum is rounded only once.

use candle_core::{DType, Result, Tensor};

use crate::checkpoint::Stored;

/// All that an adapter does to one tensor.
#[derive(Clone, Default)]
pub(in crate::resolver) struct Patch {
    pub(super) rows: Option<TokenRows>,
    pub(super) lora: Option<Lora>,
    /// For a bias: that of its module's `lora_B`, and the scale.
    pub(super) shift: Option<(Stored, f64)>,
}

#[derive(Clone)]
pub(super) struct TokenRows {
    pub(super) tokens: Vec<usize>,
    pub(super) values: Stored,
}

#[derive(Clone)]
pub(super) struct Lora {
    pub(super) a: Stored,
    /// Of stacked experts, its columns are every expert's by turns.
    pub(super) b: Stored,
    pub(super) expert: usize,
    pub(super) magnitude: Option<Stored>,
    pub(super) scale: f64,
    /// Whether the weight is stored as `[inputs, outputs]`.
    pub(super) transposed: bool,
}

fn read(stored: &Stored) -> Result<Tensor> {
    stored.read()?.to_dtype(DType::F32)
}

impl Patch {
    pub(in crate::resolver) fn is_empty(&self) -> bool {
        self.rows.is_none() && self.lora.is_none() && self.shift.is_none()
    }

    /// Whether two tied tensors are still the same once they are patched.
    pub(in crate::resolver) fn keeps_tie_with(&self, other: &Patch) -> bool {
        match (&self.rows, &other.rows) {
            _ if self.lora.is_some() || other.lora.is_some() => false,
            (Some(ours), Some(theirs)) => ours.tokens == theirs.tokens && ours.values.same_as(&theirs.values),
            (ours, theirs) => ours.is_none() && theirs.is_none(),
        }
    }

    pub(in crate::resolver) fn apply(&self, mut tensor: Tensor) -> Result<Tensor> {
        if let Some(TokenRows { tokens, values }) = &self.rows {
            let values = read(values)?;
            tensor = tensor.to_dtype(DType::F32)?;
            for (row, &token) in tokens.iter().enumerate() {
                tensor.slice_set(&values.narrow(0, row, 1)?, 0, token)?;
            }
        }
        if let Some((bias, scale)) = &self.shift {
            tensor = (tensor.to_dtype(DType::F32)? + (read(bias)? * *scale)?)?;
        }
        match &self.lora {
            Some(lora) => lora.merge_into(tensor),
            None => Ok(tensor),
        }
    }
}

impl Lora {
    fn merge_into(&self, weight: Tensor) -> Result<Tensor> {
        let upright = |tensor: Tensor| if self.transposed { tensor.t()?.contiguous() } else { Ok(tensor) };
        let b = read(&self.b)?.reshape((self.b.shape[0], self.a.shape[0], ()))?.get_on_dim(2, self.expert)?;
        let product = (b * self.scale)?.matmul(&read(&self.a)?)?;
        let mut merged = (upright(weight.to_dtype(DType::F32)?)? + product)?;
        if let Some(magnitude) = &self.magnitude {
            merged =
                merged.broadcast_mul(&(read(magnitude)?.unsqueeze(1)? / merged.sqr()?.sum_keepdim(1)?.sqrt()?)?)?;
        }
        upright(merged)
    }
}
