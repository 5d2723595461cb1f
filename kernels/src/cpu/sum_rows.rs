//! Sums runs of neighbouring rows.

use std::ops::Range;

use super::memory::Buffer;
use super::simd::{Simd, vectorized};
use super::thread_pool::ThreadPool;

pub(crate) fn sum_rows<S: Simd>(s: S, pool: &ThreadPool, input: &Buffer, runs: &[Range<usize>], output: &mut Buffer) {
    output.reshape(runs.len(), input.width());
    let (output, work) = (output.share(), input.width() * runs.first().map_or(1, Range::len));
    pool.run_rows(runs.len(), work, |own| {
        vectorized!(s, {
            for index in own {
                // SAFETY: `run_rows` gives each row to one task.
                let sums = unsafe { output.part(index, 0..input.stride()) };
                sums.fill(0.0);
                for row in runs[index].clone() {
                    for (sums, values) in sums.chunks_exact_mut(S::LANES).zip(input.row(row).chunks(S::LANES)) {
                        s.write(sums, s.add(s.read(sums), s.read_padded(values)));
                    }
                }
            }
        })
    });
}
