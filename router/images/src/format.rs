//! Tells a file's format from its first bytes. Clients often send a wrong media type, so that is never asked.

use image::ImageFormat;

const START_OF_SCAN: u8 = 0xda;

/// Returns the format if it is one that is read, and otherwise its name, if it has a known one.
pub(crate) fn recognize(bytes: &[u8]) -> Result<ImageFormat, Option<&'static str>> {
    use ImageFormat::{Avif, Bmp, Gif, Ico, Jpeg, Png, Tiff, WebP};
    match image::guess_format(bytes) {
        Ok(format @ (Png | Jpeg | WebP | Gif)) => Ok(format),
        Ok(Avif) => Err(Some("AVIF")),
        Ok(Bmp) => Err(Some("BMP")),
        Ok(Ico) => Err(Some("ICO")),
        Ok(Tiff) => Err(Some("TIFF or camera raw")),
        _ => Err(other_name(bytes)),
    }
}

fn other_name(bytes: &[u8]) -> Option<&'static str> {
    let head = &bytes[..bytes.len().min(1024)];
    let has = |text: &[u8]| head.windows(text.len()).any(|window| window.eq_ignore_ascii_case(text));
    Some(match (head.get(4..8).unwrap_or_default(), head.get(8..12).unwrap_or_default()) {
        (b"ftyp", b"avif" | b"avis") => "AVIF",
        (b"ftyp", b"heic" | b"heix" | b"heim" | b"heis" | b"hevc" | b"hevx" | b"mif1" | b"msf1") => "HEIC",
        (b"ftyp", _) => "video",
        (b"JXL ", _) => "JPEG XL",
        (b"jP  ", _) => "JPEG 2000",
        _ if head.starts_with(b"\xff\x0a") => "JPEG XL",
        _ if head.starts_with(b"%PDF") => "PDF",
        _ if has(b"<html") || has(b"<!doctype html") => "HTML",
        _ if has(b"<svg") => "SVG",
        _ => return None,
    })
}

/// What is left of a JPEG file at each of its segments, up to the first scan.
fn jpeg_segments(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(Some(&bytes[2..]), |&rest| match *rest {
        [0xff, marker @ (0xc0..=0xfe), high, low, ..] if marker != START_OF_SCAN => {
            Some(rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default())
        }
        _ => None,
    })
}

/// Whether a JPEG file lacks the marker that ends its picture. The decoder would fill the rest with grey.
pub(crate) fn is_cut_jpeg(bytes: &[u8]) -> bool {
    // The segments before the first scan are skipped, since a thumbnail in one has an end of its own.
    !jpeg_segments(bytes).last().unwrap_or_default().windows(2).rev().any(|pair| pair == b"\xff\xd9")
}

/// Whether a JPEG file has all of its picture in one scan, as a camera's has. The decoder keeps the coefficients of any
/// other until the last scan.
pub(crate) fn is_single_scan_jpeg(bytes: &[u8]) -> bool {
    let mut sequential_components = None;
    jpeg_segments(bytes).any(|rest| match *rest {
        [0xff, 0xc0 | 0xc1, _, _, _, _, _, _, _, components, ..] => {
            sequential_components = Some(components);
            false
        }
        [0xff, START_OF_SCAN, _, _, components, ..] => sequential_components == Some(components),
        _ => false,
    })
}
