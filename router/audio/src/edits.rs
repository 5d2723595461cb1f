//! The parts of a track that its container plays.

use std::ops::Range;

use crate::error::AudioError;

/// A decoder has settled after so many seconds.
const PRE_ROLL: f64 = 1.0;

/// Spans of seconds, in order and apart.
pub(crate) struct Edits(Vec<Range<f64>>);

impl Edits {
    pub(crate) fn new(mut spans: Vec<Range<f64>>) -> Result<Self, AudioError> {
        if !spans.is_sorted_by(|earlier, later| earlier.start < later.start) {
            return Err(AudioError::Unsupported("an edit list that repeats or reorders".into()));
        }
        // Ends are rounded to the movie's ticks, so a span may reach into the next.
        (1..spans.len()).for_each(|next| spans[next - 1].end = spans[next - 1].end.min(spans[next].start));
        Ok(Self(spans))
    }

    pub(crate) fn starting_at(start: f64) -> Self {
        Self(Vec::from([start..f64::INFINITY; 1]))
    }

    pub(crate) fn trims_start(&self) -> bool {
        self.0[0].start > 0.0
    }

    fn after(&self, time: f64) -> &[Range<f64>] {
        &self.0[self.0.partition_point(|span| span.end <= time)..]
    }

    /// Whether a packet with these seconds has to be decoded.
    pub(crate) fn needs(&self, packet: &Range<f64>) -> bool {
        self.after(packet.start).first().is_some_and(|span| span.start < packet.end + PRE_ROLL)
    }

    /// Which of `count` samples from `time` on are played.
    pub(crate) fn played(&self, time: f64, count: usize, rate: u32) -> impl Iterator<Item = Range<usize>> {
        let index = move |edge: f64| (((edge - time) * f64::from(rate)).round() as usize).min(count);
        self.after(time)
            .iter()
            .map(move |span| index(span.start)..index(span.end))
            .take_while(move |it| it.start < count)
    }
}
