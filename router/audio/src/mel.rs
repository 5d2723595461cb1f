//! The log-mel spectrogram of transformers' `WhisperFeatureExtractor`, before it is scaled, frame by frame.

use std::f64::consts::TAU;
use std::sync::Arc;

use realfft::num_complex::Complex32;
use realfft::{RealFftPlanner, RealToComplex};

pub const SAMPLE_RATE: u32 = 16_000;
pub const FRAMES_PER_SECOND: usize = SAMPLE_RATE as usize / HOP;
/// The samples from one frame to the next.
pub(crate) const HOP: usize = 160;
/// The samples that a frame covers.
pub const FRAME_SAMPLES: usize = 400;

pub(crate) struct LogMel {
    fft: Arc<dyn RealToComplex<f32>>,
    hann: Vec<f32>,
    /// Each mel filter's first frequency bin, and its weights from there on.
    filters: Vec<(usize, Vec<f32>)>,
    /// The samples from the start of the next frame on. A frame is centred, so they begin with a reflection.
    waiting: Vec<f32>,
    samples: usize,
    frames: usize,
}

impl LogMel {
    pub(crate) fn new(bins: usize) -> Self {
        Self {
            fft: RealFftPlanner::new().plan_fft_forward(FRAME_SAMPLES),
            hann: (0..FRAME_SAMPLES)
                .map(|at| (0.5 - 0.5 * (TAU * at as f64 / FRAME_SAMPLES as f64).cos()) as f32)
                .collect(),
            filters: slaney_filters(bins),
            waiting: Vec::new(),
            samples: 0,
            frames: 0,
        }
    }

    /// Appends to `frames` those that the next `samples` complete.
    pub(crate) fn push(&mut self, samples: &[f32], frames: &mut Vec<f32>) {
        let had_begun = self.samples > FRAME_SAMPLES / 2;
        self.samples += samples.len();
        self.waiting.extend(samples);
        if !had_begun && self.samples > FRAME_SAMPLES / 2 {
            let reflection = Vec::from_iter(self.waiting[1..=FRAME_SAMPLES / 2].iter().rev().copied());
            self.waiting.splice(..0, reflection);
        }
        self.transform(frames);
    }

    /// Appends the last frames, after silence that brings a shorter recording to `least` frames.
    pub(crate) fn finish(&mut self, least: usize, frames: &mut Vec<f32>) {
        self.push(&vec![0.0; (least * HOP).max(FRAME_SAMPLES).saturating_sub(self.samples)], frames);
        let reflection = Vec::from_iter(self.waiting.iter().rev().skip(1).take(FRAME_SAMPLES / 2).copied());
        self.waiting.extend(reflection);
        self.transform(frames);
    }

    fn transform(&mut self, frames: &mut Vec<f32>) {
        // Transformers drops the frame that is centred on the end.
        let count =
            ((self.waiting.len() + HOP).saturating_sub(FRAME_SAMPLES) / HOP).min(self.samples / HOP - self.frames);
        let (mut spectrum, mut scratch) = ([Complex32::default(); FRAME_SAMPLES / 2 + 1], self.fft.make_scratch_vec());
        for samples in self.waiting.windows(FRAME_SAMPLES).step_by(HOP).take(count) {
            let mut windowed: [f32; FRAME_SAMPLES] = std::array::from_fn(|at| samples[at] * self.hann[at]);
            self.fft.process_with_scratch(&mut windowed, &mut spectrum, &mut scratch).expect("the sizes are its own");
            let power = spectrum.map(|bin| bin.norm_sqr());
            frames.extend(self.filters.iter().map(|(first, weights)| {
                let energy: f32 = weights.iter().zip(&power[*first..]).map(|(weight, power)| weight * power).sum();
                energy.max(1e-10).log10()
            }));
        }
        self.waiting.drain(..count * HOP);
        self.frames += count;
    }
}

/// Triangles of equal area, evenly spaced on Slaney's mel scale, which is linear up to 1 kHz and logarithmic above.
fn slaney_filters(count: usize) -> Vec<(usize, Vec<f32>)> {
    let (highest, step) = (f64::from(SAMPLE_RATE) / 2.0, 6.4_f64.ln() / 27.0);
    let hertz = |edge: usize| match (15.0 + (highest / 1000.0).ln() / step) * edge as f64 / (count + 1) as f64 {
        mel @ ..15.0 => mel * 200.0 / 3.0,
        mel => 1000.0 * ((mel - 15.0) * step).exp(),
    };
    let filter = |index: usize| {
        let [low, peak, high] = [index, index + 1, index + 2].map(hertz);
        let height = |bin: usize| {
            let frequency = bin as f64 * f64::from(SAMPLE_RATE) / FRAME_SAMPLES as f64;
            ((frequency - low) / (peak - low)).min((high - frequency) / (high - peak)) * 2.0 / (high - low)
        };
        let first = (0..=FRAME_SAMPLES / 2).find(|&bin| height(bin) > 0.0).unwrap_or(0);
        (first, (first..=FRAME_SAMPLES / 2).map(height).take_while(|&it| it > 0.0).map(|it| it as f32).collect())
    };
    (0..count).map(filter).collect()
}
