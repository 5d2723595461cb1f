//! Sparse attention and its indexer. A block's index keys are kept at the offsets that follow its positions'.

use super::kv_cache::KvCache;
use super::math::{Rows, dot, rounded, softmax, weighted_sum};
use crate::{BLOCK_TOKENS, Batch, CacheSlot, Heads, SparseIndex, SparseQueries};

fn index_of(cache: &KvCache, slot: CacheSlot) -> SparseIndex {
    cache.shape.heads(slot).index.expect("the layer has an indexer")
}

pub(super) fn store_index_keys(keys: &Rows, batch: &Batch, cache: &mut KvCache, slot: CacheSlot) {
    let index = index_of(cache, slot);
    for (row, key) in keys.iter().enumerate() {
        let (position, table) = batch.locate(row);
        if let Some((entry, place)) = index.ending_at(position).map(|group| index.place(group)) {
            let block = cache.blocks.entry(table[entry] as usize).or_default();
            block.insert((slot, BLOCK_TOKENS + place), rounded(key.clone(), cache.shape.dtype));
        }
    }
}

pub(super) fn select_groups(queries: &Rows, batch: &Batch, cache: &KvCache, slot: CacheSlot) -> Rows {
    let index = index_of(cache, slot);
    let select = |(row, heads): (usize, &Vec<f32>)| {
        let (position, table) = batch.locate(row);
        let score = |group: usize| {
            let (entry, place) = index.place(group);
            let key = &cache.blocks[&(table[entry] as usize)][&(slot, BLOCK_TOKENS + place)];
            heads.chunks(index.dim).map(|head| dot(head, key)).filter(|&dot| dot > 0.0).sum::<f64>()
        };
        let scores = Vec::from_iter((0..index.finished(position)).map(score));
        let mut best = Vec::from_iter(0..scores.len());
        best.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        best.truncate(index.top_k);
        best.sort_unstable();
        (0..index.top_k).map(|at| best.get(at).map_or(-1.0, |&group| group as f32)).collect()
    };
    queries.iter().enumerate().map(select).collect()
}

pub(super) fn attend(queries: SparseQueries<Rows>, batch: &Batch, cache: &KvCache, slot: CacheSlot) -> Rows {
    let SparseQueries { queries, scale, selected } = queries;
    let Heads { num_heads, num_kv_heads, head_dim, value_dim, .. } = cache.shape.heads(slot);
    let of_row = |(row, heads): (usize, &Vec<f32>)| {
        let (position, table) = batch.locate(row);
        let cached = |key| &cache.blocks[&(table[key / BLOCK_TOKENS] as usize)][&(slot, key % BLOCK_TOKENS)];
        let cached = Vec::from_iter(index_of(cache, slot).positions(position, &selected[row]).map(cached));
        let of_head = |(head, query): (usize, &[f32])| {
            let kv_head = head * num_kv_heads / num_heads;
            let scores = cached.iter().map(|all| dot(query, &all[kv_head * head_dim..][..head_dim]) * f64::from(scale));
            let values = cached.iter().map(|all| &all[num_kv_heads * head_dim + kv_head * value_dim..][..value_dim]);
            weighted_sum(&softmax(&Vec::from_iter(scores)), &Vec::from_iter(values))
        };
        heads.chunks(head_dim).take(num_heads).enumerate().flat_map(of_head).collect()
    };
    queries.iter().enumerate().map(of_row).collect()
}
