//! Measures the processor's peak memory bandwidth and arithmetic rates (its roofline), on loops that do nothing else.

use std::hint::black_box;
use std::time::Instant;

use super::Cpu;
use super::memory::Region;
use super::simd::{Dots, PairDots, Simd, prefetch_far, vectorized, with_dots, with_pair_dots, with_simd};
use crate::Result;

/// Enough independent sums for any processor's multipliers, and few enough for its registers.
const SUMS: usize = 12;
const ROUNDS: usize = 1 << 20;

impl Cpu {
    /// Returns a function that reads `bytes` of memory with all threads and gives the bytes a second. It is boxed so
    /// that its loop is compiled here, and not at the caller's level of optimisation.
    pub fn bandwidth_meter(&self, bytes: usize) -> Result<Box<dyn FnMut() -> f64 + '_>> {
        const LINE: usize = 16;
        let (isa, threads) = (self.context.isa, self.context.pool.threads());
        let part = (bytes / size_of::<f32>()).div_ceil(threads).next_multiple_of(4 * LINE);
        let mut values = Region::<f32>::new(threads * part)?;
        values.fill(1.0);
        #[inline(always)]
        fn read<S: Simd, const STREAMS: usize>(s: S, values: &[f32]) {
            let (mut seen, stream) = ([s.splat(0.0); STREAMS], values.len() / STREAMS);
            for start in (0..stream).step_by(LINE) {
                for (index, seen) in seen.iter_mut().enumerate() {
                    let line = &values[index * stream + start..];
                    prefetch_far(line.as_ptr().wrapping_add(128 * LINE / STREAMS).cast());
                    *seen = s.or(*seen, s.read(line));
                }
            }
            black_box(seen);
        }
        Ok(Box::new(move || {
            self.rate(part * size_of::<f32>(), |thread| {
                let values = &values[thread * part..][..part];
                // It reads as a matmul does.
                with_simd!(isa, |s| match isa.prefers_one_stream {
                    true => vectorized!(s, read::<_, 1>(s, values)),
                    false => vectorized!(s, read::<_, 4>(s, values)),
                })
            })
        }))
    }

    /// Float32 operations a second, of which a multiply-add is two.
    pub fn float_rate(&self) -> f64 {
        let isa = self.context.isa;
        self.rate(2 * ROUNDS * SUMS * isa.lanes(), |_| {
            with_simd!(isa, |s| vectorized!(s, repeat(s, |sum, a, b| s.fma(a, b, sum))))
        })
    }

    /// Int8 operations a second, in the instructions that quantized matmuls use.
    pub fn integer_rate(&self) -> f64 {
        let isa = self.context.isa;
        self.rate(8 * ROUNDS * SUMS * isa.lanes(), |_| {
            with_dots!(isa, |d| Dots::enter(
                d,
                #[inline(always)]
                || repeat(d.simd(), |sum, a, b| d.dot(sum, a, b))
            ))
        })
    }

    /// Operations a second with 16-bit weights.
    pub fn sixteen_bit_rate(&self) -> f64 {
        with_pair_dots!(
            self.context.isa,
            |d| self.rate(4 * ROUNDS * SUMS * self.context.isa.lanes(), |_| {
                Dots::enter(
                    d,
                    #[inline(always)]
                    || repeat(d.simd(), |sum, a, b| d.dot_pairs(sum, a, b)),
                )
            }),
            self.float_rate()
        )
    }

    fn rate(&self, each: usize, work: impl Fn(usize) + Sync) -> f64 {
        let (threads, start) = (self.context.pool.threads(), Instant::now());
        self.context.pool.run(threads, |thread, _| work(thread));
        (threads * each) as f64 / start.elapsed().as_secs_f64()
    }
}

/// Multiplies two vectors by six, as a matmul tile does. All are read anew in each round, so that no result can be
/// reused.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
fn repeat<S: Simd>(s: S, add_product: impl Fn(S::V, S::V, S::V) -> S::V) {
    let (mut sums, operands) = ([s.splat(0.0); SUMS], [s.splat(0.0); 2 + SUMS / 2]);
    for _ in 0..ROUNDS {
        let operands = black_box(&operands);
        let columns = [operands[0], operands[1]];
        for index in 0..SUMS {
            sums[index] = add_product(sums[index], columns[index % 2], operands[2 + index / 2]);
        }
    }
    for sum in sums {
        black_box(sum);
    }
}
