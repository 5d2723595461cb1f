//! The back end for NVIDIA's GPUs from sm_80 on. The kernels are in `cuda/`, and every library is opened at run time.
//!
//! An operation checks its operands on the host and joins a queue. Its small inputs, such as ids and block tables, go
//! to the device in one copy for each submission.

mod adapted;
mod attention;
mod attention_tiling;
mod blas;
mod collectives;
mod context;
mod device;
mod driver;
mod fp8;
mod fp8_rows;
mod fused;
mod graph;
mod heads;
mod kernels;
mod kv_cache;
mod kv_codes;
mod launch;
mod library;
mod lora;
mod matmul;
mod matrix;
mod module;
mod moe;
mod nccl;
mod operands;
mod operation;
mod params;
mod presence;
mod probe;
mod profile;
mod quantized;
mod queue;
mod recurrent;
mod row_adapters;
mod rowwise;
mod sample;
mod slabs;
mod sparse;
mod staging;
mod streams;
mod survey;
mod tiles;
mod tuning;
mod workspace;

use std::borrow::Borrow;
use std::cell::{Cell, RefCell};
use std::fs::File;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

pub use self::adapted::{Adapted, Lora};
use self::context::Context;
pub use self::context::{Cuda, Options};
pub use self::device::Memory;
use self::device::{Device, Scratch};
pub use self::driver::Card;
use self::kernels::Kernels;
pub use self::matrix::Matrix;
pub use self::module::KERNEL_PREFIX;
pub use self::nccl::nccl_settings;
use self::nccl::{Communicator, Nccl};
pub use self::operands::{Buffer, KvCache, Vector};
pub use self::presence::Presence;
pub use self::probe::Probe;
pub use self::profile::KernelTime;
use self::queue::Queue;
pub use self::recurrent::StateCache;
pub use self::survey::{Unavailable, describe_kernels, survey};
pub use self::tuning::Tuning;
use self::workspace::{AttentionWorkspace, LoraWorkspace, MoeWorkspace, QuantizedWorkspace, RecurrentWorkspace};
use crate::{
    Attention, Backend, Batch, CacheSlot, Convolution, Epilogue, Experts, Gate, GatedNorm, Groups, Heads, Input, Keys,
    KvCacheShape, LoraWeights, NO_ROW, Norm, PendingSamples, Residual, Result, Rope, RowAdapters, SampleError,
    SampleOutput, SampleRequest, Scan, SparseQueries, Spread, StateCacheShape, States, Weights,
};

/// Larger steps use no CUDA graph: each graph takes memory after the KV cache is sized, and a large step hides its
/// launch overhead.
const MOST_GRAPH_ROWS: usize = 512;

impl Cuda {
    pub fn new(options: Options) -> Result<Self> {
        let device = Device::open(options.card, options.sanitized)?;
        Ok(Self(Rc::new(Context {
            kernels: Kernels::load(&device)?,
            queue: RefCell::new(Queue::new(&device)?),
            kept: device.allocate_filled(sample::MOST_KEPT * size_of::<u32>(), 0)?,
            tuning: Cell::default(),
            chunks: Scratch::default(),
            copied: Scratch::default(),
            sums: Scratch::default(),
            lora: LoraWorkspace::default(),
            moe: MoeWorkspace::default(),
            attention: AttentionWorkspace::default(),
            quantized: QuantizedWorkspace::default(),
            recurrent: RecurrentWorkspace::default(),
            options,
            device,
        })))
    }

    /// Fails if the library that [`Cuda::with_nccl`] needs is not installed.
    pub fn find_nccl() -> Result<()> {
        Nccl::get().map(drop)
    }

    /// Makes it one of several tensor-parallel shards, and waits for the others. `rendezvous` is an empty file that
    /// they all have. Dropping the last handle waits for the others too.
    pub fn with_nccl(self, rendezvous: &File, rank: usize, ranks: usize) -> Result<Self> {
        self.0.queue().runner.peers = Some(Communicator::join(&self.0.device, rendezvous, rank, ranks)?);
        Ok(self)
    }

    /// Whether a graph replays NCCL's work. It must be the only rank of [`Cuda::with_nccl`].
    pub fn replays_nccl(&self) -> Result<bool> {
        self.wait()?;
        self.0.queue().runner.peers.as_ref().map_or(Ok(false), Communicator::replays)
    }

    /// The card's memory, once all work is done and all that was dropped is freed.
    pub fn memory(&self) -> Result<Memory> {
        self.wait()?;
        self.0.device.memory()
    }

    /// The card, and the versions of the driver and the libraries.
    pub fn describe(&self) -> String {
        let (Device { card, driver, .. }, runner) = (&*self.0.device, &self.0.queue().runner);
        let (Card { name, capability: (major, minor), .. }, cuda) = (card, driver.version().unwrap_or_default());
        let nccl = runner.peers.as_ref().map_or(String::new(), |peers| format!(", NCCL {}", peers.version()));
        let blas = runner.blas.version().map(|part| part.to_string()).join(".");
        format!("{name} (sm_{major}{minor}), a driver for CUDA {}.{}, cuBLASLt {blas}{nccl}", cuda.0, cuda.1)
    }

    /// The bytes of one block of such a KV cache, with its padding.
    pub fn block_bytes(shape: KvCacheShape) -> usize {
        KvCache::block_bytes(&shape)
    }

    pub fn multiplies_in_fp8(&self) -> bool {
        let has_library = self.0.queue().runner.blas.version() >= fp8::LEAST_CUBLAS;
        self.0.device.card.capability >= fp8::LEAST_CAPABILITY && has_library && !self.0.options.batch_invariant
    }

    pub fn retune(&self, tuning: Tuning) {
        self.0.tuning.set(tuning);
    }

    /// How long the host has waited for the card's steps since the back end was made.
    pub fn time_waited(&self) -> Duration {
        self.0.queue().waited
    }

    /// Runs `work`, in which a [`Backend::repeatable`] is captured at once, and not only when it recurs.
    pub fn capturing<R>(&self, work: impl FnOnce() -> R) -> R {
        self.0.queue().captures_at_once = true;
        let result = work();
        self.0.queue().captures_at_once = false;
        result
    }

    /// How many CUDA graphs have been launched since the back end was made.
    pub fn graph_launches(&self) -> u64 {
        self.0.queue().graph_launches
    }
}

impl Backend for Cuda {
    const QUEUES: bool = true;

    type Buffer = Buffer;
    type Matrix = Adapted;
    type Lora = Lora;
    type Vector = Vector;
    type KvCache = KvCache;
    type StateCache = StateCache;

    fn buffer(&self, rows: usize, width: usize) -> Result<Buffer> {
        Buffer::new(&self.0.device, rows, width)
    }

    fn matrix(&self, weights: Weights) -> Result<Adapted> {
        let takes_fp8_inputs = weights.takes_fp8_inputs && self.multiplies_in_fp8();
        let matrix = Matrix::new(&self.0.device, Weights { takes_fp8_inputs, ..weights })?;
        self.0.prepare_for(&matrix).map(|()| matrix.into())
    }

    fn adapt(&self, base: &Adapted, lora: &LoraWeights) -> Result<Adapted> {
        Ok(base.with_lora(self.lora(base, lora)?))
    }

    fn adaptable(&self, base: &Adapted, rows: &RowAdapters<Lora>, site: usize) -> Adapted {
        base.with_row_adapters(rows, site)
    }

    fn lora(&self, base: &Adapted, lora: &LoraWeights) -> Result<Lora> {
        Lora::new(&self.0.device, base, lora)
    }

    fn vector(&self, values: &[f32]) -> Result<Vector> {
        Vector::new(&self.0.device, values)
    }

    fn kv_cache(&self, shape: KvCacheShape) -> Result<KvCache> {
        KvCache::new(&self.0.device, shape)
    }

    fn bucket(&self, rows: usize) -> Option<usize> {
        // Each row of a matvec has its cost. Beyond those, the tensor cores' tiles have room for the padding.
        let step = match rows {
            ..=8 => 1,
            9..=64 => 8,
            _ => 16,
        };
        (self.0.options.graphs && rows <= MOST_GRAPH_ROWS).then(|| rows.next_multiple_of(step))
    }

    fn repeatable(&self, rows: usize, work: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.bucket(rows).is_none() {
            return work();
        }
        self.0.queue().begin_section()?;
        let worked = work();
        self.0.queue().end_section(rows);
        worked
    }

    fn submit(&self) -> Result<()> {
        self.0.queue().submit()
    }

    fn wait(&self) -> Result<()> {
        self.submit()?;
        self.0.device.synchronize()
    }

    fn write(&self, values: &[f32], width: usize, output: &mut Buffer) -> Result<()> {
        self.0.write(values, width, output)
    }

    fn write_cos_sin(&self, angles: &mut Vec<f32>, pairs: usize, factor: f32, output: &mut Buffer) -> Result<()> {
        self.0.write_cos_sin(angles, pairs, factor, output)
    }

    fn read(&self, input: &Buffer) -> Result<Vec<f32>> {
        self.0.read(input)
    }

    fn embed(&self, table: &Adapted, ids: &[u32], scale: f32, output: &mut Buffer) -> Result<()> {
        self.0.embed(table, ids.iter().map(|&id| Input::Token(id)), 0..NO_ROW, scale, output)
    }

    fn embed_tokens(
        &self,
        table: &Adapted,
        tokens: &[Input],
        held: Range<u32>,
        scale: f32,
        output: &mut Buffer,
    ) -> Result<()> {
        self.0.embed(table, tokens.iter().copied(), held, scale, output)
    }

    fn add_norm(
        &self,
        hidden: &mut Buffer,
        delta: Option<&Buffer>,
        norm: Option<&Norm<Vector>>,
        residual: Residual,
        output: &mut Buffer,
    ) -> Result<()> {
        self.0.add_norm(hidden, delta, norm, residual, output);
        Ok(())
    }

    fn matmul(&self, input: &Buffer, weights: &Adapted, epilogue: Epilogue<Vector>, output: &mut Buffer) -> Result<()> {
        self.0.matmul(input, weights, epilogue, output)
    }

    fn matmul_heads(&self, input: &Buffer, weights: &[Arc<Adapted>], output: &mut Buffer) -> Result<()> {
        self.0.matmul_heads(input, weights, output)
    }

    fn experts(
        &self,
        input: &Buffer,
        logits: &Buffer,
        experts: Experts<Adapted, Vector>,
        output: &mut Buffer,
    ) -> Result<()> {
        self.0.experts(input, logits, experts, output)
    }

    fn norm_groups(&self, values: &mut Buffer, groups: Groups<Buffer>, norm: &Norm<Vector>) -> Result<()> {
        self.0.norm_groups(values, groups, norm);
        Ok(())
    }

    fn sum_squares(&self, input: &Buffer, parts: &[(Range<usize>, f32)], output: &mut Buffer) -> Result<()> {
        self.0.sum_squares(input, parts, output);
        Ok(())
    }

    fn gate(&self, values: &mut Buffer, gate: Gate<Buffer>) -> Result<()> {
        self.0.gate(values, gate);
        Ok(())
    }

    fn clamp(&self, values: &mut Buffer, columns: Range<usize>, bounds: [f32; 2]) -> Result<()> {
        self.0.clamp(values, columns, bounds)
    }

    fn rope_store(
        &self,
        projected: &mut Buffer,
        rope: Option<Rope<Buffer>>,
        batch: &Batch,
        cache: &mut KvCache,
        slot: CacheSlot,
    ) -> Result<()> {
        self.0.rope_store(projected, rope, batch, cache, slot)
    }

    fn rope(&self, queries: &mut Buffer, heads: Heads, rope: Rope<Buffer>) -> Result<()> {
        self.0.rope(queries, heads, rope)
    }

    fn attention(
        &self,
        queries: &Buffer,
        attention: &Attention<Vector>,
        batch: &Batch,
        cache: &KvCache,
        slot: CacheSlot,
        output: &mut Buffer,
    ) -> Result<()> {
        self.0.attention((queries, None), Keys { attention, batch, slot }, cache, output)
    }

    fn merged_attention(
        &self,
        queries: &Buffer,
        parts: [Keys<Vector>; 2],
        cache: &KvCache,
        output: &mut Buffer,
    ) -> Result<()> {
        self.0.merged_attention(queries, parts, cache, output)
    }

    fn embed_concat(&self, tables: &[impl Borrow<Adapted>], ids: &[u32], output: &mut Buffer) -> Result<()> {
        self.0.embed_concat(tables, ids, output)
    }

    fn add_norm_streams(
        &self,
        streams: &mut Buffer,
        spread: Spread<Buffer>,
        norm: &Norm<Vector>,
        output: &mut Buffer,
    ) -> Result<()> {
        self.0.add_norm_streams(streams, spread, norm, output);
        Ok(())
    }

    fn mix_streams(&self, streams: &Buffer, weights: &Buffer, count: usize, output: &mut Buffer) -> Result<()> {
        self.0.mix_streams(streams, weights, count, output);
        Ok(())
    }

    fn stream_gates(&self, queries: &Buffer, keys: &Buffer, count: usize, output: &mut Buffer) -> Result<()> {
        self.0.stream_gates(queries, keys, count, output);
        Ok(())
    }

    fn store_index_keys(&self, keys: &Buffer, batch: &Batch, cache: &mut KvCache, slot: CacheSlot) -> Result<()> {
        self.0.store_index_keys(keys, batch, cache, slot)
    }

    fn select_groups(
        &self,
        queries: &Buffer,
        batch: &Batch,
        cache: &KvCache,
        slot: CacheSlot,
        output: &mut Buffer,
    ) -> Result<()> {
        self.0.select_groups(queries, batch, cache, slot, output)
    }

    fn sparse_attention(
        &self,
        queries: SparseQueries<Buffer>,
        batch: &Batch,
        cache: &KvCache,
        slot: CacheSlot,
        output: &mut Buffer,
    ) -> Result<()> {
        self.0.sparse_attention(queries, batch, cache, slot, output)
    }

    fn state_cache(&self, shape: StateCacheShape) -> Result<StateCache> {
        StateCache::new(&self.0.device, shape)
    }

    fn convolve(
        &self,
        input: &Buffer,
        convolution: &Convolution<Vector>,
        states: States<StateCache>,
        output: &mut Buffer,
    ) -> Result<()> {
        self.0.convolve(input, convolution, states, output)
    }

    fn scan(
        &self,
        input: &Buffer,
        steps: &Buffer,
        scan: &Scan<Vector>,
        states: States<StateCache>,
        output: &mut Buffer,
    ) -> Result<()> {
        self.0.scan(input, steps, scan, states, output)
    }

    fn group_squares(
        &self,
        input: &Buffer,
        gates: &Buffer,
        norm: &GatedNorm<Vector>,
        output: &mut Buffer,
    ) -> Result<()> {
        self.0.group_squares(input, gates, norm, output);
        Ok(())
    }

    fn gated_norm(
        &self,
        input: &Buffer,
        gates: &Buffer,
        norm: &GatedNorm<Vector>,
        squares: Option<&Buffer>,
        output: &mut Buffer,
    ) -> Result<()> {
        self.0.gated_norm(input, gates, norm, squares, output);
        Ok(())
    }

    fn select_rows(&self, input: &Buffer, rows: &[u32], output: &mut Buffer) -> Result<()> {
        self.0.select_rows(input, rows, output)
    }

    fn sum_rows(&self, input: &Buffer, runs: &[Range<usize>], output: &mut Buffer) -> Result<()> {
        self.0.sum_rows(input, runs, output)
    }

    fn sample(
        &self,
        logits: &mut Buffer,
        requests: &[SampleRequest],
    ) -> Result<Vec<std::result::Result<SampleOutput, SampleError>>> {
        self.sample_async(logits, requests, 0)?()
    }

    fn sample_async(&self, logits: &mut Buffer, requests: &[SampleRequest], first: usize) -> Result<PendingSamples> {
        self.0.sample(logits, requests, first)
    }

    fn all_reduce(&self, buffer: &mut Buffer) -> Result<()> {
        self.0.all_reduce(buffer)
    }

    fn all_gather(&self, input: &Buffer, widths: &[usize], output: &mut Buffer) -> Result<()> {
        self.0.all_gather(input, widths, output)
    }

    fn copy_block(&self, cache: &mut KvCache, from: u32, to: u32) -> Result<()> {
        self.0.copy_block(cache, from, to)
    }
}
