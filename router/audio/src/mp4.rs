//! What the demuxer does not tell of an MP4 or QuickTime file: its edit lists, and the codecs that it does not know.

use std::ops::Range;

use crate::error::AudioError;
use crate::recording::Recording;

/// Real files have a handful of boxes side by side.
const MOST_BOXES: usize = 256;
/// Real edit lists have one entry for each cut.
const MOST_EDITS: usize = 65_536;
/// No encoder's delay is so many seconds.
pub(crate) const MOST_DELAY: f64 = 1.0;

/// The name and the contents of each box in `parent`.
fn boxes(parent: &Recording) -> impl Iterator<Item = ([u8; 4], Recording)> + use<> {
    let mut rest = parent.clone();
    let next = move || {
        let (header, size) = match u32::from_be_bytes(rest.array(0)?) {
            0 => (8, rest.len()),
            1 => (16, u64::from_be_bytes(rest.array(8)?)),
            size => (8, size.into()),
        };
        let found = (rest.array(4)?, rest.slice(header..size));
        rest = rest.after(size.max(header));
        Some(found)
    };
    std::iter::from_fn(next).take(MOST_BOXES)
}

fn find(parent: &Recording, path: &[&[u8; 4]]) -> Option<Recording> {
    path.iter().try_fold(parent.clone(), |parent, &wanted| Some(boxes(&parent).find(|(name, _)| name == wanted)?.1))
}

fn tracks(movie: &Recording) -> impl Iterator<Item = Recording> + use<> {
    boxes(movie).filter(|(name, _)| name == b"trak").map(|(_, track)| track)
}

/// The number that follows the two dates of a header: a track's id, or the ticks in a second.
fn after_dates(parent: &Recording, path: &[&[u8; 4]]) -> Option<u32> {
    let header = find(parent, path)?;
    Some(u32::from_be_bytes(header.array(if header.array(0)? == [1] { 20 } else { 12 })?))
}

/// The seconds of a track that its edit list plays. It leaves out the encoder's delay, and all that was cut from a video
/// without encoding it again. As in ffmpeg, pauses are dropped.
pub(crate) fn edits(file: &Recording, id: u32) -> Option<Result<Vec<Range<f64>>, AudioError>> {
    let movie = find(file, &[b"moov"])?;
    let track = tracks(&movie).find(|track| after_dates(track, &[b"tkhd"]) == Some(id))?;
    let (movie_scale, scale) = (after_dates(&movie, &[b"mvhd"])?, after_dates(&track, &[b"mdia", b"mdhd"])?);
    let list = find(&track, &[b"edts", b"elst"])?;
    let (is_wide, count) = (list.array(0)? == [1], u32::from_be_bytes(list.array(4)?));
    if count as usize > MOST_EDITS {
        return Some(Err(AudioError::Unsupported(format!("an edit list of over {MOST_EDITS} entries"))));
    }
    let entry = |index: u64| match is_wide {
        true => {
            Some((u64::from_be_bytes(list.array(8 + 20 * index)?), i64::from_be_bytes(list.array(16 + 20 * index)?)))
        }
        false => {
            let (length, start) = (list.array(8 + 12 * index)?, list.array(12 + 12 * index)?);
            Some((u32::from_be_bytes(length).into(), i32::from_be_bytes(start).into()))
        }
    };
    let entries = (0..count.into()).map_while(entry).filter(|&(_, start)| start >= 0);
    let spans = entries.map(|(length, start)| {
        let start = start as f64 / f64::from(scale);
        start..if length == 0 { f64::INFINITY } else { start + length as f64 / f64::from(movie_scale) }
    });
    let spans = match find(&movie, &[b"mvex"]) {
        // The list was written before the fragments, and may count from an earlier part of a stream.
        Some(_) => Vec::from_iter(spans.take(1).filter(|it| it.start < MOST_DELAY).map(|it| it.start..f64::INFINITY)),
        None => Vec::from_iter(spans),
    };
    (!spans.is_empty()).then_some(Ok(spans))
}

/// The four letters that name the codec of the first audio track.
pub(crate) fn audio_codec(file: &Recording) -> Option<[u8; 4]> {
    let is_audio = |track: &Recording| find(track, &[b"mdia", b"hdlr"]).and_then(|it| it.array(8)) == Some(*b"soun");
    let track = tracks(&find(file, &[b"moov"])?).find(is_audio)?;
    find(&track, &[b"mdia", b"minf", b"stbl", b"stsd"])?.array(12)
}
