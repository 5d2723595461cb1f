//! Rotary position embeddings, as angles for the back end to turn heads by.

use penstock_ops::RopeStyle;
use penstock_protocol::RopeLength;

#[derive(Clone)]
pub struct Rotary {
    /// The angle that each pair turns by from one position to the next.
    pub frequencies: Vec<f32>,
    /// Multiplies the cosines and the sines.
    pub gain: f32,
    pub pairing: RopeStyle,
    pub stretch: Option<LengthScaling>,
}

/// Other frequencies, for sequences longer than `past`.
#[derive(Clone)]
pub struct LengthScaling {
    pub past: usize,
    pub kind: LengthScalingKind,
}

#[derive(Clone)]
pub enum LengthScalingKind {
    /// The base grows with the length.
    Dynamic { base: f32, factor: f32 },
    /// With `restarts`, a sequence that grows past the length is computed again from its start.
    Long { frequencies: Vec<f32>, restarts: bool },
}

/// For `pairs` pairs, from one radian a position down towards `1 / base`.
pub fn frequencies(base: f32, pairs: usize) -> Vec<f32> {
    (0..pairs).map(|pair| base.powf(pair as f32 / pairs as f32).recip()).collect()
}

impl Rotary {
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    pub fn rope_length(&self) -> Option<RopeLength> {
        self.stretch.as_ref().map(|&LengthScaling { past, ref kind }| match kind {
            LengthScalingKind::Dynamic { .. } => RopeLength::Prompt { past },
            LengthScalingKind::Long { restarts: false, .. } => RopeLength::LongPrompt { past },
            LengthScalingKind::Long { restarts: true, .. } => RopeLength::LongSequence { past },
        })
    }

    /// Appends the cosines, then the sines, of a position in a sequence of `length`.
    pub fn append_angles(&self, position: u32, length: usize, to: &mut Vec<f32>) {
        let grown;
        let frequencies = match self.stretch.as_ref().filter(|stretch| length > stretch.past) {
            None => &self.frequencies,
            Some(LengthScaling { kind: LengthScalingKind::Long { frequencies, .. }, .. }) => frequencies,
            Some(&LengthScaling { past, kind: LengthScalingKind::Dynamic { base, factor } }) => {
                let (width, growth) = (self.width() as f32, factor * length as f32 / past as f32 - (factor - 1.0));
                grown = frequencies(base * growth.powf(width / (width - 2.0)), self.frequencies.len());
                &grown
            }
        };
        // The angle is rounded to float32 first, as in transformers.
        let angles = frequencies.iter().map(|frequency| position as f32 * frequency);
        to.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(|value| value * self.gain));
    }
}
