//! The gated RMSNorm that follows a scan.

use crate::GatedNorm;
use crate::cpu::math::activate;
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{INTERLEAVE, Interleaved, Simd, vectorized};
use crate::cpu::thread_pool::ThreadPool;

pub(crate) fn gated_norm<S: Simd>(
    s: S,
    pool: &ThreadPool,
    input: &Buffer,
    gates: &Buffer,
    norm: &GatedNorm<Vec<f32>>,
    squares: Option<&Buffer>,
    output: &mut Buffer,
) {
    let (rows, width) = check(input, gates, norm);
    assert_eq!(squares.is_some(), norm.split.is_some(), "gated_norm: only a split group has its squares given");
    output.reshape(rows, width);
    let output = output.share();
    pool.run_rows(rows, width, |rows| {
        vectorized!(s, {
            for row in rows {
                let given = squares.zip(norm.split).map(|(squares, split)| squares.row(row)[split.index]);
                for start in (0..width).step_by(norm.group_size) {
                    let group = start..width.min(start + norm.group_size);
                    // SAFETY: `run_rows` gives each row to one task.
                    let output = unsafe { output.part(row, group.clone()) };
                    let gates = &gates.row(row)[norm.first_gate..][group.clone()];
                    let own = gate(s, &input.row(row)[group.clone()], gates, norm, Some(output));
                    let scale = 1.0 / (given.unwrap_or(own) / norm.group_size as f32 + norm.eps).sqrt();
                    for (value, weight) in output.iter_mut().zip(&norm.weight[group]) {
                        *value *= scale * weight;
                    }
                }
            }
        })
    });
}

pub(crate) fn group_squares<S: Simd>(
    s: S,
    pool: &ThreadPool,
    input: &Buffer,
    gates: &Buffer,
    norm: &GatedNorm<Vec<f32>>,
    output: &mut Buffer,
) {
    let (rows, width) = check(input, gates, norm);
    let split = norm.split.expect("only a split group needs its squares summed");
    output.reshape(rows, split.of);
    let output = output.share();
    pool.run_rows(rows, width, |rows| {
        vectorized!(s, {
            for row in rows {
                // SAFETY: `run_rows` gives each row to one task.
                let output = unsafe { output.part(row, 0..split.of) };
                output.fill(0.0);
                output[split.index] = gate(s, input.row(row), &gates.row(row)[norm.first_gate..][..width], norm, None);
            }
        })
    });
}

fn check(input: &Buffer, gates: &Buffer, norm: &GatedNorm<Vec<f32>>) -> (usize, usize) {
    let (rows, width) = (input.rows(), input.width());
    let fits = gates.rows() == rows && norm.first_gate + width <= gates.width() && norm.weight.len() == width;
    assert!(fits, "a gated norm does not fit its rows");
    (rows, width)
}

/// Writes the gated values of a group to `output`, and returns the sum of the squares that the norm divides by.
#[inline(always)]
fn gate<S: Simd>(
    s: S,
    values: &[f32],
    gates: &[f32],
    norm: &GatedNorm<Vec<f32>>,
    mut output: Option<&mut [f32]>,
) -> f32 {
    let wide = Interleaved::<S, INTERLEAVE>(s);
    let mut squares = wide.splat(0.0);
    for at in (0..values.len()).step_by(INTERLEAVE * S::LANES) {
        let plain = wide.read_padded(&values[at..]);
        let gated = wide.mul(plain, activate(wide, norm.activation, wide.read_padded(&gates[at..])));
        squares = if norm.gates_first { wide.fma(gated, gated, squares) } else { wide.fma(plain, plain, squares) };
        if let Some(output) = &mut output {
            wide.write_partly(&mut output[at..], gated);
        }
    }
    let [first, second, third, fourth] = squares;
    s.sum_lanes(s.add(s.add(first, second), s.add(third, fourth)))
}
