//! The operations of a recurrent layer.

use std::collections::HashMap;

use super::math::{Rows, activate};
use crate::{Convolution, GatedNorm, Scan, ScanHeads, ScanRule, StateCacheShape, States};

pub struct StateCache {
    shape: StateCacheShape,
    /// By slot and offset. Reading what was never stored panics.
    stored: HashMap<(u32, usize), Vec<f32>>,
}

impl StateCache {
    pub(super) fn new(shape: StateCacheShape) -> Self {
        Self { shape, stored: HashMap::new() }
    }
}

/// Calls `step` with each row's index and its sequence's state of `len` values, and collects what it returns.
fn recur(
    states: States<StateCache>,
    rows: usize,
    len: usize,
    mut step: impl FnMut(usize, &mut Vec<f32>) -> Vec<f32>,
) -> Rows {
    states.check(rows, states.cache.shape, len);
    let (States { batch, cache, offset }, mut output) = (states, Rows::new());
    for span in batch.spans() {
        let mut state =
            span.from.filter(|_| len > 0).map_or(vec![0.0; len], |slot| cache.stored[&(slot, offset)].clone());
        for row in span.rows.clone() {
            output.push(step(row, &mut state));
            cache.stored.extend(batch.stores()[row].filter(|_| len > 0).map(|slot| ((slot, offset), state.clone())));
        }
    }
    output
}

pub(super) fn convolve(input: &Rows, convolution: &Convolution<Vec<f32>>, states: States<StateCache>) -> Rows {
    let Convolution { channels, taps, dilation, ref weights, ref bias, activation, gated } = *convolution;
    recur(states, input.len(), convolution.state_len(), |row, window| {
        let gate = |which: usize, channel: usize| if gated { input[row][which * channels + channel] } else { 1.0 };
        window.extend((0..channels).map(|channel| input[row][channel] * gate(1, channel)));
        let value = |channel: usize| {
            let term = |tap: usize| {
                f64::from(weights[tap * channels + channel]) * f64::from(window[tap * dilation * channels + channel])
            };
            let sum = (0..taps).map(term).sum::<f64>() + bias.as_ref().map_or(0.0, |bias| f64::from(bias[channel]));
            activate(sum, activation) as f32 * gate(2, channel)
        };
        let output = (0..channels).map(value).collect();
        window.drain(..channels);
        output
    })
}

pub(super) fn scan(input: &Rows, steps: &Rows, scan: &Scan<Vec<f32>>, states: States<StateCache>) -> Rows {
    let heads @ ScanHeads { value_heads, key_dim, value_dim, .. } = scan.heads;
    recur(states, input.len(), heads.state_len(), |row, state| {
        let (row, steps) = (&input[row], &steps[row]);
        let mut columns = state.chunks_mut(key_dim);
        let mut output = Vec::new();
        for head in 0..value_heads {
            let [mut query, mut key] = [0, heads.keys()].map(|start| {
                Vec::from_iter(
                    row[start + heads.key_head_of(head) * key_dim..][..key_dim].iter().map(|&x| f64::from(x)),
                )
            });
            let mut dt = f64::from(steps[head] + scan.dt_bias[head]);
            dt = dt.max(0.0) + (-dt.abs()).exp().ln_1p();
            match scan.rule {
                ScanRule::Delta => {
                    for (vector, scale) in [(&mut query, key_dim as f64), (&mut key, 1.0)] {
                        let squares = vector.iter().map(|x| x * x).sum::<f64>() + f64::from(Scan::<()>::L2_EPS);
                        vector.iter_mut().for_each(|x| *x /= (squares * scale).sqrt());
                    }
                }
                ScanRule::Mamba { dt_limits: [least, most], .. } => dt = dt.clamp(least.into(), most.into()),
            }
            let decay = (-dt * f64::from(scan.a_log[head]).exp()).exp();
            let read =
                |by: &[f64], column: &[f32]| by.iter().zip(column).map(|(by, &x)| by * f64::from(x)).sum::<f64>();
            for (&value, column) in row[2 * heads.keys() + head * value_dim..][..value_dim].iter().zip(&mut columns) {
                let value = f64::from(value);
                let (written, skipped) = match &scan.rule {
                    ScanRule::Delta => {
                        let beta = 1.0 / (1.0 + f64::from(-steps[value_heads + head]).exp());
                        (beta * (value - decay * read(&key, column)), 0.0)
                    }
                    ScanRule::Mamba { skip, .. } => (dt * value, f64::from(skip[head]) * value),
                };
                column.iter_mut().zip(&key).for_each(|(x, key)| *x = (decay * f64::from(*x) + key * written) as f32);
                output.push((read(&query, column) + skipped) as f32);
            }
        }
        output
    })
}

/// Each value as the norm takes it, and the factor that follows the norm.
fn gated(row: &[f32], gates: &[f32], norm: &GatedNorm<Vec<f32>>) -> Vec<(f64, f64)> {
    assert_eq!(row.len(), norm.weight.len(), "a gated norm does not fit its row");
    let pair = |at: usize| {
        let (value, weight) = (f64::from(row[at]), f64::from(norm.weight[at]));
        let gate = activate(gates[norm.first_gate + at].into(), norm.activation);
        if norm.gates_first { (value * gate, weight) } else { (value, weight * gate) }
    };
    (0..row.len()).map(pair).collect()
}

fn sum_of_squares(group: &[(f64, f64)]) -> f64 {
    group.iter().map(|(value, _)| value * value).sum()
}

pub(super) fn group_squares(input: &Rows, gates: &Rows, norm: &GatedNorm<Vec<f32>>) -> Rows {
    let split = norm.split.expect("only a split group needs its squares summed");
    let columns = |(row, gates): (&Vec<f32>, &Vec<f32>)| {
        let own = sum_of_squares(&gated(row, gates, norm)) as f32;
        (0..split.of).map(|group| if group == split.index { own } else { 0.0 }).collect()
    };
    input.iter().zip(gates).map(columns).collect()
}

pub(super) fn gated_norm(input: &Rows, gates: &Rows, norm: &GatedNorm<Vec<f32>>, squares: Option<&Rows>) -> Rows {
    let normed = |row: usize| {
        let given = norm.split.map(|split| squares.expect("a split group needs its squares")[row][split.index]);
        let group = |group: &[(f64, f64)]| {
            let mean = given.map_or(sum_of_squares(group), f64::from) / norm.group_size as f64;
            let deviation = (mean + f64::from(norm.eps)).sqrt();
            Vec::from_iter(group.iter().map(|(value, factor)| (value / deviation * factor) as f32))
        };
        gated(&input[row], &gates[row], norm).chunks(norm.group_size).flat_map(group).collect()
    };
    (0..input.len()).map(normed).collect()
}
