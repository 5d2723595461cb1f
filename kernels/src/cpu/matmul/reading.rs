//! How a task reads its weights: as how many streams, and how far prefetching runs ahead of each.

use crate::cpu::simd::Isa;

/// The most panels in a tile. One or two rows need so many to keep the multipliers and the memory busy.
pub(super) const WIDE: usize = 4;
/// The bytes of all its streams that a task with a [`Reading::lead`] has on their way to the first-level cache.
const NEAR_BYTES: usize = 9 << 10;

#[derive(Clone, Copy)]
pub(super) struct Reading {
    /// The panels in a tile. Each is read as a stream of its own.
    pub(super) streams: usize,
    /// With it, each stream is prefetched this many words ahead, into the first-level cache. Without, the next slice is
    /// prefetched into the second-level cache.
    pub(super) lead: Option<usize>,
}

impl Reading {
    /// For a task that is one tile high, or that `has_more_tiles`, which read each slice again.
    pub(super) fn new(isa: Isa, streams: usize, has_more_tiles: bool) -> Self {
        let lead = (isa.prefers_one_stream && !has_more_tiles).then_some(NEAR_BYTES / size_of::<f32>() / streams);
        Self { streams, lead }
    }
}

/// The streams for so many `rows`, of a microkernel that is busy with the `fewest` and usually has `usual` ones.
pub(super) fn streams_for(isa: Isa, rows: usize, [fewest, usual]: [usize; 2]) -> usize {
    match (isa.prefers_one_stream, rows) {
        (false, ..=2) => WIDE,
        (true, ..=4) => fewest,
        _ => usual,
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::super::multiply;
    use super::*;
    use crate::cpu::context::Context;
    use crate::cpu::lora::Adapted;
    use crate::cpu::matrix::Matrix;
    use crate::cpu::memory::Buffer;
    use crate::{Activation, Bits, Dtype, Epilogue, Fusion, Tensor};

    #[test]
    fn no_bit_depends_on_how_the_weights_are_read() {
        let (rng, outputs, inputs) = (&mut StdRng::seed_from_u64(0), 150, 1100);
        let mut values = |count: usize| Vec::from_iter((0..count).map(|_| rng.random_range(-1.0_f32..1.0)));
        let parts = [(); 2].map(|()| Tensor::new(values(outputs * inputs), inputs));
        for (isa, fusion) in Isa::available().into_iter().flat_map(|isa| [(isa, Fusion::Stacked), (isa, Fusion::Gated)])
        {
            let contexts = [false, true].map(|prefers_one_stream| {
                let mut isa = isa;
                isa.prefers_one_stream = prefers_one_stream;
                Context::new(isa, 3).unwrap()
            });
            let floats = [Dtype::F32, Dtype::Bf16].map(|dtype| Matrix::of_floats(&contexts[0], &parts, fusion, dtype));
            let integers =
                [Bits::Eight, Bits::Four].map(|it| Matrix::of_integers(&contexts[0], &parts, fusion, it, None));
            for matrix in floats.into_iter().chain(integers).map(|matrix| Adapted::from(matrix.unwrap())) {
                for rows in [1, 2, 4, 7, 13] {
                    let mut input = Buffer::new(rows, inputs).unwrap();
                    input.reshape(rows, inputs);
                    (0..rows).for_each(|row| input.row_mut(row).copy_from_slice(&values(inputs)));
                    let [usual, other] = contexts.each_ref().map(|context| {
                        let (mut output, activation) = (Buffer::new(rows, 2 * outputs).unwrap(), Activation::Silu);
                        multiply(context, &input, &matrix, Epilogue { bias: None, activation }, &mut output);
                        Vec::from_iter((0..rows).flat_map(|row| output.row(row).to_vec()))
                    });
                    assert_eq!(usual, other, "{isa}: {rows} rows");
                }
            }
        }
    }
}
