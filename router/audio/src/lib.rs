//! Decodes recordings and makes Whisper's log-mel features, in memory that does not grow with their length.
//!
//! A [`Recording`] is decoded twice. A [`Survey`] finds its length, its loudest value and any damage, and [`Windows`] then
//! gives the model its features, a window at a time.

mod codec;
mod container;
mod decode;
mod edits;
mod error;
mod limit;
mod mel;
mod mp4;
mod opus;
mod recording;
mod resample;
mod source;
mod tags;
mod wav;
mod windows;

pub use self::error::AudioError;
pub use self::mel::{FRAME_SAMPLES, FRAMES_PER_SECOND, SAMPLE_RATE};
pub use self::recording::Recording;
pub use self::windows::{Survey, WindowShape, Windows};
