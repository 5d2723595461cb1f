//! Tells a file's format from its first bytes. Clients often send a wrong media type, so that is never asked.

use image::ImageFormat;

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

/// Whether a JPEG file lacks the marker that ends its picture. The decoder would fill the rest with grey.
pub(crate) fn is_cut_jpeg(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    // The segments before the first scan are skipped, since a thumbnail in one has an end of its own.
    let mut rest = &bytes[2..];
    while let [0xff, marker @ (0xc0..=0xfe), high, low, ..] = *rest
        && marker != START_OF_SCAN
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.windows(2).rev().any(|pair| pair == b"\xff\xd9")
}
