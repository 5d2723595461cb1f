//! Why a recording cannot be read.

use symphonia::core::errors::Error;

/// What a decoder's panic is reported as.
pub(crate) const UNREADABLE: &str = "the decoder cannot follow it";

/// Each message goes on from the recording's name.
#[derive(Debug, thiserror::Error)]
pub enum AudioError {
    #[error("is empty")]
    Empty,
    #[error("is not audio in a known format; send WAV, FLAC, MP3, M4A, Ogg or WebM")]
    UnknownFormat,
    #[error("has no audio track")]
    NoTrack,
    #[error("has no samples of audio")]
    NoSamples,
    #[error("has audio that cannot be decoded ({0}); convert it to PCM, FLAC, MP3, Vorbis, Opus or stereo AAC")]
    Unsupported(String),
    #[error("has a sample rate of {0} Hz, and it must be from 1000 to 768000")]
    SampleRate(u32),
    #[error("has a header that is damaged or cut short: {0}")]
    Header(String),
    #[error("is damaged after {seconds:.1} seconds: {cause}")]
    Damaged { seconds: f64, cause: String },
    #[error("is damaged or cut short: it has {seconds:.1} of the {declared:.1} seconds that its header gives")]
    Incomplete { seconds: f64, declared: f64 },
    #[error("must be at most {0} seconds long")]
    TooLong(f64),
}

/// Why a file or its codec could not be opened.
impl From<Error> for AudioError {
    fn from(error: Error) -> Self {
        match error {
            Error::Unsupported(cause) if cause.contains("probe") => Self::UnknownFormat,
            // An MP4 file has its index at its end, so one that is cut short lacks that atom.
            Error::Unsupported(cause) if cause.contains("missing") => Self::Header(cause.into()),
            Error::Unsupported(cause) => Self::Unsupported(cause.into()),
            error => Self::Header(error.to_string()),
        }
    }
}
