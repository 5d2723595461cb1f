//! Random operands, and the comparison of what comes out.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::{Backend, Bits, Dtype, Fusion, Result, SampleError, Tensor, WeightFormat, Weights};

/// The same seed gives every back end the same operands.
pub(super) struct Operands<'a, B> {
    backend: &'a B,
    bits: Option<Bits>,
    pub(super) rng: StdRng,
}

impl<'a, B: Backend> Operands<'a, B> {
    pub(super) fn new(backend: &'a B, seed: u64) -> Self {
        Self { backend, bits: None, rng: StdRng::seed_from_u64(seed) }
    }

    pub(super) fn quantized(self, bits: Option<Bits>) -> Self {
        Self { bits, ..self }
    }

    pub(super) fn values(&mut self, count: usize, scale: f32) -> Vec<f32> {
        (0..count).map(|_| self.rng.random_range(-scale..scale)).collect()
    }

    pub(super) fn buffer(&mut self, rows: usize, width: usize, scale: f32) -> Result<B::Buffer> {
        buffer(self.backend, &self.values(rows * width, scale), width)
    }

    pub(super) fn vector(&mut self, count: usize, scale: f32) -> Result<B::Vector> {
        self.backend.vector(&self.values(count, scale))
    }

    /// `parts` has each part's outputs. A sum over inputs of size one is about `magnitude / √3`.
    pub(super) fn matrix(
        &mut self,
        parts: &[usize],
        inputs: usize,
        magnitude: f32,
        fusion: Fusion,
        dtype: Dtype,
    ) -> Result<B::Matrix> {
        let part =
            |outputs: &usize| Tensor::new(self.values(outputs * inputs, magnitude / (inputs as f32).sqrt()), inputs);
        let parts = parts.iter().map(part).collect::<Vec<_>>();
        self.join(&parts, fusion, dtype)
    }

    pub(super) fn join(&self, parts: &[Tensor], fusion: Fusion, dtype: Dtype) -> Result<B::Matrix> {
        self.backend.matrix(Weights::new(parts, fusion, WeightFormat::new(dtype, self.bits)))
    }
}

pub(super) fn buffer<B: Backend>(backend: &B, values: &[f32], width: usize) -> Result<B::Buffer> {
    let mut buffer = backend.buffer(values.len() / width, width)?;
    backend.write(values, width, &mut buffer)?;
    Ok(buffer)
}

pub(super) fn rounded(values: Vec<f32>, dtype: Dtype) -> Vec<f32> {
    Tensor::new(values, 1).to_dtype(dtype).into_f32()
}

#[derive(Default)]
pub(super) struct Output {
    pub(super) values: Vec<f32>,
    /// Tokens must match exactly.
    pub(super) tokens: Vec<std::result::Result<u32, SampleError>>,
}

impl From<Vec<f32>> for Output {
    fn from(values: Vec<f32>) -> Self {
        Self { values, tokens: Vec::new() }
    }
}

impl Output {
    pub(super) fn read<'a, B: Backend<Buffer: 'a>>(
        backend: &B,
        buffers: impl IntoIterator<Item = &'a B::Buffer>,
    ) -> Result<Self> {
        Ok(buffers.into_iter().map(|buffer| backend.read(buffer)).collect::<Result<Vec<_>>>()?.concat().into())
    }

    /// The largest error as a share of the tolerance, or the first value that is beyond it.
    pub(super) fn compare(&self, expected: &Self, tolerance: f32) -> std::result::Result<f32, String> {
        let token_count = self.tokens.len().max(expected.tokens.len());
        if let Some(at) = (0..token_count).find(|&at| self.tokens.get(at) != expected.tokens.get(at)) {
            return Err(format!("token {at} is {:?}, not {:?}", self.tokens.get(at), expected.tokens.get(at)));
        }
        let (got, expected) = (&self.values, &expected.values);
        if got.len() != expected.len() {
            return Err(format!("{} values came out, not {}", got.len(), expected.len()));
        }
        let share = |at: usize| match got[at] == expected[at] {
            true => 0.0,
            false => (got[at] - expected[at]).abs() / (tolerance * (1.0 + expected[at].abs())),
        };
        let mut wrong = (0..got.len()).filter(|&at| !(0.0..=1.0).contains(&share(at)));
        match wrong.next() {
            None => Ok((0..got.len()).map(share).fold(0.0, f32::max)),
            Some(at) => {
                let (count, all) = (1 + wrong.count(), got.len());
                Err(format!("value {at} is {}, not {} ({count} of {all} are wrong)", got[at], expected[at]))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comparison_passes_only_what_is_within_its_tolerance() {
        let expected = Output::from(vec![1.0, 3.0]);
        let compare = |values: &[f32], tolerance| Output::from(values.to_vec()).compare(&expected, tolerance);
        assert_eq!(compare(&[1.0, 3.0], 0.0), Ok(0.0));
        assert_eq!(compare(&[1.0, 3.5], 0.25), Ok(0.5));
        assert_eq!(compare(&[1.0, 4.5], 0.25), Err("value 1 is 4.5, not 3 (1 of 2 are wrong)".into()));
        assert!(compare(&[f32::NAN, 3.0], 0.25).is_err() && compare(&[1.0], 0.25).is_err());
        assert!(Output { values: vec![1.0, 3.0], tokens: vec![Ok(1)] }.compare(&expected, 0.25).is_err());
    }
}
