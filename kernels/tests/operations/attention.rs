//! Attention with the operands that are hardest for a 16-bit or an 8-bit KV cache.

use penstock_kernels::cpu::{Cpu, Isa};
use penstock_kernels::{Attention, Backend, Batch, CacheSlot, Dtype, Heads, KvCacheShape, KvCodes, Mask};

const SIZE: usize = 128;
const KEYS: usize = 600;

/// The output of a `query` for keys and values that `row` gives, one after the other, by position.
fn attend(
    isa: Isa,
    dtype: Dtype,
    codes: Option<KvCodes>,
    query: &[f32],
    row: impl Fn(usize, usize) -> f32,
) -> Vec<f32> {
    let (cpu, heads, slot) = (Cpu::new(isa, 2).unwrap(), Heads::new(1, 1, SIZE), CacheSlot::default());
    let (table, mut all, mut last) = (Vec::from_iter(0..KEYS.div_ceil(16) as u32), Batch::default(), Batch::default());
    all.push(KEYS, 0, KEYS, &table);
    last.push(1, KEYS - 1, KEYS, &table);
    let mut cache =
        cpu.kv_cache(KvCacheShape { blocks: table.len(), groups: vec![vec![heads]], dtype, codes }).unwrap();
    let [mut rows, mut queries, mut output] = [(); 3].map(|()| cpu.buffer(KEYS, 2 * SIZE).unwrap());
    let numbers = Vec::from_iter((0..KEYS * 2 * SIZE).map(|at| row(at / (2 * SIZE), at % (2 * SIZE))));
    cpu.write(&numbers, 2 * SIZE, &mut rows).and_then(|()| cpu.write(query, SIZE, &mut queries)).unwrap();
    cpu.rope_store(&mut rows, None, &all, &mut cache, slot).unwrap();
    cpu.attention(&queries, &Attention::new(heads, Mask::Causal), &last, &cache, slot, &mut output).unwrap();
    cpu.read(&output).unwrap()
}

fn noise(position: usize, column: usize) -> f32 {
    ((position * 263 + column) as f64).powi(2).sin() as f32
}

#[test]
fn the_largest_possible_sums_do_not_overflow() {
    for isa in super::instruction_sets() {
        for codes in [None, Some(KvCodes::Int8)] {
            // Most keys point exactly along the query, so their weights are flat, and their values are all alike.
            let row = |position: usize, _| if position == KEYS - 1 { -1.0 } else { 4095.0 / 1024.0 };
            let got = attend(isa, Dtype::F16, codes, &[4.0; SIZE], row);
            assert!(got.iter().all(|got| (got - 4.0).abs() < 0.02), "{isa} {codes:?}: {}", got[0]);
        }
    }
}

#[test]
fn fixed_point_is_more_precise_than_float16_even_with_outliers_in_the_keys() {
    let query = Vec::from_iter((0..SIZE).map(|column| 6.0 * noise(KEYS, column)));
    for isa in super::instruction_sets().into_iter().filter(|isa| isa.has_fixed_point()) {
        for outlier in [0.0, 60.0] {
            let row = |position, column| 2.0 * noise(position, column) + if column == 9 { outlier } else { 0.0 };
            let exact = attend(isa, Dtype::F32, None, &query, row);
            let error = |got: Vec<f32>| got.iter().zip(&exact).map(|(got, exact)| (got - exact).powi(2)).sum::<f32>();
            let float16 =
                attend(isa, Dtype::F32, None, &query, |at, column| half::f16::from_f32(row(at, column)).into());
            let (fixed, float16) = (error(attend(isa, Dtype::F16, None, &query, row)), error(float16));
            assert!(fixed < float16, "{isa} with {outlier}: {fixed} against {float16}");
        }
    }
}

#[test]
fn a_key_or_a_value_that_is_not_finite_shows_in_the_output() {
    for isa in super::instruction_sets() {
        for codes in KvCodes::ALL.map(Some).into_iter().chain([None]) {
            for (bad, at) in [(f32::NAN, 3), (f32::NAN, SIZE + 3), (f32::INFINITY, SIZE + 3)] {
                let row =
                    |position, column| if (position, column) == (300, at) { bad } else { noise(position, column) };
                assert!(
                    !attend(isa, Dtype::F16, codes, &[1.0; SIZE], row)[3].is_finite(),
                    "{isa} {codes:?} {bad} {at}"
                );
            }
        }
    }
}
