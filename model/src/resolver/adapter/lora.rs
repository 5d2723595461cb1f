//! One tensor's LoRA, and the arithmetic of merging it. That is in float32, so that a sum is rounded only once.

use std::io;
use std::sync::{Arc, Mutex};

use ndarray::{Array2, ArrayView2, Axis, Slice};
use penstock_ops::{Dtype, Tensor, Values};
use rayon::prelude::*;

use crate::checkpoint::{Picks, StoredTensor};

/// A task multiplies this many rows of `B`, which is enough to pay for packing `A`.
const ROWS_PER_TASK: usize = 128;

/// The last few `B`s that were read, by their modules. Each expert takes its columns from all over one, and an expert's
/// two matrices take turns.
#[derive(Default)]
pub(super) struct Recent(Mutex<Vec<(Arc<str>, Tensor)>>);

#[derive(Clone)]
pub(super) struct Lora {
    pub(super) module: Arc<str>,
    pub(super) a: StoredTensor,
    /// For stacked experts, the columns of all experts are interleaved.
    pub(super) b: StoredTensor,
    pub(super) recent: Arc<Recent>,
    /// Where the tensor's rows of `b` start, since it may be one part of the module.
    pub(super) first_output: usize,
    pub(super) expert: usize,
    pub(super) magnitude: Option<StoredTensor>,
    pub(super) scale: f64,
    /// Whether the weight is stored as `[inputs, outputs]`.
    pub(super) transposed: bool,
}

impl Lora {
    /// `A` has the rows of one expert after those of another.
    pub(super) fn of_expert(self, expert: usize, experts: usize) -> Self {
        let (rank, inputs) = (self.a.shape[0] / experts, self.a.shape[1]);
        Self { a: self.a.window([expert * rank..(expert + 1) * rank, 0..inputs]), expert, ..self }
    }

    /// It is `[rank, inputs]`.
    pub(super) fn read_a(&self) -> io::Result<Array2<f32>> {
        Array2::from_shape_vec((self.a.shape[0], self.a.shape[1]), self.a.read()?.into_f32()).map_err(io::Error::other)
    }

    /// The rows of `scale · B` for these `outputs`.
    pub(super) fn read_b(&self, outputs: impl ExactSizeIterator<Item = usize>) -> io::Result<Array2<f32>> {
        let mut recent = self.recent.0.lock().expect("reading does not panic");
        let known = recent.iter().position(|(module, _)| *module == self.module).map(|at| recent.remove(at).1);
        let all = known.map_or_else(|| self.b.read().map(|b| b.to_dtype(Dtype::F32)), Ok)?;
        recent.truncate(1);
        recent.insert(0, (self.module.clone(), all.clone()));
        let (count, rank, width) = (outputs.len(), self.a.shape[0], all.columns());
        let Values::F32(all) = all.values() else { unreachable!("it was widened") };
        let row = |output: usize| &all[(self.first_output + output) * width..][..width];
        let own = outputs.flat_map(|output| row(output).iter().skip(self.expert).step_by(width / rank));
        Array2::from_shape_vec((count, rank), own.map(|value| value * self.scale as f32).collect())
            .map_err(io::Error::other)
    }

    /// Adds `scale · B · A` to an `[outputs, inputs]` weight. DoRA then gives each row its trained length.
    pub(super) fn merge_into(&self, weight: Tensor) -> io::Result<Tensor> {
        let (inputs, a, b) = (weight.columns(), self.read_a()?, self.read_b(0..weight.rows())?);
        let magnitudes = self.magnitude.as_ref().map(StoredTensor::read).transpose()?.map(Tensor::into_f32);
        let mut weight = weight.into_f32();
        weight.par_chunks_mut(ROWS_PER_TASK * inputs).enumerate().for_each(|(task, rows)| {
            let outputs = Slice::from(task * ROWS_PER_TASK..task * ROWS_PER_TASK + rows.len() / inputs);
            add_product(rows, b.slice_axis(Axis(0), outputs), a.view());
        });
        weight.par_chunks_mut(inputs).zip(magnitudes.unwrap_or_default()).for_each(|(row, magnitude)| {
            let length = row.iter().map(square).sum::<f64>().sqrt() as f32;
            row.iter_mut().for_each(|value| *value *= magnitude / length);
        });
        Ok(Tensor::new(weight, inputs))
    }

    /// What DoRA multiplies each of the `outputs` by. `stored` is the base, of which a few rows at a time are expanded.
    pub(super) fn dora_scales(&self, stored: &StoredTensor, outputs: &[u32]) -> io::Result<Vec<f32>> {
        let Some(magnitudes) = &self.magnitude else { return Ok(vec![1.0; outputs.len()]) };
        let (magnitudes, a) = (magnitudes.read()?.into_f32(), self.read_a()?);
        let (b, picks) = (self.read_b(outputs.iter().map(|&it| it as usize))?, Picks::List(outputs.into()));
        let mut own = stored.select(usize::from(self.transposed), picks);
        if own.reader().is_none() {
            // Each pick among floats would read all of them again.
            let floats = own.read()?;
            own = StoredTensor::computed(own.shape, move || Ok(floats.clone()));
        }
        let (left, right) = if self.transposed { (a.t(), b.t()) } else { (b.view(), a.view()) };
        let (rows, columns) = (own.shape[0], own.shape[1]);
        let of_rows = |first: usize| {
            let some = first..rows.min(first + ROWS_PER_TASK);
            let (mut merged, mut squares) =
                (own.select(0, some.clone().into()).read()?.into_f32(), vec![0.0; b.nrows()]);
            add_product(&mut merged, left.slice_axis(Axis(0), some.into()), right);
            for (index, row) in merged.chunks(columns).enumerate() {
                match self.transposed {
                    true => squares.iter_mut().zip(row).for_each(|(sum, value)| *sum += square(value)),
                    false => squares[first + index] = row.iter().map(square).sum(),
                }
            }
            Ok(squares)
        };
        // The tasks' sums are added in their order, so that a restart gives the same scales.
        let (firsts, mut squares) = (Vec::from_iter((0..rows).step_by(ROWS_PER_TASK)), vec![0.0; outputs.len()]);
        for firsts in firsts.chunks(rayon::current_num_threads()) {
            for some in firsts.par_iter().map(|&first| of_rows(first)).collect::<io::Result<Vec<_>>>()? {
                squares.iter_mut().zip(some).for_each(|(sum, part)| *sum += part);
            }
        }
        Ok(outputs.iter().zip(squares).map(|(&output, sum)| magnitudes[output as usize] / sum.sqrt() as f32).collect())
    }
}

fn add_product(to: &mut [f32], left: ArrayView2<f32>, right: ArrayView2<f32>) {
    to.iter_mut().zip(&left.dot(&right)).for_each(|(value, delta)| *value += delta);
}

fn square(value: &f32) -> f64 {
    f64::from(*value).powi(2)
}
