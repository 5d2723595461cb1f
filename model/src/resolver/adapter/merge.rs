//! The arithmetic of merging, in float32, so that a sum is rounded only once.

use std::io;

use ndarray::{ArrayView2, Axis, Slice};
use penstock_ops::Tensor;
use rayon::prelude::*;

use crate::checkpoint::StoredTensor;

/// A task multiplies this many rows of `B`, which is enough to pay for packing `A`.
const ROWS_PER_TASK: usize = 128;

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

#[derive(Clone)]
pub(super) struct Lora {
    pub(super) a: StoredTensor,
    /// For stacked experts, the columns of all experts are interleaved.
    pub(super) b: StoredTensor,
    pub(super) expert: usize,
    pub(super) magnitude: Option<StoredTensor>,
    pub(super) scale: f64,
    /// Whether the weight is stored as `[inputs, outputs]`.
    pub(super) transposed: bool,
}

impl Patch {
    pub(in crate::resolver) fn is_empty(&self) -> bool {
        self.rows.is_none() && self.lora.is_none() && self.shift.is_none()
    }

    /// What a patch of a tensor that stacks so many `experts` does to the matrix of one.
    pub(in crate::resolver) fn of_expert(&self, expert: usize, experts: usize) -> Self {
        Self { lora: self.lora.clone().map(|lora| lora.of_expert(expert, experts)), ..self.clone() }
    }

    /// Whether two tied tensors are still the same once they are patched.
    pub(in crate::resolver) fn keeps_tie_with(&self, other: &Patch) -> bool {
        match (&self.rows, &other.rows) {
            _ if self.lora.is_some() || other.lora.is_some() => false,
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

impl Lora {
    /// `A` has the rows of one expert after those of another.
    pub(super) fn of_expert(self, expert: usize, experts: usize) -> Self {
        let (rank, inputs) = (self.a.shape[0] / experts, self.a.shape[1]);
        Self { a: self.a.window([expert * rank..(expert + 1) * rank, 0..inputs]), expert, ..self }
    }

    /// Adds `scale · B · A` to an `[outputs, inputs]` weight. DoRA then gives each row its trained length.
    fn merge_into(&self, weight: Tensor) -> io::Result<Tensor> {
        let (inputs, experts) = (weight.columns(), self.b.shape[1] / self.a.shape[0]);
        let (mut weight, a, b) = (weight.into_f32(), self.a.read()?.into_f32(), self.b.read()?.into_f32());
        let magnitudes = self.magnitude.as_ref().map(StoredTensor::read).transpose()?.map(Tensor::into_f32);
        let a = ArrayView2::from_shape((self.a.shape[0], inputs), &a).map_err(io::Error::other)?;
        let b = ArrayView2::from_shape((self.b.shape[0], self.b.shape[1]), &b).map_err(io::Error::other)?;
        let b = b.slice_axis(Axis(1), Slice::from(self.expert..).step_by(experts as isize));
        weight.par_chunks_mut(ROWS_PER_TASK * inputs).enumerate().for_each(|(task, rows)| {
            let outputs = Slice::from(task * ROWS_PER_TASK..task * ROWS_PER_TASK + rows.len() / inputs);
            let delta = b.slice_axis(Axis(0), outputs).dot(&a);
            rows.iter_mut().zip(&delta).for_each(|(value, delta)| *value += delta * self.scale as f32);
        });
        weight.par_chunks_mut(inputs).zip(magnitudes.unwrap_or_default()).for_each(|(row, magnitude)| {
            let length = row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32;
            row.iter_mut().for_each(|value| *value *= magnitude / length);
        });
        Ok(Tensor::new(weight, inputs))
    }
}
