//! SmoothQuant-style factors for [`smooth`](crate::cpu::quantize::smooth), one for each input, found without
//! calibration data.
//!
//! Training leaves small weights where activations are large, so those inputs get a factor below one. Large weights do
//! not imply small activations, so no factor is above one. The `lm_head` is also smoothed by the final norm's weights,
//! since they show which of its inputs are outliers.

use std::iter::repeat;
use std::sync::{Mutex, PoisonError};

use crate::cpu::thread_pool::{ThreadPool, share};
use crate::{Tensor, Values};

/// The outputs are split into this many bands, and the band with an input's smallest weights sets its factor. Often
/// only the value projection has small weights, and it may be stored as the last sixth of a fused tensor.
const BANDS: usize = 6;
const ROWS_A_BAND: usize = 128;
/// A prior of this many rows of equal weights, so that a band with few rows has little effect.
const PRIOR_ROWS: f32 = 4.0;
const LEAST: f32 = 1.0 / 8.0;

pub(super) fn factors(pool: &ThreadPool, parts: &[Tensor], inputs: usize, norm_weight: Option<&[f32]>) -> Vec<f32> {
    let (least, bands) = (Mutex::new(vec![f32::INFINITY; inputs]), BANDS.div_ceil(parts.len()));
    pool.run(parts.len() * bands, |task, _| {
        let part = &parts[task / bands];
        let rows = share(part.rows(), bands, task % bands);
        let squares = squares(part.values().between(rows.start * inputs, rows.end * inputs), inputs);
        let (squares, mut least) = (over_median(squares), least.lock().unwrap_or_else(PoisonError::into_inner));
        least.iter_mut().zip(squares).for_each(|(least, square)| *least = least.min(square));
    });
    let least = least.into_inner().unwrap_or_else(PoisonError::into_inner);
    let norm_weights = norm_weight
        .into_iter()
        .flat_map(|norm_weight| over_median(norm_weight.iter().copied().map(f32::abs).collect()));
    // `min` ignores the NaN that norm weights with a median of zero give.
    let factor = |(square, norm_weight): (f32, f32)| square.sqrt().min(norm_weight.recip()).clamp(LEAST, 1.0);
    over_median(least).zip(norm_weights.chain(repeat(1.0))).map(factor).collect()
}

/// Each input's sum of squared weights, over a sample of rows that are each brought to the same length.
fn squares(band: Values, inputs: usize) -> Vec<f32> {
    let (mut squares, mut row) = (vec![PRIOR_ROWS; inputs], vec![0.0; inputs]);
    for start in (0..band.count()).step_by(band.count().div_ceil(inputs * ROWS_A_BAND).max(1) * inputs) {
        band.widen(start, &mut row);
        let inverse = inputs as f32 / sum_of_squares(&row);
        if inverse.is_normal() {
            squares.iter_mut().zip(&row).for_each(|(sum, value)| *sum += value * value * inverse);
        }
    }
    squares
}

/// It keeps several sums, so that the compiler vectorizes the loop.
fn sum_of_squares(values: &[f32]) -> f32 {
    let mut sums = [0.0; 16];
    for chunk in values.chunks(sums.len()) {
        sums.iter_mut().zip(chunk).for_each(|(sum, value)| *sum += value * value);
    }
    sums.iter().sum()
}

fn over_median(values: Vec<f32>) -> impl Iterator<Item = f32> {
    let median = *values.clone().select_nth_unstable_by(values.len() / 2, f32::total_cmp).1;
    values.into_iter().map(move |value| value / median)
}
