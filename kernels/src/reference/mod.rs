//! Each operation in a few plain loops, with its sums in float64. It is slow, and shares no arithmetic with the other
//! back ends, except that it quantizes weights as the GPU's does.

mod kv_cache;
mod lora;
mod math;
mod moe;
mod recurrent;
mod rowwise;
mod sample;
mod sparse;
mod streams;

use std::borrow::Borrow;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

pub use self::kv_cache::KvCache;
pub use self::lora::Adapted;
pub use self::math::Matrix;
use self::math::{Rows, activate, dot, softmax, weighted_sum};
use self::recurrent::StateCache;
use self::rowwise::normalize;
use crate::quantize::Quantizer;
use crate::{
    Activation, Alibi, Attention, BLOCK_TOKENS, Backend, Batch, CacheSlot, Convolution, Epilogue, Error, Experts, Gate,
    GatedNorm, Groups, Heads, Keys, KvCacheShape, LoraWeights, NO_ROW, Norm, QuantizedTensor, Residual, Result, Rope,
    RopeStyle, RowAdapters, SampleError, SampleOutput, SampleRequest, Scan, SparseQueries, Spread, StateCacheShape,
    States, WeightFormat, WeightPart, Weights,
};

pub struct Reference;

/// `angles` has the cosines and then the sines.
fn rotate(head: &mut [f32], angles: &[f32], style: RopeStyle) {
    let pairs = angles.len() / 2;
    for (pair, (cos, sin)) in angles[..pairs].iter().zip(&angles[pairs..]).enumerate() {
        let (a, b) = if style == RopeStyle::Neox { (pair, pairs + pair) } else { (2 * pair, 2 * pair + 1) };
        (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
    }
}

fn rotate_heads(all: &mut [f32], heads: Heads, angles: &[f32], style: RopeStyle) {
    all.chunks_mut(heads.head_dim).for_each(|head| rotate(&mut head[heads.rope_start()..], angles, style));
}

fn alibi_bias(alibi: &Alibi<Vec<f32>>, head: usize, key: usize) -> f64 {
    let round = |x: f64| if alibi.rounds_to_bfloat16 { half::bf16::from_f32(x as f32).to_f64() } else { x };
    f64::from(alibi.scale) * round(round(alibi.slopes[head].into()) * round(key as f64))
}

impl KvCache {
    /// Attention with one softmax over the keys of all `parts`.
    fn attend(&self, queries: &Rows, parts: &[Keys<Vec<f32>>]) -> Rows {
        let first = parts[0].attention;
        let Heads { num_heads, num_kv_heads, head_dim, value_dim, latent, .. } = first.heads;
        assert!(parts.iter().all(|it| first.heads.can_read(self.shape.heads(it.slot))), "the cache has other heads");
        let of_row = |(row, queries): (usize, &Vec<f32>)| {
            let seen = Vec::from_iter(parts.iter().flat_map(|&Keys { attention, batch, slot }| {
                let span = batch.spans().iter().find(|span| span.rows.contains(&row)).expect("each row has a span");
                let (position, table) = (span.position + row - span.rows.start, batch.table(span));
                let origin = attention.bias.as_ref().map_or(0, |bias| bias.origin(position, span.keys));
                attention.mask.visible(position, span.keys).map(move |at| {
                    let block = &self.blocks[&(table[at / BLOCK_TOKENS] as usize)];
                    (attention, at, origin, &block[&(slot, at % BLOCK_TOKENS)])
                })
            }));
            let of_head = |(head, query): (usize, &[f32])| {
                let kv_head = head * num_kv_heads / num_heads;
                let scores = seen.iter().map(|&(attention, at, origin, cached)| {
                    let bias = attention.bias.as_ref().map_or(0.0, |bias| {
                        let distance = (at + bias.max_distance).saturating_sub(origin).min(2 * bias.max_distance);
                        bias.table[head * (2 * bias.max_distance + 1) + distance]
                    });
                    let alibi = attention.alibi.as_ref().map_or(0.0, |alibi| alibi_bias(alibi, head, at));
                    let cap = attention.soft_cap.map_or(Activation::Identity, Activation::SoftCap);
                    let key = &cached[kv_head * head_dim..][..head_dim];
                    activate(dot(query, key) * f64::from(attention.scale), cap) + f64::from(bias) + alibi
                });
                let sink = first.sinks.as_ref().map(|sinks| f64::from(sinks[head]));
                let weights = softmax(&Vec::from_iter(scores.chain(sink)));
                let value = if latent { kv_head * head_dim } else { num_kv_heads * head_dim + kv_head * value_dim };
                weighted_sum(&weights, &Vec::from_iter(seen.iter().map(|(.., cached)| &cached[value..][..value_dim])))
            };
            queries.chunks(head_dim).take(num_heads).enumerate().flat_map(of_head).collect()
        };
        queries.iter().enumerate().map(of_row).collect()
    }
}

impl Backend for Reference {
    type Buffer = Rows;
    type Matrix = Adapted;
    type Lora = Matrix;
    type Vector = Vec<f32>;
    type KvCache = KvCache;
    type StateCache = StateCache;

    fn buffer(&self, _rows: usize, _width: usize) -> Result<Rows> {
        Ok(Rows::new())
    }

    fn matrix(&self, weights: Weights) -> Result<Adapted> {
        let Weights { fusion, format, .. } = weights;
        let format = if weights.floats().is_some() { format } else { WeightFormat::Float(format.dtype()) };
        let mut rows = Rows::new();
        for part in &weights.parts {
            let dtype = format.dtype();
            let exact = |part: &QuantizedTensor| part.dequantize().map_err(Error::Read);
            let floats = match (part, format) {
                (WeightPart::Quantized(part), _) => exact(part)?,
                (WeightPart::Floats(part), WeightFormat::Quantized(bits, _)) => {
                    exact(&Quantizer { bits, dtype }.tensor(part))?.to_dtype(dtype)
                }
                (WeightPart::Floats(part), _) => part.to_dtype(dtype),
            };
            rows.extend(floats.into_f32().chunks(part.columns()).map(<[f32]>::to_vec));
        }
        Ok(Matrix { rows, fusion, shifts: None }.into())
    }

    fn adapt(&self, base: &Adapted, lora: &LoraWeights) -> Result<Adapted> {
        Ok(base.with_lora(self.lora(base, lora)?))
    }

    fn adaptable(&self, base: &Adapted, rows: &RowAdapters<Matrix>, site: usize) -> Adapted {
        base.with_row_adapters(rows, site)
    }

    fn lora(&self, base: &Adapted, lora: &LoraWeights) -> Result<Matrix> {
        Ok(lora::merge(base, lora))
    }

    fn vector(&self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(values.to_vec())
    }

    fn kv_cache(&self, shape: KvCacheShape) -> Result<KvCache> {
        Ok(KvCache { shape, blocks: HashMap::new() })
    }

    fn write(&self, values: &[f32], width: usize, output: &mut Rows) -> Result<()> {
        *output = values.chunks(width).map(<[f32]>::to_vec).collect();
        Ok(())
    }

    fn read(&self, input: &Rows) -> Result<Vec<f32>> {
        Ok(input.concat())
    }

    fn embed(&self, table: &Adapted, ids: &[u32], scale: f32, output: &mut Rows) -> Result<()> {
        table.check_rows(ids.len());
        let row = |(row, &id): (usize, &u32)| match id {
            NO_ROW => vec![0.0; table.rows[0].len()],
            _ => table.for_row(row, |table| table.rows[id as usize].iter().map(|value| value * scale).collect()),
        };
        *output = ids.iter().enumerate().map(row).collect();
        Ok(())
    }

    fn add_norm(
        &self,
        hidden: &mut Rows,
        delta: Option<&Rows>,
        norm: Option<&Norm<Vec<f32>>>,
        residual: Residual,
        output: &mut Rows,
    ) -> Result<()> {
        if let Some(delta) = delta {
            assert_eq!(hidden.len(), delta.len(), "add_norm: the operands differ in rows");
            hidden.iter_mut().flatten().zip(delta.iter().flatten()).for_each(|(sum, delta)| *sum += delta);
        }
        if let Residual::Scaled(factor) = residual {
            hidden.iter_mut().flatten().for_each(|sum| *sum *= factor);
        }
        output.clone_from(hidden);
        if let Some(norm) = norm {
            output.iter_mut().for_each(|row| normalize(row, norm, 0, None));
        }
        if residual == Residual::Normed {
            hidden.clone_from(output);
        }
        Ok(())
    }

    fn matmul(&self, input: &Rows, weights: &Adapted, epilogue: Epilogue<Vec<f32>>, output: &mut Rows) -> Result<()> {
        let (bias, activation) = (epilogue.bias.map(Vec::as_slice), epilogue.activation);
        weights.check_rows(input.len());
        *output = (0..).zip(input).map(|(at, row)| weights.for_row(at, |it| it.times(row, bias, activation))).collect();
        Ok(())
    }

    fn matmul_heads(&self, input: &Rows, weights: &[Arc<Adapted>], output: &mut Rows) -> Result<()> {
        let of_row = |(at, row): (usize, &Vec<f32>)| {
            let of_head = |(head, matrix): (&[f32], &Arc<Adapted>)| {
                let (start, rest) = head.split_at(matrix.rows[0].len());
                [&matrix.for_row(at, |it| it.times(start, None, Activation::Identity)), rest].concat()
            };
            row.chunks(row.len() / weights.len()).zip(weights).flat_map(of_head).collect()
        };
        *output = input.iter().enumerate().map(of_row).collect();
        Ok(())
    }

    fn experts(
        &self,
        input: &Rows,
        logits: &Rows,
        experts: Experts<Adapted, Vec<f32>>,
        output: &mut Rows,
    ) -> Result<()> {
        moe::forward(input, logits, &experts, output);
        Ok(())
    }

    fn norm_groups(&self, values: &mut Rows, groups: Groups<Rows>, norm: &Norm<Vec<f32>>) -> Result<()> {
        rowwise::norm_groups(values, groups, norm);
        Ok(())
    }

    fn sum_squares(&self, input: &Rows, parts: &[(Range<usize>, f32)], output: &mut Rows) -> Result<()> {
        let sum = |values: &[f32], factor: f32| (dot(values, values) * f64::from(factor)) as f32;
        let sums = |row: &Vec<f32>| parts.iter().map(|(columns, factor)| sum(&row[columns.clone()], *factor)).collect();
        *output = input.iter().map(sums).collect();
        Ok(())
    }

    fn gate(&self, values: &mut Rows, Gate { by, columns, span, activation }: Gate<Rows>) -> Result<()> {
        for (row, gates) in values.iter_mut().zip(by) {
            for (at, value) in row[..columns.len() * span].iter_mut().enumerate() {
                *value *= activate(gates[columns.start + at / span].into(), activation) as f32;
            }
        }
        Ok(())
    }

    fn clamp(&self, values: &mut Rows, columns: Range<usize>, [least, most]: [f32; 2]) -> Result<()> {
        let clamped = values.iter_mut().flat_map(|row| &mut row[columns.clone()]);
        clamped.for_each(|value| *value = value.min(most).max(least));
        Ok(())
    }

    fn rope_store(
        &self,
        projected: &mut Rows,
        rope: Option<Rope<Rows>>,
        batch: &Batch,
        cache: &mut KvCache,
        slot: CacheSlot,
    ) -> Result<()> {
        let heads = cache.shape.heads(slot);
        for (index, (block, offset)) in batch.slots().enumerate() {
            let row = &mut projected[index];
            let keys = row.len() - heads.kv_width();
            if let Some(rope) = &rope {
                let rotated = &mut row[..keys + heads.num_kv_heads * heads.head_dim];
                rotate_heads(rotated, heads, &rope.angles[index], rope.style);
            }
            let stored = cache.stored(heads, row[keys..].to_vec());
            cache.blocks.entry(block).or_default().insert((slot, offset), stored);
        }
        Ok(())
    }

    fn rope(&self, queries: &mut Rows, heads: Heads, rope: Rope<Rows>) -> Result<()> {
        for (row, angles) in queries.iter_mut().zip(rope.angles) {
            rotate_heads(&mut row[..heads.num_heads * heads.head_dim], heads, angles, rope.style);
        }
        Ok(())
    }

    fn attention(
        &self,
        queries: &Rows,
        attention: &Attention<Vec<f32>>,
        batch: &Batch,
        cache: &KvCache,
        slot: CacheSlot,
        output: &mut Rows,
    ) -> Result<()> {
        *output = cache.attend(queries, &[Keys { attention, batch, slot }]);
        Ok(())
    }

    fn merged_attention(
        &self,
        queries: &Rows,
        parts: [Keys<Vec<f32>>; 2],
        cache: &KvCache,
        output: &mut Rows,
    ) -> Result<()> {
        Keys::merged_heads(&parts);
        *output = cache.attend(queries, &parts);
        Ok(())
    }

    fn embed_concat(&self, tables: &[impl Borrow<Adapted>], ids: &[u32], output: &mut Rows) -> Result<()> {
        *output = vec![Vec::new(); ids.len() / tables.len()];
        for (table, ids) in tables.iter().zip(ids.chunks(output.len())) {
            let mut part = Rows::new();
            self.embed(table.borrow(), ids, 1.0, &mut part)?;
            output.iter_mut().zip(part).for_each(|(row, part)| row.extend(part));
        }
        Ok(())
    }

    fn add_norm_streams(
        &self,
        streams: &mut Rows,
        spread: Spread<Rows>,
        norm: &Norm<Vec<f32>>,
        output: &mut Rows,
    ) -> Result<()> {
        *output = streams::add_norm(streams, spread, norm);
        Ok(())
    }

    fn mix_streams(&self, streams: &Rows, weights: &Rows, count: usize, output: &mut Rows) -> Result<()> {
        *output = streams::mix(streams, weights, count);
        Ok(())
    }

    fn stream_gates(&self, queries: &Rows, keys: &Rows, count: usize, output: &mut Rows) -> Result<()> {
        *output = streams::gates(queries, keys, count);
        Ok(())
    }

    fn store_index_keys(&self, keys: &Rows, batch: &Batch, cache: &mut KvCache, slot: CacheSlot) -> Result<()> {
        sparse::store_index_keys(keys, batch, cache, slot);
        Ok(())
    }

    fn select_groups(
        &self,
        queries: &Rows,
        batch: &Batch,
        cache: &KvCache,
        slot: CacheSlot,
        output: &mut Rows,
    ) -> Result<()> {
        *output = sparse::select_groups(queries, batch, cache, slot);
        Ok(())
    }

    fn sparse_attention(
        &self,
        queries: SparseQueries<Rows>,
        batch: &Batch,
        cache: &KvCache,
        slot: CacheSlot,
        output: &mut Rows,
    ) -> Result<()> {
        *output = sparse::attend(queries, batch, cache, slot);
        Ok(())
    }

    fn state_cache(&self, shape: StateCacheShape) -> Result<StateCache> {
        Ok(StateCache::new(shape))
    }

    fn convolve(
        &self,
        input: &Rows,
        convolution: &Convolution<Vec<f32>>,
        states: States<StateCache>,
        output: &mut Rows,
    ) -> Result<()> {
        *output = recurrent::convolve(input, convolution, states);
        Ok(())
    }

    fn scan(
        &self,
        input: &Rows,
        steps: &Rows,
        scan: &Scan<Vec<f32>>,
        states: States<StateCache>,
        output: &mut Rows,
    ) -> Result<()> {
        *output = recurrent::scan(input, steps, scan, states);
        Ok(())
    }

    fn group_squares(&self, input: &Rows, gates: &Rows, norm: &GatedNorm<Vec<f32>>, output: &mut Rows) -> Result<()> {
        *output = recurrent::group_squares(input, gates, norm);
        Ok(())
    }

    fn gated_norm(
        &self,
        input: &Rows,
        gates: &Rows,
        norm: &GatedNorm<Vec<f32>>,
        squares: Option<&Rows>,
        output: &mut Rows,
    ) -> Result<()> {
        *output = recurrent::gated_norm(input, gates, norm, squares);
        Ok(())
    }

    fn select_rows(&self, input: &Rows, rows: &[u32], output: &mut Rows) -> Result<()> {
        *output = rows.iter().map(|&row| input[row as usize].clone()).collect();
        Ok(())
    }

    fn sum_rows(&self, input: &Rows, runs: &[Range<usize>], output: &mut Rows) -> Result<()> {
        let sum = |run: &Range<usize>| {
            weighted_sum(&vec![1.0; run.len()], &Vec::from_iter(input[run.clone()].iter().map(Vec::as_slice)))
        };
        *output = runs.iter().map(sum).collect();
        Ok(())
    }

    fn sample(
        &self,
        logits: &mut Rows,
        requests: &[SampleRequest],
    ) -> Result<Vec<std::result::Result<SampleOutput, SampleError>>> {
        Ok(logits.iter().zip(requests).map(|(row, request)| sample::sample(row, request)).collect())
    }

    fn all_reduce(&self, _: &mut Rows) -> Result<()> {
        Ok(())
    }

    fn all_gather(&self, input: &Rows, widths: &[usize], output: &mut Rows) -> Result<()> {
        assert!(input.iter().all(|row| widths == [row.len()]), "the reference runs alone");
        output.clone_from(input);
        Ok(())
    }

    fn copy_block(&self, cache: &mut KvCache, from: u32, to: u32) -> Result<()> {
        let held = cache.blocks.get(&(from as usize)).cloned().unwrap_or_default();
        cache.blocks.insert(to as usize, held);
        Ok(())
    }
}
