//! The operations on the several residual streams of hyper-connections.

use super::math::{Rows, activate, dot};
use super::rowwise::normalize;
use crate::{Activation, Norm, Spread};

pub(super) fn add_norm(streams: &mut Rows, spread: Spread<Rows>, norm: &Norm<Vec<f32>>) -> Rows {
    let Spread { values, gates, scale, replaces } = spread;
    if replaces {
        *streams = vec![vec![0.0; norm.weight.len()]; values.len()];
    }
    assert_eq!(streams.len(), values.len(), "add_norm_streams: the operands differ in rows");
    let add = |(row, all): (usize, &mut Vec<f32>)| {
        let width = values[row].len();
        for (at, sum) in all.iter_mut().enumerate() {
            *sum += scale * gates.map_or(1.0, |gates| gates[row][at / width]) * values[row][at % width];
        }
        let mut normed = all.clone();
        normed.chunks_mut(width).enumerate().for_each(|(index, stream)| normalize(stream, norm, index * width, None));
        normed
    };
    streams.iter_mut().enumerate().map(add).collect()
}

pub(super) fn mix(streams: &Rows, weights: &Rows, count: usize) -> Rows {
    let mix = |(all, weights): (&Vec<f32>, &Vec<f32>)| {
        let (width, product) = (all.len() / count, |at: usize| f64::from(all[at]) * f64::from(weights[at]));
        (0..width).map(|column| (column..all.len()).step_by(width).map(product).sum::<f64>() as f32).collect()
    };
    streams.iter().zip(weights).map(mix).collect()
}

pub(super) fn gates(queries: &Rows, keys: &Rows, count: usize) -> Rows {
    let gate = |(query, key): (&[f32], &[f32])| {
        let score = dot(query, key) / (key.len() as f64).sqrt();
        let root = if score == 0.0 { 0.0 } else { score.abs().max(1e-6).sqrt() * score.signum() };
        activate(root, Activation::Sigmoid) as f32
    };
    let row = |(queries, keys): (&Vec<f32>, &Vec<f32>)| {
        queries.chunks(keys.len() / count).zip(keys.chunks(keys.len() / count)).map(gate).collect()
    };
    queries.iter().zip(keys).map(row).collect()
}
