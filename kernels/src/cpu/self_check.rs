//! Chooses the instruction set. No matrix unit's kernel has run on real hardware, so each must first show on this
//! processor that it gives the vectors' bits, and gives them sooner.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::context::Context;
use super::lora::Adapted;
use super::matmul::multiply;
use super::matrix::Matrix;
use super::memory::Buffer;
use super::simd::Isa;
use crate::{Activation, Bits, Dtype, Epilogue, Fusion, Result, Tensor};

/// The sizes leave a short panel, a short slice and a tile that overlaps.
const OUTPUTS: usize = 250;
const INPUTS: usize = 1100;
const ROWS: usize = 77;
const ROUNDS: usize = 3;

/// How a matrix unit compares with the vectors.
struct Comparison {
    agrees: bool,
    is_faster: bool,
}

impl Isa {
    /// The fastest instruction set that this processor has.
    pub fn best() -> Isa {
        static BEST: OnceLock<Isa> = OnceLock::new();
        *BEST.get_or_init(|| {
            let isa = Isa::available()[0];
            let is_fit = |it: Comparison| it.agrees && it.is_faster;
            if isa.has_unit() && !compare(isa).is_ok_and(is_fit) { isa.without_unit() } else { isa }
        })
    }

    /// Whether its matrix unit, if it has one, gives the right results.
    pub fn passes_self_check(self) -> Result<bool> {
        Ok(!self.has_unit() || compare(self)?.agrees)
    }
}

fn compare(isa: Isa) -> Result<Comparison> {
    let (contexts, rng) =
        ([Context::new(isa, 1)?, Context::new(isa.without_unit(), 1)?], &mut StdRng::seed_from_u64(0));
    let mut values = |count: usize| Vec::from_iter((0..count).map(|_| rng.random_range(-1.0..1.0)));
    let (parts, mut input) = ([Tensor::new(values(OUTPUTS * INPUTS), INPUTS)], Buffer::new(ROWS, INPUTS)?);
    input.reshape(ROWS, INPUTS);
    (0..ROWS).for_each(|row| input.row_mut(row).copy_from_slice(&values(INPUTS)));

    let integers =
        [Bits::Eight, Bits::Four].map(|bits| Matrix::of_integers(&contexts[0], &parts, Fusion::Stacked, bits, None));
    let fixed = [Dtype::Bf16, Dtype::F16].into_iter().filter(|_| isa.has_fixed_point());
    let fixed = fixed.map(|dtype| Matrix::of_floats(&contexts[0], &parts, Fusion::Stacked, dtype));
    let mut outputs = [Buffer::new(ROWS, OUTPUTS)?, Buffer::new(ROWS, OUTPUTS)?];
    let (mut agrees, mut totals) = (true, [Duration::ZERO; 2]);
    for matrix in integers.into_iter().chain(fixed) {
        let matrix = Adapted::from(matrix?);
        for ((context, output), total) in contexts.iter().zip(&mut outputs).zip(&mut totals) {
            let time = |_| {
                let start = Instant::now();
                multiply(context, &input, &matrix, Epilogue { bias: None, activation: Activation::Identity }, output);
                start.elapsed()
            };
            *total += (0..ROUNDS).map(time).min().unwrap_or_default();
        }
        agrees &= (0..ROWS).all(|row| outputs[0].row(row) == outputs[1].row(row));
    }
    Ok(Comparison { agrees, is_faster: totals[0] < totals[1] })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_set_of_this_processor_agrees_with_its_vectors() {
        for isa in Isa::available() {
            assert!(compare(isa).unwrap().agrees, "{isa}");
        }
    }
}
