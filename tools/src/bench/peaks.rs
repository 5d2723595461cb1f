//! Measures the device's peak bandwidth and GEMM rate. The work grows with the model, so that a tiny one's is tiny too.

use std::time::Instant;

use penstock_kernels::cuda::Cuda;
use penstock_kernels::{Activation, Backend, Epilogue, Fusion, Result, WeightFormat, Weights};
use penstock_model::{Model, random_matrix};

use crate::harness::cpu;

/// Far more than any device's caches hold.
const MAX_BYTES: usize = 1 << 30;
/// Each timing repeats its work this often, so that launch and wait times count for little.
const REPEATS: usize = 8;

fn bytes_to_move(model: &Model) -> usize {
    model.weight_bytes().min(MAX_BYTES).next_multiple_of(4096)
}

/// Bytes a second that a copy reads and writes.
pub fn gpu_bandwidth(cuda: &Cuda, model: &Model) -> Result<[f64; 1]> {
    let bytes = bytes_to_move(model);
    Ok([(2 * bytes * REPEATS) as f64 / cuda.time_copies(bytes, REPEATS)?])
}

/// Bytes a second that the threads read together.
pub fn cpu_bandwidth(threads: usize, model: &Model) -> Result<[f64; 1]> {
    let cpu = cpu(threads)?;
    let mut meter = cpu.bandwidth_meter(bytes_to_move(model))?;
    Ok([REPEATS as f64 / (0..REPEATS).map(|_| meter().recip()).sum::<f64>()])
}

/// Returns a function that measures the FLOP/s of a large matmul with the model's weight format.
pub fn gemm_meter<B: Backend>(backend: &B, model: &Model) -> Result<impl FnMut() -> Result<[f64; 1]>> {
    let widest = if B::QUEUES { 8192 } else { 1024 };
    let inputs = (4 * model.shapes()[0].width).min(widest);
    // It has many outputs, so that rounding the input to the weights' type is a small part of the time.
    let (rows, outputs, format) = (inputs / 2, 4 * inputs, model.layers_format());
    // Its rows are looked up as the input, so it must be held as a table can be.
    let format =
        if let WeightFormat::FloatWithoutOutliers(dtype) = format { WeightFormat::Float(dtype) } else { format };
    let parts = [random_matrix("gemm", outputs, inputs, format.dtype())];
    let matrix = backend.matrix(Weights::new(&parts, Fusion::Stacked, format))?;
    let (mut input, mut output) = (backend.buffer(rows, inputs)?, backend.buffer(rows, outputs)?);
    backend.embed(&matrix, &Vec::from_iter(0..rows as u32), (inputs as f32).sqrt(), &mut input)?;
    Ok(move || {
        let (start, plain) = (Instant::now(), || Epilogue { bias: None, activation: Activation::Identity });
        (0..REPEATS).try_for_each(|_| backend.matmul(&input, &matrix, plain(), &mut output))?;
        backend.wait()?;
        Ok([(2 * rows * inputs * outputs * REPEATS) as f64 / start.elapsed().as_secs_f64()])
    })
}
