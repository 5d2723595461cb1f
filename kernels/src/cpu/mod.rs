//! The CPU back end: packed weights, float32 or integer matmuls, and an instruction set chosen at run time.

#![cfg_attr(not(target_arch = "x86_64"), allow(unused_imports, dead_code, reason = "only x86 has fixed point and AMX"))]

pub mod allocator;
mod attention;
mod collectives;
mod context;
mod gate;
mod kv_cache;
mod lookahead;
mod lora;
mod math;
mod matmul;
mod matrix;
mod memory;
mod moe;
mod norm;
mod peak;
mod prefault;
mod quantize;
mod recurrent;
mod routing;
mod sample;
mod self_check;
mod simd;
mod sparse;
mod streams;
mod sum_rows;
mod thread_pool;

use std::borrow::Borrow;
use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use self::attention::{Attend, Softmax};
pub use self::collectives::ShmCollectives;
use self::context::Context;
pub use self::kv_cache::KvCache;
use self::kv_cache::element::{with_element, with_float};
use self::kv_cache::{Store, rotate_queries};
pub use self::lora::{Adapted, Lora};
pub use self::matrix::Matrix;
pub use self::memory::Buffer;
use self::memory::Shared;
pub use self::recurrent::StateCache;
pub use self::simd::Isa;
use self::simd::with_simd;
use crate::{
    Attention, Backend, Batch, CacheSlot, Convolution, Dtype, Epilogue, Experts, Gate, GatedNorm, Groups, Heads, Input,
    Keys, KvCacheShape, LoraWeights, Norm, Residual, Result, Rope, RowAdapters, SampleError, SampleOutput,
    SampleRequest, Scan, SparseQueries, Spread, StateCacheShape, States, WeightFormat, Weights,
};

pub struct Cpu {
    context: Context,
    collectives: Option<ShmCollectives>,
    attention: RefCell<attention::Workspace>,
    softmax_states: RefCell<Vec<attention::Weights>>,
    block_owners: RefCell<Vec<(usize, usize)>>,
    embedded_ids: RefCell<Vec<u32>>,
    group_scores: RefCell<memory::Scratch>,
    experts: RefCell<moe::Workspace>,
}

impl Cpu {
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        Ok(Self {
            context: Context::new(isa, threads)?,
            collectives: None,
            attention: RefCell::default(),
            softmax_states: RefCell::default(),
            block_owners: RefCell::default(),
            embedded_ids: RefCell::default(),
            group_scores: RefCell::default(),
            experts: RefCell::default(),
        })
    }

    /// Makes it one of several tensor-parallel shards.
    pub fn with_collectives(self, collectives: ShmCollectives) -> Self {
        Self { collectives: Some(collectives), ..self }
    }

    fn pack(&self, weights: Weights) -> Result<Matrix> {
        let Weights { fusion, format, norm_weight, .. } = weights;
        let Some(parts) = &weights.floats() else {
            return Matrix::packed(&self.context, weights);
        };
        // Winograd's inner product pays only if padding the inputs to whole blocks adds little work.
        let inputs = parts[0].columns();
        let pays = 7 * inputs.next_multiple_of(matrix::winograd::BLOCK) <= 8 * inputs;
        match format {
            WeightFormat::Quantized(bits, _) => Matrix::of_integers(&self.context, parts, fusion, bits, norm_weight),
            WeightFormat::FloatWithoutOutliers(Dtype::F32) if pays && self.context.isa.has_spare_adders => {
                Matrix::winograd(&self.context, parts, fusion)
            }
            floats => Matrix::of_floats(&self.context, parts, fusion, floats.dtype()),
        }
    }

    /// Fills the columns of `output` from `first` on.
    fn look_up(&self, table: &Adapted, ids: &[u32], scale: f32, output: &mut Buffer, first: usize) {
        table.embed(&self.context, ids, scale, output, first);
        table.check_rows(ids.len());
        let add = |rows, lora: &Arc<Lora>| {
            lora.add_to_lookup(&self.context, (ids, rows), scale, output, first..first + table.shape.inputs);
        };
        table.for_each_run(0..ids.len(), |row| row, add);
    }

    fn attend(&self, queries: &Buffer, keys: Keys<Vec<f32>>, cache: &KvCache, softmax: Softmax, output: &mut Buffer) {
        let (Keys { attention, batch, slot }, workspace) = (keys, &mut self.attention.borrow_mut());
        let attend =
            Attend { queries, attention, batch, pages: &cache.pages, layout: cache.layout(slot), softmax: &softmax };
        with_simd!(self.context.isa, |s| attend.run(s, &self.context.pool, workspace, output));
    }
}

impl Backend for Cpu {
    type Buffer = Buffer;
    type Matrix = Adapted;
    type Lora = Lora;
    type Vector = Vec<f32>;
    type KvCache = KvCache;
    type StateCache = StateCache;

    fn buffer(&self, rows: usize, width: usize) -> Result<Buffer> {
        Buffer::new(rows, width)
    }

    fn matrix(&self, weights: Weights) -> Result<Adapted> {
        self.pack(weights).map(Adapted::from)
    }

    fn adapt(&self, base: &Adapted, lora: &LoraWeights) -> Result<Adapted> {
        Ok(base.with_lora(self.lora(base, lora)?))
    }

    fn adaptable(&self, base: &Adapted, rows: &RowAdapters<Lora>, site: usize) -> Adapted {
        base.with_row_adapters(rows, site)
    }

    fn lora(&self, base: &Adapted, lora: &LoraWeights) -> Result<Lora> {
        Ok(Lora::new(&self.context, base.shape, lora))
    }

    fn vector(&self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(values.to_vec())
    }

    fn kv_cache(&self, shape: KvCacheShape) -> Result<KvCache> {
        KvCache::new(shape, self.context.isa)
    }

    fn write(&self, values: &[f32], width: usize, output: &mut Buffer) -> Result<()> {
        output.reshape(values.len().div_ceil(width), width);
        values.chunks(width).enumerate().for_each(|(row, values)| output.row_mut(row).copy_from_slice(values));
        Ok(())
    }

    fn read(&self, input: &Buffer) -> Result<Vec<f32>> {
        Ok((0..input.rows()).map(|row| input.row(row)).collect::<Vec<_>>().concat())
    }

    fn embed(&self, table: &Adapted, ids: &[u32], scale: f32, output: &mut Buffer) -> Result<()> {
        output.reshape(ids.len(), table.shape.inputs);
        self.look_up(table, ids, scale, output, 0);
        Ok(())
    }

    fn embed_tokens(
        &self,
        table: &Adapted,
        tokens: &[Input],
        held: Range<u32>,
        scale: f32,
        output: &mut Buffer,
    ) -> Result<()> {
        let ids = &mut self.embedded_ids.borrow_mut();
        ids.clear();
        ids.extend(tokens.iter().map(|token| token.row_in(&held)));
        self.embed(table, ids, scale, output)
    }

    fn add_norm(
        &self,
        hidden: &mut Buffer,
        delta: Option<&Buffer>,
        norm: Option<&Norm<Vec<f32>>>,
        residual: Residual,
        output: &mut Buffer,
    ) -> Result<()> {
        with_simd!(self.context.isa, |s| norm::add_norm(s, &self.context.pool, hidden, delta, norm, residual, output));
        Ok(())
    }

    fn matmul(
        &self,
        input: &Buffer,
        weights: &Adapted,
        epilogue: Epilogue<Vec<f32>>,
        output: &mut Buffer,
    ) -> Result<()> {
        matmul::multiply(&self.context, input, weights, epilogue, output);
        Ok(())
    }

    fn matmul_heads(&self, input: &Buffer, weights: &[Arc<Adapted>], output: &mut Buffer) -> Result<()> {
        matmul::multiply_heads(&self.context, input, weights, output);
        Ok(())
    }

    fn experts(
        &self,
        input: &Buffer,
        logits: &Buffer,
        experts: Experts<Adapted, Vec<f32>>,
        output: &mut Buffer,
    ) -> Result<()> {
        self.experts.borrow_mut().forward(&self.context, input, logits, &experts, output)
    }

    fn norm_groups(&self, values: &mut Buffer, groups: Groups<Buffer>, norm: &Norm<Vec<f32>>) -> Result<()> {
        with_simd!(self.context.isa, |s| norm::norm_groups(s, &self.context.pool, values, groups, norm));
        Ok(())
    }

    fn sum_squares(&self, input: &Buffer, parts: &[(Range<usize>, f32)], output: &mut Buffer) -> Result<()> {
        with_simd!(self.context.isa, |s| norm::sum_squares(s, &self.context.pool, input, parts, output));
        Ok(())
    }

    fn gate(&self, values: &mut Buffer, gate: Gate<Buffer>) -> Result<()> {
        with_simd!(self.context.isa, |s| gate::gate(s, &self.context.pool, values, gate));
        Ok(())
    }

    fn clamp(&self, values: &mut Buffer, columns: Range<usize>, bounds: [f32; 2]) -> Result<()> {
        with_simd!(self.context.isa, |s| gate::clamp(s, &self.context.pool, values, columns, bounds));
        Ok(())
    }

    fn rope_store(
        &self,
        projected: &mut Buffer,
        rope: Option<Rope<Buffer>>,
        batch: &Batch,
        cache: &mut KvCache,
        slot: CacheSlot,
    ) -> Result<()> {
        let store = Store { rope, batch, layout: cache.layout(slot) };
        let owners = &mut self.block_owners.borrow_mut();
        with_simd!(self.context.isa, |s| store.run(s, &self.context.pool, owners, projected, &mut cache.pages));
        owners.iter().for_each(|&(block, _)| cache.note_write(block));
        Ok(())
    }

    fn rope(&self, queries: &mut Buffer, heads: Heads, rope: Rope<Buffer>) -> Result<()> {
        with_simd!(self.context.isa, |s| rotate_queries(s, &self.context.pool, queries, heads, &rope));
        Ok(())
    }

    fn attention(
        &self,
        queries: &Buffer,
        attention: &Attention<Vec<f32>>,
        batch: &Batch,
        cache: &KvCache,
        slot: CacheSlot,
        output: &mut Buffer,
    ) -> Result<()> {
        self.attend(queries, Keys { attention, batch, slot }, cache, Softmax::Whole, output);
        Ok(())
    }

    fn merged_attention(
        &self,
        queries: &Buffer,
        parts: [Keys<Vec<f32>>; 2],
        cache: &KvCache,
        output: &mut Buffer,
    ) -> Result<()> {
        let states = &mut *self.softmax_states.borrow_mut();
        states.resize(queries.rows() * Keys::merged_heads(&parts).num_heads, attention::Weights::NONE);
        let [first, second] = parts;
        self.attend(queries, first, cache, Softmax::Begin(Shared::new(states)), output);
        self.attend(queries, second, cache, Softmax::Finish(states), output);
        Ok(())
    }

    fn embed_concat(&self, tables: &[impl Borrow<Adapted>], ids: &[u32], output: &mut Buffer) -> Result<()> {
        let (rows, width) = (ids.len() / tables.len(), tables[0].borrow().shape.inputs);
        output.reshape(rows, tables.len() * width);
        for (index, (table, ids)) in tables.iter().zip(ids.chunks(rows)).enumerate() {
            self.look_up(table.borrow(), ids, 1.0, output, index * width);
        }
        Ok(())
    }

    fn add_norm_streams(
        &self,
        streams: &mut Buffer,
        spread: Spread<Buffer>,
        norm: &Norm<Vec<f32>>,
        output: &mut Buffer,
    ) -> Result<()> {
        with_simd!(self.context.isa, |s| streams::add_norm(s, &self.context.pool, streams, spread, norm, output));
        Ok(())
    }

    fn mix_streams(&self, streams: &Buffer, weights: &Buffer, count: usize, output: &mut Buffer) -> Result<()> {
        with_simd!(self.context.isa, |s| streams::mix(s, &self.context.pool, streams, weights, count, output));
        Ok(())
    }

    fn stream_gates(&self, queries: &Buffer, keys: &Buffer, count: usize, output: &mut Buffer) -> Result<()> {
        with_simd!(self.context.isa, |s| streams::gates(s, &self.context.pool, queries, keys, count, output));
        Ok(())
    }

    fn store_index_keys(&self, keys: &Buffer, batch: &Batch, cache: &mut KvCache, slot: CacheSlot) -> Result<()> {
        let (isa, layout) = (self.context.isa, cache.layout(slot));
        with_simd!(isa, |s| sparse::store_keys(s, keys, batch, layout, &mut cache.pages));
        batch.block_runs().for_each(|(_, block, _)| cache.note_write(block));
        Ok(())
    }

    fn select_groups(
        &self,
        queries: &Buffer,
        batch: &Batch,
        cache: &KvCache,
        slot: CacheSlot,
        output: &mut Buffer,
    ) -> Result<()> {
        let (Context { isa, pool, .. }, scores) = (&self.context, &mut self.group_scores.borrow_mut());
        let layout = cache.layout(slot);
        with_float!(layout.index_format, |element| {
            let layer = sparse::Layer::new(element, batch, &cache.pages, layout);
            with_simd!(isa, |s| layer.select(s, pool, queries, scores, output));
        });
        Ok(())
    }

    fn sparse_attention(
        &self,
        queries: SparseQueries<Buffer>,
        batch: &Batch,
        cache: &KvCache,
        slot: CacheSlot,
        output: &mut Buffer,
    ) -> Result<()> {
        let layout = cache.layout(slot);
        with_element!(layout.format, |element| {
            let layer = sparse::Layer::new(element, batch, &cache.pages, layout);
            with_simd!(self.context.isa, |s| layer.attend(s, &self.context.pool, &queries, output));
        });
        Ok(())
    }

    fn state_cache(&self, shape: StateCacheShape) -> Result<StateCache> {
        StateCache::new(shape)
    }

    fn use_threads(&mut self, part: f32) -> Result<()> {
        self.context.use_threads(part)
    }

    fn prefault(&self, cache: &mut KvCache, states: Option<&mut StateCache>) -> bool {
        states.is_some_and(StateCache::prefault) || cache.prefault()
    }

    fn convolve(
        &self,
        input: &Buffer,
        convolution: &Convolution<Vec<f32>>,
        states: States<StateCache>,
        output: &mut Buffer,
    ) -> Result<()> {
        let Context { isa, pool, .. } = &self.context;
        with_simd!(isa, |s| recurrent::convolve(s, pool, input, convolution, states, output));
        Ok(())
    }

    fn scan(
        &self,
        input: &Buffer,
        steps: &Buffer,
        scan: &Scan<Vec<f32>>,
        states: States<StateCache>,
        output: &mut Buffer,
    ) -> Result<()> {
        let Context { isa, pool, .. } = &self.context;
        with_simd!(isa, |s| recurrent::scan(s, pool, input, steps, scan, states, output));
        Ok(())
    }

    fn group_squares(
        &self,
        input: &Buffer,
        gates: &Buffer,
        norm: &GatedNorm<Vec<f32>>,
        output: &mut Buffer,
    ) -> Result<()> {
        let Context { isa, pool, .. } = &self.context;
        with_simd!(isa, |s| recurrent::group_squares(s, pool, input, gates, norm, output));
        Ok(())
    }

    fn gated_norm(
        &self,
        input: &Buffer,
        gates: &Buffer,
        norm: &GatedNorm<Vec<f32>>,
        squares: Option<&Buffer>,
        output: &mut Buffer,
    ) -> Result<()> {
        let Context { isa, pool, .. } = &self.context;
        with_simd!(isa, |s| recurrent::gated_norm(s, pool, input, gates, norm, squares, output));
        Ok(())
    }

    fn select_rows(&self, input: &Buffer, rows: &[u32], output: &mut Buffer) -> Result<()> {
        input.select_rows(rows, output);
        Ok(())
    }

    fn sum_rows(&self, input: &Buffer, runs: &[Range<usize>], output: &mut Buffer) -> Result<()> {
        with_simd!(self.context.isa, |s| sum_rows::sum_rows(s, &self.context.pool, input, runs, output));
        Ok(())
    }

    fn sample(
        &self,
        logits: &mut Buffer,
        requests: &[SampleRequest],
    ) -> Result<Vec<std::result::Result<SampleOutput, SampleError>>> {
        Ok(with_simd!(self.context.isa, |s| sample::sample(s, &self.context.pool, logits, requests)))
    }

    fn all_reduce(&self, buffer: &mut Buffer) -> Result<()> {
        self.collectives.iter().for_each(|collectives| collectives.all_reduce(buffer));
        Ok(())
    }

    fn all_gather(&self, input: &Buffer, widths: &[usize], output: &mut Buffer) -> Result<()> {
        match &self.collectives {
            Some(collectives) => collectives.all_gather(input, widths, output),
            None => self.select_rows(input, &Vec::from_iter(0..input.rows() as u32), output)?,
        }
        Ok(())
    }

    fn copy_block(&self, cache: &mut KvCache, from: u32, to: u32) -> Result<()> {
        cache.copy_block(&self.context.pool, from as usize, to as usize);
        Ok(())
    }
}
