//! From a recording's bytes to the packets of its audio track.

use std::io::ErrorKind::UnexpectedEof;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use symphonia::core::codecs::audio::AudioCodecParameters;
use symphonia::core::codecs::audio::well_known::{CODEC_ID_AAC, CODEC_ID_MP3};
use symphonia::core::common::Limit;
use symphonia::core::errors::Error;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatOptions, FormatReader, Track, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::meta::MetadataOptions;
use symphonia::core::packet::Packet;
use symphonia::core::units::Duration;

use crate::edits::Edits;
use crate::error::{AudioError, UNREADABLE};
use crate::mp4;
use crate::recording::Recording;
use crate::source::Source;

/// The containers whose headers give the audio's own length. Others estimate it, or give that of a video.
const EXACT_LENGTHS: [&str; 5] = ["wave", "aiff", "flac", "isomp4", "ogg"];

pub(crate) struct Container {
    format: Box<dyn FormatReader>,
    track: Track,
    /// Every real packet has a byte, while a damaged index can list billions of empty ones.
    packets_left: u64,
    /// Whether a new stream has begun, which needs a new decoder.
    pub(crate) has_changed: bool,
}

impl Container {
    pub(crate) fn open(recording: &Recording) -> Result<Self, AudioError> {
        let stream = MediaSourceStream::new(Box::new(Source::new(recording)?), Default::default());
        let tags = MetadataOptions::default().limit_visual_bytes(Limit::Maximum(0));
        let probe = || symphonia::default::get_probe().probe(&Hint::new(), stream, FormatOptions::default(), tags);
        let format = catch_unwind(AssertUnwindSafe(probe)).or(Err(AudioError::Header(UNREADABLE.into())))??;
        let track =
            format.default_track(TrackType::Audio).cloned().ok_or_else(|| match mp4::audio_codec(recording) {
                Some(name) => AudioError::Unsupported(format!("the codec `{}`", name.escape_ascii())),
                None => AudioError::NoTrack,
            })?;
        Ok(Self { format, track, packets_left: recording.len(), has_changed: false })
    }

    fn name(&self) -> &str {
        self.format.format_info().short_name
    }

    pub(crate) fn is_mp3(&self) -> bool {
        self.name() == "mp3"
    }

    pub(crate) fn params(&self) -> Result<&AudioCodecParameters, AudioError> {
        self.track.codec_params.as_ref().and_then(|params| params.audio()).ok_or(AudioError::NoTrack)
    }

    fn seconds(&self, ticks: f64) -> f64 {
        self.track.time_base.map_or(0.0, |unit| ticks * f64::from(unit.numer.get()) / f64::from(unit.denom.get()))
    }

    pub(crate) fn declared_seconds(&self) -> Option<f64> {
        let ticks = self.track.duration.filter(|_| EXACT_LENGTHS.contains(&self.name()))?;
        Some(self.seconds(ticks.get() as f64))
    }

    /// Where the container puts a packet. WebM may give it no length.
    pub(crate) fn span(&self, packet: &Packet) -> Range<f64> {
        let start = packet.pts.get() as f64;
        let (start, ticks) = (self.seconds(start), packet.dur.get() as f64);
        start..start + self.mp3_rate(packet).map_or(self.seconds(ticks), |rate| ticks / f64::from(rate))
    }

    /// The rate of a bare MP3 frame, by its own header. MP3 files that were joined may each have another.
    pub(crate) fn mp3_rate(&self, packet: &Packet) -> Option<u32> {
        let &[_, version, rate, ..] = &packet.data[..] else { return None };
        let halvings = [2, 0, 1, 0][usize::from(version >> 3 & 3)];
        [44_100, 48_000, 32_000].get(usize::from(rate >> 2 & 3)).filter(|_| self.is_mp3()).map(|rate| rate >> halvings)
    }

    /// It is `None` if all that is decoded is played.
    pub(crate) fn edits(&mut self, recording: &Recording) -> Result<Option<Edits>, AudioError> {
        // Other codecs' own headers give their delay.
        let is_mpeg = [CODEC_ID_AAC, CODEC_ID_MP3].contains(&self.params()?.codec);
        match self.name() {
            "isomp4" => match mp4::edits(recording, self.track.id).transpose()? {
                Some(spans) => Edits::new(spans).map(Some),
                None => Ok(self.itunes_delay().filter(|_| is_mpeg).map(Edits::starting_at)),
            },
            // The demuxer puts the codec's delay before zero.
            "matroska" if is_mpeg => Ok(Some(Edits::starting_at(0.0))),
            _ => Ok(None),
        }
    }

    /// Apple's encoders give their delay as the second number of a tag.
    fn itunes_delay(&mut self) -> Option<f64> {
        let mut metadata = self.format.metadata();
        let tag = metadata.skip_to_latest()?.media.tags.iter().find(|tag| tag.raw.key.ends_with("iTunSMPB"))?;
        let delay = u32::from_str_radix(tag.raw.value.to_string().split_whitespace().nth(1)?, 16).ok()?;
        Some(self.seconds(delay.into())).filter(|&delay| delay < mp4::MOST_DELAY)
    }

    /// It fails with the cause of the damage.
    pub(crate) fn next_packet(&mut self) -> Result<Option<Packet>, String> {
        loop {
            self.packets_left = self.packets_left.checked_sub(1).ok_or("it lists more packets than it has bytes")?;
            match catch_unwind(AssertUnwindSafe(|| self.format.next_packet())).or(Err(UNREADABLE))? {
                Ok(Some(packet)) if packet.track_id != self.track.id => {}
                Ok(packet) => return Ok(packet.map(|packet| self.untrimmed(packet))),
                // A stream whose size was unknown when it was written just ends.
                Err(Error::IoError(error)) if error.kind() == UnexpectedEof => return Ok(None),
                // Another Ogg stream is chained to the last.
                Err(Error::ResetRequired) => {
                    let track = self.format.default_track(TrackType::Audio).ok_or("the next stream has no audio")?;
                    (self.track, self.has_changed) = (track.clone(), true);
                }
                Err(error) => return Err(error.to_string()),
            }
            // Tags that come with each of many streams would otherwise pile up.
            self.format.metadata().skip_to_latest();
        }
    }

    /// MP3 files are often joined end to end, and the demuxer takes all after the first one's length for its padding.
    fn untrimmed(&self, mut packet: Packet) -> Packet {
        let end = self.track.num_frames.zip(self.track.padding).map(|(frames, padding)| frames + u64::from(padding));
        if self.is_mp3() && end.is_none_or(|end| packet.pts.get() >= end as i64) {
            packet.trim_end = Duration::ZERO;
        }
        packet
    }
}
