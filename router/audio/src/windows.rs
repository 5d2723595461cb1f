//! A recording's features, as transformers would cut them from the spectrogram of the whole.

use crate::decode::Decoder;
use crate::error::AudioError;
use crate::limit::{LengthCheck, LengthLimit};
use crate::mel::{LogMel, SAMPLE_RATE};
use crate::recording::Recording;

/// What a model reads at once.
#[derive(Clone, Copy, Debug)]
pub struct WindowShape {
    pub mel_bins: usize,
    pub frames: usize,
}

impl WindowShape {
    fn values(self) -> usize {
        self.mel_bins * self.frames
    }
}

/// The frames of a recording that have been read and not yet dropped.
struct Frames {
    shape: WindowShape,
    /// It is gone once the recording has ended.
    decoder: Option<Decoder>,
    mel: LogMel,
    samples: usize,
    /// How many frames came before those `held`.
    dropped: usize,
    held: Vec<f32>,
}

impl Frames {
    fn open(recording: &Recording, shape: WindowShape, limit: LengthLimit) -> Result<Self, AudioError> {
        let (decoder, mel) = (Some(Decoder::open(recording, limit)?), LogMel::new(shape.mel_bins));
        Ok(Self { shape, decoder, mel, samples: 0, dropped: 0, held: Vec::new() })
    }

    /// Reads on until it holds so many `values`, or the recording ends.
    fn fill(&mut self, values: usize) -> Result<(), AudioError> {
        let mut samples = Vec::new();
        while let Some(decoder) = self.decoder.as_mut().filter(|_| self.held.len() < values) {
            samples.clear();
            let goes_on = decoder.read(&mut samples)?;
            self.samples += samples.len();
            self.mel.push(&samples, &mut self.held);
            if !goes_on {
                self.mel.finish(self.shape.frames, &mut self.held);
                self.decoder = None;
            }
        }
        Ok(())
    }

    /// Drops the frames before this one, as far as it holds them.
    fn drop_until(&mut self, frame: usize) {
        let count = (frame - self.dropped).min(self.held.len() / self.shape.mel_bins);
        self.held.drain(..count * self.shape.mel_bins);
        self.dropped += count;
    }
}

/// The first pass over a recording. Every feature is floored at 80 dB below the loudest of all, so that comes first.
pub struct Survey {
    recording: Recording,
    limit: LengthLimit,
    /// It runs between the first window and the second.
    length_check: Option<LengthCheck>,
    frames: Frames,
    loudest: f32,
}

impl Survey {
    pub fn new(recording: Recording, shape: WindowShape, most_seconds: Option<f64>) -> Result<Self, AudioError> {
        let limit = LengthLimit(most_seconds);
        let frames = Frames::open(&recording, shape, limit)?;
        Ok(Self { recording, limit, length_check: None, frames, loudest: f32::MIN })
    }

    /// Reads about one more window, and returns whether any is left. So a caller can give up on a long recording.
    pub fn advance(&mut self) -> Result<bool, AudioError> {
        if self.length_check.as_mut().map_or(Ok(false), LengthCheck::advance)? {
            return Ok(true);
        }
        let is_first = self.frames.samples == 0;
        self.frames.drop_until(usize::MAX);
        self.frames.fill(self.frames.shape.values() + 1)?;
        self.loudest = self.frames.held.iter().copied().fold(self.loudest, f32::max);
        let goes_on = self.frames.decoder.is_some();
        self.length_check = if is_first && goes_on { LengthCheck::new(&self.recording, self.limit)? } else { None };
        Ok(goes_on)
    }

    /// Call it once nothing is left.
    pub fn finish(self) -> Result<Windows, AudioError> {
        let Self { recording, limit, frames, loudest, .. } = self;
        Ok(Windows {
            seconds: frames.samples as f64 / f64::from(SAMPLE_RATE),
            len: frames.dropped + frames.held.len() / frames.shape.mel_bins,
            floor: loudest - 8.0,
            // A short recording is all there still.
            frames: if frames.dropped == 0 { frames } else { Frames::open(&recording, frames.shape, limit)? },
        })
    }
}

pub struct Windows {
    pub seconds: f64,
    /// How many frames there are. A recording that is shorter than a window is filled up with silence.
    pub len: usize,
    floor: f32,
    frames: Frames,
}

impl Windows {
    /// The window from frame `start` on, with zeros beyond the last frame. No window may start before an earlier one.
    pub fn at(&mut self, start: usize) -> Result<Vec<f32>, AudioError> {
        let (shape, frames) = (self.frames.shape, &mut self.frames);
        frames.fill((start - frames.dropped) * shape.mel_bins)?;
        frames.drop_until(start);
        frames.fill(shape.values())?;
        let scaled = frames.held.iter().map(|value| (value.max(self.floor) + 4.0) / 4.0);
        Ok(scaled.chain(std::iter::repeat(0.0)).take(shape.values()).collect())
    }
}
