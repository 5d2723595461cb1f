//! RMSNorm and LayerNorm, fused with the residual addition.

use std::ops::Range;

use super::memory::Buffer;
use super::simd::{Simd, vectorized};
use super::thread_pool::ThreadPool;
use crate::{Groups, Norm, NormKind, Residual};

pub(crate) fn add_norm<S: Simd>(
    s: S,
    pool: &ThreadPool,
    hidden: &mut Buffer,
    delta: Option<&Buffer>,
    norm: Option<&Norm<Vec<f32>>>,
    residual: Residual,
    output: &mut Buffer,
) {
    let (rows, width) = (hidden.rows(), hidden.width());
    assert!(delta.is_none_or(|delta| (delta.rows(), delta.width()) == (rows, width)), "add_norm: the shapes differ");
    let fits = |norm: &Norm<Vec<f32>>| norm.bias.iter().chain([&norm.weight]).all(|vector| vector.len() == width);
    assert!(norm.is_none_or(fits), "add_norm: the norm has another width");
    output.reshape(rows, width);
    let (hidden, output) = (hidden.share(), output.share());
    pool.run_rows(rows, width, |rows| {
        vectorized!(s, {
            for row in rows {
                // SAFETY: `run_rows` gives each row to one task.
                let (hidden, output) = unsafe { (hidden.part(row, 0..width), output.part(row, 0..width)) };
                if let Some(delta) = delta {
                    add(hidden, delta.row(row));
                }
                if let Residual::Scaled(factor) = residual {
                    hidden.iter_mut().for_each(|value| *value *= factor);
                }
                match norm {
                    Some(norm) => normalize(s, hidden, norm, output),
                    None => output.copy_from_slice(hidden),
                }
                if residual == Residual::Normed {
                    s.copy(output, hidden);
                }
            }
        })
    });
}

pub(crate) fn norm_groups<S: Simd>(
    s: S,
    pool: &ThreadPool,
    values: &mut Buffer,
    groups: Groups<Buffer>,
    norm: &Norm<Vec<f32>>,
) {
    let (rows, step) = (values.rows(), groups.weight_step(values.width(), norm.weight.len()));
    let (values, Groups { columns, size, mean_square }) = (values.share(), groups);
    pool.run_rows(rows, columns.len(), |rows| {
        vectorized!(s, {
            for row in rows {
                // SAFETY: `run_rows` gives each row to one task.
                for (index, group) in unsafe { values.part(row, columns.clone()) }.chunks_exact_mut(size).enumerate() {
                    let (mean, variance) = match mean_square {
                        Some((all, column)) => (0.0, all.row(row)[column]),
                        None => moments(s, group, norm.kind),
                    };
                    let scale = 1.0 / (variance + norm.eps).sqrt();
                    for (value, weight) in group.iter_mut().zip(&norm.weight[index * step..]) {
                        *value = (*value - mean) * scale * weight;
                    }
                    if let Some(bias) = &norm.bias {
                        add(group, &bias[index * step..]);
                    }
                }
            }
        })
    });
}

pub(crate) fn sum_squares<S: Simd>(
    s: S,
    pool: &ThreadPool,
    input: &Buffer,
    parts: &[(Range<usize>, f32)],
    output: &mut Buffer,
) {
    output.reshape(input.rows(), parts.len());
    let output = output.share();
    pool.run_rows(input.rows(), input.width(), |rows| {
        vectorized!(s, {
            for row in rows {
                // SAFETY: `run_rows` gives each row to one task.
                for (sum, (columns, factor)) in unsafe { output.part(row, 0..parts.len()) }.iter_mut().zip(parts) {
                    *sum = squares_about(s, &input.row(row)[columns.clone()], 0.0) * factor;
                }
            }
        })
    });
}

#[inline(always)]
fn add(values: &mut [f32], addends: &[f32]) {
    for (value, addend) in values.iter_mut().zip(addends) {
        *value += addend;
    }
}

#[inline(always)]
pub(super) fn squares_about<S: Simd>(s: S, values: &[f32], mean: f32) -> f32 {
    let (vectors, rest) = values.split_at(values.len() - values.len() % S::LANES);
    let mut squares = s.splat(0.0);
    for chunk in vectors.chunks_exact(S::LANES) {
        let centred = s.sub(s.read(chunk), s.splat(mean));
        squares = s.fma(centred, centred, squares);
    }
    s.sum_lanes(squares) + rest.iter().map(|value| (value - mean).powi(2)).sum::<f32>()
}

/// The mean, which RMSNorm takes to be zero, and the variance about it.
#[inline(always)]
fn moments<S: Simd>(s: S, values: &[f32], kind: NormKind) -> (f32, f32) {
    let mut mean = 0.0;
    if kind == NormKind::Layer {
        let (vectors, rest) = values.split_at(values.len() - values.len() % S::LANES);
        let mut sum = s.splat(0.0);
        for chunk in vectors.chunks_exact(S::LANES) {
            sum = s.add(sum, s.read(chunk));
        }
        mean = (s.sum_lanes(sum) + rest.iter().sum::<f32>()) / values.len() as f32;
    }
    (mean, squares_about(s, values, mean) / values.len() as f32)
}

#[inline(always)]
fn normalize<S: Simd>(s: S, input: &[f32], norm: &Norm<Vec<f32>>, output: &mut [f32]) {
    let (mean, variance) = moments(s, input, norm.kind);
    let scale = 1.0 / (variance + norm.eps).sqrt();
    for ((to, value), weight) in output.iter_mut().zip(input).zip(&norm.weight) {
        *to = (value - mean) * scale * weight;
    }
    if let Some(bias) = &norm.bias {
        add(output, bias);
    }
}
