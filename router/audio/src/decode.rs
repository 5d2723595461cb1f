//! From a recording's bytes to one channel of samples at the model's rate, a packet at a time.

use std::io::ErrorKind::UnexpectedEof;
use std::panic::{AssertUnwindSafe, catch_unwind};

use symphonia::core::codecs::audio::well_known::CODEC_ID_OPUS;
use symphonia::core::codecs::audio::{AudioDecoder, AudioDecoderOptions};
use symphonia::core::common::Limit;
use symphonia::core::errors::Error;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatOptions, FormatReader, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::meta::MetadataOptions;
use symphonia::core::packet::Packet;
use symphonia::core::units::Duration;

use crate::error::AudioError;
use crate::mel::SAMPLE_RATE;
use crate::opus::Opus;
use crate::recording::Recording;
use crate::resample::Resampler;

/// The containers whose headers give the audio's own length. Others estimate it, or give that of a video.
const EXACT_LENGTHS: [&str; 5] = ["wave", "aiff", "flac", "isomp4", "ogg"];
/// An encoder's delay and padding may or may not count in that length.
const LENGTH_TOLERANCE: f64 = 0.5;
/// Full scale is 1. Some programs write floats on the scale of 32-bit integers, and anything beyond that is damage.
const LOUDEST: f32 = 4e9;
/// What a decoder's panic is reported as.
const UNREADABLE: &str = "the decoder cannot follow it";

pub(crate) struct Decoder {
    format: Box<dyn FormatReader>,
    track: u32,
    codec: Codec,
    resampler: Option<Resampler>,
    interleaved: Vec<f32>,
    seconds: f64,
    declared_seconds: Option<f64>,
}

enum Codec {
    Opus(Box<Opus>),
    Other(Box<dyn AudioDecoder>),
}

impl Decoder {
    pub(crate) fn open(recording: &Recording) -> Result<Self, AudioError> {
        if recording.is_empty() {
            return Err(AudioError::Empty);
        }
        let open = || {
            let stream = MediaSourceStream::new(Box::new(recording.reader()), Default::default());
            let tags = MetadataOptions::default().limit_visual_bytes(Limit::Maximum(0));
            let format = symphonia::default::get_probe().probe(&Hint::new(), stream, FormatOptions::default(), tags);
            let format = format.map_err(|error| match error {
                Error::Unsupported(cause) if cause.contains("probe") => AudioError::UnknownFormat,
                error => refusal(error),
            })?;
            let (track, codec) = codec_of(&*format)?;
            let declared_seconds = declared_seconds(&*format);
            Ok(Self { format, track, codec, resampler: None, interleaved: Vec::new(), seconds: 0.0, declared_seconds })
        };
        catch_unwind(AssertUnwindSafe(open)).unwrap_or_else(|_| Err(AudioError::Header(UNREADABLE.into())))
    }

    /// Appends the next packet's samples. It returns false with the last of them, and must not be called again.
    pub(crate) fn read(&mut self, samples: &mut Vec<f32>) -> Result<bool, AudioError> {
        let goes_on = catch_unwind(AssertUnwindSafe(|| self.read_packet(samples)));
        if goes_on.unwrap_or_else(|_| Err(self.damaged(UNREADABLE)))? {
            return Ok(true);
        }
        self.resampler.take().into_iter().for_each(|resampler| resampler.finish(samples));
        match self.declared_seconds {
            Some(declared) if declared > self.seconds + LENGTH_TOLERANCE => {
                Err(AudioError::Incomplete { seconds: self.seconds, declared })
            }
            _ if self.seconds == 0.0 => Err(AudioError::NoSamples),
            _ => Ok(false),
        }
    }

    fn read_packet(&mut self, samples: &mut Vec<f32>) -> Result<bool, AudioError> {
        let Some(mut packet) = self.next_packet()? else { return Ok(false) };
        // MP3 files are often joined end to end. All after the length in the first one's header would count as padding,
        // and another rate needs another decoder.
        let is_mp3 = self.format.format_info().short_name == "mp3";
        if is_mp3 {
            packet.trim_end = Duration::ZERO;
        }
        let mut decoded = self.decode(&packet);
        if is_mp3 && decoded.as_ref().is_err_and(|cause| cause.contains("signal spec")) {
            self.codec = codec_of(&*self.format)?.1;
            decoded = self.decode(&packet);
        }
        let (rate, channels) = match decoded {
            Ok(shape) => shape,
            // A recorder that was stopped may leave half a packet at the end.
            Err(_) if self.seconds > 0.0 && self.next_packet()?.is_none() => return Ok(false),
            Err(cause) => return Err(self.damaged(cause)),
        };
        if !self.interleaved.iter().fold(true, |is_sound, sample| is_sound & (sample.abs() <= LOUDEST)) {
            return Err(self.damaged("a sample is infinite, or not a number"));
        }
        // Files that were joined may each have another rate.
        self.resampler.take_if(|it| it.rate != rate).into_iter().for_each(|it| it.finish(samples));
        let resampler = match &mut self.resampler {
            Some(resampler) => resampler,
            none => none.insert(Resampler::new(rate)?),
        };
        let mixed = self.interleaved.chunks_exact(channels).map(|all| all.iter().sum::<f32>() / channels as f32);
        self.seconds += mixed.len() as f64 / f64::from(rate);
        resampler.push(mixed, samples);
        Ok(true)
    }

    fn next_packet(&mut self) -> Result<Option<Packet>, AudioError> {
        loop {
            match self.format.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track => {}
                Ok(packet) => return Ok(packet),
                // A stream whose size was unknown when it was written just ends.
                Err(Error::IoError(error)) if error.kind() == UnexpectedEof => return Ok(None),
                // Another Ogg stream is chained to the last.
                Err(Error::ResetRequired) => (self.track, self.codec) = codec_of(&*self.format)?,
                Err(error) => return Err(self.damaged(error)),
            }
            // Tags that come with each of many streams would otherwise pile up.
            self.format.metadata().skip_to_latest();
        }
    }

    /// Fills `interleaved`, and returns its rate and its number of channels.
    fn decode(&mut self, packet: &Packet) -> Result<(u32, usize), String> {
        match &mut self.codec {
            Codec::Opus(opus) => {
                opus.decode(packet, &mut self.interleaved).ok_or("an Opus packet is not valid")?;
                Ok((SAMPLE_RATE, opus.channels))
            }
            Codec::Other(decoder) => {
                let decoded = decoder.decode(packet).map_err(|error| error.to_string())?;
                decoded.copy_to_vec_interleaved(&mut self.interleaved);
                Ok((decoded.spec().rate(), decoded.spec().channels().count().max(1)))
            }
        }
    }

    fn damaged(&self, cause: impl ToString) -> AudioError {
        AudioError::Damaged { seconds: self.seconds, cause: cause.to_string() }
    }
}

/// The audio track's id, and a decoder for it.
fn codec_of(format: &dyn FormatReader) -> Result<(u32, Codec), AudioError> {
    let track = format.default_track(TrackType::Audio).ok_or(AudioError::NoTrack)?;
    let params = track.codec_params.as_ref().and_then(|params| params.audio()).ok_or(AudioError::NoTrack)?;
    let codec = if params.codec == CODEC_ID_OPUS {
        let opus = params.extra_data.as_deref().and_then(Opus::new);
        Codec::Opus(Box::new(opus.ok_or_else(|| AudioError::Header("its `OpusHead` is not valid".into()))?))
    } else {
        let decoder = symphonia::default::get_codecs().make_audio_decoder(params, &AudioDecoderOptions::default());
        Codec::Other(decoder.map_err(refusal)?)
    };
    Ok((track.id, codec))
}

fn refusal(error: Error) -> AudioError {
    match error {
        // An MP4 file has its index at its end, so one that is cut short lacks that atom.
        Error::Unsupported(cause) if cause.contains("missing") => AudioError::Header(cause.into()),
        Error::Unsupported(cause) => AudioError::Unsupported(cause.into()),
        error => AudioError::Header(error.to_string()),
    }
}

fn declared_seconds(format: &dyn FormatReader) -> Option<f64> {
    let is_exact = EXACT_LENGTHS.contains(&format.format_info().short_name);
    let track = format.default_track(TrackType::Audio).filter(|_| is_exact)?;
    let unit = track.time_base?;
    Some(track.duration?.get() as f64 * f64::from(unit.numer.get()) / f64::from(unit.denom.get()))
}
