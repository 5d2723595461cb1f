//! Images: what a vision tower reads, and where its output goes.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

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

/// It names an image's rows in a shard's encoder cache.
pub type ImageKey = [u8; 32];

/// An image in a sequence. Its pixels come only with an [`Encode`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlacedImage {
    pub key: ImageKey,
    pub width: usize,
    pub height: usize,
    /// The positions that take its rows, in order.
    pub rows: Vec<Range<usize>>,
}

impl PlacedImage {
    /// The positions from its first row to its last.
    pub fn span(&self) -> Range<usize> {
        self.rows[0].start..self.rows[self.rows.len() - 1].end
    }

    /// Those of a sequence's `images` that reach into these `positions`, by their indices.
    pub fn within(images: &[Self], positions: Range<usize>) -> Range<usize> {
        let first = images.partition_point(|image| image.span().end <= positions.start);
        first..first + images[first..].partition_point(|image| image.span().start < positions.end)
    }
}

/// Takes an image through some layers of the vision tower. The tower holds one image at a time, and after the last
/// layer that image's rows enter the encoder cache.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Encode {
    pub key: ImageKey,
    /// It comes with the first layer, and takes the place of an image that the tower has not finished.
    pub image: Option<Arc<Image>>,
    pub layers: Range<usize>,
}

/// The byte of a channel becomes `(byte · rescale - mean) / std`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Normalization {
    pub rescale: f32,
    pub mean: [f32; 3],
    pub std: [f32; 3],
}

/// What a shard needs to know to load a vision tower.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct VisionSetup {
    pub normalization: Normalization,
    /// The most patches of one image, which the tower's buffers are allocated for.
    pub most_patches: usize,
}

/// Which images a vision tower takes, and how many rows it gives for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PatchGrid {
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// A square of patches with this side gives one row.
    pub merge: usize,
    pub sides: Sides,
}

/// How many patches the sides of an image may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sides {
    Any,
    Equal,
    Exactly(usize),
    AtMost(usize),
}

impl PatchGrid {
    /// The patches down and across an image. Pixels past the last whole patch are left out, as by a convolution.
    pub fn patches(self, width: usize, height: usize) -> [usize; 2] {
        [height / self.patch, width / self.patch]
    }

    /// The tower's output rows for an image, unless it cannot take one of that size.
    pub fn rows(self, width: usize, height: usize) -> Option<usize> {
        let sides @ [down, across] = self.patches(width, height);
        let fits = match self.sides {
            Sides::Any => true,
            Sides::Equal => down == across,
            Sides::Exactly(side) => sides == [side; 2],
            Sides::AtMost(side) => down.max(across) <= side,
        };
        let is_whole = sides.iter().all(|side| *side > 0 && side.is_multiple_of(self.merge));
        (fits && is_whole).then(|| down * across / self.merge.pow(2))
    }
}

/// What the router needs to know of a vision tower.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ImageLimits {
    pub grid: PatchGrid,
    pub most_patches: usize,
    pub layers: usize,
    /// One patch in one layer costs as much as this many prompt tokens in the whole decoder, besides its attention.
    pub patch_cost: f64,
    /// What each patch that it attends to adds to that.
    pub key_cost: f64,
    /// Whether an image's rows attend to each other both ways in the decoder. They must then be in one step.
    pub is_bidirectional: bool,
    /// The rows that the encoder cache keeps of images that no request is waiting to read.
    pub cached_rows: usize,
}

impl ImageLimits {
    /// The rows of the largest image.
    pub fn most_rows(&self) -> usize {
        self.most_patches / self.grid.merge.pow(2)
    }

    /// How much of a step's token budget one layer takes for an image of so many `rows`.
    pub fn layer_cost(&self, rows: usize) -> f64 {
        let patches = (rows * self.grid.merge.pow(2)) as f64;
        patches * (self.patch_cost + patches * self.key_cost)
    }

    /// Says what is wrong with a tile of this size, unless the tower gives so many `rows` for it.
    pub fn check(&self, width: usize, height: usize, rows: usize) -> Result<(), String> {
        if self.grid.rows(width, height) != Some(rows) {
            return Err(format!(
                "becomes {rows} tokens at {width}x{height} pixels, which does not fit the model's vision tower; check \
                 that its processor's settings belong to its config.json"
            ));
        }
        if rows > self.most_rows() {
            return Err(format!(
                "becomes {rows} tokens at {width}x{height} pixels, and the server has memory to encode {}; send a \
                 smaller image, or have the server shrink images by `max_pixels` in --mm-processor-kwargs",
                self.most_rows()
            ));
        }
        Ok(())
    }
}
