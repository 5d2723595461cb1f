//! Rotary position embeddings (RoPE), as the angles that a back end rotates heads by.

use penstock_ops::RopeStyle;
use penstock_protocol::RopeLength;

#[derive(Clone)]
pub struct Rotary {
    /// The angle that each pair turns by from one position to the next.
    pub inv_freq: Vec<f32>,
    /// It multiplies the cosines and the sines, under YaRN and LongRoPE.
    pub attention_factor: f32,
    pub style: RopeStyle,
    pub length_scaling: Option<LengthScaling>,
}

/// RoPE scaling that takes other frequencies for sequences longer than `past`.
#[derive(Clone)]
pub struct LengthScaling {
    pub past: usize,
    pub kind: LengthScalingKind,
}

#[derive(Clone)]
pub enum LengthScalingKind {
    /// Dynamic NTK scaling, whose base grows with the length.
    Dynamic { base: f32, factor: f32 },
    /// LongRoPE. With `restarts`, a sequence that grows past the length is recomputed from its start.
    Long { inv_freq: Vec<f32>, restarts: bool },
}

/// The unscaled inverse frequencies, which fall from 1 towards `1 / base`.
pub fn inv_freq(base: f32, pairs: usize) -> Vec<f32> {
    (0..pairs).map(|pair| base.powf(pair as f32 / pairs as f32).recip()).collect()
}

impl Rotary {
    pub fn rotary_dim(&self) -> usize {
        2 * self.inv_freq.len()
    }

    pub fn rope_length(&self) -> Option<RopeLength> {
        self.length_scaling.as_ref().map(|&LengthScaling { past, ref kind }| match kind {
            LengthScalingKind::Dynamic { .. } => RopeLength::Prompt { past },
            LengthScalingKind::Long { restarts: false, .. } => RopeLength::LongPrompt { past },
            LengthScalingKind::Long { restarts: true, .. } => RopeLength::LongSequence { past },
        })
    }

    /// Appends each pair's angle at a position in a sequence of `length`.
    pub fn append_angles(&self, position: u32, length: usize, to: &mut Vec<f32>) {
        let grown;
        let inv_freq = match self.length_scaling.as_ref().filter(|length_scaling| length > length_scaling.past) {
            None => &self.inv_freq,
            Some(LengthScaling { kind: LengthScalingKind::Long { inv_freq, .. }, .. }) => inv_freq,
            Some(&LengthScaling { past, kind: LengthScalingKind::Dynamic { base, factor } }) => {
                let (rotary_dim, growth) =
                    (self.rotary_dim() as f32, factor * length as f32 / past as f32 - (factor - 1.0));
                grown = inv_freq(base * growth.powf(rotary_dim / (rotary_dim - 2.0)), self.inv_freq.len());
                &grown
            }
        };
        // The angle is rounded to float32 first, as in transformers.
        to.extend(inv_freq.iter().map(|frequency| position as f32 * frequency));
    }
}
