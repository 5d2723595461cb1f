//! Float32 matmuls with a layer's matrix, for which some processors use Winograd's inner product.

use penstock_kernels::cpu::Cpu;
use penstock_kernels::{Activation, Backend, Dtype, Epilogue, Fusion, Tensor, WeightFormat, Weights};

/// From -1 to 1.
fn noise(seed: usize) -> f32 {
    let mixed = (seed as u64 + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    ((mixed ^ mixed >> 29).wrapping_mul(0xBF58_476D_1CE4_E5B9) >> 40) as f32 / (1 << 23) as f32 - 1.0
}

/// Rows of very different sizes: some of one sign, some with an outlier, and one of zeros.
fn rows(count: usize, width: usize, seed: usize) -> Vec<f32> {
    let value = |at: usize| {
        let (row, value) = (at / width, noise(seed + at));
        let size = [1.0, 1e-4, 300.0][row % 3];
        match row % 7 {
            _ if row == 4 => 0.0,
            1 => size * value.abs(),
            2 if at % width == row % width => size * 60.0,
            _ => size * value,
        }
    };
    (0..count * width).map(value).collect()
}

fn length(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

#[test]
fn a_layers_matmul_has_float32s_accuracy_and_its_rows_do_not_depend_on_their_batch() {
    let sizes = [(1, 96, 50), (29, 85, 7), (13, 191, 65), (101, 288, 33), (110, 1024, 49), (8, 40, 20), (401, 96, 20)];
    for (isa, (count, inputs, outputs)) in
        super::all_instruction_sets().into_iter().flat_map(|isa| sizes.map(|it| (isa, it)))
    {
        let (mut input, weights) = (rows(count, inputs, 0), rows(outputs, inputs, 1 << 30));
        let multiply = |threads: usize, input: &[f32], batch: usize| {
            let cpu = Cpu::new(isa, threads).unwrap();
            let tensor = Tensor::new(weights.clone(), inputs);
            let matrix = cpu
                .matrix(Weights::new(&[tensor], Fusion::Stacked, WeightFormat::FloatWithoutOutliers(Dtype::F32)))
                .unwrap();
            let (mut from, mut to) = (cpu.buffer(batch, inputs).unwrap(), cpu.buffer(batch, outputs).unwrap());
            let matmul = |rows: &[f32]| {
                cpu.write(rows, inputs, &mut from).unwrap();
                cpu.matmul(&from, &matrix, Epilogue { bias: None, activation: Activation::Identity }, &mut to).unwrap();
                cpu.read(&to).unwrap()
            };
            input.chunks(batch * inputs).flat_map(matmul).collect::<Vec<_>>()
        };
        let together = multiply(3, &input, count);
        for (at, &got) in together.iter().enumerate() {
            let (row, column) =
                (&input[at / outputs * inputs..][..inputs], &weights[at % outputs * inputs..][..inputs]);
            let exact: f64 = row.iter().zip(column).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum();
            let allowed = 2e-6 * length(row) * length(column) + 1e-14;
            assert!((f64::from(got) - exact).abs() <= allowed, "{isa}, {inputs} inputs: {got} is not {exact}");
        }
        assert!([1, 5].iter().all(|&batch| multiply(1, &input, batch) == together), "{isa}, {inputs} inputs");

        input[0] = f32::INFINITY;
        let spoiled = multiply(1, &input, count);
        assert!(spoiled[..outputs].iter().all(|it| !it.is_finite()) && spoiled[outputs..] == together[outputs..]);
    }
}
