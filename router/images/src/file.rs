//! An image file whose header has been checked, and its decoding to upright RGB.

use std::io::Cursor;
use std::sync::Arc;

use image::metadata::Orientation;
use image::{ColorType, DynamicImage, ImageDecoder, ImageFormat, ImageReader, Limits};

use crate::format::{is_cut_jpeg, is_single_scan_jpeg, recognize};
use crate::pixels::{Pixels, Size};

/// The most that JPEG allows. Resizing takes memory for each row and column, however thin an image is.
const LONGEST_SIDE: u32 = 65_535;
/// What a decoder may take beside its pixels, such as for a colour profile that is compressed.
const METADATA_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, Debug)]
pub struct FileLimits {
    pub bytes: usize,
    pub pixels: usize,
}

/// Its text goes on from the name of the field that holds the image.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ImageError {
    #[error("is an empty file")]
    Empty,
    #[error("must be at most {most} bytes (--max-image-bytes)")]
    TooManyBytes { most: usize },
    #[error("must have at most {most} pixels (--max-image-pixels). Given: {size}")]
    TooManyPixels { size: Size, most: usize },
    #[error("must be at most {LONGEST_SIDE} pixels wide and high. Given: {0}")]
    TooLong(Size),
    #[error("is {0}, which is not read; send it as PNG, JPEG, WebP or GIF")]
    OtherFormat(&'static str),
    #[error("is not a PNG, JPEG, WebP or GIF image")]
    Unknown,
    #[error("cannot be decoded as {format}: {cause}")]
    Damaged { format: &'static str, cause: String },
}

pub struct ImageFile {
    bytes: Arc<Vec<u8>>,
    format: ImageFormat,
    orientation: Orientation,
    size: Size,
    /// About the most memory that decoding takes.
    pub(crate) decoding_bytes: usize,
}

impl ImageFile {
    /// Reads the header, and no pixel.
    pub fn open(bytes: Arc<Vec<u8>>, limits: FileLimits) -> Result<Self, ImageError> {
        match bytes.len() {
            0 => return Err(ImageError::Empty),
            length if length > limits.bytes => return Err(ImageError::TooManyBytes { most: limits.bytes }),
            _ => {}
        }
        let format = recognize(&bytes).map_err(|name| name.map_or(ImageError::Unknown, ImageError::OtherFormat))?;
        let mut decoder = decoder(&bytes, format, 0)?;
        let (width, height) = decoder.dimensions();
        let saved = Size::new(width as usize, height as usize);
        if saved.pixels() > limits.pixels {
            return Err(ImageError::TooManyPixels { size: saved, most: limits.pixels });
        } else if width.max(height) > LONGEST_SIDE {
            return Err(ImageError::TooLong(saved));
        } else if saved.pixels() == 0 {
            return Err(damaged(format, "it has no pixels"));
        } else if format == ImageFormat::Jpeg && is_cut_jpeg(&bytes) {
            return Err(damaged(format, "the file is cut short"));
        }
        // Viewers show an image whose EXIF data is damaged, too.
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let size = if flip_and_transposition(orientation).1 { saved.transposed() } else { saved };
        let goes_straight_to_rgb = decoder.color_type() == ColorType::Rgb8
            && (format == ImageFormat::Png || format == ImageFormat::Jpeg && is_single_scan_jpeg(&bytes));
        // Two more copies cover a conversion, a canvas, or a JPEG's coefficients. A decoder may also copy the file.
        let copies = if goes_straight_to_rgb { 0 } else { 2 * size.rgb_bytes() };
        let decoding_bytes = bytes.len() + decoder.total_bytes() as usize + copies;
        drop(decoder);
        Ok(Self { bytes, format, orientation, size, decoding_bytes })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Its size once it is turned upright.
    pub fn size(&self) -> Size {
        self.size
    }

    /// An animation gives its first frame.
    pub(crate) fn decode(&self) -> Result<Pixels, ImageError> {
        let decoder = decoder(&self.bytes, self.format, self.decoding_bytes)?;
        let saved = DynamicImage::from_decoder(decoder).map_err(|error| damaged(self.format, error))?;
        let (mut image, (flip, is_transposed)) =
            (DynamicImage::from(on_white(saved)), flip_and_transposition(self.orientation));
        image.apply_orientation(flip);
        Ok(Pixels { size: self.size, rgb: image.into_bytes(), is_transposed })
    }
}

/// Parts an orientation into a flip, which takes no memory, and whether rows and columns then change places.
fn flip_and_transposition(orientation: Orientation) -> (Orientation, bool) {
    match orientation {
        Orientation::Rotate90FlipH => (Orientation::NoTransforms, true),
        Orientation::Rotate90 => (Orientation::FlipVertical, true),
        Orientation::Rotate270FlipH => (Orientation::Rotate180, true),
        Orientation::Rotate270 => (Orientation::FlipHorizontal, true),
        flip => (flip, false),
    }
}

fn decoder(bytes: &[u8], format: ImageFormat, pixel_bytes: usize) -> Result<impl ImageDecoder, ImageError> {
    let (mut reader, mut limits) = (ImageReader::with_format(Cursor::new(bytes), format), Limits::no_limits());
    limits.max_alloc = Some(METADATA_BYTES + (2 * bytes.len() + pixel_bytes) as u64);
    reader.limits(limits);
    reader.into_decoder().map_err(|error| damaged(format, error))
}

fn damaged(format: ImageFormat, cause: impl ToString) -> ImageError {
    let format = match format {
        ImageFormat::Png => "PNG",
        ImageFormat::Jpeg => "JPEG",
        ImageFormat::WebP => "WebP",
        _ => "GIF",
    };
    ImageError::Damaged { format, cause: cause.to_string() }
}

/// Puts what is transparent on white, as transformers does. Black text on a clear ground would otherwise vanish.
fn on_white(image: DynamicImage) -> image::RgbImage {
    if !image.color().has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    let mut opaque = image::RgbImage::new(image.width(), image.height());
    for (to, &image::Rgba([red, green, blue, alpha])) in opaque.pixels_mut().zip(image.pixels()) {
        let blend = |value: u8| 255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8;
        to.0 = [red, green, blue].map(blend);
    }
    opaque
}
