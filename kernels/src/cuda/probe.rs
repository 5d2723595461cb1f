//! Diagnostics of the card: what its primitives do, how fast it moves memory, and where its time goes.

use std::time::Instant;

use half::{bf16, f16};

use super::Cuda;
use super::attention_tiling::AttentionTiling;
use super::kernels::HEAD_SIZES;
use super::launch::Grid;
use super::library::call;
use super::params::{Exercise, Form, MANY_ROWS, SOME_ROWS, TALL_ROWS, THIN_ROWS, TILE_PADDING, Type};
use super::profile::{KernelTime, Profiler};
use crate::{Backend, Result, Scheme};

const SIDE: usize = 16;
const LANES: usize = 32;

/// One primitive of `ptx.cuh` on fixed inputs.
#[derive(Clone, Debug)]
pub struct Probe {
    pub name: &'static str,
    pub got: Vec<u32>,
    pub expected: Vec<u32>,
}

impl Cuda {
    /// Runs `work` without graphs, and gives the time of each kernel that it launched, the longest first.
    pub fn profile<R>(&self, work: impl FnOnce() -> R) -> Result<(R, Vec<KernelTime>)> {
        let profiler = Profiler::new(&self.0.device)?;
        self.wait()?;
        self.0.queue().profiler = Some(profiler);
        let (result, waited) = (work(), self.wait());
        let times = self.0.queue().profiler.take().map(|profiler| profiler.times(&self.0.kernels));
        waited.map(|()| (result, times.unwrap_or_default()))
    }

    pub fn probe(&self) -> Result<Vec<Probe>> {
        // These are integers, whose products are exact in every type. No two rows or columns are alike.
        let matrices: Vec<f32> = (0..2 * SIDE * SIDE).map(|index| (index * index % 251) as f32 - 125.0).collect();
        // Steps of half a float16's last place, so that some are ties.
        let values: Vec<f32> = (0..2 * LANES)
            .map(|index| (1.0 + (index * index / 3) as f32 / 2048.0) * [1.0, -4.0, 0.5][index % 3])
            .collect();
        let expectations = expectations(&matrices, &values);
        let count = expectations.iter().map(|(_, words)| words.len()).sum::<usize>();
        let words = self.0.device.allocate(count * size_of::<u32>())?;
        let matrices = self.0.queue().stage(&matrices)?;
        let params = Exercise { matrices, values: self.0.queue().stage(&values)?, words: words.pointer() };
        let grid = Grid::new([1; 3], LANES as u32).sharing((2 * SIDE * SIDE * size_of::<f32>()) as u32 + TILE_PADDING);
        // SAFETY: the kernel reads these two lists, and writes the words that `expectations` lists.
        unsafe { self.0.launch(self.0.kernels.exercise.on(grid, params)) };
        self.submit()?;
        let mut got = words.download(count)?.into_iter();
        let probe = |(name, expected): (_, Vec<u32>)| Probe {
            name,
            got: got.by_ref().take(expected.len()).collect(),
            expected,
        };
        Ok(expectations.into_iter().map(probe).collect())
    }

    /// How many thread blocks a multiprocessor runs at once, for the bfloat16 kernels that use much shared memory.
    pub fn occupancy(&self) -> Result<Vec<(String, usize)>> {
        let (context, kind, mut all) = (&self.0, Type::Bf16, Vec::new());
        let mut note = |name: String, blocks: usize| all.push((name, blocks / context.device.multiprocessors));
        for size in HEAD_SIZES {
            let AttentionTiling { kernel, block, .. } = context.general_attention(kind, size);
            note(format!("attention {size}"), kernel.resident_blocks(&context.device, block)?);
        }
        for rows in [THIN_ROWS, TALL_ROWS] {
            let tiling = context.tiling(kind, rows as usize);
            note(format!("matmul {rows}"), tiling.kernel.resident_blocks(&context.device, tiling.block())?);
        }
        for (name, scheme) in [("int8", Scheme::Q8_0), ("int4", Scheme::Q4_0), ("Q4_K", Scheme::Q4_K)] {
            let form = Form::new(scheme, kind, [1, Scheme::SUPER_BLOCK], false);
            if let Some(tiling) = context.fused_tiling(kind, &form, 1) {
                note(format!("{name} 1"), tiling.kernel.resident_blocks(&context.device, tiling.block(1))?);
            }
            for rows in [SOME_ROWS, MANY_ROWS] {
                let tiling = context.quantized_tiling(kind, &form, rows as usize);
                note(format!("{name} {rows}"), tiling.kernel.resident_blocks(&context.device, tiling.block)?);
            }
        }
        Ok(all)
    }

    /// The seconds that so many copies of `bytes` take within the device, after one to warm up.
    pub fn time_copies(&self, bytes: usize, times: usize) -> Result<f64> {
        let device = &self.0.device;
        let (from, to) = (device.allocate(bytes)?, device.allocate(bytes)?);
        // SAFETY: both have that many bytes, and are freed only after the stream's work.
        let copy =
            |_| unsafe { call!(device.driver, cuMemcpyDtoDAsync_v2(to.address, from.address, bytes, device.stream)) };
        copy(0).and_then(|()| self.wait())?;
        let start = Instant::now();
        (0..times).try_for_each(copy).and_then(|()| self.wait())?;
        Ok(start.elapsed().as_secs_f64())
    }
}

/// The expected words, in the order of the kernel `exercise`. The matmuls are plain arithmetic, without any fragment's
/// layout.
fn expectations(matrices: &[f32], values: &[f32]) -> Vec<(&'static str, Vec<u32>)> {
    let (left, right) = matrices.split_at(SIDE * SIDE);
    let matmul = |across: usize, along: usize| -> Vec<u32> {
        let sum =
            |at: usize| (0..SIDE).map(|k| left[at / SIDE * SIDE + k] * right[at % SIDE * across + k * along]).sum();
        (0..SIDE * SIDE).map(sum).map(f32::to_bits).collect()
    };
    let pairs = |word: &dyn Fn(f32, f32) -> u32| values.chunks(2).map(|pair| word(pair[0], pair[1])).collect();
    let packed = |bits: fn(f32) -> u16| pairs(&|low, high| u32::from(bits(high)) << 16 | u32::from(bits(low)));
    let fused = |bits: fn(f32) -> u16, round: fn(f32) -> f32| {
        let half = |a: f32, b: f32, c: f32| u32::from(bits(round(a) * b + round(c)));
        pairs(&|low, high| half(high, -5.0, low) << 16 | half(low, 3.0, high))
    };
    let lanes = |word: fn(u32) -> u32| (0..LANES as u32).map(word).collect();
    let source: &[u8] = bytemuck::cast_slice(values);
    let copied: Vec<u8> =
        (0..16 * LANES).map(|at| if at % 16 < at / 16 % 9 * 2 { source[at % 16] } else { 0 }).collect();
    vec![
        ("mma tf32", matmul(SIDE, 1)),
        ("mma bf16", matmul(SIDE, 1)),
        ("mma f16", matmul(SIDE, 1)),
        ("ldmatrix transposed", matmul(1, SIDE)),
        ("cvt to f16", packed(|value| f16::from_f32(value).to_bits())),
        ("cvt to bf16", packed(|value| bf16::from_f32(value).to_bits())),
        ("cvt from f16", pairs(&|low, _| f16::from_f32(low).to_f32().to_bits())),
        ("cvt to tf32", pairs(&|low, _| (low.to_bits() + 0x1000) & 0xffff_e000)),
        ("fma f16", fused(|value| f16::from_f32(value).to_bits(), |value| f16::from_f32(value).to_f32())),
        ("fma bf16", fused(|value| bf16::from_f32(value).to_bits(), |value| bf16::from_f32(value).to_f32())),
        ("lop3", lanes(|lane| (lane & 0x1c) ^ 0x2a)),
        ("prmt", lanes(|lane| 0x1710_1410 + ((lane / 8) << 16) + lane % 8)),
        ("prmt with signs", lanes(|lane| if lane % 2 == 0 { 0xff92_ff94 } else { 0xff92_0015 })),
        ("movmatrix", lanes(|lane| 0x8_0000 + 0x1_0001 * (lane % 4 * 16 + lane / 4))),
        ("redux", lanes(|_| 31 << 27)),
        ("shfl xor", lanes(|lane| lane ^ 5)),
        ("shfl up", lanes(|lane| lane.checked_sub(3).unwrap_or(lane))),
        ("cp.async", bytemuck::pod_collect_to_vec(&copied)),
    ]
}
