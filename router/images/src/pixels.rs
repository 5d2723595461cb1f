//! RGB pixels, cropped and resized as torchvision does it for 8-bit images.

use std::borrow::Cow;
use std::fmt;

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions, Resizer};
use penstock_protocol::Image;

/// A first pass that is wide may make this many pixels, even if the image has fewer both before and after.
const SPARE_PIXELS: usize = 1 << 24;
/// A transposed image is turned upright so many rows at a time.
const STRIP_ROWS: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    pub const fn new(width: usize, height: usize) -> Self {
        Self { width, height }
    }

    pub(crate) const fn square(side: usize) -> Self {
        Self::new(side, side)
    }

    pub(crate) fn pixels(self) -> usize {
        self.width * self.height
    }

    pub(crate) fn rgb_bytes(self) -> usize {
        3 * self.pixels()
    }

    pub(crate) fn transposed(self) -> Self {
        Self::new(self.height, self.width)
    }

    /// Applies a `rule` that is written for an image that is at least as wide as it is high.
    pub(crate) fn as_landscape(self, rule: impl Fn(Self) -> Self) -> Self {
        if self.width >= self.height { rule(self) } else { rule(self.transposed()).transposed() }
    }

    /// The size between the two passes of a resize to `to`. Torchvision resizes the rows first and rounds them to
    /// bytes, so the order shows in the last bit. Only a sliver, whose rows would grow hugely, has the other order.
    pub(crate) fn halfway_to(self, to: Self) -> Self {
        let wide = Self::new(to.width, self.height);
        let is_modest = wide.pixels() <= self.pixels().max(to.pixels()).max(SPARE_PIXELS);
        if is_modest { wide } else { Self::new(self.width, to.height) }
    }

    /// About the most memory that a resize to `to` takes, beside the image and the result.
    pub(crate) fn resizing_bytes(self, to: Self) -> usize {
        let halfway = self.halfway_to(to);
        // A transposed image goes through a strip, and a sliver is turned whole.
        let turned = if halfway.height == self.height { self.height.min(STRIP_ROWS) } else { self.height };
        halfway.rgb_bytes() + Self::new(self.width + halfway.width, turned).rgb_bytes()
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} x {}", self.width, self.height)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Crop {
    pub(crate) left: usize,
    pub(crate) top: usize,
    pub(crate) size: Size,
}

#[derive(Clone)]
pub(crate) struct Pixels {
    pub(crate) size: Size,
    pub(crate) rgb: Vec<u8>,
    /// Whether `rgb` has it column by column, as a phone saves a portrait. Turning it whole would double its memory.
    pub(crate) is_transposed: bool,
}

impl Pixels {
    fn upright(size: Size, rgb: Vec<u8>) -> Self {
        Self { size, rgb, is_transposed: false }
    }

    pub(crate) fn cropped(&self, crop: Crop) -> Cow<'_, Self> {
        if crop.size == self.size { Cow::Borrowed(self) } else { Cow::Owned(self.upright_copy(crop)) }
    }

    fn upright_copy(&self, Crop { left, top, size }: Crop) -> Self {
        let (pixels, mut copy) = (self.rgb.as_chunks::<3>().0, vec![[0; 3]; size.pixels()]);
        if self.is_transposed {
            for (x, column) in pixels.chunks_exact(self.size.height).skip(left).take(size.width).enumerate() {
                copy[x..].iter_mut().step_by(size.width).zip(&column[top..]).for_each(|(to, from)| *to = *from);
            }
        } else {
            for (to, row) in copy.chunks_exact_mut(size.width).zip(pixels.chunks_exact(self.size.width).skip(top)) {
                to.copy_from_slice(&row[left..left + size.width]);
            }
        }
        Self::upright(size, copy.into_flattened())
    }

    /// An upright copy whose rows are resized to this `width`.
    fn upright_at(&self, width: usize, filter: FilterType) -> Self {
        let size = Size::new(width, self.size.height);
        let mut rgb = Vec::with_capacity(size.rgb_bytes());
        for top in (0..size.height).step_by(STRIP_ROWS) {
            let rows = STRIP_ROWS.min(size.height - top);
            let strip = self.upright_copy(Crop { left: 0, top, size: Size::new(self.size.width, rows) });
            rgb.extend(strip.pass(Size::new(width, rows), filter).rgb);
        }
        Self::upright(size, rgb)
    }

    /// The result is upright.
    pub(crate) fn resized(mut image: Cow<Self>, to: Size, filter: FilterType) -> Self {
        let halfway = image.size.halfway_to(to);
        if image.is_transposed {
            image = Cow::Owned(image.upright_at(halfway.width, filter));
        }
        for size in [halfway, to] {
            if image.size != size {
                image = Cow::Owned(image.pass(size, filter));
            }
        }
        image.into_owned()
    }

    fn pass(&self, size: Size, filter: FilterType) -> Self {
        const FITS: &str = "a buffer has three bytes for each pixel";
        let mut rgb = vec![0; size.rgb_bytes()];
        let from = TypedImageRef::<U8x3>::from_buffer(self.size.width as u32, self.size.height as u32, &self.rgb);
        let mut to = TypedImage::<U8x3>::from_buffer(size.width as u32, size.height as u32, &mut rgb).expect(FITS);
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        Resizer::new().resize_typed(&from.expect(FITS), &mut to, &options).expect("the whole image is resized");
        Self::upright(size, rgb)
    }

    pub(crate) fn into_image(self) -> Image {
        let Self { size: Size { width, height }, rgb, .. } = self;
        let mut hasher = blake3::Hasher::new();
        hasher.update(&(width as u64).to_le_bytes()).update(&(height as u64).to_le_bytes()).update(&rgb);
        Image { hash: hasher.finalize().into(), width, height, rgb }
    }
}
