//! The CPU's kernels at the shapes of real models, each as a share of the processor's ceiling:
//! `cargo bench -p penstock-kernels [-- WORDS]`, which runs those whose names have all the words.
//! `PENSTOCK_KERNELS` names another instruction set than the best.
//!
//! A kernel's ceiling is the longer of two times: that of its arithmetic at the peak rate, and that of its bytes at the
//! memory's bandwidth. A pass goes through more memory than a processor's caches hold, as a model's step does.

use std::sync::Arc;
use std::time::{Duration, Instant};

use penstock_kernels::cpu::{Buffer, Cpu, Isa};
use penstock_kernels::{
    Activation, Attention, BLOCK_TOKENS, Backend, Batch, Bits, CacheSlot, Codes, Convolution, Dtype, Epilogue, Experts,
    Filter, Fusion, GatedNorm, Heads, KvCacheShape, KvCodes, LogSoftmax, Mask, QuantizedTensor, Result, Routing,
    SampleRequest, Sampler, Scan, ScanHeads, ScanRule, Scheme, SharedExpert, StateBatch, StateCacheShape, States,
    Tensor, WeightFormat, WeightPart, Weights,
};

const PASS_BYTES: usize = 128 << 20;
const TIME: Duration = Duration::from_millis(500);

/// Name, outputs, inputs and fusion: the first feed-forward matrix of SmolLM2-135M and of MiniLM, T5's attention, BART's
/// second, and the feed-forward matrices of Llama 3.2 1B.
const MATRICES: [(&str, usize, usize, Fusion); 6] = [
    ("3072x576", 3072, 576, Fusion::Gated),
    ("1536x384", 1536, 384, Fusion::Stacked),
    ("768x768", 768, 768, Fusion::Stacked),
    ("1024x4096", 1024, 4096, Fusion::Stacked),
    ("16384x2048", 16384, 2048, Fusion::Gated),
    ("2048x8192", 2048, 8192, Fusion::Stacked),
];
/// Float32 in an encoder's layer, which can pass the multipliers' peak where adders take some of the work.
const LAYER: &str = "layer";
const WEIGHTS: [(&str, Dtype, Option<Bits>); 6] = [
    ("float32", Dtype::F32, None),
    (LAYER, Dtype::F32, None),
    ("bfloat16", Dtype::Bf16, None),
    ("float16", Dtype::F16, None),
    ("int8", Dtype::F32, Some(Bits::Eight)),
    ("int4", Dtype::F32, Some(Bits::Four)),
];
const ROWS: [usize; 6] = [1, 4, 8, 16, 32, 512];

/// Measures a peak rate of arithmetic.
type Peak = fn(&Cpu) -> f64;

struct Bench<'a> {
    words: Vec<String>,
    bandwidth: &'a mut dyn FnMut() -> f64,
}

fn main() -> Result<()> {
    let (cpu, words) = (new_cpu()?, std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect());
    let mut bench = Bench { words, bandwidth: &mut cpu.bandwidth_meter(PASS_BYTES)? };
    let rates = best(|| [(bench.bandwidth)(), cpu.float_rate(), cpu.sixteen_bit_rate(), cpu.integer_rate()]);
    let [bytes, floats, short, integers] = rates.map(|rate| rate / 1e9);
    println!("{}: {bytes:.1} GB/s; GOP/s: float32 {floats:.0}, 16-bit {short:.0}, int8 {integers:.0}", isa());
    let made = WEIGHTS.map(|(name, dtype, bits)| Form { name, dtype, bits, scheme: None });
    let saved =
        Scheme::SAMPLES.map(|(name, scheme)| Form { name, dtype: Dtype::F16, bits: None, scheme: Some(scheme) });
    for weights in made.into_iter().chain(saved) {
        MATRICES.into_iter().try_for_each(|matrix| bench.matmul(weights, matrix))?;
        bench.experts(weights)?;
    }
    // SmolLM2-135M's heads, then BART's with four beams on each source, then T5's.
    bench.attention("prefill", Heads::new(9, 3, 64), Dtype::F16, [1, 512, 2048])?;
    bench.attention("decode", Heads::new(9, 3, 64), Dtype::F16, [16, 1, 192])?;
    bench.attention("long", Heads::new(9, 3, 64), Dtype::F16, [1, 1, 4096])?;
    bench.attention("beams", Heads::new(16, 16, 64), Dtype::F32, [4, 4, 320])?;
    bench.attention("sentences", Heads::new(12, 12, 64), Dtype::F32, [16, 32, 32])?;
    bench.attention("short", Heads::new(12, 12, 64), Dtype::F16, [32, 1, 32])?;
    let latent = Heads { value_dim: 512, latent: true, ..Heads::new(16, 1, 576) };
    for (name, heads) in [("wide", Heads::new(8, 1, 512)), ("latent", latent)] {
        bench.attention(name, heads, Dtype::F16, [1, 128, 1024])?;
        bench.attention(name, heads, Dtype::F16, [1, 1, 4096])?;
    }
    // Qwen3.5-0.8B's delta net, then the Mamba-2 of Granite 4.0 H Tiny.
    for batch in [[1, 512], [1, 1], [16, 1]] {
        bench.recurrent("delta", ScanHeads { key_heads: 16, value_heads: 16, key_dim: 128, value_dim: 128 }, batch)?;
        bench.recurrent("mamba", ScanHeads { key_heads: 1, value_heads: 48, key_dim: 128, value_dim: 64 }, batch)?;
    }
    let filter = Filter {
        temperature: 0.7,
        top_k: Some(50),
        top_p: Some(0.9),
        min_p: None,
        typical_p: None,
        logprobs_before_cuts: false,
    };
    bench.sample("greedy", None, Sampler::Greedy)?;
    bench.sample("sampled", Some(filter), Sampler::Random(0.5))
}

fn isa() -> Isa {
    let Ok(name) = std::env::var("PENSTOCK_KERNELS") else { return Isa::best() };
    Isa::named(&name).unwrap_or_else(|| panic!("this processor has no {name}"))
}

fn new_cpu() -> Result<Cpu> {
    Cpu::new(isa(), std::thread::available_parallelism().map_or(1, usize::from))
}

/// The highest of several measurements of each rate. Whatever else runs on the machine only lowers one.
fn best<const N: usize>(mut rates: impl FnMut() -> [f64; N]) -> [f64; N] {
    let (start, mut best) = (Instant::now(), rates());
    while start.elapsed() < TIME {
        best.iter_mut().zip(rates()).for_each(|(best, rate)| *best = rate.max(*best));
    }
    best
}

/// How a matrix is held. With a scheme, it was saved quantized.
#[derive(Clone, Copy)]
struct Form {
    name: &'static str,
    dtype: Dtype,
    bits: Option<Bits>,
    scheme: Option<Scheme>,
}

impl Form {
    fn format(self) -> WeightFormat {
        match self.name {
            LAYER => WeightFormat::FloatWithoutOutliers(self.dtype),
            _ => WeightFormat::new(self.dtype, self.bits),
        }
    }

    fn part(self, outputs: usize, inputs: usize) -> WeightPart {
        match self.scheme {
            Some(scheme) => QuantizedTensor::random(scheme, outputs, inputs, 0.5, 0).into(),
            None => Tensor::new(values(outputs * inputs), inputs).to_dtype(self.dtype).into(),
        }
    }

    fn row_bytes(self, inputs: usize) -> usize {
        self.scheme.map_or_else(|| self.format().row_bytes(inputs, false), |scheme| scheme.row_bytes(inputs))
    }

    fn peak(self) -> Peak {
        match self.scheme.map(|scheme| scheme.codes) {
            Some(Codes::E4m3 | Codes::E5m2) => Cpu::float_rate,
            Some(_) => Cpu::integer_rate,
            None if self.bits.is_some() => Cpu::integer_rate,
            None if self.dtype != Dtype::F32 => Cpu::sixteen_bit_rate,
            None => Cpu::float_rate,
        }
    }
}

fn values(count: usize) -> Vec<f32> {
    (0..count).map(|at| (at % 17) as f32 / 17.0 - 0.5).collect()
}

fn filled(cpu: &Cpu, rows: usize, width: usize) -> Result<Buffer> {
    let mut buffer = cpu.buffer(rows, width)?;
    cpu.write(&values(rows * width), width, &mut buffer).map(|()| buffer)
}

impl Bench<'_> {
    fn wants(&self, name: &str) -> bool {
        self.words.iter().all(|word| name.split(' ').any(|own| word.split(',').any(|word| word == own)))
    }

    fn report(
        &mut self,
        name: &str,
        cpu: &Cpu,
        [operations, bytes]: [usize; 2],
        peak: Peak,
        mut pass: impl FnMut() -> Result<()>,
    ) {
        // The peaks are measured between the passes, since a shared machine's change by the second.
        let [passes, peak, bandwidth] = best(|| {
            let start = Instant::now();
            pass().expect("the CPU's operations do not fail");
            [1.0 / start.elapsed().as_secs_f64(), peak(cpu), (self.bandwidth)()]
        });
        let (operations, bytes) = (operations as f64 * passes, bytes as f64 * passes);
        let (arithmetic, memory) = (operations / peak, bytes / bandwidth);
        let (share, bound) = if arithmetic > memory { (arithmetic, "arithmetic") } else { (memory, "memory") };
        println!("{name:36} {:5.0} GOP/s {:5.1} GB/s {:4.0}% of {bound}", operations / 1e9, bytes / 1e9, 100.0 * share);
    }

    fn matmul(&mut self, form: Form, (shape, outputs, inputs, fusion): (&str, usize, usize, Fusion)) -> Result<()> {
        let name = |rows: &usize| format!("matmul {} {shape} {rows} rows", form.name);
        let wanted: Vec<usize> = ROWS.into_iter().filter(|rows| self.wants(&name(rows))).collect();
        if wanted.is_empty() {
            return Ok(());
        }
        let (cpu, format, bytes) = (new_cpu()?, form.format(), outputs * form.row_bytes(inputs));
        let (parts, activation) =
            if fusion == Fusion::Gated { (2, Activation::Silu) } else { (1, Activation::Identity) };
        let parts = vec![form.part(outputs / parts, inputs); parts];
        let matrix = |_| cpu.matrix(Weights::new(&parts, fusion, format));
        let matrices = (0..PASS_BYTES.div_ceil(bytes)).map(matrix).collect::<Result<Vec<_>>>()?;
        for rows in wanted {
            let (input, mut output) = (filled(&cpu, rows, inputs)?, cpu.buffer(rows, outputs)?);
            // Hundreds of rows take long, and hardly wait for memory.
            let mut passes =
                matrices.chunks_exact(matrices.len().min(if rows > 100 { 4 } else { usize::MAX })).cycle().peekable();
            let work =
                [2 * rows * outputs * inputs, bytes].map(|each| each * passes.peek().map_or(0, |pass| pass.len()));
            self.report(&name(&rows), &cpu, work, form.peak(), || {
                let mut matrices = passes.next().into_iter().flatten();
                matrices
                    .try_for_each(|matrix| cpu.matmul(&input, matrix, Epilogue { bias: None, activation }, &mut output))
            });
        }
        Ok(())
    }

    /// Experts of Qwen3.5-35B-A3B's shape. The rows take turns, so a pass reads each expert and gives all as many rows.
    fn experts(&mut self, form: Form) -> Result<()> {
        let (count, top_k, width, inner) = (64, 8, 2048, 512);
        let name = |rows: &usize| format!("experts {} {rows} rows", form.name);
        let wanted: Vec<usize> =
            [1, 8, 128].into_iter().filter(|rows| form.name != LAYER && self.wants(&name(rows))).collect();
        if wanted.is_empty() {
            return Ok(());
        }
        let (cpu, format) = (new_cpu()?, form.format());
        let [up, down] = [form.part(inner, width), form.part(width, inner)];
        let (up, down) = ([up.clone(), up], [down]);
        let matrix = |parts: &[WeightPart], fusion| cpu.matrix(Weights::new(parts, fusion, format)).map(Arc::new);
        let expert = |_| Ok([matrix(&up, Fusion::Gated)?, matrix(&down, Fusion::Stacked)?]);
        let (weights, routing) = (&(0..count).map(expert).collect::<Result<Vec<_>>>()?, &Routing::top(top_k));
        let bytes = count * (2 * inner * form.row_bytes(width) + width * form.row_bytes(inner));
        for rows in wanted {
            let (input, mut output, turns) = (filled(&cpu, rows, width)?, cpu.buffer(rows, width)?, count / top_k);
            let logits_of = |first: usize| {
                let logit = |at: usize| f32::from(at % turns == (first + at / count) % turns);
                let mut logits = cpu.buffer(rows, count)?;
                cpu.write(&Vec::from_iter((0..rows * count).map(logit)), count, &mut logits).map(|()| logits)
            };
            let calls = (0..turns.div_ceil(rows)).map(logits_of).collect::<Result<Vec<_>>>()?;
            let operations = 2 * calls.len() * rows * top_k * 3 * inner * width;
            self.report(&name(&rows), &cpu, [operations, bytes], form.peak(), || {
                calls.iter().try_for_each(|logits| {
                    let (activation, shared) = (Activation::Silu, SharedExpert::None);
                    cpu.experts(
                        &input,
                        logits,
                        Experts { weights, biases: [None; 2], activation, routing, shared },
                        &mut output,
                    )
                })
            });
        }
        Ok(())
    }

    /// For `sequences` that each have `keys` keys, and `rows` new ones among them.
    fn attention(&mut self, name: &str, heads: Heads, dtype: Dtype, sizes: [usize; 3]) -> Result<()> {
        let caches = [("plain", None), ("int8", Some(KvCodes::Int8)), ("fp8", Some(KvCodes::E4m3))];
        caches
            .into_iter()
            .try_for_each(|(cache, codes)| self.attend(&format!("{name} {cache}"), heads, (dtype, codes), sizes))
    }

    fn attend(
        &mut self,
        name: &str,
        heads: Heads,
        (dtype, codes): (Dtype, Option<KvCodes>),
        [sequences, rows, keys]: [usize; 3],
    ) -> Result<()> {
        let name = format!("attention {name} {sequences}x{rows}x{keys}");
        if !self.wants(&name) {
            return Ok(());
        }
        let (cpu, blocks) = (new_cpu()?, keys / BLOCK_TOKENS);
        let layers = if rows > 100 { 8 } else { PASS_BYTES / (sequences * keys * heads.kv_width() * dtype.bytes()) };
        let shape = KvCacheShape { blocks: sequences * blocks, groups: vec![vec![heads; layers]], dtype, codes };
        let slots = || (0..layers).map(|layer| CacheSlot { group: 0, layer });
        let (mut cache, mut all, mut newest) = (cpu.kv_cache(shape.clone())?, Batch::default(), Batch::default());
        for table in (0..shape.blocks as u32).collect::<Vec<_>>().chunks(blocks) {
            all.push(keys, 0, keys, table);
            newest.push(rows, keys - rows, keys, table);
        }
        let mut projected = filled(&cpu, all.rows(), heads.kv_width())?;
        slots().try_for_each(|slot| cpu.rope_store(&mut projected, None, &all, &mut cache, slot))?;
        let width = heads.num_heads * heads.head_dim;
        let (queries, mut output) = (filled(&cpu, newest.rows(), width)?, filled(&cpu, newest.rows(), width)?);
        let attention = Attention::new(heads, Mask::Causal);
        let each_key = 2 * layers * newest.rows() * heads.num_heads * (heads.head_dim + heads.value_dim);
        let work = [each_key * (keys - rows / 2), sequences * keys * shape.bytes_per_token()];
        let has_pairs = !heads.latent && codes.map_or(dtype == Dtype::F16, |codes| codes == KvCodes::Int8);
        self.report(&name, &cpu, work, if has_pairs { Cpu::sixteen_bit_rate } else { Cpu::float_rate }, || {
            slots().try_for_each(|slot| cpu.attention(&queries, &attention, &newest, &cache, slot, &mut output))
        });
        Ok(())
    }

    /// The three operations of a recurrent layer, for `sequences` that each have so many new `rows`.
    fn recurrent(&mut self, rule: &str, heads: ScanHeads, [sequences, rows]: [usize; 2]) -> Result<()> {
        let names =
            ["convolve", "scan", "gated-norm"].map(|operation| format!("{operation} {rule} {sequences}x{rows}"));
        if !names.iter().any(|name| self.wants(name)) {
            return Ok(());
        }
        let (cpu, is_delta, channels, all) = (new_cpu()?, rule == "delta", heads.width(), sequences * rows);
        let (weights, activation) = (values(4 * channels), Activation::Silu);
        let convolution = Convolution { channels, taps: 4, dilation: 1, weights, bias: None, activation, gated: false };
        let [a_log, dt_bias, skip] = [(); 3].map(|()| values(heads.value_heads));
        let rule = if is_delta { ScanRule::Delta } else { ScanRule::Mamba { skip, dt_limits: [0.0, f32::INFINITY] } };
        let (scan, weight) = (Scan { heads, a_log, dt_bias, rule }, values(heads.values()));
        let (group_size, gates_first) = (heads.values() / heads.key_heads, !is_delta);
        let norm =
            GatedNorm { weight, group_size, eps: 1e-6, first_gate: channels, activation, gates_first, split: None };

        let layer_len = convolution.state_len() + heads.state_len();
        let layers = if rows > 100 { 2 } else { PASS_BYTES / (sequences * layer_len * size_of::<f32>()) };
        let cache = &mut cpu.state_cache(StateCacheShape { slots: sequences, slot_len: layers * layer_len })?;
        let batch = &mut StateBatch::default();
        (0..sequences as u32).for_each(|slot| batch.push(rows, Some(slot), [(rows - 1, slot)]));
        let (projected, steps) = (filled(&cpu, all, channels + heads.values())?, filled(&cpu, all, scan.steps())?);
        let (mixed, scanned) = (filled(&cpu, all, channels)?, filled(&cpu, all, heads.values())?);
        let output = &mut cpu.buffer(all, channels)?;
        // An activation takes about twelve multiply-adds' time, and a state is read and written.
        let work = [
            [2 * (4 + 12) * channels * all, 2 * (sequences * convolution.state_len() + all * channels)],
            [2 * (3 + usize::from(is_delta)) * heads.state_len() * all, 2 * sequences * heads.state_len()],
            [2 * (4 + 12) * heads.values() * all, 3 * all * heads.values()],
        ];
        for (which, (name, [operations, values])) in names.iter().zip(work).enumerate() {
            if self.wants(name) {
                self.report(
                    name,
                    &cpu,
                    [layers * operations, layers * values * size_of::<f32>()],
                    Cpu::float_rate,
                    || {
                        (0..layers).try_for_each(|layer| {
                            let states = States { batch, cache, offset: layer * layer_len };
                            match which {
                                0 => cpu.convolve(&projected, &convolution, states, output),
                                1 => cpu.scan(&mixed, &steps, &scan, states, output),
                                _ => cpu.gated_norm(&scanned, &projected, &norm, None, output),
                            }
                        })
                    },
                );
            }
        }
        Ok(())
    }

    fn sample(&mut self, name: &str, filter: Option<Filter>, sampler: Sampler) -> Result<()> {
        let (rows, vocabulary) = (16, 49_152);
        let name = format!("sample {name} {rows}x{vocabulary}");
        if self.wants(&name) {
            let (cpu, samplers) = (new_cpu()?, vec![sampler]);
            let request = SampleRequest {
                log_softmax: LogSoftmax::Last,
                edits: Vec::new(),
                allowed: None,
                filter,
                samplers,
                top: 0,
            };
            let scores: Vec<f32> =
                (0..rows * vocabulary).map(|at| -((1 + at * 7919 % vocabulary) as f32).ln()).collect();
            let (mut logits, requests) = (cpu.buffer(rows, vocabulary)?, vec![request; rows]);
            // An exponential takes about twelve multiply-adds' time, and sampling overwrites its logits.
            let work = [24, 2 * size_of::<f32>()].map(|each| each * rows * vocabulary);
            self.report(&name, &cpu, work, Cpu::float_rate, || {
                cpu.write(&scores, vocabulary, &mut logits)?;
                cpu.sample(&mut logits, &requests).map(drop)
            });
        }
        Ok(())
    }
}
