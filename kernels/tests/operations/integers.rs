//! Quantized and fixed-point weights, on each instruction set. An embedding lookup gives the dequantized weights, so a
//! matmul is compared with exact arithmetic on those, and those with the weights as they were saved.

use penstock_kernels::cpu::{Adapted, Cpu};
use penstock_kernels::{Activation, Backend, Bits, Dtype, Epilogue, Fusion, Tensor, WeightFormat, Weights};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::{instruction_sets, is_quick};

fn on_each_cpu(check: impl Fn(&Cpu, Bits, &str)) {
    for isa in instruction_sets() {
        for bits in [Bits::Eight, Bits::Four] {
            check(&Cpu::new(isa, 3).unwrap(), bits, &format!("{isa}, {bits:?} bits"));
        }
    }
}

fn bell(rng: &mut StdRng, count: usize) -> Vec<f32> {
    (0..count).map(|_| (0..6).map(|_| rng.random_range(-1.0..1.0)).sum()).collect()
}

fn quantized(cpu: &Cpu, parts: &[&[f32]], inputs: usize, fusion: Fusion, bits: Bits) -> Adapted {
    let tensor = |part: &&[f32]| Tensor::new(part.to_vec(), inputs);
    let parts = Vec::from_iter(parts.iter().map(tensor));
    cpu.matrix(Weights::new(&parts, fusion, WeightFormat::Quantized(bits, Dtype::F32))).unwrap()
}

fn held(cpu: &Cpu, matrix: &Adapted, outputs: usize, inputs: usize) -> Vec<f32> {
    let mut rows = cpu.buffer(outputs, inputs).unwrap();
    cpu.embed(matrix, &Vec::from_iter(0..outputs as u32), 1.0, &mut rows).unwrap();
    cpu.read(&rows).unwrap()
}

fn matmul(cpu: &Cpu, matrix: &Adapted, rows: &[f32], inputs: usize, bias: Option<&Vec<f32>>) -> Vec<f32> {
    let count = rows.len() / inputs;
    let (mut input, mut output) = (cpu.buffer(count, inputs).unwrap(), cpu.buffer(count, 400).unwrap());
    cpu.write(rows, inputs, &mut input).unwrap();
    cpu.matmul(&input, matrix, Epilogue { bias, activation: Activation::Identity }, &mut output).unwrap();
    cpu.read(&output).unwrap()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum()
}

fn relative_error(got: &[f32], exact: &[f32]) -> f64 {
    let errors: Vec<f32> = got.iter().zip(exact).map(|(got, exact)| got - exact).collect();
    (dot(&errors, &errors) / dot(exact, exact)).sqrt()
}

/// Each sum is off by no more than `share` of the product of its operands' L2 norms.
fn assert_matmul(got: &[f32], rows: &[f32], weights: &[f32], inputs: usize, share: f64, case: &str) {
    let pairs = rows.chunks(inputs).flat_map(|row| weights.chunks(inputs).map(move |weights| (row, weights)));
    assert_eq!(got.len(), pairs.clone().count());
    for (at, (&got, (row, weights))) in got.iter().zip(pairs).enumerate() {
        let (exact, lengths) = (dot(row, weights), (dot(row, row) * dot(weights, weights)).sqrt());
        assert!((f64::from(got) - exact).abs() <= share * lengths, "{case}: value {at} is {got}, not {exact}");
    }
}

#[test]
fn weights_keep_what_their_bits_allow_at_any_magnitude() {
    on_each_cpu(|cpu, bits, case| {
        for scale in [1e-9, 0.02, 3e4] {
            let weights: Vec<f32> =
                bell(&mut StdRng::seed_from_u64(1), 200 * 608).iter().map(|it| it * scale).collect();
            let error = relative_error(
                &held(cpu, &quantized(cpu, &[&weights], 608, Fusion::Stacked, bits), 200, 608),
                &weights,
            );
            assert!(error < if bits == Bits::Eight { 0.008 } else { 0.092 }, "{case}: {error} at {scale}");
        }
    });
}

#[test]
fn a_matmul_is_that_of_the_held_weights_and_its_rows_do_not_depend_on_their_batch() {
    on_each_cpu(|cpu, bits, case| {
        let rng = &mut StdRng::seed_from_u64(2);
        let sizes = [
            (1, 1, 1),
            (2, 31, 70),
            (3, 33, 5),
            (7, 96, 37),
            (13, 576, 50),
            (29, 1000, 131),
            (100, 4500, 20),
            (200, 65, 19),
        ];
        for (count, inputs, outputs) in sizes.into_iter().filter(|size| !is_quick() || size.1 < 1000) {
            let (weights, rows) = (bell(rng, outputs * inputs), bell(rng, count * inputs));
            let (first, second) = weights.split_at(outputs.div_ceil(3) * inputs);
            let parts: Vec<_> = [first, second].into_iter().filter(|part| !part.is_empty()).collect();
            let matrix = quantized(cpu, &parts, inputs, Fusion::Stacked, bits);
            let (whole, case) = (matmul(cpu, &matrix, &rows, inputs, None), format!("{case}, {inputs} inputs"));
            assert_matmul(
                &whole,
                &rows,
                &held(cpu, &matrix, outputs, inputs),
                inputs,
                0.07 / (inputs as f64).sqrt(),
                &case,
            );
            for size in [1, 1 + count / 3] {
                let apart = rows.chunks(size * inputs).flat_map(|rows| matmul(cpu, &matrix, rows, inputs, None));
                assert!(apart.eq(whole.iter().copied()), "{case}: a row changed with its batch");
            }
        }
    });
}

#[test]
fn inputs_with_small_weights_and_large_activations_keep_their_precision() {
    on_each_cpu(|cpu, bits, case| {
        let rng = &mut StdRng::seed_from_u64(7);
        let (mut weights, mut rows) = (bell(rng, 396 * 256), bell(rng, 8 * 256));
        weights.iter_mut().step_by(16).for_each(|weight| *weight /= 10.0);
        rows.iter_mut().step_by(16).for_each(|value| *value *= 10.0);
        let exact = rows.chunks(256).flat_map(|row| weights.chunks(256).map(|weights| dot(row, weights) as f32));
        let got = matmul(cpu, &quantized(cpu, &[&weights], 256, Fusion::Stacked, bits), &rows, 256, None);
        let error = relative_error(&got, &Vec::from_iter(exact));
        assert!(error < if bits == Bits::Eight { 0.02 } else { 0.14 }, "{case}: {error}");
    });
}

#[test]
fn a_gated_matmul_is_its_parts_matmuls_multiplied() {
    on_each_cpu(|cpu, bits, case| {
        let rng = &mut StdRng::seed_from_u64(3);
        let ([gate, up], [bias, rows]) =
            ([(); 2].map(|()| bell(rng, 45 * 70)), [90, 9 * 70].map(|count| bell(rng, count)));
        let of = |fusion| matmul(cpu, &quantized(cpu, &[&gate, &up], 70, fusion, bits), &rows, 70, Some(&bias));
        let multiplied = |row: &[f32]| Vec::from_iter((0..45).map(|at| row[at] * row[45 + at]));
        assert_eq!(of(Fusion::Gated), Vec::from_iter(of(Fusion::Stacked).chunks(90).flat_map(multiplied)), "{case}");
    });
}

#[test]
fn sums_do_not_overflow_when_both_factors_point_the_same_way() {
    on_each_cpu(|cpu, bits, case| {
        let rng = &mut StdRng::seed_from_u64(4);
        // These are what the kernels see: flat groups, lone peaks, peaks side by side, halves, and noise.
        let flat = |shape: usize| {
            Vec::from_iter((0..64).map(|at| f32::from(at <= shape && (!shape.is_multiple_of(3) || at % 4 < 2))))
        };
        let sign = |a: usize, b: usize| if (a & b).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
        for rotated in (0..64).map(flat).chain((0..20).map(|_| bell(rng, 64))) {
            let row = Vec::from_iter((0..64).map(|to| (0..64).map(|from| sign(to, from) * rotated[from]).sum::<f32>()));
            // The row comes in every order that only changes signs after the Hadamard rotation, so all inputs are
            // smoothed alike.
            let weights = Vec::from_iter((0..64 * 64).map(|at| row[(at % 64) ^ (at / 64)]));
            let rows = Vec::from_iter(weights.iter().copied().chain(weights.iter().map(|value| -value)));
            let matrix = quantized(cpu, &[&weights], 64, Fusion::Stacked, bits);
            assert_matmul(&matmul(cpu, &matrix, &rows, 64, None), &rows, &held(cpu, &matrix, 64, 64), 64, 0.02, case);
        }
    });
}

#[test]
fn zeros_stay_zero_and_what_is_not_finite_stays_so() {
    on_each_cpu(|cpu, bits, case| {
        for bad in [f32::NAN, f32::INFINITY] {
            let mut rows = [[0.0; 70], [0.5; 70], [0.5; 70]].concat();
            rows[2 * 70 + 13] = bad;
            let got = matmul(cpu, &quantized(cpu, &[&rows], 70, Fusion::Stacked, bits), &rows, 70, None);
            let finite: Vec<bool> = got.iter().map(|value| value.is_finite()).collect();
            assert_eq!(finite, [true, true, false, true, true, false, false, false, false], "{case}: {got:?}");
            assert_eq!([got[0], got[1], got[3]], [0.0; 3], "{case}");
        }
    });
}

#[test]
fn float32_weights_that_fit_sixteen_bits_give_the_sums_that_they_would_among_others() {
    for (isa, narrow) in instruction_sets().into_iter().flat_map(|isa| [(isa, Dtype::Bf16), (isa, Dtype::F16)]) {
        let (cpu, rng) = (Cpu::new(isa, 2).unwrap(), &mut StdRng::seed_from_u64(5));
        let [weights, others] = [(); 2].map(|()| Tensor::new(bell(rng, 20 * 301), 301));
        let (weights, rows) = (weights.to_dtype(narrow), bell(rng, 70 * 301));
        let [alone, among] = [&[weights.clone()][..], &[weights, others]].map(|parts| {
            matmul(
                &cpu,
                &cpu.matrix(Weights::new(parts, Fusion::Stacked, WeightFormat::Float(Dtype::F32))).unwrap(),
                &rows,
                301,
                None,
            )
        });
        assert!(
            alone.chunks(20).zip(among.chunks(40)).all(|(alone, among)| alone == &among[..20]),
            "{isa}, {narrow:?}"
        );
    }
}

#[test]
fn sixteen_bit_matmuls_lose_less_than_float16_inputs_would_and_do_not_overflow() {
    for isa in instruction_sets() {
        let (cpu, rng, inputs) = (Cpu::new(isa, 2).unwrap(), &mut StdRng::seed_from_u64(6), 700);
        let lone_peak = |at: usize| (0..inputs).map(move |index| if index == at { -2.0 } else { 0.0 });
        let shapes = [1.0, -1.0, 0.999, 1e-6, 3e4].into_iter().flat_map(|value| vec![value; inputs]);
        let values: Vec<f32> =
            bell(rng, 40 * inputs).into_iter().chain(shapes).chain([0, 699].into_iter().flat_map(lone_peak)).collect();
        let weights = Tensor::new(values.clone(), inputs).to_dtype(Dtype::Bf16);
        let exact = weights.values().to_f32();
        let matrix = cpu.matrix(Weights::new(&[weights], Fusion::Stacked, WeightFormat::Float(Dtype::Bf16))).unwrap();
        assert_matmul(&matmul(&cpu, &matrix, &values, inputs, None), &values, &exact, inputs, 1e-4, isa.name());

        let (rows, exact) = (bell(rng, 20 * inputs), &exact[..40 * inputs]);
        let sums = |rows: &[f32]| -> Vec<f32> {
            rows.chunks(inputs).flat_map(|row| exact.chunks(inputs).map(|weights| dot(row, weights) as f32)).collect()
        };
        let ours: Vec<f32> =
            matmul(&cpu, &matrix, &rows, inputs, None).chunks(47).flat_map(|row| &row[..40]).copied().collect();
        let halved: Vec<f32> = rows.iter().map(|value| half::f16::from_f32(*value).to_f32()).collect();
        assert!(relative_error(&ours, &sums(&rows)) < 0.6 * relative_error(&sums(&halved), &sums(&rows)), "{isa}");

        let mut bad = rows[..inputs].to_vec();
        bad[300] = f32::NAN;
        assert!(matmul(&cpu, &matrix, &bad, inputs, None).iter().all(|sum| sum.is_nan()), "{isa}");
    }
}
