//! RMSNorm and LayerNorm, fused with the residual addition.

use std::ops::Range;

use super::memory::Buffer;
use super::simd::{Simd, vectorized};
use super::thread_pool::ThreadPool;
use crate::{MAX_HEAD_SIZE, Norm, NormKind, Residual};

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

pub(crate) fn norm_heads<S: Simd>(
    s: S,
    pool: &ThreadPool,
    projected: &mut Buffer,
    heads: Range<usize>,
    norm: &Norm<Vec<f32>>,
) {
    let (rows, size) = (projected.rows(), norm.weight.len());
    let columns = heads.start * size..heads.end * size;
    assert!(columns.end <= projected.width(), "norm_heads: the rows have fewer heads");
    let projected = projected.share();
    pool.run_rows(rows, columns.len(), |rows| {
        vectorized!(s, {
            let copy = &mut [0.0; MAX_HEAD_SIZE][..size];
            for row in rows {
                // SAFETY: `run_rows` gives each row to one task.
                for head in unsafe { projected.part(row, columns.clone()) }.chunks_exact_mut(size) {
                    copy.copy_from_slice(head);
                    normalize(s, copy, norm, head);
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
fn normalize<S: Simd>(s: S, input: &[f32], norm: &Norm<Vec<f32>>, output: &mut [f32]) {
    let (vectors, rest) = input.split_at(input.len() - input.len() % S::LANES);
    let mut mean = 0.0;
    if norm.kind == NormKind::Layer {
        let mut sum = s.splat(0.0);
        for chunk in vectors.chunks_exact(S::LANES) {
            sum = s.add(sum, s.read(chunk));
        }
        mean = (s.sum_lanes(sum) + rest.iter().sum::<f32>()) / input.len() as f32;
    }
    let mut squares = s.splat(0.0);
    for chunk in vectors.chunks_exact(S::LANES) {
        let centred = s.sub(s.read(chunk), s.splat(mean));
        squares = s.fma(centred, centred, squares);
    }
    let squares = s.sum_lanes(squares) + rest.iter().map(|value| (value - mean).powi(2)).sum::<f32>();
    let scale = 1.0 / (squares / input.len() as f32 + norm.eps).sqrt();
    for ((to, value), weight) in output.iter_mut().zip(input).zip(&norm.weight) {
        *to = (value - mean) * scale * weight;
    }
    if let Some(bias) = &norm.bias {
        add(output, bias);
    }
}
