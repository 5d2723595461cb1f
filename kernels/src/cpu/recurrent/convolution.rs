//! The causal depthwise convolution. A task takes a band of channels through all the rows of one span, and keeps the
//! inputs that it still needs in a ring. A state is `[history, channels]`, oldest first.

use std::ops::Range;
use std::ptr::copy_nonoverlapping;

use super::state_cache::{SharedStates, StateCache};
use crate::cpu::math::activate;
use crate::cpu::memory::{Buffer, SharedRows};
use crate::cpu::simd::{INTERLEAVE, Interleaved, Simd, prefetch_values, vectorized};
use crate::cpu::thread_pool::ThreadPool;
use crate::{Convolution, StateSpan, States};

/// The channels of a task. Its ring and its weights stay in the L1 cache.
const BAND: usize = 512;
/// A band's rows are too far apart for the processor's own prefetcher.
const ROWS_AHEAD: usize = 4;

pub(crate) fn convolve<S: Simd>(
    s: S,
    pool: &ThreadPool,
    input: &Buffer,
    convolution: &Convolution<Vec<f32>>,
    states: States<StateCache>,
    output: &mut Buffer,
) {
    let Convolution { channels, taps, ref weights, ref bias, .. } = *convolution;
    let fits = weights.len() == taps * channels && bias.iter().all(|bias| bias.len() == channels);
    assert!(fits && convolution.inputs() <= input.width(), "convolve: the operands do not fit");
    let states = SharedStates::new(states, input.rows(), convolution.state_len());
    output.reshape(input.rows(), channels);
    let (spans, job) = (states.batch.spans(), Job { input, convolution, states, output: output.share() });
    pool.run(channels.div_ceil(BAND) * spans.len(), |task, scratch| {
        let (first, span) = (task / spans.len() * BAND, &spans[task % spans.len()]);
        let ring = scratch.take((convolution.history() + 1) * BAND);
        // SAFETY: each task has another band or another span.
        vectorized!(s, unsafe { job.run(s, span, first..channels.min(first + BAND), ring) });
    });
}

struct Job<'a> {
    input: &'a Buffer,
    convolution: &'a Convolution<Vec<f32>>,
    states: SharedStates<'a>,
    output: SharedRows<'a>,
}

impl Job<'_> {
    /// # Safety
    /// Nothing else runs for this `span` and any of these channels.
    #[inline(always)]
    unsafe fn run<S: Simd>(&self, s: S, span: &StateSpan, band: Range<usize>, ring: &mut [f32]) {
        let Convolution { channels, taps, dilation, ref weights, ref bias, activation, gated } = *self.convolution;
        let (s, history, len) = (Interleaved::<S, INTERLEAVE>(s), self.convolution.history(), band.len());
        let state = |slot: u32, age: usize| self.states.part(slot, age * channels + band.start, len);
        let columns = |row: usize, which: usize| &self.input.row(row)[which * channels..][band.clone()];
        let after = |place: usize, steps: usize| {
            if place + steps > history { place + steps - history - 1 } else { place + steps }
        };
        for (age, to) in ring.chunks_exact_mut(BAND).take(history).enumerate() {
            match span.from {
                // SAFETY: a batch lets no other span store to this slot.
                Some(slot) => unsafe { copy_nonoverlapping(state(slot, age), to[..len].as_mut_ptr(), len) },
                None => to[..len].fill(0.0),
            }
            to[len..].fill(0.0);
        }
        let mut newest = history;
        for row in span.rows.clone() {
            if row + ROWS_AHEAD < span.rows.end {
                (0..if gated { 3 } else { 1 }).for_each(|which| prefetch_values(columns(row + ROWS_AHEAD, which)));
            }
            let [inputs, input_gates, output_gates] =
                [0, 1, 2].map(|which| columns(row, if gated { which } else { 0 }));
            // SAFETY: these rows and channels are this task's alone.
            let output = unsafe { self.output.part(row, band.clone()) };
            let oldest = after(newest, 1);
            for at in (0..len).step_by(INTERLEAVE * S::LANES) {
                let mut own = s.read_padded(&inputs[at..]);
                if gated {
                    own = s.mul(own, s.read_padded(&input_gates[at..]));
                }
                s.write(&mut ring[newest * BAND + at..], own);
                let mut sum = match bias {
                    Some(bias) => s.read_padded(&bias[band.start + at..]),
                    None => s.splat(0.0),
                };
                let (mut place, mut weight) = (oldest, band.start + at);
                for _ in 1..taps {
                    sum = s.fma(s.read_padded(&weights[weight..]), s.read(&ring[place * BAND + at..], S::LANES), sum);
                    (place, weight) = (after(place, dilation), weight + channels);
                }
                sum = activate(s, activation, s.fma(s.read_padded(&weights[weight..]), own, sum));
                if gated {
                    sum = s.mul(sum, s.read_padded(&output_gates[at..]));
                }
                s.write_partly(&mut output[at..], sum);
            }
            if let Some(slot) = self.states.batch.stores()[row] {
                for age in 0..history {
                    let from = &ring[after(oldest, age + 1) * BAND..][..len];
                    // SAFETY: a batch lets no other span use this slot, and these channels are this task's.
                    unsafe { copy_nonoverlapping(from.as_ptr(), state(slot, age), len) };
                }
            }
            newest = oldest;
        }
    }
}
