//! The MoE on inputs that the seeded cases never have.

use std::sync::Arc;

use penstock_kernels::cpu::Cpu;
use penstock_kernels::reference::Reference;
use penstock_kernels::{
    Activation, Backend, Bits, Dtype, Epilogue, ExpertGroups, Experts, Fusion, Routing, Scoring, SharedExpert, Tensor,
    WeightFormat, Weights,
};

const EXPERTS: usize = 20;

/// Expert `i` multiplies its one input by `i + 1`, and row `j` has the input `j + 1`.
fn mixed<B: Backend>(backend: &B, logits: &[f32], routing: &Routing<Vec<f32>>) -> Vec<f32> {
    let matrix = |weight: usize| {
        let parts = [Tensor::new(vec![weight as f32], 1)];
        Arc::new(backend.matrix(Weights::new(&parts, Fusion::Stacked, WeightFormat::Float(Dtype::F32))).unwrap())
    };
    let (weights, rows) =
        (&Vec::from_iter((1..=EXPERTS).map(|weight| [matrix(weight), matrix(1)])), logits.len() / EXPERTS);
    let [mut input, mut scored, mut output] = [1, EXPERTS, 1].map(|width| backend.buffer(rows, width).unwrap());
    backend.write(&Vec::from_iter((1..=rows).map(|row| row as f32)), 1, &mut input).unwrap();
    backend.write(logits, EXPERTS, &mut scored).unwrap();
    let routing = &routing.try_map(|values| backend.vector(values)).unwrap();
    let experts =
        Experts { weights, biases: [None; 2], activation: Activation::Identity, routing, shared: SharedExpert::None };
    backend.experts(&input, &scored, experts, &mut output).unwrap();
    backend.read(&output).unwrap()
}

fn routings() -> [Routing<Vec<f32>>; 2] {
    let (groups, choice_bias) = (Some(ExpertGroups { count: 4, kept: 2 }), Some(vec![0.5; EXPERTS]));
    [Routing::top(9), Routing { scoring: Scoring::Sigmoid, groups, choice_bias, ..Routing::top(9) }]
}

#[test]
fn more_rows_than_one_chunk_holds_are_mixed_and_ties_go_to_the_first_expert() {
    // Each row has only a few distinct logits.
    let logits = Vec::from_iter((0..1000 * EXPERTS).map(|at| (at * at % 1009 % 3) as f32));
    for routing in routings() {
        let expected = mixed(&Reference, &logits, &routing);
        for isa in super::instruction_sets() {
            let got = mixed(&Cpu::new(isa, 3).unwrap(), &logits, &routing);
            let wrong = got.iter().zip(&expected).position(|(got, expected)| (got / expected - 1.0).abs() > 1e-5);
            assert_eq!((got.len(), wrong), (expected.len(), None), "{isa}: {routing:?}");
        }
    }
}

#[test]
fn logits_that_are_not_numbers_spoil_their_own_row_alone() {
    let logits = [[f32::NAN; EXPERTS], [0.0; EXPERTS]].concat();
    for (isa, routing) in super::instruction_sets().into_iter().flat_map(|isa| routings().map(|it| (isa, it))) {
        let got = mixed(&Cpu::new(isa, 1).unwrap(), &logits, &routing);
        assert!(got[0].is_nan() && (got[1] - 10.0).abs() < 1e-5, "{isa}: {got:?}");
    }
}

#[test]
fn a_quantized_expert_gives_the_bits_of_its_two_matmuls_in_any_batch() {
    let (count, rows, width, inner) = (3, 120, 200, 70);
    let values =
        |len: usize, seed: usize| Vec::from_iter((0..len).map(|at| ((at + seed) * at % 251) as f32 / 251.0 - 0.5));
    // The first expert gets one row, the second a few, and the third more than a group holds.
    let expert_of = |row: usize| if row == 7 { 0 } else { 1 + usize::from(!row.is_multiple_of(9)) };
    let chosen = Vec::from_iter((0..rows * count).map(|at| f32::from(at % count == expert_of(at / count))));
    for (isa, bits) in super::instruction_sets().into_iter().flat_map(|isa| [(isa, Bits::Eight), (isa, Bits::Four)]) {
        let (cpu, format) = (Cpu::new(isa, 3).unwrap(), WeightFormat::Quantized(bits, Dtype::F32));
        let matrix = |seeds: &[usize], inputs, fusion| {
            let parts = Vec::from_iter(seeds.iter().map(|&seed| Tensor::new(values(width * inner, seed), inputs)));
            Arc::new(cpu.matrix(Weights::new(&parts, fusion, format)).unwrap())
        };
        let expert = |at| [matrix(&[at, at + 10], width, Fusion::Gated), matrix(&[at + 20], inner, Fusion::Stacked)];
        let (weights, routing) = (&Vec::from_iter((0..count).map(expert)), &Routing::top(1));
        let [mut input, mut logits, mut hidden, mut output] = [(); 4].map(|()| cpu.buffer(rows, width).unwrap());
        cpu.write(&values(rows * width, 99), width, &mut input).unwrap();
        cpu.write(&chosen, count, &mut logits).unwrap();
        let (activation, shared) = (Activation::Silu, SharedExpert::None);
        let experts = Experts { weights, biases: [None; 2], activation, routing, shared };
        cpu.experts(&input, &logits, experts, &mut output).unwrap();
        let mixed = cpu.read(&output).unwrap();
        for (expert, [up, down]) in weights.iter().enumerate() {
            cpu.matmul(&input, up, Epilogue { bias: None, activation }, &mut hidden).unwrap();
            cpu.matmul(&hidden, down, Epilogue { bias: None, activation: Activation::Identity }, &mut output).unwrap();
            for (row, (plain, mixed)) in cpu.read(&output).unwrap().chunks(width).zip(mixed.chunks(width)).enumerate() {
                assert_eq!(plain == mixed, expert_of(row) == expert, "{isa}: {bits:?}, row {row}");
            }
        }
    }
}
