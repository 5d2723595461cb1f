//! Rotary position embeddings, as angles for the back end to turn heads by.

use penstock_kernels::Pairing;
use penstock_protocol::Horizon;

#[derive(Clone)]
pub(crate) struct Rotary {
    /// The angle that each pair turns by from one position to the next.
    pub(crate) frequencies: Vec<f32>,
    /// Multiplies the cosines and the sines.
    pub(crate) gain: f32,
    pub(crate) pairing: Pairing,
    pub(crate) stretch: Option<Stretch>,
}

/// Other frequencies, for sequences longer than `past`.
#[derive(Clone)]
pub(crate) struct Stretch {
    pub(crate) past: usize,
    pub(crate) kind: StretchKind,
}

#[derive(Clone)]
pub(crate) enum StretchKind {
    /// The base grows with the length.
    Dynamic { base: f32, factor: f32 },
    /// With `restarts`, a sequence that grows past the length is computed again from its start.
    Long { frequencies: Vec<f32>, restarts: bool },
}

/// For `pairs` pairs, from one radian a position down towards `1 / base`.
pub(crate) fn frequencies(base: f32, pairs: usize) -> Vec<f32> {
    (0..pairs).map(|pair| base.powf(pair as f32 / pairs as f32).recip()).collect()
}

impl Rotary {
    pub(crate) fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    pub(crate) fn horizon(&self) -> Option<Horizon> {
        self.stretch.as_ref().map(|&Stretch { past, ref kind }| match kind {
            StretchKind::Dynamic { .. } => Horizon::Prompt { past },
            StretchKind::Long { restarts: false, .. } => Horizon::LongPrompt { past },
            StretchKind::Long { restarts: true, .. } => Horizon::LongSequence { past },
        })
    }

    /// Appends the cosines, then the sines, of a position in a sequence of `length`.
    pub(crate) fn append_angles(&self, position: u32, length: usize, to: &mut Vec<f32>) {
        let grown;
        let frequencies = match self.stretch.as_ref().filter(|stretch| length > stretch.past) {
            None => &self.frequencies,
            Some(Stretch { kind: StretchKind::Long { frequencies, .. }, .. }) => frequencies,
            Some(&Stretch { past, kind: StretchKind::Dynamic { base, factor } }) => {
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
