//! From a recording's bytes to one channel of samples at the model's rate, a packet at a time.

use std::ops::Range;

use symphonia::core::packet::Packet;

use crate::codec::Codec;
use crate::container::Container;
use crate::edits::Edits;
use crate::error::AudioError;
use crate::limit::{LENGTH_TOLERANCE, LengthLimit};
use crate::recording::Recording;
use crate::resample::Resampler;

/// Full scale is 1. Some programs write floats on the scale of 32-bit integers, and anything beyond that is damage.
const LOUDEST: f32 = 4e9;
/// They make about half a second.
const MOST_BAD_FRAMES: usize = 20;

pub(crate) struct Decoder {
    container: Container,
    edits: Option<Edits>,
    codec: Codec,
    resampler: Option<Resampler>,
    interleaved: Vec<f32>,
    limit: LengthLimit,
    /// How much of the track has been read, played or not.
    seconds: f64,
    declared_seconds: Option<f64>,
    has_samples: bool,
    bad_frames: usize,
}

impl Decoder {
    pub(crate) fn open(recording: &Recording, limit: LengthLimit) -> Result<Self, AudioError> {
        let mut container = Container::open(recording)?;
        let edits = container.edits(recording)?;
        Ok(Self {
            codec: Codec::new(container.params()?, edits.as_ref().is_some_and(Edits::trims_start))?,
            declared_seconds: container.declared_seconds(),
            container,
            edits,
            resampler: None,
            interleaved: Vec::new(),
            limit,
            seconds: 0.0,
            has_samples: false,
            bad_frames: 0,
        })
    }

    /// Appends the next packet's samples. It returns false with the last of them, and must not be called again.
    pub(crate) fn read(&mut self, samples: &mut Vec<f32>) -> Result<bool, AudioError> {
        if self.read_packet(samples)? {
            return self.limit.check(self.seconds).map(|()| true);
        }
        self.resampler.take().into_iter().for_each(|resampler| resampler.finish(samples));
        match self.declared_seconds {
            Some(declared) if declared > self.seconds + LENGTH_TOLERANCE => {
                Err(AudioError::Incomplete { seconds: self.seconds, declared })
            }
            _ if !self.has_samples => Err(AudioError::NoSamples),
            _ => Ok(false),
        }
    }

    fn read_packet(&mut self, samples: &mut Vec<f32>) -> Result<bool, AudioError> {
        let Some(packet) = self.next_packet()? else { return Ok(false) };
        let span = self.container.span(&packet);
        if self.edits.as_ref().is_some_and(|edits| !edits.needs(&span)) {
            self.seconds += span.end - span.start;
            return Ok(true);
        }
        let Some((rate, channels)) = self.decode(&packet)? else { return Ok(false) };
        if !self.interleaved.iter().fold(true, |is_sound, sample| is_sound & (sample.abs() <= LOUDEST)) {
            return Err(self.damaged("a sample is infinite, or not a number"));
        }
        // Files that were joined may each have another rate.
        self.resampler.take_if(|it| it.rate != rate).into_iter().for_each(|it| it.finish(samples));
        let resampler = match &mut self.resampler {
            Some(resampler) => resampler,
            none => none.insert(Resampler::new(rate)?),
        };
        let count = self.interleaved.len() / channels;
        self.seconds += count as f64 / f64::from(rate);
        let mut play = |played: Range<usize>| {
            let frames = self.interleaved[played.start * channels..played.end * channels].chunks_exact(channels);
            resampler.push(frames.map(|all| all.iter().sum::<f32>() / channels as f32), samples);
            self.has_samples |= !played.is_empty();
        };
        match &self.edits {
            Some(edits) => edits.played(span.start, count, rate).for_each(play),
            None => play(0..count),
        }
        Ok(true)
    }

    fn next_packet(&mut self) -> Result<Option<Packet>, AudioError> {
        self.container.next_packet().map_err(|cause| self.damaged(cause))
    }

    /// Fills `interleaved` and returns its rate and its number of channels, unless the recording has ended after all.
    fn decode(&mut self, packet: &Packet) -> Result<Option<(u32, usize)>, AudioError> {
        if std::mem::take(&mut self.container.has_changed) {
            self.codec = Codec::new(self.container.params()?, false)?;
        }
        let (mut decoded, is_mp3) = (self.codec.decode(packet, &mut self.interleaved), self.container.is_mp3());
        // An MP3 file that was joined to another may have another rate, which needs another decoder.
        if is_mp3 && decoded.as_ref().is_err_and(|cause| cause.contains("signal spec")) {
            self.codec = Codec::new(self.container.params()?, false)?;
            decoded = self.codec.decode(packet, &mut self.interleaved);
        }
        let cause = match decoded {
            Ok(shape) => return Ok(Some(shape)),
            Err(cause) => cause,
        };
        // MP3 files that were spliced or taken from a broadcast have a few bad frames, which players pass over.
        if let Some(rate) = self.resampler.as_ref().map(|it| it.rate).or(self.container.mp3_rate(packet))
            && is_mp3
            && self.bad_frames < MOST_BAD_FRAMES
        {
            self.bad_frames += 1;
            let span = self.container.span(packet);
            self.interleaved = vec![0.0; ((span.end - span.start) * f64::from(rate)).round() as usize];
            return Ok(Some((rate, 1)));
        }
        // A recorder that was stopped may leave half a packet at the end.
        let is_last = self.seconds > 0.0 && self.next_packet()?.is_none();
        if is_last { Ok(None) } else { Err(self.damaged(cause)) }
    }

    fn damaged(&self, cause: impl Into<String>) -> AudioError {
        AudioError::Damaged { seconds: self.seconds, cause: cause.into() }
    }
}
