//! Token timestamps, as in transformers: the weights of Whisper's alignment heads are standardized, smoothed and added
//! up, and dynamic time warping (DTW) finds the best way through them.

use std::collections::HashMap;

use penstock_kernels::{Backend, Result};
use penstock_protocol::{Alignment, Entry, SequenceId, Want};

use super::sequences::Sequences;
use crate::forward::Forward;

/// For each sequence that is being aligned, the queries so far of each of this shard's alignment heads.
#[derive(Default)]
pub(super) struct Aligner(HashMap<SequenceId, Vec<Vec<f32>>>);

impl Aligner {
    pub(super) fn forget(&mut self, sequence: SequenceId) {
        self.0.remove(&sequence);
    }

    /// Has the next pass read back the queries that its `entries` need. Their sources must have been encoded.
    pub(super) fn ask<B: Backend>(forward: &mut Forward<B>, entries: &[Entry], sequences: &Sequences) {
        let heads = forward.alignment_heads();
        let tables = entries.iter().filter_map(|entry| sequences.alignment(entry.sequence)).map(|(_, table)| table);
        heads.queries = tables.flat_map(|table| heads.of(table)).map(|head| (head.layer, Vec::new())).collect();
    }

    /// Takes those queries of a pass that had `all_rows`, and returns the alignment of each prompt that has come to its end.
    pub(super) fn follow<B: Backend>(
        &mut self,
        backend: &B,
        forward: &mut Forward<B>,
        entries: &[Entry],
        sequences: &Sequences,
        all_rows: usize,
    ) -> Result<Vec<(SequenceId, Vec<u32>)>> {
        let rows_of = |entry: &Entry| sequences.tokens_and_blocks(entry.sequence).0.len() - entry.position;
        let (mut first, mut aligned) = (0, Vec::new());
        let read = std::mem::take(&mut forward.alignment_heads().queries);
        for entry in entries {
            let rows = first..first + rows_of(entry);
            first = rows.end;
            let Some((alignment, table)) = sequences.alignment(entry.sequence) else { continue };
            let heads = forward.alignment_heads().of(table);
            let queries = self.0.entry(entry.sequence).or_insert_with(|| vec![Vec::new(); heads.len()]);
            for (head, queries) in heads.iter().zip(&mut *queries) {
                let layer = &read[&head.layer];
                let own = layer.chunks(layer.len() / all_rows).skip(rows.start).take(rows.len());
                queries.extend(own.flat_map(|row| &row[head.column..][..head.head_dim]));
            }
            if entry.want != Want::Nothing {
                let tokens = entry.position + entry.tokens.len() - alignment.skipped;
                let mut sum = vec![0.0; tokens * alignment.positions];
                for (head, queries) in heads.iter().zip(&*queries) {
                    let queries = &queries[alignment.skipped * head.head_dim..];
                    add_head(weights(queries, &head.keys, head.head_dim, alignment.positions), alignment, &mut sum);
                }
                forward.sum_over_shards(backend, &mut sum)?;
                aligned.push((entry.sequence, warp(&sum, alignment.positions)));
            }
        }
        Ok(aligned)
    }
}

/// Each query's attention weights for the first so many `positions`, out of a softmax over all the keys.
fn weights(queries: &[f32], keys: &[f32], head_dim: usize, positions: usize) -> Vec<f32> {
    let (count, scale) = (keys.len() / head_dim, (head_dim as f32).sqrt().recip());
    // With the keys transposed, the inner loop runs along them and is vectorized.
    let columns = Vec::from_iter((0..head_dim).flat_map(|index| keys[index..].iter().step_by(head_dim).copied()));
    let (mut weights, mut scores) = (Vec::new(), vec![0.0_f32; count]);
    for query in queries.chunks(head_dim) {
        scores.fill(0.0);
        for (value, column) in query.iter().map(|value| value * scale).zip(columns.chunks(count)) {
            scores.iter_mut().zip(column).for_each(|(score, key)| *score += value * key);
        }
        let largest = scores.iter().copied().fold(f32::MIN, f32::max);
        scores.iter_mut().for_each(|score| *score = (*score - largest).exp());
        let total: f32 = scores.iter().sum();
        weights.extend(scores[..positions].iter().map(|weight| weight / total));
    }
    weights
}

/// Standardizes each position's weights over the tokens, and adds their running medians to `sum`.
fn add_head(mut weights: Vec<f32>, Alignment { positions, filter_width, .. }: Alignment, sum: &mut [f32]) {
    let tokens = (weights.len() / positions) as f64;
    for position in 0..positions {
        let column = || weights[position..].iter().step_by(positions).map(|&weight| f64::from(weight));
        let mean = column().sum::<f64>() / tokens;
        let deviation = (column().map(|weight| (weight - mean).powi(2)).sum::<f64>() / tokens).sqrt();
        let standardize = |weight: &mut f32| *weight = ((f64::from(*weight) - mean) / deviation.max(1e-300)) as f32;
        weights[position..].iter_mut().step_by(positions).for_each(standardize);
    }
    let reach = if positions > filter_width / 2 { filter_width / 2 } else { 0 };
    for (row, sum) in weights.chunks(positions).zip(sum.chunks_mut(positions)) {
        // A sorting network of whole shifted rows finds every median at once.
        let reflected = |at: usize| row[at.abs_diff(reach).min(2 * (positions - 1) - at.abs_diff(reach))];
        let padded = Vec::from_iter((0..positions + 2 * reach).map(reflected));
        let mut shifted = Vec::from_iter(padded.windows(positions).map(<[f32]>::to_vec));
        for round in 0..shifted.len() {
            for [low, high] in shifted[round % 2..].as_chunks_mut().0 {
                let order = |(low, high): (&mut f32, &mut f32)| (*low, *high) = (low.min(*high), low.max(*high));
                low.iter_mut().zip(high).for_each(order);
            }
        }
        sum.iter_mut().zip(&shifted[reach]).for_each(|(sum, median)| *sum += median);
    }
}

/// The position at which the path with the largest sum of `scores` enters each token's row.
fn warp(scores: &[f32], positions: usize) -> Vec<u32> {
    let (tokens, width) = (scores.len() / positions, positions + 1);
    let mut costs = vec![f32::INFINITY; (tokens + 1) * width];
    costs[0] = 0.0;
    // A cell is reached diagonally, from the token before or from the position before, which takes all ties.
    let before = |costs: &[f32], cell: usize| {
        let [diagonal, above, left] = [cell - width - 1, cell - width, cell - 1];
        match () {
            () if costs[diagonal] < costs[above] && costs[diagonal] < costs[left] => diagonal,
            () if costs[above] < costs[diagonal] && costs[above] < costs[left] => above,
            () => left,
        }
    };
    for (token, row) in scores.chunks(positions).enumerate() {
        for (cell, score) in ((token + 1) * width + 1..).zip(row) {
            costs[cell] = costs[before(&costs, cell)] - score;
        }
    }
    let (mut entered, mut cell) = (vec![0; tokens], costs.len() - 1);
    while cell >= width && !cell.is_multiple_of(width) {
        entered[cell / width - 1] = (cell % width - 1) as u32;
        cell = before(&costs, cell);
    }
    entered
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_path_enters_each_row_where_its_scores_begin() {
        let rows = ["1100000", "0011100", "0000010", "0000001"];
        let scores = Vec::from_iter(rows.concat().bytes().map(|it| if it == b'1' { 1.0 } else { -1.0 }));
        assert_eq!(warp(&scores, 7), [0, 2, 5, 6]);
        assert_eq!(warp(&[0.0; 3], 1), [0, 0, 0]);
    }

    #[test]
    fn a_median_drops_a_lone_peak_and_reflects_at_the_ends() {
        let weights = vec![1.0, 0.0, 0.0, 1.0, 1.0, 0.0, /* The second token. */ 0.0, 1.0, 1.0, 0.0, 0.0, 1.0];
        let mut sum = [0.0; 12];
        add_head(weights, Alignment { skipped: 0, positions: 6, filter_width: 3 }, &mut sum);
        assert_eq!(sum[..6], [-1.0, -1.0, -1.0, 1.0, 1.0, 1.0]);
    }
}
