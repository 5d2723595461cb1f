//! Quantizes a slice of activations to int8, with a scale for each step, each grain or the whole slice.
//!
//! A value far above its neighbours would make their rounding coarse, and the codes of a checkpoint cannot be rotated
//! or smoothed to hide it. So the largest values of each slice are taken out first, and multiplied as floats.

use std::ops::Range;

use crate::cpu::matrix::packed::codes::STEP;
use crate::cpu::matrix::packed::layout::{GRAIN, GRAINS, SLICE};
use crate::cpu::matrix::packed::{Input, Rounding};
use crate::cpu::simd::{Bytes, MAX_LANES, ROUNDER, prefetch_near, vectorized};

/// How many values of a slice are taken out.
pub(super) const OUTLIERS: usize = 2;

/// A packed slice starts with its bytes. Then come a scale and an initial sum for each *run*, which is a step or a grain;
/// the sum of the values in each of the weights' groups; and the outliers.
pub(super) const SCALES: usize = SLICE / 4;
pub(super) const STARTS: usize = SCALES + GRAINS;
pub(super) const GROUP_SUMS: usize = STARTS + GRAINS;
pub(super) const FIRST_OUTLIER: usize = GROUP_SUMS + GRAINS;
/// An outlier's words are its column, its value, a quad that has a one in its place, and the initial sum for that.
pub(super) const OUTLIER_WORDS: usize = 4;
pub(super) const WORDS: usize = FIRST_OUTLIER + OUTLIERS * OUTLIER_WORDS;

/// This floor keeps zeros from being divided by zero, and scaled sums from being subnormal.
const LEAST_SCALE: f32 = 1.0 / (1_u64 << 60) as f32;

/// Keeps a magnitude, but for its lowest eight bits.
const MAGNITUDE: u32 = 0x7fff_ff00;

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
        None => {
            // The rows of a buffer follow one another, so this reaches into the next.
            for line in (0..SLICE).step_by(MAX_LANES) {
                prefetch_near(row.as_ptr().wrapping_add(columns.start + 2 * SLICE + line).cast());
            }
            to.copy_from_slice(&row[columns]);
        }
    }
    rest.fill(0.0);
}

/// Overwrites `values`, of which `count` are not padding. `sums_halves` is the instruction set's
/// [`Dots::SUMS_HALVES`](crate::cpu::simd::Dots::SUMS_HALVES).
pub(super) fn quantize<S: Bytes>(
    s: S,
    input: &Input,
    sums_halves: bool,
    values: &mut [f32; SLICE],
    count: usize,
    to: &mut [f32],
) {
    let (rounding, to) = (input.rounding.expect("the input is rounded"), &mut to[..WORDS]);
    let slice = Quantizer { s, rounding, by_halves: sums_halves && !rounding.full, group_of: &input.grouping.group_of };
    match rounding.by_grain {
        true => vectorized!(s, slice.quantize::<GRAIN>(values, 2 * count.div_ceil(STEP), to)),
        false => vectorized!(s, slice.quantize::<STEP>(values, count.div_ceil(STEP), to)),
    }
}

struct Quantizer<'a, S> {
    s: S,
    rounding: Rounding,
    /// Whether the first two and the last two bytes of each quad have a 16-bit sum each.
    by_halves: bool,
    group_of: &'a [u8; GRAINS],
}

impl<S: Bytes> Quantizer<'_, S> {
    /// The largest magnitude of a run of values, with its column in place of its lowest eight bits.
    #[inline(always)]
    fn peak<const RUN: usize>(&self, values: &[f32; SLICE], run: usize) -> u32 {
        let (s, mut peak) = (self.s, self.s.splat(0.0));
        for at in (0..RUN / S::LANES).map(|vector| run * RUN + vector * S::LANES) {
            peak = s.max(s.or(s.and(s.read(&values[at..]), s.bits(MAGNITUDE)), s.read(&COLUMNS[at..])), peak);
        }
        s.max_lanes(peak).to_bits()
    }

    #[inline(always)]
    fn quantize<const RUN: usize>(&self, values: &mut [f32; SLICE], runs: usize, to: &mut [f32]) {
        const FIRST_HALVES: [f32; MAX_LANES] = [1., 1., 0., 0., 1., 1., 0., 0., 1., 1., 0., 0., 1., 1., 0., 0.];
        let (s, mut peaks, mut group_sums) = (self.s, [0; GRAINS], [0.0; GRAINS]);
        // The initial sums take away what the weights' zero adds to a dot product.
        let minus_zero = -i32::from(self.rounding.zero);
        for (run, to) in peaks[..runs].iter_mut().enumerate() {
            *to = self.peak::<RUN>(values, run);
        }
        let largest = |peaks: &[u32; GRAINS]| peaks[..SLICE / RUN].iter().fold(0, |largest, &peak| peak.max(largest));
        for outlier in to[FIRST_OUTLIER..].chunks_exact_mut(OUTLIER_WORDS) {
            let column = largest(&peaks) as usize % SLICE;
            let value = std::mem::take(&mut values[column]);
            peaks[column / RUN] = self.peak::<RUN>(values, column / RUN);
            group_sums[usize::from(self.group_of[column / GRAIN])] += value;
            let start =
                if self.by_halves { u32::from(minus_zero as u16) << (8 * (column & 2)) } else { minus_zero as u32 };
            outlier
                .copy_from_slice(&[column as u32, value.to_bits(), 1 << (8 * (column % 4)), start].map(f32::from_bits));
        }
        if self.rounding.by_slice {
            peaks = [largest(&peaks); GRAINS];
        }
        let [mut inverses, mut sums, mut firsts] = [[0.0; GRAINS]; 3];
        for at in (0..SLICE / RUN).step_by(S::LANES) {
            let peaks = s.and(s.read(bytemuck::cast_slice(&peaks[at..])), s.bits(MAGNITUDE));
            let scales = s.max(s.div(peaks, s.splat(127.0)), s.splat(LEAST_SCALE));
            s.write(&mut to[SCALES + at..], scales);
            s.write(&mut inverses[at..], s.div(s.splat(1.0), scales));
        }
        let mut poison = s.splat(0.0);
        for run in 0..runs.min(SLICE / RUN) {
            let (inverse, rounder, mut sum) = (s.splat(inverses[run]), s.splat(ROUNDER), s.splat(0.0));
            for at in (0..RUN / S::LANES).map(|vector| run * RUN + vector * S::LANES) {
                let whole = s.sub(s.fma(s.read(&values[at..]), inverse, rounder), rounder);
                // SAFETY: the slicing checks that there is room for a byte from each lane.
                unsafe { s.store_bytes(to[at / 4..][..S::LANES / 4].as_mut_ptr().cast(), s.to_integers(whole)) };
                sum = s.add(sum, whole);
            }
            if self.by_halves {
                firsts[run] = s.sum_lanes(s.mul(sum, s.read(&FIRST_HALVES)));
            }
            (sums[run], poison) = (s.sum_lanes(sum), s.fma(sum, s.splat(0.0), poison));
            group_sums[usize::from(self.group_of[run * RUN / GRAIN])] += to[SCALES + run] * sums[run];
        }
        for at in (0..SLICE / RUN).step_by(S::LANES) {
            let (all, first, factor) = (s.read(&sums[at..]), s.read(&firsts[at..]), s.splat(minus_zero as f32));
            let mut starts = s.to_integers(s.mul(s.sub(all, first), factor));
            if self.by_halves {
                starts = s.or(s.shift_left(starts, 16), s.and(s.to_integers(s.mul(first, factor)), s.bits(0xffff)));
            }
            s.write(&mut to[STARTS + at..], starts);
        }
        // A value that is not finite makes this scale so, and through it every product.
        to[SCALES] += s.sum_lanes(poison);
        to[GROUP_SUMS..][..GRAINS].copy_from_slice(&group_sums);
    }
}
