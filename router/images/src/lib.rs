//! Decodes images and resizes them as a model's processor does.
//!
//! An image's header is enough to lay it out, so a prompt is counted and checked before any pixel is decoded.

mod file;
mod format;
mod layout;
mod pixels;
mod processor;

pub use self::file::{FileLimits, ImageError, ImageFile};
pub use self::layout::Layout;
pub use self::pixels::Size;
pub use self::processor::{ImageTokens, Processor, SavedProcessor};
