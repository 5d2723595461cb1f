//! A mixture of experts (MoE), one row at a time.

use super::lora::Adapted;
use super::math::{Rows, activate, softmax, weighted_sum};
use crate::{Activation, ExpertGroups, Experts, Routing, Scoring, SharedExpert};

pub(super) fn forward(input: &Rows, logits: &Rows, experts: &Experts<Adapted, Vec<f32>>, output: &mut Rows) {
    let (count, routing) = (experts.weights.len(), experts.routing);
    let mix = |(index, (row, logits)): (usize, (&Vec<f32>, &Vec<f32>))| {
        assert!(experts.fit(logits.len()), "experts: the logits do not fit");
        let logits = Vec::from_iter(logits.iter().copied().map(f64::from));
        let run = |(expert, weight): (usize, f64)| {
            let [up, down] = &experts.weights[expert];
            let [up_bias, down_bias] =
                experts.biases.map(|all| all.and_then(|it| it.chunks(it.len() / count).nth(expert)));
            let (before, after) = if routing.weights_inputs { (weight, 1.0) } else { (1.0, weight) };
            let inner = up.for_row(index, |up| up.times(&weighted_sum(&[before], &[row]), up_bias, experts.activation));
            (after, down.for_row(index, |down| down.times(&inner, down_bias, Activation::Identity)))
        };
        let shared = match experts.shared {
            SharedExpert::None => None,
            SharedExpert::Added => Some((1.0, output[index].clone())),
            SharedExpert::Gated => Some((activate(logits[count], Activation::Sigmoid), output[index].clone())),
        };
        let (weights, outputs): (Vec<_>, Rows) =
            route(&logits[..count], routing).into_iter().map(run).chain(shared).unzip();
        weighted_sum(&weights, &outputs)
    };
    *output = input.iter().zip(logits).enumerate().map(mix).collect();
}

/// A row's experts, each with its weight.
fn route(logits: &[f64], routing: &Routing<Vec<f32>>) -> Vec<(usize, f64)> {
    let scores = match routing.scoring {
        Scoring::Softmax => softmax(logits),
        Scoring::Sigmoid => logits.iter().map(|&logit| activate(logit, Activation::Sigmoid)).collect(),
    };
    let mut keys = if routing.chooses_by_logits() { logits.to_vec() } else { scores.clone() };
    keys.iter_mut().zip(routing.choice_bias.iter().flatten()).for_each(|(key, &bias)| *key += f64::from(bias));
    if let Some(ExpertGroups { count, kept }) = routing.groups {
        let size = keys.len() / count;
        let worth = keys.chunks(size).map(|group| best_first(group)[..2].iter().map(|&at| group[at]).sum::<f64>());
        for group in &best_first(&Vec::from_iter(worth))[kept..] {
            keys[group * size..][..size].fill(f64::NEG_INFINITY);
        }
    }
    let chosen = &best_first(&keys)[..routing.top_k];
    let sum: f64 = chosen.iter().map(|&expert| scores[expert]).sum();
    let total = routing.normalize.map_or(1.0, |epsilon| sum + f64::from(epsilon));
    let scale = |expert: usize| routing.scale * routing.expert_scales.as_ref().map_or(1.0, |scales| scales[expert]);
    chosen.iter().map(|&expert| (expert, scores[expert] / total * f64::from(scale(expert)))).collect()
}

fn best_first(values: &[f64]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..values.len());
    order.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    order
}
