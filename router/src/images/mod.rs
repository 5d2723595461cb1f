//! Images in a request, from where the client says that they are to the tiles that the scheduler takes.
//!
//! They are fetched first, if the server may. Validation then reads their headers and lays them out in the prompt. Only
//! a request that has passed it has its pixels decoded.

mod cache;
mod fetch;
mod reader;
mod source;

pub use self::fetch::{FetchLimits, MediaHost};
pub use self::reader::{ImageLimits, ImageReader};
pub(crate) use self::reader::{LaidOut, PlacedImage};
pub(crate) use self::source::markdown_images;
pub use self::source::{ImagePart, ImageSource};
