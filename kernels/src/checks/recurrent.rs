//! Cases for the operations of a recurrent layer.

use std::ops::Range;

use super::Case;
use super::generator::Generator;
use super::values::{Operands, Output, buffer};
use crate::{
    Activation, Backend, Convolution, GatedNorm, Result, Scan, ScanHeads, ScanRule, SplitGroup, StateBatch,
    StateCacheShape, States,
};

/// A state does not start its slot, and is not aligned.
const OFFSET: usize = 3;
const SLOTS: usize = 6;

/// Three sequences that are computed whole, or in the ways that a scheduler may cut them up.
#[derive(Debug)]
struct Sequences {
    length: usize,
    /// Where the first sequence is forked. All three have the same rows up to there.
    shared: usize,
}

/// A span's first token and its rows, among the three sequences laid end to end; its first state; and its stores.
type Span = (usize, usize, Option<u32>, Vec<(usize, u32)>);

impl Sequences {
    fn generate(generator: &mut Generator, small: &[Range<usize>], large: &[Range<usize>]) -> Self {
        let length = generator.size(small, large);
        Self { length, shared: generator.within(2..length - 5) }
    }

    fn rows(&self) -> usize {
        3 * self.length
    }

    fn inputs<B: Backend>(&self, random: &mut Operands<B>, width: usize, scale: f32) -> Vec<f32> {
        let mut values = random.values(self.rows() * width, scale);
        (1..3).for_each(|sequence| values.copy_within(..self.shared * width, sequence * self.length * width));
        values
    }

    fn whole(&self) -> Vec<Vec<Span>> {
        vec![(0..3).map(|sequence| (sequence * self.length, self.length, None, Vec::new())).collect()]
    }

    fn in_pieces(&self) -> Vec<Vec<Span>> {
        let Self { length, shared } = *self;
        let (second, third, end) = (length, 2 * length, length - 3);
        let mut steps = vec![
            // A first chunk of one token.
            vec![(0, 1, None, vec![(0, 0)])],
            // A snapshot within a chunk, whose last state goes where its first came from.
            vec![(1, end - 1, Some(0), vec![(shared - 2, 1), (end - 2, 0)])],
            // Two forks read the snapshot. The second then stores a state for each token of a draft, and goes back to two of them.
            vec![
                (second + shared, end - shared, Some(1), vec![(end - shared - 1, 2)]),
                (third + shared, end - shared - 1, Some(1), vec![(end - shared - 2, 3)]),
            ],
            vec![(third + end - 1, 3, Some(3), vec![(0, 3), (1, 4), (2, 5)])],
        ];
        // They decode, in place or to another slot, with equally many rows so that a GPU replays the steps.
        let decode = |at: usize, slots: [[u32; 2]; 3]| {
            Vec::from_iter((0..3).zip(slots).map(|(it, [from, to])| (it * length + at, 1, Some(from), vec![(0, to)])))
        };
        steps.push(decode(end, [[0, 0], [2, 2], [3, 5]]));
        steps.push(decode(end + 1, [[0, 1], [2, 2], [4, 4]]));
        steps.push(decode(end + 2, [[1, 1], [2, 0], [4, 4]]));
        steps
    }

    /// Calls `operation` with each step's rows of each of the `inputs`, and returns every sequence's outputs in order.
    fn run<B: Backend, const N: usize>(
        &self,
        backend: &B,
        steps: &[Vec<Span>],
        inputs: [&[f32]; N],
        [state_len, width]: [usize; 2],
        operation: impl Fn([&B::Buffer; N], States<B::StateCache>, &mut B::Buffer) -> Result<()>,
    ) -> Result<Output> {
        let cache = &mut backend.state_cache(StateCacheShape { slots: SLOTS, slot_len: OFFSET + state_len })?;
        let (widths, mut values) = (inputs.map(|it| it.len() / self.rows()), vec![f32::NAN; self.rows() * width]);
        let mut buffers = widths.iter().map(|&width| backend.buffer(self.rows(), width)).collect::<Result<Vec<_>>>()?;
        let mut output = backend.buffer(self.rows(), width)?;
        for spans in steps {
            let mut batch = StateBatch::default();
            spans.iter().for_each(|(_, rows, from, stores)| batch.push(*rows, *from, stores.iter().copied()));
            let rows = Vec::from_iter(spans.iter().flat_map(|&(first, rows, ..)| first..first + rows));
            let mut work = || {
                for ((input, width), buffer) in inputs.iter().zip(widths).zip(&mut buffers) {
                    let own = Vec::from_iter(rows.iter().map(|row| &input[row * width..][..width]));
                    backend.write(&own.concat(), width, buffer)?;
                }
                let states = States { batch: &batch, cache, offset: OFFSET };
                operation(std::array::from_fn(|index| &buffers[index]), states, &mut output)
            };
            if rows.len() == spans.len() { backend.repeatable(rows.len(), work) } else { work() }?;
            for (row, outputs) in rows.iter().zip(backend.read(&output)?.chunks(width)) {
                values[row * width..][..width].copy_from_slice(outputs);
            }
        }
        if steps.len() > 1 {
            (1..3).for_each(|sequence| values.copy_within(..self.shared * width, sequence * self.length * width));
        }
        Ok(values.into())
    }
}

#[derive(Debug)]
pub(super) struct Convolve {
    sequences: Sequences,
    channels: usize,
    taps: usize,
    dilation: usize,
    biased: bool,
    gated: bool,
    activation: Activation,
    seed: u64,
}

impl Convolve {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let (taps, dilation) = generator.one_of(&[(4, 1), (3, 1), (7, 1), (4, 3), (1, 1), (2, 64)]);
        Self {
            sequences: Sequences::generate(generator, &[8..12, 20..24, 72..76], &[8..20, 20..70, 130..200]),
            channels: generator.size(&[1..20, 20..70], &[1..70, 64..65, 500..1100]),
            taps,
            dilation,
            biased: generator.flag(),
            gated: generator.flag(),
            activation: generator.one_of(&[Activation::Silu, Activation::Identity]),
            seed: generator.seed(),
        }
    }

    fn in_steps<B: Backend>(&self, backend: &B, steps: &[Vec<Span>]) -> Result<Output> {
        let Self { channels, taps, dilation, gated, activation, .. } = *self;
        let random = &mut Operands::new(backend, self.seed);
        let (weights, bias) = (random.vector(taps * channels, 1.0)?, random.vector(channels, 1.0)?);
        let convolution =
            Convolution { channels, taps, dilation, weights, bias: self.biased.then_some(bias), activation, gated };
        let input = self.sequences.inputs(random, convolution.inputs() + 5, 2.0);
        self.sequences.run(backend, steps, [&input], [convolution.state_len(), channels], |[input], states, output| {
            backend.convolve(input, &convolution, states, output)
        })
    }
}

impl Case for Convolve {
    fn tolerance(&self) -> f32 {
        1e-5
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.in_steps(backend, &self.sequences.whole())
    }

    fn run_rebatched<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        Some(self.in_steps(backend, &self.sequences.in_pieces()))
    }
}

#[derive(Debug)]
pub(super) struct Recurrence {
    sequences: Sequences,
    heads: ScanHeads,
    /// Mamba-2's limits on the time step. Without them it is the delta rule.
    dt_limits: Option<[f32; 2]>,
    seed: u64,
}

impl Recurrence {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        // The keys and the values of a head.
        let small = [[1..20, 17..36], [129..140, 1..8], [257..270, 1..8]];
        let large = [[1..40, 1..100], [128..129, 64..65], [129..513, 1..40]];
        let (sizes, is_delta) = generator.pair_of(generator.sized(&small, &large), &[true, false]);
        let [key_dim, value_dim] = sizes.map(|range| generator.within(range));
        let [key_heads, value_heads] =
            generator.one_of(generator.sized(&[[1, 2], [2, 2]][..], &[[1, 1], [1, 3], [2, 4], [7, 7]]));
        let dt_limits = generator.one_of(&[[0.0, f32::INFINITY], [0.1, 1.5]]);
        Self {
            sequences: Sequences::generate(generator, &[8..10, 8..10, 19..22], &[8..20, 20..70]),
            heads: ScanHeads { key_heads, value_heads, key_dim, value_dim },
            dt_limits: (!is_delta).then_some(dt_limits),
            seed: generator.seed(),
        }
    }

    fn in_steps<B: Backend>(&self, backend: &B, steps: &[Vec<Span>]) -> Result<Output> {
        let (random, heads) = (&mut Operands::new(backend, self.seed), self.heads);
        // Some heads forget at once, and some hardly at all.
        let mut by_head = |scale| random.vector(heads.value_heads, scale);
        let (a_log, dt_bias, skip) = (by_head(4.0)?, by_head(2.0)?, by_head(1.0)?);
        let rule = self.dt_limits.map_or(ScanRule::Delta, |dt_limits| ScanRule::Mamba { skip, dt_limits });
        let scan = Scan { heads, a_log, dt_bias, rule };
        let scale = if self.dt_limits.is_some() { 0.5 } else { 4.0 };
        let inputs = [(heads.width(), scale), (scan.steps(), 4.0)];
        let [input, time_steps] = inputs.map(|(width, scale)| self.sequences.inputs(random, width, scale));
        let sizes = [heads.state_len(), heads.values()];
        self.sequences.run(backend, steps, [&input, &time_steps], sizes, |[input, time_steps], states, output| {
            backend.scan(input, time_steps, &scan, states, output)
        })
    }
}

impl Case for Recurrence {
    fn tolerance(&self) -> f32 {
        2e-5
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.in_steps(backend, &self.sequences.whole())
    }

    fn run_rebatched<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        Some(self.in_steps(backend, &self.sequences.in_pieces()))
    }
}

#[derive(Debug)]
pub(super) struct NormAndGate {
    rows: usize,
    width: usize,
    group_size: usize,
    activation: Activation,
    gates_first: bool,
    split: Option<SplitGroup>,
    seed: u64,
}

impl NormAndGate {
    pub(super) fn generate(generator: &mut Generator) -> Self {
        let (gates_first, is_split) = generator.pair_of(&[false, true], &[false, true]);
        let (size, groups) =
            (generator.size(&[1..40, 260..300], &[1..70, 128..129, 2000..9000]), generator.within(1..4));
        Self {
            rows: generator.size(&[1..2, 2..4], &[1..4, 20..40]),
            width: if is_split { size } else { groups * size },
            group_size: if is_split { groups * size } else { size },
            activation: generator.one_of(&[Activation::Silu, Activation::Sigmoid]),
            gates_first,
            split: is_split.then_some(SplitGroup { index: 1, of: 3 }),
            seed: generator.seed(),
        }
    }

    fn in_batches<B: Backend>(&self, backend: &B, batch: usize) -> Result<Output> {
        let Self { rows, width, group_size, activation, gates_first, split, .. } = *self;
        let (random, first_gate) = (&mut Operands::new(backend, self.seed), 7);
        let weight = random.vector(width, 2.0)?;
        let norm = GatedNorm { weight, group_size, eps: 0.01, first_gate, activation, gates_first, split };
        let (input, gates) = (random.values(rows * width, 2.0), random.values(rows * (first_gate + width), 4.0));
        let (mut normed, mut summed) = (Vec::new(), Vec::new());
        for (input, gates) in input.chunks(batch * width).zip(gates.chunks(batch * (first_gate + width))) {
            let (input, gates) = (buffer(backend, input, width)?, buffer(backend, gates, first_gate + width)?);
            let (mut squares, mut output) = (backend.buffer(batch, 3)?, backend.buffer(batch, width)?);
            if split.is_some() {
                backend.group_squares(&input, &gates, &norm, &mut squares)?;
                summed.extend(backend.read(&squares)?);
            }
            backend.gated_norm(&input, &gates, &norm, split.map(|_| &squares), &mut output)?;
            normed.extend(backend.read(&output)?);
        }
        Ok([normed, summed].concat().into())
    }
}

impl Case for NormAndGate {
    fn tolerance(&self) -> f32 {
        1e-5
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.in_batches(backend, self.rows)
    }

    fn run_rebatched<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        Some(self.in_batches(backend, self.rows.div_ceil(2)))
    }
}
