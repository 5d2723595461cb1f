use penstock_kernels::reference::Reference;
use penstock_kernels::{Attention, BLOCK_TOKENS, Backend, Batch, CacheShape, Dtype, Mask, Pairing, RelativeBias, Rope};
use proptest::prelude::*;
use proptest::sample::select;
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use crate::{assert_close, buffer, cases, for_each_cpu, random, vector};

const LAYER: usize = 1;

#[derive(Clone, Debug)]
struct Setting {
    lengths: Vec<usize>,
    cached_heads: usize,
    group: usize,
    size: usize,
    dtype: Dtype,
    mask: Mask,
    soft_cap: Option<f32>,
    reach: Option<usize>,
    pairing: Option<Pairing>,
    seed: u64,
}

impl Setting {
    /// Each sequence's outputs, computing `chunk` rows of every sequence in a step. Between steps, each sequence's
    /// first block moves, and with `spoil` the blocks behind a window are filled with NaN.
    fn run<B: Backend>(&self, backend: &B, chunk: usize, spoil: bool) -> Vec<f32> {
        let rng = &mut StdRng::seed_from_u64(self.seed);
        let (heads, size) = (self.cached_heads * self.group, self.size);
        let (width, turned) = ((heads + 2 * self.cached_heads) * size, 2 * size.div_ceil(3));
        let rows: Vec<_> = self.lengths.iter().map(|len| random(rng, len * width, 2.0)).collect();
        let angles = random(rng, self.lengths.iter().max().unwrap() * turned, 1.0);
        let bias = self
            .reach
            .map(|reach| RelativeBias { table: vector(backend, &random(rng, heads * (2 * reach + 1), 2.0)), reach });
        let attention =
            Attention { heads, scale: (size as f32).sqrt().recip(), soft_cap: self.soft_cap, bias, mask: self.mask };

        let blocks = 2 + self.lengths.iter().map(|len| len.div_ceil(BLOCK_TOKENS)).sum::<usize>();
        let mut free: Vec<u32> = (0..blocks as u32).collect();
        free.shuffle(rng);
        let mut tables: Vec<_> =
            self.lengths.iter().map(|len| free.split_off(free.len() - len.div_ceil(BLOCK_TOKENS))).collect();
        let (poisoned, mut spare) = (free[0], free[1]);
        let mut cache = backend
            .cache(CacheShape { blocks, layers: 2, heads: self.cached_heads, head_size: size, dtype: self.dtype })
            .unwrap();
        for block in 0..blocks as u32 {
            let (mut batch, mut nothing) =
                (Batch::default(), buffer(backend, &vec![f32::NAN; BLOCK_TOKENS * width], width));
            batch.push(BLOCK_TOKENS, 0, BLOCK_TOKENS, &[block]);
            backend.rope_store(&mut nothing, None, &batch, &mut cache, LAYER).unwrap();
        }

        let mut outputs = vec![Vec::new(); rows.len()];
        for start in (0..*self.lengths.iter().max().unwrap()).step_by(chunk) {
            let (mut batch, mut inputs, mut turns, mut owners) = (Batch::default(), Vec::new(), Vec::new(), Vec::new());
            for (index, table) in tables.iter_mut().enumerate().filter(|(index, _)| start < self.lengths[*index]) {
                backend.copy_block(&mut cache, table[0], spare).unwrap();
                std::mem::swap(&mut table[0], &mut spare);
                let (end, mut table) = (self.lengths[index].min(start + chunk), table.clone());
                if spoil {
                    table[..self.mask.visible(start, end).start / BLOCK_TOKENS].fill(poisoned);
                }
                batch.push(end - start, start, end, &table);
                inputs.extend(&rows[index][start * width..end * width]);
                turns.extend(&angles[start * turned..end * turned]);
                owners.resize(batch.rows(), index);
            }
            let (mut projected, turns) = (buffer(backend, &inputs, width), buffer(backend, &turns, turned));
            let mut output = backend.buffer(batch.rows(), heads * size).unwrap();
            backend.step(|| {
                let rope = self.pairing.map(|pairing| Rope { angles: &turns, pairing });
                backend.rope_store(&mut projected, rope, &batch, &mut cache, LAYER).unwrap();
                backend.attention(&projected, &attention, &batch, &cache, LAYER, &mut output).unwrap();
            });
            let output = backend.read(&output).unwrap();
            output.chunks(heads * size).zip(owners).for_each(|(row, owner)| outputs[owner].extend_from_slice(row));
        }
        outputs.concat()
    }
}

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn attention_is_the_references_and_the_same_in_chunks_of_any_size(
        lengths in prop::collection::vec(prop_oneof![3 => 1..50_usize, 1 => 250..560_usize], 1..4),
        (cached_heads, group) in (1..3_usize, 1..5_usize),
        size in prop_oneof![2..40_usize, select(&[64, 80, 128, 256])],
        dtype in select(&[Dtype::F32, Dtype::F16]),
        mask in prop_oneof![Just(Mask::Full), Just(Mask::Causal), (1..300_usize).prop_map(Mask::Window)],
        soft_cap in prop::option::of(1.0..5.0_f32),
        reach in prop::option::of(1..140_usize),
        pairing in prop::option::of(select(&[Pairing::Halves, Pairing::Adjacent])),
        (chunk, seed) in (prop_oneof![Just(1), 2..70_usize], any::<u64>()),
    ) {
        let setting = Setting { lengths, cached_heads, group, size, dtype, mask, soft_cap, reach, pairing, seed };
        let expected = setting.run(&Reference, 1000, false);
        for_each_cpu(|many, one, isa| {
            let whole = setting.run(many, 1000, false);
            // A key that differs in its last bit may round to another float16.
            assert_close(&whole, &expected, if dtype == Dtype::F16 { 2e-3 } else { 3e-5 }, isa);
            assert!(mask == Mask::Full || setting.run(one, chunk, true) == whole, "{isa}: a row changed with its chunk");
        });
    }
}
