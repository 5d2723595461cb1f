//! Why a recording cannot be read.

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
    #[error("has audio that cannot be decoded ({0}); convert it to PCM, FLAC, MP3, Vorbis, Opus or stereo AAC-LC")]
    Unsupported(String),
    #[error("has a sample rate of {0} Hz, and it must be from 1000 to 768000")]
    SampleRate(u32),
    #[error("has a header that is damaged or cut short: {0}")]
    Header(String),
    #[error("is damaged after {seconds:.1} seconds: {cause}")]
    Damaged { seconds: f64, cause: String },
    #[error("is damaged or cut short: it has {seconds:.1} of the {declared:.1} seconds that its header gives")]
    Incomplete { seconds: f64, declared: f64 },
}
