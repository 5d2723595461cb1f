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

/// Takes an image some way through the vision tower. After its last part, the image's rows enter the encoder cache.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Encode {
    pub key: ImageKey,
    /// It comes with the first part, and takes the place of an unfinished image in its [lane](TowerSize::lane).
    pub image: Option<Arc<Image>>,
    /// A part is one [slice](TowerSize::slices) in one pass, and they are counted slice by slice within each pass. The
    /// first pass embeds the patches, and each later one is a layer.
    pub parts: Range<usize>,
}

/// What a vision tower's buffers are allocated for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TowerSize {
    /// The patches of the largest image.
    pub most_patches: usize,
    /// An image of up to this many has a lane of its own, so that it need not wait for a large one.
    pub small_patches: usize,
    /// The patches that go through a layer together. They are whole squares.
    pub slice_patches: usize,
}

impl TowerSize {
    /// The most patches in each lane. A lane holds one image at a time.
    pub fn lanes(self) -> [usize; 2] {
        [self.small_patches, self.most_patches]
    }

    pub fn lane(self, patches: usize) -> usize {
        usize::from(patches > self.small_patches)
    }

    pub fn slices(self, patches: usize) -> usize {
        patches.div_ceil(self.slice_patches)
    }

    /// The pass that an image's `part` is in, and its slice.
    pub fn locate(self, patches: usize, part: usize) -> (usize, usize) {
        (part / self.slices(patches), part % self.slices(patches))
    }

    /// Which of an image's `patches` are in the slice with this `index`.
    pub fn slice(self, patches: usize, index: usize) -> Range<usize> {
        index * self.slice_patches..patches.min((index + 1) * self.slice_patches)
    }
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
    pub size: TowerSize,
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
    pub size: TowerSize,
    pub layers: usize,
    /// A bit for each layer that attends only within windows, which costs next to nothing.
    pub windowed: u128,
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
        self.size.most_patches / self.grid.merge.pow(2)
    }

    /// How many [parts](Encode::parts) an image of so many `patches` has.
    pub fn parts(&self, patches: usize) -> usize {
        (1 + self.layers) * self.size.slices(patches)
    }

    /// How much of a step's token budget that `part` of it takes.
    pub fn cost(&self, patches: usize, part: usize) -> f64 {
        let (pass, slice) = self.size.locate(patches, part);
        let is_windowed = |layer: usize| self.windowed.checked_shr(layer as u32).is_some_and(|bits| bits & 1 == 1);
        let keys = if pass.checked_sub(1).is_none_or(is_windowed) { 0 } else { patches };
        self.size.slice(patches, slice).len() as f64 * (self.patch_cost + keys as f64 * self.key_cost)
    }

    /// Lowers the limits to images of `most_patches`, and to slices that suit a budget of `prefill_tokens`.
    pub fn lowered(self, most_patches: usize, prefill_tokens: usize) -> Self {
        let most_patches = self.size.most_patches.min(most_patches);
        // Each slice has buffers of its own, so there must not be very many.
        let slice = self.size.slice_patches.min((2 * prefill_tokens).max(most_patches / 64)).min(most_patches);
        let size = TowerSize {
            most_patches,
            small_patches: self.size.small_patches.min(most_patches / 4),
            slice_patches: slice.max(1).next_multiple_of(self.grid.merge.pow(2)),
        };
        Self { size, ..self }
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
