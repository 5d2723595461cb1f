//! An image as a vision tower reads it.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// One tile or crop, already resized. The shard rescales and normalizes it, and cuts it into patches.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// A hash of the size and the pixels, which a client cannot make collide. The caches are keyed by it.
    pub hash: [u8; 32],
    pub width: usize,
    pub height: usize,
    /// Three bytes for each pixel, row by row from the top left.
    #[serde(serialize_with = "write_bytes", deserialize_with = "read_bytes")]
    pub rgb: Vec<u8>,
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Image({}x{})", self.width, self.height)
    }
}

// Serde would otherwise copy the pixels one byte at a time.
fn write_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_bytes(bytes)
}

fn read_bytes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    <&[u8]>::deserialize(deserializer).map(<[u8]>::to_vec)
}
