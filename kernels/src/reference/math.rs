//! The rows, matrices and functions that the operations are written with.

use std::f64::consts::{FRAC_2_PI, SQRT_2};

use rayon::prelude::*;

use crate::{Activation, Dtype, Fusion, Tensor};

pub(super) type Rows = Vec<Vec<f32>>;

pub struct Matrix {
    pub(super) rows: Rows,
    pub(super) fusion: Fusion,
    /// What an adapter adds to each bias.
    pub(super) shifts: Option<Vec<f32>>,
}

pub(super) fn rounded(values: Vec<f32>, dtype: Dtype) -> Vec<f32> {
    Tensor::new(values, 1).to_dtype(dtype).into_f32()
}

pub(super) fn dot(a: &[f32], b: &[f32]) -> f64 {
    assert_eq!(a.len(), b.len(), "dot: the rows differ in length");
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

pub(super) fn softmax(scores: &[f64]) -> Vec<f64> {
    let largest = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = scores.iter().map(|score| (score - largest).exp()).sum();
    scores.iter().map(|score| (score - largest).exp() / total).collect()
}

pub(super) fn weighted_sum(weights: &[f64], rows: &[impl AsRef<[f32]>]) -> Vec<f32> {
    let sum =
        |at: usize| weights.iter().zip(rows).map(|(weight, row)| weight * f64::from(row.as_ref()[at])).sum::<f64>();
    (0..rows[0].as_ref().len()).map(|at| sum(at) as f32).collect()
}

pub(super) fn activate(x: f64, activation: Activation) -> f64 {
    match activation {
        Activation::Identity => x,
        Activation::Relu if x < 0.0 => 0.0,
        Activation::Relu => x,
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Gelu => x / 2.0 * (1.0 + libm::erf(x / SQRT_2)),
        Activation::GeluTanh => x / 2.0 * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044_715 * x.powi(3))).tanh()),
        Activation::SoftCap(cap) => f64::from(cap) * (x / f64::from(cap)).tanh(),
        Activation::Relu2 => activate(x, Activation::Relu).powi(2),
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::ClampedSwiglu { alpha, limit } => {
            let x = x.clamp(f64::NEG_INFINITY, limit.into());
            x / (1.0 + (-f64::from(alpha) * x).exp())
        }
    }
}

/// What an activated gate is multiplied by, given the other part's sum.
fn gate_factor(x: f64, activation: Activation) -> f64 {
    match activation {
        Activation::ClampedSwiglu { limit, .. } => x.clamp((-limit).into(), limit.into()) + 1.0,
        _ => x,
    }
}

impl Matrix {
    pub(super) fn times(&self, input: &[f32], bias: Option<&[f32]>, activation: Activation) -> Vec<f32> {
        let added = |output: usize| bias.into_iter().chain(self.shifts.as_deref()).map(move |it| f64::from(it[output]));
        let sum = |output: usize| dot(input, &self.rows[output]) + added(output).sum::<f64>();
        let outputs = self.rows.len() / if self.fusion == Fusion::Gated { 2 } else { 1 };
        let gated = |output: usize| {
            if self.fusion == Fusion::Gated { gate_factor(sum(outputs + output), activation) } else { 1.0 }
        };
        let value = |output: usize| (activate(sum(output), activation) * gated(output)) as f32;
        // Small matrices stay on the calling thread.
        (0..outputs).into_par_iter().with_min_len((1 << 16) / input.len()).map(value).collect()
    }
}
