//! Quantizes a slice of activations to int8, with a scale for each step or grain.
//!
//! A value far above its neighbours would make their rounding coarse, and the codes of a checkpoint cannot be rotated
//! or smoothed to hide it. So the largest values of each slice are taken out first, and multiplied as floats.

use std::ops::Range;

use crate::cpu::matrix::packed::codes::STEP;
use crate::cpu::matrix::packed::layout::{GRAIN, GRAINS, Grouping, SLICE};
use crate::cpu::matrix::packed::{Input, Rounding};
use crate::cpu::simd::{Bytes, Dots, ROUNDER, Simd, vectorized};

/// How many values of a slice are taken out.
pub(super) const OUTLIERS: usize = 3;

/// A packed slice starts with its bytes. Then come a scale and an initial sum for each grain, which a step has at its
/// first; the sum of the values in each of the weights' groups; and the outliers.
pub(super) const SCALES: usize = SLICE / 4;
pub(super) const GROUP_SUMS: usize = SCALES + 2 * GRAINS;
pub(super) const FIRST_OUTLIER: usize = GROUP_SUMS + GRAINS;
/// An outlier's words are its column, its value, a quad that has a one in its place, and the initial sum for that.
pub(super) const OUTLIER_WORDS: usize = 4;
pub(super) const WORDS: usize = FIRST_OUTLIER + OUTLIERS * OUTLIER_WORDS;

/// This floor keeps zeros from being divided by zero, and scaled sums from being subnormal.
const LEAST_SCALE: f32 = 1.0 / (1_u64 << 60) as f32;

/// The bits of each are its index.
static COLUMNS: [f32; SLICE] = {
    let (mut all, mut column) = ([0.0; SLICE], 0);
    while column < SLICE {
        all[column] = f32::from_bits(column as u32);
        column += 1;
    }
    all
};

/// Fills `to` with the inputs of some held `columns`, and then with zeros.
pub(super) fn gather(row: &[f32], input: &Input, columns: Range<usize>, to: &mut [f32]) {
    let (to, rest) = to.split_at_mut(columns.len());
    match &input.map {
        Some(map) => {
            to.iter_mut().zip(&map[columns]).for_each(|(to, &at)| *to = row.get(at as usize).map_or(0.0, |it| *it))
        }
        None => to.copy_from_slice(&row[columns]),
    }
    rest.fill(0.0);
}

/// Overwrites `values`, of which `count` are not padding.
pub(super) fn quantize<D: Dots<S: Bytes>>(
    d: D,
    rounding: Rounding,
    grouping: &Grouping,
    values: &mut [f32; SLICE],
    count: usize,
    to: &mut [f32],
) {
    let (s, steps, to) = (d.simd(), count.div_ceil(STEP), &mut to[..WORDS]);
    let starts = Starts { zero: rounding.zero.into(), by_halves: D::SUMS_HALVES && !rounding.full };
    match rounding.by_grain {
        true => vectorized!(s, quantize_runs::<_, GRAIN>(s, starts, grouping, values, 2 * steps, to)),
        false => vectorized!(s, quantize_runs::<_, STEP>(s, starts, grouping, values, steps, to)),
    }
}

/// Makes the initial sums, which take away what the weights' zero adds to a dot product.
#[derive(Clone, Copy)]
struct Starts {
    zero: i32,
    /// As [`Dots::SUMS_HALVES`].
    by_halves: bool,
}

impl Starts {
    /// For activations that add up to `all`, and to `first` in the first halves of their quads.
    #[inline(always)]
    fn of(self, all: i32, first: i32) -> f32 {
        let start = |sum: i32| (-self.zero).wrapping_mul(sum) as u32;
        f32::from_bits(if self.by_halves {
            start(first) & 0xffff | start(all.wrapping_sub(first)) << 16
        } else {
            start(all)
        })
    }
}

/// The largest magnitude of a run of values, with its column in place of its lowest eight bits.
#[inline(always)]
fn peak<S: Simd, const RUN: usize>(s: S, values: &[f32; SLICE], run: usize) -> u32 {
    let mut peak = s.splat(0.0);
    for at in (0..RUN / S::LANES).map(|vector| run * RUN + vector * S::LANES) {
        peak = s.max(s.or(s.and(s.read(&values[at..]), s.bits(0x7fff_ff00)), s.read(&COLUMNS[at..])), peak);
    }
    s.max_lanes(peak).to_bits()
}

#[inline(always)]
fn quantize_runs<S: Bytes, const RUN: usize>(
    s: S,
    starts: Starts,
    grouping: &Grouping,
    values: &mut [f32; SLICE],
    runs: usize,
    to: &mut [f32],
) {
    const FIRST_HALVES: [f32; 16] = [1., 1., 0., 0., 1., 1., 0., 0., 1., 1., 0., 0., 1., 1., 0., 0.];
    let (mut peaks, mut group_sums) = ([0; GRAINS], [0.0; GRAINS]);
    for (run, to) in peaks[..runs].iter_mut().enumerate() {
        *to = peak::<S, RUN>(s, values, run);
    }
    for outlier in to[FIRST_OUTLIER..].chunks_exact_mut(OUTLIER_WORDS) {
        let column = peaks[..runs].iter().fold(0, |largest, &peak| peak.max(largest)) as usize % SLICE;
        let value = std::mem::take(&mut values[column]);
        peaks[column / RUN] = peak::<S, RUN>(s, values, column / RUN);
        group_sums[usize::from(grouping.group_of[column / GRAIN])] += value;
        let (one, start) = (f32::from_bits(1 << (8 * (column % 4))), starts.of(1, i32::from(column % 4 < 2)));
        outlier.copy_from_slice(&[f32::from_bits(column as u32), value, one, start]);
    }
    for (run, &peak) in peaks[..runs].iter().enumerate() {
        let scale = (f32::from_bits(peak & !0xff) / 127.0).max(LEAST_SCALE);
        let (inverse, rounder, mut sums) = (s.splat(1.0 / scale), s.splat(ROUNDER), s.splat(0.0));
        for at in (0..RUN / S::LANES).map(|vector| run * RUN + vector * S::LANES) {
            let whole = s.sub(s.fma(s.read(&values[at..]), inverse, rounder), rounder);
            // SAFETY: the slicing checks that there is room for a byte from each lane.
            unsafe { s.store_bytes(to[at / 4..][..S::LANES / 4].as_mut_ptr().cast(), s.to_integers(whole)) };
            sums = s.add(sums, whole);
        }
        let first = if starts.by_halves { s.sum_lanes(s.mul(sums, s.read(&FIRST_HALVES))) } else { 0.0 };
        let (sum, grain) = (s.sum_lanes(sums), run * RUN / GRAIN);
        // A value that is not finite makes the sum so, and then the scale.
        to[SCALES + 2 * grain] = scale + 0.0 * sum;
        to[SCALES + 2 * grain + 1] = starts.of(sum as i32, first as i32);
        group_sums[usize::from(grouping.group_of[grain])] += scale * sum;
    }
    to[GROUP_SUMS..][..GRAINS].copy_from_slice(&group_sums);
}
