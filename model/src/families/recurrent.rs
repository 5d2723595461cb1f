//! Builds recurrent mixers from their sizes and the names that they are saved under.

use std::ops::Range;

use penstock_ops::{Activation, Convolution, GatedNorm, MAX_HISTORY, MAX_KEY_DIM, Scan, ScanHeads, ScanRule};
use serde_json::Value;

use super::common::Linear;
use crate::config::Config;
use crate::spec::{self, MatrixSlot, Part, Recurrent, Scanner, VectorSlot, View};

pub(super) type Mixer = spec::Mixer<MatrixSlot, VectorSlot>;

/// It is far above any model's, and bounds the slots that a config can ask for.
const MAX_HEADS: usize = 1024;

pub(super) fn kernel_size(config: &Config, field: &str, default: usize) -> usize {
    config.count(field, default, MAX_HISTORY + 1)
}

/// `fields` has the name and the default of the key heads, the value heads and the key size.
pub(super) fn scan_heads(config: &Config, fields: [(&str, usize); 3], value_dim: usize) -> ScanHeads {
    let [key_heads, value_heads] =
        [fields[0], fields[1]].map(|(field, default)| config.count(field, default, MAX_HEADS));
    let key_dim = config.count(fields[2].0, fields[2].1, MAX_KEY_DIM);
    if !value_heads.is_multiple_of(key_heads) {
        config.invalid(fields[0].0, &format!("it must divide `{}`, which is {value_heads}", fields[1].0));
        return ScanHeads { key_heads: 1, value_heads, key_dim, value_dim };
    }
    ScanHeads { key_heads, value_heads, key_dim, value_dim }
}

/// Each of the `parts` under each of the `views`.
fn picked(parts: &[Part], views: &[View]) -> Vec<Part> {
    parts.iter().flat_map(|part| views.iter().map(|view| part.clone().viewed(view.clone()))).collect()
}

/// The outputs that each of the `views` takes from a `linear` of one part, side by side.
pub(super) fn outputs_of(linear: &Linear, views: &[View]) -> Linear {
    let weights = MatrixSlot { parts: picked(&linear.weights.parts, views), ..linear.weights.clone() };
    Linear { weights, bias: linear.bias.as_ref().map(|bias| VectorSlot(picked(&bias.0, views))) }
}

/// The depthwise `Conv1d` called `module`, with no activation. `order` lists all its channels, as they are wanted.
pub(super) fn convolution(module: &str, order: &[Range<usize>], taps: usize, bias: bool) -> Convolution<VectorSlot> {
    let channels = order.iter().map(Range::len).sum();
    let order = &Vec::from_iter(order.iter().cloned().map(View::Range));
    let weight = Part::new(format!("{module}.weight"), [channels, 1, taps]);
    let by_tap = Vec::from_iter((0..taps).map(|tap| weight.clone().viewed(View::Columns(tap..tap + 1))));
    Convolution {
        channels,
        taps,
        dilation: 1,
        weights: VectorSlot(picked(&by_tap, order)),
        bias: bias.then(|| VectorSlot(picked(&[Part::new(format!("{module}.bias"), [channels])], order))),
        activation: Activation::Identity,
        gated: false,
    }
}

fn scan(module: &str, heads: ScanHeads, rule: ScanRule<VectorSlot>) -> Scan<VectorSlot> {
    let [a_log, dt_bias] =
        ["A_log", "dt_bias"].map(|name| VectorSlot::new(format!("{module}.{name}"), heads.value_heads));
    Scan { heads, a_log, dt_bias, rule }
}

/// The gated delta net of Qwen3-Next and its successors.
pub(super) struct DeltaNet {
    pub(super) hidden_size: usize,
    pub(super) heads: ScanHeads,
    pub(super) taps: usize,
    pub(super) eps: f32,
    /// The activation of the convolution, and that of the output's gate.
    pub(super) activation: Activation,
    pub(super) gate: Activation,
    /// Whether the projections are saved as two, each with its outputs grouped by key head, as in Qwen3-Next.
    pub(super) interleaved: bool,
}

impl DeltaNet {
    pub(super) fn build(&self, module: &str) -> Mixer {
        let Self { hidden_size, heads, taps, eps, activation, gate, .. } = *self;
        let linear = |name: &str, outputs: usize| Linear::new(&format!("{module}.{name}"), outputs, hidden_size, false);
        let (input, steps) = if self.interleaved {
            let (group, values) = (heads.value_heads / heads.key_heads, heads.values() / heads.key_heads);
            let by_kind = |name: &str, sizes: &[usize], order: &[usize]| {
                let (period, start) = (sizes.iter().sum(), |kind: usize| sizes[..kind].iter().sum::<usize>());
                let views = order.iter().map(|&kind| View::Periodic { period, kept: start(kind)..start(kind + 1) });
                outputs_of(&linear(name, heads.key_heads * period), &Vec::from_iter(views))
            };
            let input = by_kind("in_proj_qkvz", &[heads.key_dim, heads.key_dim, values, values], &[0, 1, 2, 3]);
            (input, by_kind("in_proj_ba", &[group, group], &[1, 0]))
        } else {
            let input = linear("in_proj_qkv", heads.width()).fused_with(linear("in_proj_z", heads.values()));
            (input, linear("in_proj_a", heads.value_heads).fused_with(linear("in_proj_b", heads.value_heads)))
        };
        let norm = GatedNorm {
            weight: VectorSlot(vec![Part::new(format!("{module}.norm.weight"), [heads.value_dim]); heads.value_heads]),
            group_size: heads.value_dim,
            eps,
            first_gate: heads.width(),
            activation: gate,
            gates_first: false,
            split: None,
        };
        let all = 0..heads.width();
        Mixer::Recurrent(Recurrent {
            input,
            convolution: Convolution { activation, ..convolution(&format!("{module}.conv1d"), &[all], taps, false) },
            scanner: Some(Scanner { steps, scan: scan(module, heads, ScanRule::Delta), norm }),
            output: Linear::new(&format!("{module}.out_proj"), hidden_size, heads.values(), false),
        })
    }
}

pub(super) struct Mamba2 {
    pub(super) hidden_size: usize,
    pub(super) heads: ScanHeads,
    pub(super) taps: usize,
    pub(super) eps: f32,
    pub(super) activation: Activation,
    pub(super) projection_bias: bool,
    pub(super) convolution_bias: bool,
    pub(super) dt_limits: [f32; 2],
}

impl Mamba2 {
    /// Python writes infinity as a bare word, which reads as a string, and transformers 5 wraps that in an object.
    pub(super) fn dt_limits(config: &Config) -> [f32; 2] {
        let number = |limit: Value| match limit.get("__float__").unwrap_or(&limit) {
            Value::String(word) => word.parse().ok(),
            number => number.as_f64().map(|number| number as f32),
        };
        match config.optional::<[Value; 2]>("time_step_limit").map(|limits| limits.map(number)) {
            Some([Some(least), Some(most)]) if least <= most => return [least, most],
            Some(_) => config.invalid("time_step_limit", "it must have a lower limit and then an upper one"),
            None => {}
        }
        [0.0, f32::INFINITY]
    }

    pub(super) fn build(&self, module: &str) -> Mixer {
        let Self { hidden_size, heads, taps, eps, activation, projection_bias: bias, dt_limits, .. } = *self;
        let (keys, values) = (heads.keys(), heads.values());
        // It is saved as the gate, x, B, C and dt. The scan wants C, B and x, as its queries, keys and values.
        let order =
            |at: usize| [at + values + keys..at + heads.width(), at + values..at + values + keys, at..at + values];
        let dt = values + heads.width()..values + heads.width() + heads.value_heads;
        let saved = Linear::new(&format!("{module}.in_proj"), dt.end, hidden_size, bias);
        let ([c, b, x], skip) = (order(values), VectorSlot::new(format!("{module}.D"), heads.value_heads));
        let norm = GatedNorm {
            weight: VectorSlot::new(format!("{module}.norm.weight"), values),
            group_size: values / heads.key_heads,
            eps,
            first_gate: heads.width(),
            activation: Activation::Silu,
            gates_first: true,
            split: None,
        };
        let scan = scan(module, heads, ScanRule::Mamba { skip, dt_limits });
        let plain = convolution(&format!("{module}.conv1d"), &order(0), taps, self.convolution_bias);
        Mixer::Recurrent(Recurrent {
            input: outputs_of(&saved, &[c, b, x, 0..values].map(View::Range)),
            convolution: Convolution { activation, ..plain },
            scanner: Some(Scanner { steps: outputs_of(&saved, &[View::Range(dt)]), scan, norm }),
            output: Linear::new(&format!("{module}.out_proj"), hidden_size, values, bias),
        })
    }
}
