//! The limit on a recording's length. A day of silence fits in a megabyte, so its size is no guide.

use crate::container::Container;
use crate::error::AudioError;
use crate::recording::Recording;

/// An encoder's delay and padding may or may not count in a length.
pub(crate) const LENGTH_TOLERANCE: f64 = 0.5;
/// So many packets are counted in about the time that a window takes to decode.
const PACKETS_AT_ONCE: usize = 16_384;

/// The most seconds that a recording may have, if there is a limit.
#[derive(Clone, Copy)]
pub(crate) struct LengthLimit(pub(crate) Option<f64>);

impl LengthLimit {
    pub(crate) fn check(self, seconds: f64) -> Result<(), AudioError> {
        self.0.filter(|most| seconds > most + LENGTH_TOLERANCE).map_or(Ok(()), |most| Err(AudioError::TooLong(most)))
    }
}

/// Adds up the lengths of a recording's packets without decoding them, since many headers give none.
pub(crate) struct LengthCheck {
    container: Container,
    limit: LengthLimit,
    seconds: f64,
    last_start: Option<f64>,
}

impl LengthCheck {
    /// It is `None` without a limit.
    pub(crate) fn new(recording: &Recording, limit: LengthLimit) -> Result<Option<Self>, AudioError> {
        let container = limit.0.map(|_| Container::open(recording)).transpose()?;
        let declared = container.as_ref().and_then(Container::declared_seconds).filter(|&seconds| seconds > 0.0);
        // A header that passes is not enough, since that of a chained or fragmented file gives only the first part.
        declared.map_or(Ok(()), |seconds| limit.check(seconds))?;
        Ok(container.map(|container| Self { container, limit, seconds: 0.0, last_start: None }))
    }

    /// Counts some more packets, and returns whether any are left. Damage is for the decoder to report.
    pub(crate) fn advance(&mut self) -> Result<bool, AudioError> {
        for _ in 0..PACKETS_AT_ONCE {
            let Ok(Some(packet)) = self.container.next_packet() else { return Ok(false) };
            let span = self.container.span(&packet);
            let step = self.last_start.replace(span.start).map_or(0.0, |last| (span.start - last).max(0.0));
            self.seconds += if span.is_empty() { step } else { span.end - span.start };
            self.limit.check(self.seconds)?;
        }
        Ok(true)
    }
}
