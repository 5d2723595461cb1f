//! Multiplies activations by a gate that was computed apart from them, or clamps them.

use std::ops::Range;

use super::math::activate;
use super::memory::Buffer;
use super::simd::{INTERLEAVE, Interleaved, MAX_LANES, Simd, vectorized};
use super::thread_pool::ThreadPool;
use crate::Gate;

pub(crate) fn gate<S: Simd>(s: S, pool: &ThreadPool, values: &mut Buffer, gate: Gate<Buffer>) {
    let Gate { by, columns, span, activation } = gate;
    let (rows, width) = (values.rows(), columns.len() * span);
    assert!(by.rows() == rows && width <= values.width(), "gate: the shapes differ");
    let (values, wide, run) = (values.share(), Interleaved::<S, INTERLEAVE>(s), INTERLEAVE * S::LANES);
    pool.run_rows(rows, width, |rows| {
        vectorized!(s, {
            let mut factors = [0.0; INTERLEAVE * MAX_LANES];
            for row in rows {
                // SAFETY: `run_rows` gives each row to one task.
                let values = unsafe { values.part(row, 0..width) };
                for (values, gates) in values.chunks_mut(run * span).zip(by.row(row)[columns.clone()].chunks(run)) {
                    let activated = activate(wide, activation, wide.read_padded(gates));
                    if span == 1 && values.len() == run {
                        wide.write(values, wide.mul(wide.read(values, S::LANES), activated));
                        continue;
                    }
                    wide.write(&mut factors, activated);
                    for (values, factor) in values.chunks_exact_mut(span).zip(factors) {
                        values.iter_mut().for_each(|value| *value *= factor);
                    }
                }
            }
        })
    });
}

pub(crate) fn clamp<S: Simd>(s: S, pool: &ThreadPool, values: &mut Buffer, columns: Range<usize>, bounds: [f32; 2]) {
    assert!(columns.end <= values.width(), "clamp: the rows lack these columns");
    let (rows, values, [least, most]) = (values.rows(), values.share(), bounds);
    pool.run_rows(rows, columns.len(), |rows| {
        vectorized!(s, {
            for row in rows {
                // SAFETY: `run_rows` gives each row to one task.
                unsafe { values.part(row, columns.clone()) }.iter_mut().for_each(|it| *it = it.min(most).max(least));
            }
        })
    });
}
