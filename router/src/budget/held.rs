//! Counts the memory that requests hold, and keeps some of it for small requests and for keys that hold little.

use std::collections::HashMap;

use metrics::{Gauge, counter};
use parking_lot::Mutex;

use crate::error::{Error, Rejection};

/// Tells apart the API keys that share the budget.
pub(crate) type KeyId = [u8; 32];

pub(super) const REFUSALS: &str = "penstock_router_memory_refusals";
/// A request is small while it holds no more than this.
const SMALL_REQUEST: usize = 1 << 20;

pub(super) struct Holdings {
    /// An eighth of the capacity. Any request may fill six of them. Being small earns it one more, and so does a key
    /// that holds less than one.
    eighth: usize,
    state: Mutex<State>,
    gauge: Gauge,
}

#[derive(Default)]
struct State {
    used: usize,
    by_key: HashMap<KeyId, usize>,
}

impl Holdings {
    pub(super) fn new(capacity: usize, gauge: Gauge) -> Self {
        gauge.set(0.0);
        Self { eighth: capacity / 8, state: Mutex::default(), gauge }
    }

    /// Refuses a request that would hold `total` bytes, if it could not have them on an idle server.
    pub(super) fn check_size(&self, total: usize) -> Result<(), Error> {
        let most = 6 * self.eighth;
        if total <= most {
            return Ok(());
        }
        counter!(REFUSALS).increment(1);
        Err(Rejection::TooLarge.because(format!(
            "the request and its reply need more than the {most} bytes of memory that one request may have \
             (--max-router-memory); ask for less at once"
        )))
    }

    /// Takes `bytes` more for a request that will then hold `total`.
    pub(super) fn take(&self, key: KeyId, bytes: usize, total: usize) -> Result<(), Error> {
        self.check_size(total)?;
        let mut state = self.state.lock();
        let of_key = state.by_key.get(&key).unwrap_or(&0) + bytes;
        let eighths = 6 + usize::from(total <= SMALL_REQUEST) + usize::from(of_key <= self.eighth);
        if state.used + bytes > eighths * self.eighth {
            return Err(refusal("other requests have the server's memory (--max-router-memory); ask again later"));
        }
        self.add(&mut state, key, bytes);
        Ok(())
    }

    /// Counts memory that is in use already, whether or not there is room.
    pub(super) fn force(&self, key: KeyId, bytes: usize) {
        self.add(&mut self.state.lock(), key, bytes);
    }

    fn add(&self, state: &mut State, key: KeyId, bytes: usize) {
        state.used += bytes;
        *state.by_key.entry(key).or_default() += bytes;
        self.gauge.set(state.used as f64);
    }

    pub(super) fn give_back(&self, key: KeyId, bytes: usize) {
        let mut state = self.state.lock();
        state.used -= bytes;
        match state.by_key.get_mut(&key) {
            Some(of_key) if *of_key > bytes => *of_key -= bytes,
            _ => _ = state.by_key.remove(&key),
        }
        self.gauge.set(state.used as f64);
    }
}

/// Makes the 429 for a request that the budget has no room for now.
pub(super) fn refusal(reason: &str) -> Error {
    counter!(REFUSALS).increment(1);
    Error::Busy(reason.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_flood_leaves_room_for_small_requests_and_for_other_keys() {
        let (held, flood, other) = (Holdings::new(80 * MIB, Gauge::noop()), [1; 32], [2; 32]);
        let fill = |key, size| std::iter::repeat_with(|| held.take(key, size, size)).take_while(Result::is_ok).count();
        assert_eq!(fill(flood, 5 * MIB), 12);
        assert_eq!(fill(other, 5 * MIB), 2);
        held.give_back(other, 10 * MIB);
        assert_eq!(fill(flood, MIB), 10);
        assert_eq!(fill(other, MIB), 10);
        held.give_back(flood, 70 * MIB);
        held.give_back(other, 10 * MIB);
        assert!(held.state.lock().by_key.is_empty());
    }

    #[test]
    fn only_a_request_that_could_fit_is_told_to_ask_again() {
        let held = Holdings::new(80 * MIB, Gauge::noop());
        assert!(matches!(held.take([1; 32], MIB, 61 * MIB), Err(Error::Rejected { kind: Rejection::TooLarge, .. })));
        assert_eq!(held.take([1; 32], 60 * MIB, 60 * MIB), Ok(()));
        assert!(matches!(held.take([1; 32], 60 * MIB, 60 * MIB), Err(Error::Busy(_))));
    }
}
