//! Brings a stream of samples to the model's rate, without a delay and without drift.

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _, WindowFunction};

use crate::error::AudioError;
use crate::mel::SAMPLE_RATE;

/// The length of a block, and so of the low-pass filter, in samples.
const BLOCK: usize = 2048;

pub(crate) struct Resampler {
    pub(crate) rate: u32,
    /// There is none if the rates are the same.
    fft: Option<Fft<f32>>,
    waiting: Vec<f32>,
    /// How many samples of the filter's delay are still to be dropped.
    delay: usize,
    taken: u64,
    given: u64,
}

impl Resampler {
    pub(crate) fn new(rate: u32) -> Result<Self, AudioError> {
        if !(1000..=768_000).contains(&rate) {
            return Err(AudioError::SampleRate(rate));
        }
        let (window, sync) = (WindowFunction::BlackmanHarris2, FixedSync::Both);
        let fft = || Fft::new_custom(rate as usize, SAMPLE_RATE as usize, BLOCK, 1, 1, window, sync);
        let fft = (rate != SAMPLE_RATE).then(fft).transpose().or(Err(AudioError::SampleRate(rate)))?;
        let delay = fft.as_ref().map_or(0, Fft::output_delay);
        Ok(Self { rate, fft, waiting: Vec::new(), delay, taken: 0, given: 0 })
    }

    pub(crate) fn push(&mut self, samples: impl ExactSizeIterator<Item = f32>, output: &mut Vec<f32>) {
        let Some(fft) = &mut self.fft else { return output.extend(samples) };
        self.taken += samples.len() as u64;
        self.waiting.extend(samples);
        let size = fft.input_frames_next();
        for block in self.waiting.chunks_exact(size) {
            let block = InterleavedSlice::new(block, 1, size).expect("the block is whole");
            let resampled = fft.process(&block, None).expect("the block has the size that it asked for").take_data();
            let dropped = self.delay.min(resampled.len());
            self.delay -= dropped;
            self.given += (resampled.len() - dropped) as u64;
            output.extend(&resampled[dropped..]);
        }
        self.waiting.drain(..self.waiting.len() / size * size);
    }

    /// Adds the samples that are still in the filter.
    pub(crate) fn finish(mut self, output: &mut Vec<f32>) {
        let all = (self.taken * u64::from(SAMPLE_RATE)).div_ceil(self.rate.into());
        while self.given < all {
            self.push(std::iter::repeat_n(0.0, BLOCK), output);
        }
        output.truncate(output.len() - (self.given - all) as usize);
    }
}
