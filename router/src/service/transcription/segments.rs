//! Cuts a window's output into segments, and finds where the next window starts, as transformers does.

use std::ops::Range;

use penstock_protocol::{Audio, Token};

#[derive(Debug, PartialEq)]
pub(super) struct Cut {
    /// Each segment's tokens, and its frames from the start of the window.
    pub(super) segments: Vec<(Range<usize>, Range<usize>)>,
    /// How many frames later the next window starts.
    pub(super) advance: usize,
}

/// `tokens` lack their end token, and `first` is the first timestamp. The window has so many `frames`, of which the
/// first `heard` are not silence that fills it up.
pub(super) fn cut(tokens: &[Token], first: Token, frames: usize, heard: usize) -> Cut {
    let frame = |index: usize| tokens[index].checked_sub(first).map(|steps| steps as usize * Audio::STRIDE);
    let mut ends = Vec::from_iter((1..tokens.len()).filter(|&next| frame(next - 1).and(frame(next)).is_some()));
    let Some(&last_pair) = ends.last() else {
        let end = (0..tokens.len()).rev().find_map(frame).filter(|&end| end > 0).unwrap_or(heard);
        return Cut { segments: vec![(0..tokens.len(), 0..end)], advance: frames };
    };
    // A lone timestamp at the end says that no speech follows. Otherwise the words after the last whole segment may be
    // cut by the window's end, so they are dropped, and the next window hears them again.
    let is_complete = matches!(*tokens, [.., text, last] if text < first && last >= first);
    ends.extend(is_complete.then_some(tokens.len()));
    let starts = [0].into_iter().chain(ends.iter().copied());
    let segment = |(start, &end)| (start..end, frame(start).unwrap_or(0)..frame(end - 1).unwrap_or(0));
    let mut segments = Vec::from_iter(starts.zip(&ends).map(segment));
    segments.iter_mut().for_each(|(_, frames)| frames.end = frames.end.max(frames.start));
    let resumes = frame(last_pair - 1).filter(|&frame| frame > 0 && !is_complete);
    Cut { segments, advance: resumes.map_or(frames, |frame| frame.min(frames)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tokens from 100 on are timestamps.
    fn check(tokens: &[Token], segments: &[(Range<usize>, Range<usize>)], advance: usize) {
        assert_eq!(cut(tokens, 100, 3000, 700), Cut { segments: segments.to_vec(), advance });
    }

    #[test]
    fn an_unfinished_segment_is_left_to_the_next_window() {
        check(&[100, 1, 150, 160, 2, 200, 210, 3], &[(0..3, 0..100), (3..6, 120..200)], 200);
        check(&[100, 1, 150, 150], &[(0..3, 0..100)], 100);
    }

    #[test]
    fn a_lone_timestamp_at_the_end_skips_the_rest_of_the_window() {
        check(&[110, 1, 150, 160, 2, 200], &[(0..3, 20..100), (3..6, 120..200)], 3000);
        check(&[110, 1, 150], &[(0..3, 0..100)], 3000);
    }

    #[test]
    fn without_timestamps_a_segment_is_all_that_was_heard_and_a_window_always_moves_on() {
        check(&[1, 2], &[(0..2, 0..700)], 3000);
        check(&[], &[(0..0, 0..700)], 3000);
        check(&[1, 100, 100], &[(0..2, 0..0)], 3000);
    }
}
