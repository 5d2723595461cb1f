//! From a task's sums to the output.

use super::{Matmul, Task};
use crate::cpu::math::activate;
use crate::cpu::memory::SharedRows;
use crate::cpu::simd::{Simd, vectorized};
use crate::{Activation, Fusion};

impl Matmul<'_> {
    /// Applies the bias, the activation and the gate to the sums, and stores them.
    ///
    /// # Safety
    /// No other task has these rows and panels.
    pub(super) unsafe fn finish<S: Simd>(&self, s: S, task: &Task, sums: &[f32], output: &SharedRows) {
        let (per_vector, outputs) = (self.shape.panels_per_vector(), self.shape.outputs);
        let columns = task.panels.start / per_vector * S::LANES..task.panels.end / per_vector * S::LANES;
        // Each part's values from the first column on.
        let mut parts = self.bias.into_iter().flat_map(|bias| bias.chunks(outputs)).map(|part| &part[columns.start..]);
        let biases = [parts.next(), parts.next()];
        vectorized!(s, {
            for (row, sums) in task.rows.clone().zip(sums.chunks(task.sums_stride)) {
                // SAFETY: the caller owns this row of these panels.
                let (to, sums) = (unsafe { output.part(row, columns.clone()) }, &sums[..task.panels.len() * S::LANES]);
                // With a loop of its own, each activation keeps its constants in registers.
                let fusion = self.shape.fusion;
                match self.activation {
                    Activation::Identity => store(s, Activation::Identity, fusion, sums, biases, to),
                    Activation::Relu => store(s, Activation::Relu, fusion, sums, biases, to),
                    Activation::Silu => store(s, Activation::Silu, fusion, sums, biases, to),
                    Activation::Gelu => store(s, Activation::Gelu, fusion, sums, biases, to),
                    Activation::GeluTanh => store(s, Activation::GeluTanh, fusion, sums, biases, to),
                    Activation::SoftCap(cap) => store(s, Activation::SoftCap(cap), fusion, sums, biases, to),
                }
            }
        });
    }
}

#[inline(always)]
fn store<S: Simd>(
    s: S,
    activation: Activation,
    fusion: Fusion,
    sums: &[f32],
    biases: [Option<&[f32]>; 2],
    to: &mut [f32],
) {
    let to = to.chunks_exact_mut(S::LANES).enumerate();
    match fusion {
        Fusion::Stacked => {
            for ((index, to), sum) in to.zip(sums.chunks_exact(S::LANES)) {
                s.write(to, activate(s, activation, biased(s, sum, biases[0], index)));
            }
        }
        Fusion::Gated => {
            for ((index, to), two) in to.zip(sums.chunks_exact(2 * S::LANES)) {
                let gate = activate(s, activation, biased(s, two, biases[0], index));
                s.write(to, s.mul(gate, biased(s, &two[S::LANES..], biases[1], index)));
            }
        }
    }
}

/// The first vector of `sums`, plus vector `index` of the bias.
#[inline(always)]
fn biased<S: Simd>(s: S, sums: &[f32], bias: Option<&[f32]>, index: usize) -> S::V {
    match bias {
        Some(bias) => s.add(s.read(sums), s.read_padded(&bias[index * S::LANES..])),
        None => s.read(sums),
    }
}
