//! Weights that were saved quantized: the seeded cases, and what rounding their activations to int8 must survive.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use penstock_kernels::checks::{Plan, Saved};
use penstock_kernels::cpu::Cpu;
use penstock_kernels::reference::Reference;
use penstock_kernels::{Activation, Backend, Codes, Dtype, Epilogue, Error, Fusion, QuantizedRows, QuantizedTensor};
use penstock_kernels::{Result, RowSource, Scheme, WeightFormat, Weights};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::{holds_on_each_cpu, instruction_sets, is_quick};

fn holds(operation: Saved) {
    holds_on_each_cpu(|cpus, fixed_point| {
        operation.check(cpus, Plan { small: is_quick(), on_gpu: false, fixed_point })
    });
}

#[test]
fn an_embedding_is_a_dequantized_row() {
    holds(Saved::Embed);
}

#[test]
fn a_matmul_is_that_of_the_dequantized_weights_in_any_batch() {
    holds(Saved::Matmul);
}

#[test]
fn each_head_may_have_another_form() {
    holds(Saved::MatmulHeads);
}

#[test]
fn each_expert_may_have_another_form() {
    holds(Saved::Moe);
}

fn multiply<B: Backend>(backend: &B, tensor: &QuantizedTensor, values: &[f32]) -> Result<Vec<f32>> {
    let (parts, rows) = ([tensor.clone()], values.len() / tensor.columns());
    let matrix = backend.matrix(Weights::new(&parts, Fusion::Stacked, WeightFormat::Float(Dtype::F16)))?;
    let (mut input, mut output) = (backend.buffer(rows, tensor.columns())?, backend.buffer(rows, tensor.rows())?);
    backend.write(values, tensor.columns(), &mut input)?;
    backend.matmul(&input, &matrix, Epilogue { bias: None, activation: Activation::Identity }, &mut output)?;
    backend.read(&output)
}

fn cpus() -> Vec<Cpu> {
    instruction_sets().into_iter().map(|isa| Cpu::new(isa, 1).unwrap()).collect()
}

/// The root mean square of the differences.
fn distance(got: &[f32], expected: &[f32]) -> f32 {
    (got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / expected.len() as f32).sqrt()
}

#[test]
fn outliers_do_not_coarsen_the_rounding_of_the_other_activations() {
    let (mut rng, cpus) = (StdRng::seed_from_u64(1), cpus());
    let plain = Vec::from_iter((0..4 * 512).map(|_| rng.random_range(-1.0..1.0)));
    let mut spiked = plain.clone();
    spiked.iter_mut().step_by(131).for_each(|value| *value *= 1000.0);
    for (name, scheme) in Scheme::SAMPLES {
        let tensor = QuantizedTensor::random(scheme, 16, 512, 1.0, 2);
        let [usual, expected] = [&plain, &spiked].map(|values| multiply(&Reference, &tensor, values).unwrap());
        for cpu in &cpus {
            let error = distance(&multiply(cpu, &tensor, &spiked).unwrap(), &expected) / distance(&[0.0; 64], &usual);
            assert!(error < 0.007, "{name}: {error}");
        }
    }
}

/// Each row has one code throughout, and the next row the next code.
struct EvenRows(Codes);

impl RowSource for EvenRows {
    fn read(&self, rows: Range<usize>, to: &mut QuantizedRows) -> io::Result<()> {
        for (row, codes) in rows.zip(to.codes.chunks_mut(256)) {
            codes.fill(if self.0.level(row as u8).is_finite() { row as u8 } else { 0 });
        }
        to.scales.fill(1.0);
        to.outer_scales.fill(1.0);
        to.offsets.fill(0.0);
        to.outer_offsets.fill(0.0);
        Ok(())
    }
}

#[test]
fn every_code_has_its_level_and_the_largest_sums_do_not_overflow() {
    let (input, cpus) = ([[1.0; 256], [-1.0; 256]], cpus());
    for (name, scheme) in Scheme::SAMPLES {
        let tensor = QuantizedTensor::new(Arc::new(EvenRows(scheme.codes)), scheme, 1 << scheme.codes.bits(), 256);
        let expected = multiply(&Reference, &tensor, input.as_flattened()).unwrap();
        for got in cpus.iter().map(|cpu| multiply(cpu, &tensor, input.as_flattened()).unwrap()) {
            let far = got.iter().zip(&expected).position(|(a, b)| (a - b).abs() > 0.01 + 1e-5 * b.abs());
            assert_eq!(far, None, "{name}");
        }
    }
}

#[test]
fn an_activation_that_is_not_finite_spoils_its_own_row_alone() {
    let tensor = QuantizedTensor::random(Scheme::Q4_0, 3, 64, 1.0, 3);
    for (cpu, bad) in cpus().iter().flat_map(|cpu| [f32::NAN, f32::INFINITY].map(|bad| (cpu, bad))) {
        let mut input = [0.5; 3 * 64];
        (input[0], input[2 * 64 + 37]) = (bad, bad);
        let finite = Vec::from_iter(multiply(cpu, &tensor, &input).unwrap().into_iter().map(f32::is_finite));
        assert_eq!(finite, [[false; 3], [true; 3], [false; 3]].as_flattened());
    }
}

struct CutFile;

impl RowSource for CutFile {
    fn read(&self, rows: Range<usize>, _: &mut QuantizedRows) -> io::Result<()> {
        if rows.end > 20 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }
}

#[test]
fn a_failed_read_fails_the_load() {
    let tensor = QuantizedTensor::new(Arc::new(CutFile), Scheme::Q8_0, 70, 32);
    assert!(matches!(multiply(&cpus()[0], &tensor, &[0.0; 32]), Err(Error::Read(_))));
}
