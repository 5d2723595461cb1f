//! The kernels on models of their units. The operations' tests hold the vector microkernels against the reference, so the
//! same bits show these right too.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::super::integers::Integers;
use super::super::multiply;
use super::*;
use crate::cpu::context::Context;
use crate::cpu::lora::Adapted;
use crate::cpu::matrix::Matrix;
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Dots, Isa, MmlaModel, Portable, TilesModel, with_dots, with_pair_dots};
use crate::{Activation, Bits, Dtype, Epilogue, Fusion, Tensor};

/// Outputs, inputs and rows: short slices, groups and tiles, tiles that overlap, several blocks and several passes.
const SIZES: [[usize; 3]; 7] =
    [[1, 1, 1], [16, 64, 16], [37, 70, 17], [50, 576, 13], [9, 1100, 31], [20, 330, 200], [5, 9000, 50]];

/// `run` multiplies on the unit.
fn agrees(
    isa: Isa,
    pack: impl Fn(&Context, &[Tensor], Fusion) -> crate::Result<Matrix>,
    run: impl Fn(&Matrix, &Matmul, &Context, &mut Buffer),
) {
    let (context, rng) = (Context::new(isa.without_unit(), 3).unwrap(), &mut StdRng::seed_from_u64(0));
    for (index, [outputs, inputs, rows]) in SIZES.into_iter().enumerate() {
        let mut values = |count: usize| Vec::from_iter((0..count).map(|_| rng.random_range(-1.0_f32..1.0).powi(3)));
        let parts = [(); 2].map(|()| Tensor::new(values(outputs * inputs), inputs));
        let matrix = Adapted::from(pack(&context, &parts, [Fusion::Stacked, Fusion::Gated][index % 2]).unwrap());
        let [mut input, mut expected, mut actual] = [(); 3].map(|()| Buffer::new(rows, inputs + 2 * outputs).unwrap());
        input.reshape(rows, inputs);
        (0..rows).for_each(|row| input.row_mut(row).copy_from_slice(&values(inputs)));
        multiply(&context, &input, &matrix, Epilogue { bias: None, activation: Activation::Silu }, &mut expected);
        run(&matrix, &Matmul::new(&input, &matrix, None, Activation::Silu), &context, &mut actual);
        for row in 0..rows {
            assert_eq!(actual.row(row), expected.row(row), "{isa}: row {row} of {rows}, {outputs} by {inputs}");
        }
    }
}

fn integers(bits: Bits) -> impl Fn(&Context, &[Tensor], Fusion) -> crate::Result<Matrix> {
    move |context, parts, fusion| Matrix::of_integers(context, parts, fusion, bits, None)
}

#[test]
fn amx_gives_the_vectors_bits_for_int8_and_int4() {
    fn on<D: Dots, const NIBBLES: bool>(isa: Isa, d: D, bits: Bits) {
        if const { !D::SUMS_HALVES } {
            agrees(isa, integers(bits), |matrix, matmul, context, output| {
                let base = Integers::<_, NIBBLES>::new(d, &matrix.factors);
                matmul.run(OnUnit(TileIntegers(TilesModel(d), base)), context, output);
            });
        }
    }
    for isa in Isa::available() {
        with_dots!(isa, |d| (on::<_, false>(isa, d, Bits::Eight), on::<_, true>(isa, d, Bits::Four)));
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn amx_gives_the_vectors_bits_for_bfloat16_and_float16() {
    let floats =
        |dtype| move |context: &Context, parts: &[Tensor], fusion| Matrix::of_floats(context, parts, fusion, dtype);
    for isa in Isa::available() {
        with_pair_dots!(
            isa,
            |d| {
                agrees(isa, floats(Dtype::F16), |_, matmul, context, output| {
                    matmul.run(OnUnit(TilePairs::<_, false>(TilesModel(d))), context, output);
                });
                agrees(isa, floats(Dtype::Bf16), |_, matmul, context, output| {
                    matmul.run(OnUnit(TilePairs::<_, true>(TilesModel(d))), context, output);
                });
            },
            ()
        );
    }
}

#[test]
fn i8mm_gives_the_vectors_bits_for_int8_and_int4() {
    fn on<const NIBBLES: bool>(bits: Bits) {
        agrees(Isa::named("portable").unwrap(), integers(bits), |matrix, matmul, context, output| {
            let base = Integers::<_, NIBBLES>::new(Portable, &matrix.factors);
            matmul.run(OnUnit(MmlaIntegers(MmlaModel, base)), context, output);
        });
    }
    on::<false>(Bits::Eight);
    on::<true>(Bits::Four);
}
