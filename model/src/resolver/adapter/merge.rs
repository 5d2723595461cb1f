//! What an adapter does to one tensor, and how that is merged into floats.

use std::io;

use penstock_ops::Tensor;

use super::lora::Lora;
use crate::checkpoint::StoredTensor;

/// All that an adapter does to one tensor.
#[derive(Clone, Default)]
pub(in crate::resolver) struct Patch {
    pub(super) rows: Option<TokenRows>,
    pub(super) lora: Option<Lora>,
    /// For a bias, this is the bias of its module's `lora_B`, with the scale.
    pub(super) shift: Option<(StoredTensor, f64)>,
}

#[derive(Clone)]
pub(super) struct TokenRows {
    pub(super) tokens: Vec<usize>,
    pub(super) values: StoredTensor,
}

impl Patch {
    pub(in crate::resolver) fn is_empty(&self) -> bool {
        self.rows.is_none() && self.lora.is_none() && self.shift.is_none()
    }

    /// What a patch of a tensor that stacks so many `experts` does to the matrix of one.
    pub(in crate::resolver) fn of_expert(&self, expert: usize, experts: usize) -> Self {
        Self { lora: self.lora.clone().map(|lora| lora.of_expert(expert, experts)), ..self.clone() }
    }

    /// Whether two tied tensors are still the same once they are patched. Only a LoRA that `is_merged` changes them.
    pub(in crate::resolver) fn keeps_tie_with(&self, other: &Patch, is_merged: bool) -> bool {
        match (&self.rows, &other.rows) {
            _ if is_merged && (self.has_lora() || other.has_lora()) => false,
            (Some(ours), Some(theirs)) => ours.tokens == theirs.tokens && ours.values.same_as(&theirs.values),
            (ours, theirs) => ours.is_none() && theirs.is_none(),
        }
    }

    pub(in crate::resolver) fn apply(&self, tensor: Tensor) -> io::Result<Tensor> {
        if self.is_empty() {
            return Ok(tensor);
        }
        let (columns, mut values) = (tensor.columns(), tensor.into_f32());
        if let Some(rows) = &self.rows {
            for (&token, row) in rows.tokens.iter().zip(rows.values.read()?.into_f32().chunks(columns)) {
                values[token * columns..][..columns].copy_from_slice(row);
            }
        }
        if let Some((bias, scale)) = &self.shift {
            values.iter_mut().zip(bias.read()?.into_f32()).for_each(|(value, bias)| *value += bias * *scale as f32);
        }
        let tensor = Tensor::new(values, columns);
        match &self.lora {
            Some(lora) if lora.transposed => Ok(lora.merge_into(tensor.transposed())?.transposed()),
            Some(lora) => lora.merge_into(tensor),
            None => Ok(tensor),
        }
    }
}
