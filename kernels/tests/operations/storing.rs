//! How threads share the writes to the KV cache.

use penstock_kernels::cpu::Cpu;
use penstock_kernels::{Attention, Backend, Batch, CacheSlot, Dtype, Heads, KvCacheShape, Mask, Rope, RopeStyle};

#[test]
fn a_block_that_two_distant_spans_fill_is_the_same_on_any_number_of_threads() {
    let (rows, size) = (64, 32);
    let mut batch = Batch::default();
    batch.push(8, 0, 8, &[0]);
    batch.push(48, 0, 48, &[3, 1, 2]);
    batch.push(8, 8, 16, &[0]);
    for isa in super::instruction_sets() {
        let attended = |threads: usize| {
            let cpu = Cpu::new(isa, threads).unwrap();
            let [mut projected, angles, mut output] = [3 * size, size, size].map(|width| {
                let mut buffer = cpu.buffer(rows, width).unwrap();
                cpu.write(&Vec::from_iter((0..rows * width).map(|at| (at as f32).sin())), width, &mut buffer).unwrap();
                buffer
            });
            let (heads, slot) = (Heads::new(1, 1, size), CacheSlot::default());
            let shape = KvCacheShape { blocks: 4, groups: vec![vec![heads]], dtype: Dtype::F32, codes: None };
            let (mut cache, rope) = (cpu.kv_cache(shape).unwrap(), Rope { angles: &angles, style: RopeStyle::Neox });
            let attention = Attention::new(heads, Mask::Causal);
            cpu.rope_store(&mut projected, Some(rope), &batch, &mut cache, slot).unwrap();
            cpu.attention(&projected, &attention, &batch, &cache, slot, &mut output).unwrap();
            cpu.read(&output).unwrap()
        };
        assert!(attended(3) == attended(1), "{isa}");
    }
}
