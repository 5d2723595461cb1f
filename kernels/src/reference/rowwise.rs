//! RMSNorm and LayerNorm.

use crate::{Groups, Norm, NormKind};

/// It takes the norm's weights from the `first` on.
pub(super) fn normalize(row: &mut [f32], norm: &Norm<Vec<f32>>, first: usize, mean_square: Option<f32>) {
    assert!(norm.weight.len().is_multiple_of(row.len()), "a norm does not fit its row");
    let mean_of = |term: &dyn Fn(f64) -> f64| row.iter().map(|&x| term(x.into())).sum::<f64>() / row.len() as f64;
    let mean = if norm.kind == NormKind::Layer { mean_of(&|x| x) } else { 0.0 };
    let variance = mean_square.map_or_else(|| mean_of(&|x| (x - mean).powi(2)), f64::from);
    let deviation = (variance + f64::from(norm.eps)).sqrt();
    for (at, x) in (first..).zip(row) {
        let bias = norm.bias.as_ref().map_or(0.0, |bias| bias[at]);
        *x = ((f64::from(*x) - mean) / deviation * f64::from(norm.weight[at]) + f64::from(bias)) as f32;
    }
}

pub(super) fn norm_groups(values: &mut [Vec<f32>], groups: Groups<Vec<Vec<f32>>>, norm: &Norm<Vec<f32>>) {
    for (index, row) in values.iter_mut().enumerate() {
        let step = groups.weight_step(row.len(), norm.weight.len());
        let mean_square = groups.mean_square.map(|(all, column)| all[index][column]);
        for (group, values) in row[groups.columns.clone()].chunks_mut(groups.size).enumerate() {
            normalize(values, norm, group * step, mean_square);
        }
    }
}
