use penstock_kernels::reference::Reference;
use penstock_kernels::{Activation, Backend, Dtype, Epilogue, Experts, Fusion, NO_ROW, Routing};
use proptest::prelude::*;
use proptest::sample::select;
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::{assert_close, buffer, cases, for_each_cpu, random, tensor, vector};

const DTYPES: &[Dtype] = &[Dtype::F32, Dtype::Bf16, Dtype::F16];
const ACTIVATIONS: &[Activation] = &[
    Activation::Identity,
    Activation::Relu,
    Activation::Silu,
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::SoftCap(3.0),
];

struct Product {
    inputs: usize,
    parts: Vec<Vec<f32>>,
    bias: Option<Vec<f32>>,
    fusion: Fusion,
    dtype: Dtype,
    activation: Activation,
}

impl Product {
    /// The products of each of `batches`.
    fn of<B: Backend>(&self, backend: &B, batches: &[&[f32]]) -> Vec<f32> {
        let parts: Vec<_> = self.parts.iter().map(|part| tensor(part, self.inputs)).collect();
        let outputs = self.parts.concat().len() / self.inputs;
        let bias = self.bias.as_ref().map(|bias| vector(backend, bias));
        backend.step(|| {
            let matrix = backend.matrix(&parts, self.fusion, self.dtype).unwrap();
            let product = |rows: &&[f32]| {
                let mut output = backend.buffer(rows.len() / self.inputs, outputs).unwrap();
                let epilogue = Epilogue { bias: bias.as_ref(), activation: self.activation };
                backend.matmul(&buffer(backend, rows, self.inputs), &matrix, epilogue, &mut output).unwrap();
                backend.read(&output).unwrap()
            };
            batches.iter().flat_map(product).collect()
        })
    }
}

proptest! {
    #![proptest_config(cases(64))]

    #[test]
    fn a_product_is_the_references_and_its_rows_do_not_depend_on_their_batch(
        rows in prop_oneof![1..12_usize, 1..40_usize, 120..300_usize],
        inputs in prop_oneof![1..20_usize, 100..300_usize, 1000..1700_usize],
        outputs in prop::collection::vec(prop_oneof![1..20_usize, 1..150_usize], 1..4),
        (gated, biased, seed) in any::<(bool, bool, u64)>(),
        dtype in select(DTYPES),
        activation in select(ACTIVATIONS),
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (fusion, outputs) = if gated { (Fusion::Gated, vec![outputs[0]; 2]) } else { (Fusion::Stacked, outputs) };
        let parts = outputs.iter().map(|outputs| random(rng, outputs * inputs, 4.0 / (inputs as f32).sqrt())).collect();
        let bias = biased.then(|| random(rng, outputs.iter().sum(), 1.0));
        let (product, input) = (Product { inputs, parts, bias, fusion, dtype, activation }, random(rng, rows * inputs, 1.0));
        let expected = product.of(&Reference, &[&input]);
        for_each_cpu(|many, one, isa| {
            let together = product.of(many, &[&input]);
            assert_close(&together, &expected, 5e-5, isa);
            let (first, rest) = input.split_at(inputs);
            let batches: Vec<&[f32]> = [first].into_iter().chain(rest.chunks(inputs * (1 + rows / 3))).collect();
            assert!(product.of(one, &batches) == together, "{isa}: a row changed with its batch");
        });
    }

    #[test]
    fn a_mixture_is_the_references_and_its_rows_do_not_depend_on_their_batch(
        (rows, width, inner) in (prop_oneof![9 => 1..20_usize, 1 => 280..300_usize], 1..40_usize, 1..40_usize),
        (count, chosen, normalize, seed) in (1..7_usize, 1..4_usize, any::<bool>(), any::<u64>()),
    ) {
        fn mix<B: Backend>(backend: &B, [rows, width, inner, count, batch]: [usize; 5], routing: Routing, seed: u64) -> Vec<f32> {
            let rng = &mut StdRng::seed_from_u64(seed);
            let mut matrix = |parts: usize, outputs: usize, inputs: usize, fusion: Fusion| {
                let parts: Vec<_> = (0..parts).map(|_| tensor(&random(rng, outputs * inputs, 0.5), inputs)).collect();
                backend.matrix(&parts, fusion, Dtype::F32).unwrap()
            };
            let matrices: Vec<_> =
                (0..count).map(|_| [matrix(2, inner, width, Fusion::Gated), matrix(1, width, inner, Fusion::Stacked)]).collect();
            let weights: Vec<_> = matrices.iter().map(|expert| expert.each_ref()).collect();
            let (input, scores) = (random(rng, rows * width, 1.0), random(rng, rows * count, 3.0));
            let run = |(input, scores): (&[f32], &[f32])| {
                let (input, scores) = (buffer(backend, input, width), buffer(backend, scores, count));
                let experts = Experts { weights: &weights, activation: Activation::Silu, routing };
                let mut output = backend.buffer(batch, width).unwrap();
                backend.step(|| backend.experts(&input, &scores, experts, &mut output)).unwrap();
                backend.read(&output).unwrap()
            };
            input.chunks(batch * width).zip(scores.chunks(batch * count)).flat_map(run).collect()
        }
        let routing = Routing { chosen: chosen.min(count), normalize };
        let expected = mix(&Reference, [rows, width, inner, count, rows], routing, seed);
        for_each_cpu(|many, one, isa| {
            let together = mix(many, [rows, width, inner, count, rows], routing, seed);
            assert_close(&together, &expected, 2e-5, isa);
            assert!(mix(one, [rows, width, inner, count, 1], routing, seed) == together, "{isa}: a row changed");
        });
    }

    #[test]
    fn an_embedding_is_a_row_of_the_packed_matrix(
        (rows, width, seed) in (1..70_usize, 1..300_usize, any::<u64>()),
        dtype in select(DTYPES),
    ) {
        fn embed<B: Backend>(backend: &B, values: &[f32], width: usize, dtype: Dtype) -> Vec<f32> {
            let ids: Vec<u32> = (0..(values.len() / width) as u32).rev().chain([NO_ROW]).collect();
            let table = backend.matrix(&[tensor(values, width)], Fusion::Stacked, dtype).unwrap();
            let mut output = backend.buffer(ids.len(), width).unwrap();
            backend.step(|| backend.embed(&table, &ids, 0.5, &mut output)).unwrap();
            backend.read(&output).unwrap()
        }
        let values = random(&mut StdRng::seed_from_u64(seed), rows * width, 3.0);
        let expected = embed(&Reference, &values, width, dtype);
        for_each_cpu(|cpu, _, isa| assert_close(&embed(cpu, &values, width, dtype), &expected, 0.0, isa));
    }
}

#[test]
fn activations_hold_far_from_zero() {
    let input = [-1e4, -100.0, -64.5, -20.0, -1e-20, 0.0, 1e-20, 20.0, 64.5, 100.0, 1e4];
    for &activation in ACTIVATIONS {
        let (parts, fusion, dtype) = (vec![vec![1.0]], Fusion::Stacked, Dtype::F32);
        let product = Product { inputs: 1, parts, bias: None, fusion, dtype, activation };
        for_each_cpu(|cpu, _, isa| {
            assert_close(&product.of(cpu, &[&input]), &product.of(&Reference, &[&input]), 1e-6, isa)
        });
    }
}
