//! The cases with weights that were saved quantized: every scheme, with column maps, and beside parts of other forms.

use std::sync::Arc;

use rand::Rng;
use rand::seq::SliceRandom;

use super::generator::{DTYPES, Generator};
use super::values::{Operands, Output, buffer};
use super::{Case, Plan, Subject, Verdict, run_cases};
use crate::{Activation, Backend, Dtype, Epilogue, Experts, Fusion, NO_ROW, QuantizedTensor, Result, Routing, Scheme};
use crate::{SharedExpert, Tensor, WeightFormat, WeightPart, Weights};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Saved {
    Embed,
    Matmul,
    MatmulHeads,
    Moe,
}

impl Saved {
    pub const ALL: [Self; 4] = [Self::Embed, Self::Matmul, Self::MatmulHeads, Self::Moe];

    /// The name of its self-test step, which `--only` and `--step` take.
    pub fn name(self) -> &'static str {
        match self {
            Self::Embed => "lookups",
            Self::Matmul => "products",
            Self::MatmulHeads => "matmuls by head",
            Self::Moe => "mixtures",
        }
    }

    /// A verdict for each subject.
    pub fn check<B: Backend>(self, subjects: &[Subject<B>], plan: Plan) -> Vec<Verdict> {
        let schemes = Scheme::SAMPLES.len();
        let counts = match self {
            Self::Embed => [schemes, 2 * schemes],
            Self::Matmul => [2 * schemes, 9 * schemes],
            Self::MatmulHeads | Self::Moe => [4, schemes],
        };
        run_cases(subjects, plan.cases(counts, SavedCase::generate).map(|case| SavedCase { operation: self, ..case }))
    }
}

/// How a part's inputs relate to the columns that were saved.
#[derive(Clone, Copy, Debug)]
enum Columns {
    Whole,
    /// A shard's, which start inside a group.
    Cut,
    /// In act-order, or permuted if the scheme has super-blocks.
    Shuffled,
}

#[derive(Debug)]
struct SavedCase {
    operation: Saved,
    /// The parts take these in turn. One without a scheme is floats.
    forms: [Option<Scheme>; 2],
    columns: Columns,
    rows: usize,
    inputs: usize,
    outputs: usize,
    fusion: Fusion,
    dtype: Dtype,
    seed: u64,
    plan: Plan,
}

/// An operation on a batch, which is given its input, the number of its first row, and its output.
type Work<'a, B> = &'a mut dyn FnMut(&B, usize, &mut B) -> Result<()>;

impl SavedCase {
    fn generate(generator: &mut Generator) -> Self {
        let (schemes, dtype) = (Scheme::SAMPLES.map(|(_, scheme)| scheme), generator.one_of(&DTYPES));
        let (first, other) = (generator.one_of(&schemes), generator.one_of(&schemes));
        Self {
            operation: Saved::Matmul,
            forms: [Some(first), generator.one_of(&[Some(first), Some(other), Some(other), None])],
            columns: generator.one_of(&[Columns::Whole, Columns::Whole, Columns::Cut, Columns::Shuffled]),
            rows: generator.size(&[1..5, 5..12, 17..20], &[1..5, 5..17, 17..40, 97..130]),
            inputs: generator.size(&[1..70, 256..257, 257..330], &[1..70, 256..257, 257..600, 1025..1300]),
            outputs: generator.size(&[1..9, 16..17, 17..20], &[1..20, 20..70, 64..65, 129..200]),
            fusion: generator.one_of(&[Fusion::Stacked, Fusion::Gated]),
            dtype,
            seed: generator.seed(),
            plan: generator.plan,
        }
    }

    /// A matrix whose parts have these `outputs`, and the forms from `first` on.
    fn matrix<B: Backend>(
        &self,
        (backend, random): (&B, &mut Operands<B>),
        first: usize,
        (outputs, inputs): (&[usize], usize),
        fusion: Fusion,
    ) -> Result<B::Matrix> {
        let magnitude = 2.0 / (inputs as f32).sqrt();
        let part = |(index, &outputs): (usize, &usize)| -> WeightPart {
            let Some(scheme) = self.forms[(first + index) % 2] else {
                return Tensor::new(random.values(outputs * inputs, magnitude), inputs).into();
            };
            let (seed, mut order) = (random.rng.random(), Vec::from_iter(0..inputs));
            let saved = |columns| QuantizedTensor::random(scheme, outputs, columns, magnitude, seed);
            order.shuffle(&mut random.rng);
            WeightPart::Quantized(match self.columns {
                Columns::Whole => saved(inputs),
                Columns::Cut => saved(inputs + 30).select_columns(21..21 + inputs),
                Columns::Shuffled if scheme.has_super_blocks() => saved(inputs).select_columns(order.into_iter()),
                Columns::Shuffled => {
                    saved(inputs).with_groups(order.iter().map(|at| (at / scheme.group) as u32).collect())
                }
            })
        };
        let parts = Vec::from_iter(outputs.iter().enumerate().map(part));
        backend.matrix(Weights::new(&parts, fusion, WeightFormat::Float(self.dtype)))
    }

    /// Values that lose nothing in 16 bits, or in int8 once a row's outlier is set apart. They keep the tolerance tight
    /// enough for one wrong code to show.
    fn input<B: Backend>(&self, random: &mut Operands<B>, width: usize) -> Vec<f32> {
        let row = |_| {
            let size = f32::from(random.rng.random_range(8..16_u8)) / 16.0;
            let mut row = Vec::from_iter(random.values(width, 1.4).into_iter().map(|value| value.round() * size));
            row[random.rng.random_range(0..width)] = -5.25;
            row
        };
        (0..self.rows).flat_map(row).collect()
    }

    fn in_batches<B: Backend>(&self, backend: &B, batch: usize) -> Result<Output> {
        const EXPERTS: usize = 3;
        let Self { rows, inputs, outputs, fusion, .. } = *self;
        let random = &mut Operands::new(backend, self.seed);
        let (stacked, gated) = ([outputs, 3, outputs + 1], [outputs; 2]);
        let (parts, activation) =
            if fusion == Fusion::Gated { (&gated[..], Activation::Silu) } else { (&stacked[..], Activation::Identity) };
        let (all, mut output) =
            (parts.iter().sum(), backend.buffer(rows.max(2 * outputs + 5), 2 * (inputs + outputs) + 4)?);
        let mut batches = |input: &[f32], work: Work<B::Buffer>| {
            let (width, mut values) = (input.len() / rows, Vec::new());
            for (index, input) in input.chunks(batch * width).enumerate() {
                let input = buffer(backend, input, width)?;
                work(&input, index * batch, &mut output)?;
                values.extend(backend.read(&output)?);
            }
            Ok(values.into())
        };
        match self.operation {
            Saved::Embed => {
                let table = self.matrix((backend, random), 0, (&stacked, inputs), Fusion::Stacked)?;
                let ids = Vec::from_iter((0..2 * outputs as u32 + 4).rev().chain([NO_ROW]));
                backend.embed(&table, &ids, 8.0, &mut output)?;
                Output::read(backend, [&output])
            }
            Saved::Matmul => {
                let (matrix, bias) =
                    (self.matrix((backend, random), 0, (parts, inputs), fusion)?, random.vector(all, 1.0)?);
                batches(&self.input(random, inputs), &mut |input, _, output| {
                    backend.matmul(input, &matrix, Epilogue { bias: Some(&bias), activation }, output)
                })
            }
            Saved::MatmulHeads => {
                let head =
                    |head| self.matrix((backend, random), head, (&[outputs], inputs), Fusion::Stacked).map(Arc::new);
                let weights = (0..2).map(head).collect::<Result<Vec<_>>>()?;
                batches(&self.input(random, 2 * (inputs + 1)), &mut |input, _, output| {
                    backend.matmul_heads(input, &weights, output)
                })
            }
            Saved::Moe => {
                let inner = if fusion == Fusion::Gated { outputs } else { all };
                let expert = |expert| {
                    let up = self.matrix((backend, random), expert, (parts, inputs), fusion)?;
                    Ok([up, self.matrix((backend, random), expert, (&[inputs], inner), Fusion::Stacked)?].map(Arc::new))
                };
                let (weights, routing) = (&(0..EXPERTS).map(expert).collect::<Result<Vec<_>>>()?, &Routing::top(2));
                let logits = random.values(rows * EXPERTS, 3.0);
                batches(&self.input(random, inputs), &mut |input, first, output| {
                    let logits = buffer(backend, &logits[first * EXPERTS..rows.min(first + batch) * EXPERTS], EXPERTS)?;
                    let experts =
                        Experts { weights, biases: [None; 2], activation, routing, shared: SharedExpert::None };
                    backend.experts(input, &logits, experts, output)
                })
            }
        }
    }
}

impl Case for SavedCase {
    fn tolerance(&self) -> f32 {
        let rounded = match self.operation {
            Saved::Embed => return 2e-6,
            Saved::Matmul => 5e-4,
            // A head of floats is held in fixed point.
            Saved::MatmulHeads => 1e-3,
            // The second matmul's inputs are not exact in int8.
            Saved::Moe => 5e-2,
        };
        self.plan.tolerance(self.dtype, if self.dtype == Dtype::F32 { 3e-5 } else { rounded }, [3e-4, 5e-2, 6e-3])
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.in_batches(backend, self.rows)
    }

    fn run_rebatched<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        (self.operation != Saved::Embed).then(|| self.in_batches(backend, (self.rows - 1).max(1)))
    }
}
