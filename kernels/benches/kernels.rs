//! The CPU's matmul and attention at the shapes of real models: `cargo bench -p penstock-kernels`.
//!
//! Items are floating-point operations, and bytes are those read from memory. A matmul's pass goes through more weights
//! than a processor's caches hold, as a model's step does.

use candle_core::{DType, Device, Tensor};
use divan::Bencher;
use divan::counter::{BytesCount, ItemsCount};
use penstock_kernels::cpu::{Cpu, Isa};
use penstock_kernels::{
    Activation, Attention, BLOCK_TOKENS, Backend, Batch, CacheShape, Dtype, Epilogue, Fusion, Mask,
};

const PASS_BYTES: usize = 256 << 20;

fn main() {
    divan::main();
}

fn cpu() -> Cpu {
    Cpu::new(Isa::best(), std::thread::available_parallelism().map_or(1, usize::from)).unwrap()
}

fn filled(cpu: &Cpu, rows: usize, width: usize) -> <Cpu as Backend>::Buffer {
    let mut buffer = cpu.buffer(rows, width).unwrap();
    cpu.write(&(0..rows * width).map(|at| (at % 17) as f32 / 16.0 - 0.5).collect::<Vec<_>>(), width, &mut buffer)
        .unwrap();
    buffer
}

fn matmul(bencher: Bencher, rows: usize, outputs: usize, inputs: usize, dtype: Dtype) {
    let (cpu, bytes) = (cpu(), outputs * inputs * dtype.bytes());
    let weights = [Tensor::ones((outputs, inputs), DType::from(dtype), &Device::Cpu).unwrap()];
    let matrices: Vec<_> =
        (0..PASS_BYTES / bytes).map(|_| cpu.matrix(&weights, Fusion::Stacked, dtype).unwrap()).collect();
    let (input, mut output) = (filled(&cpu, rows, inputs), cpu.buffer(rows, outputs).unwrap());
    let operations = ItemsCount::new(2 * rows * outputs * inputs * matrices.len());
    bencher.counter(operations).counter(BytesCount::new(bytes * matrices.len())).bench_local(|| {
        let epilogue = || Epilogue { bias: None, activation: Activation::Identity };
        cpu.step(|| matrices.iter().try_for_each(|matrix| cpu.matmul(&input, matrix, epilogue(), &mut output)))
            .unwrap();
    });
}

#[divan::bench(args = [1, 4, 16, 32, 512], max_time = 1)]
fn matmul_bfloat16_3072_by_576(bencher: Bencher, rows: usize) {
    matmul(bencher, rows, 3072, 576, Dtype::Bf16);
}

#[divan::bench(args = [1, 4, 16, 32, 512], max_time = 1)]
fn matmul_float32_768_by_768(bencher: Bencher, rows: usize) {
    matmul(bencher, rows, 768, 768, Dtype::F32);
}

#[divan::bench(args = [1, 16, 512], max_time = 1)]
fn matmul_float32_1024_by_4096(bencher: Bencher, rows: usize) {
    matmul(bencher, rows, 1024, 4096, Dtype::F32);
}

/// SmolLM2-135M's heads, for `sequences` that each have `keys` keys and `rows` new ones among them.
fn attention(bencher: Bencher, sequences: usize, rows: usize, keys: usize) {
    let (cpu, heads, blocks) = (cpu(), 9, keys / BLOCK_TOKENS);
    let shape = CacheShape { blocks: sequences * blocks, layers: 30, heads: 3, head_size: 64, dtype: Dtype::F16 };
    let (mut cache, mut all, mut newest) = (cpu.cache(shape).unwrap(), Batch::default(), Batch::default());
    for table in (0..shape.blocks as u32).collect::<Vec<_>>().chunks(blocks) {
        all.push(keys, 0, keys, table);
        newest.push(rows, keys - rows, keys, table);
    }
    let mut projected = filled(&cpu, all.rows(), 2 * shape.heads * shape.head_size);
    (0..shape.layers).try_for_each(|layer| cpu.rope_store(&mut projected, None, &all, &mut cache, layer)).unwrap();
    let [queries, mut output] = [(); 2].map(|()| filled(&cpu, newest.rows(), heads * shape.head_size));
    let attention = Attention { heads, scale: 0.125, soft_cap: None, bias: None, mask: Mask::Causal };
    let operations = ItemsCount::new(4 * shape.layers * newest.rows() * heads * shape.head_size * (keys - rows / 2));
    bencher.counter(operations).counter(BytesCount::new(sequences * keys * shape.bytes_per_token())).bench_local(
        || {
            let mut layers = 0..shape.layers;
            cpu.step(|| {
                layers.try_for_each(|layer| cpu.attention(&queries, &attention, &newest, &cache, layer, &mut output))
            })
            .unwrap();
        },
    );
}

#[divan::bench(max_time = 1)]
fn attention_16_streams_of_192(bencher: Bencher) {
    attention(bencher, 16, 1, 192);
}

#[divan::bench(max_time = 2)]
fn attention_512_rows_of_2048(bencher: Bencher) {
    attention(bencher, 1, 512, 2048);
}
