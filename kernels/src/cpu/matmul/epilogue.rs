//! The matmul's epilogue: bias, activation and gate, on the way from a task's sums to the output.

use std::ops::Range;

use super::task::{Matmul, Task};
use crate::cpu::math::{activate, gate_factor};
use crate::cpu::memory::SharedRows;
use crate::cpu::simd::{INTERLEAVE, Interleaved, MAX_LANES, Simd, prefetch_near, vectorized};
use crate::{Activation, Fusion};

/// A task's part of a row is too short for the hardware prefetcher, so the output is prefetched this many rows ahead.
const ROWS_AHEAD: usize = 4;

/// A task's sums, and where they go.
struct Finish<'a> {
    rows: Range<usize>,
    columns: Range<usize>,
    sums: &'a [f32],
    sums_stride: usize,
    /// Each part's bias, from the first column on.
    biases: [Option<&'a [f32]>; 2],
    output: &'a SharedRows<'a>,
}

impl Matmul<'_> {
    /// Applies the bias, the activation and the gate to the sums, and stores them.
    ///
    /// # Safety
    /// No other task has these rows and panels.
    pub(super) unsafe fn finish<S: Simd>(&self, s: S, task: &Task, sums: &[f32], output: &SharedRows) {
        let (per_vector, outputs) = (self.shape.panels_per_vector(), self.shape.outputs);
        let columns = task.panels.start / per_vector * S::LANES..task.panels.end / per_vector * S::LANES;
        let mut parts = self.bias.into_iter().flat_map(|bias| bias.chunks(outputs)).map(|part| &part[columns.start..]);
        let biases = [parts.next(), parts.next()];
        let finish = Finish { rows: task.rows.clone(), columns, sums, sums_stride: task.sums_stride, biases, output };
        // With a function of its own, each activation keeps its constants in registers.
        macro_rules! store {
            ($activation:expr) => {
                // SAFETY: the caller's promise.
                unsafe {
                    match self.shape.fusion {
                        Fusion::Stacked => vectorized!(s, finish.store::<S, 1>(s, $activation)),
                        Fusion::Gated => vectorized!(s, finish.store::<S, 2>(s, $activation)),
                    }
                }
            };
        }
        match self.activation {
            Activation::Identity => store!(Activation::Identity),
            Activation::Relu => store!(Activation::Relu),
            Activation::Silu => store!(Activation::Silu),
            Activation::Gelu => store!(Activation::Gelu),
            Activation::GeluTanh => store!(Activation::GeluTanh),
            Activation::SoftCap(cap) => store!(Activation::SoftCap(cap)),
            Activation::Relu2 => store!(Activation::Relu2),
            Activation::Sigmoid => store!(Activation::Sigmoid),
            Activation::ClampedSwiglu { alpha, limit } => store!(Activation::ClampedSwiglu { alpha, limit }),
        }
    }
}

impl Finish<'_> {
    /// `PARTS` is 2 for a gate and its partner.
    ///
    /// # Safety
    /// Nothing else uses these rows and columns of the output.
    #[inline(always)]
    unsafe fn store<S: Simd, const PARTS: usize>(&self, s: S, activation: Activation) {
        let (biases, ahead) = (self.biases, ROWS_AHEAD * self.output.stride());
        for (row, sums) in self.rows.clone().zip(self.sums.chunks(self.sums_stride)) {
            // SAFETY: the caller's promise.
            let to = unsafe { self.output.part(row, self.columns.clone()) };
            // Later rows may be another thread's.
            let ahead = if row + ROWS_AHEAD < self.rows.end { ahead } else { 0 };
            let (most, rest) = to.split_at_mut(to.len() - to.len() % (INTERLEAVE * S::LANES));
            store_row::<S, INTERLEAVE, PARTS>(Interleaved(s), activation, sums, biases, 0, most, ahead);
            store_row::<S, 1, PARTS>(Interleaved(s), activation, sums, biases, most.len(), rest, ahead);
        }
    }
}

/// Fills `to`, which starts at column `first` of the sums and the biases, and prefetches the output `ahead` values on.
#[inline(always)]
fn store_row<S: Simd, const N: usize, const PARTS: usize>(
    s: Interleaved<S, N>,
    activation: Activation,
    sums: &[f32],
    biases: [Option<&[f32]>; 2],
    first: usize,
    to: &mut [f32],
    ahead: usize,
) {
    let sums = sums[PARTS * first..].chunks_exact(PARTS * N * S::LANES);
    for (index, (to, sums)) in to.chunks_exact_mut(N * S::LANES).zip(sums).enumerate() {
        for line in 0..(N * S::LANES).div_ceil(MAX_LANES) {
            prefetch_near(to.as_ptr().wrapping_add(ahead + line * MAX_LANES).cast());
        }
        let column = first + index * N * S::LANES;
        let mut values = activate(s, activation, biased(s, s.read(sums, PARTS * S::LANES), biases[0], column));
        if PARTS == 2 {
            let other = biased(s, s.read(&sums[S::LANES..], PARTS * S::LANES), biases[1], column);
            values = s.mul(values, gate_factor(s, activation, other));
        }
        s.write(to, values);
    }
}

#[inline(always)]
fn biased<S: Simd, const N: usize>(
    s: Interleaved<S, N>,
    sums: [S::V; N],
    bias: Option<&[f32]>,
    column: usize,
) -> [S::V; N] {
    match bias {
        Some(bias) => s.add(sums, s.read_padded(&bias[column..])),
        None => sums,
    }
}
