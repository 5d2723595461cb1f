//! What every step of a trial is given: its settings, its deadlines and its record.

use std::time::Duration;

use tokio::time::Instant;

use super::log::TrialLog;
use crate::harness::Host;

/// The layers of Qwen3-30B-A3B that are kept. All 48 would take 61 GB of the disk and of the card, and run no other
/// kernel.
pub const MIXTURE_LAYERS: usize = 12;

pub struct Trial {
    pub host: Host,
    pub only: String,
    pub tiny: bool,
    pub clock: Clock,
    pub record: TrialLog,
}

pub struct Clock {
    pub start: Instant,
    pub limit: Duration,
}

impl Trial {
    pub fn wants(&self, step: &str) -> bool {
        step.contains(&self.only)
    }
}

impl Clock {
    /// What is left of ten minutes is for killing what hangs, and for removing the checkpoints.
    pub const DEFAULT_SECONDS: u32 = 560;

    /// The deadline of a step that starts now, and may take so many `seconds` of the usual limit.
    pub fn within(&self, seconds: u32) -> Instant {
        (Instant::now() + self.limit * seconds / Self::DEFAULT_SECONDS).min(self.start + self.limit)
    }

    /// The deadline of the first of so many `steps`, which share the rest of the time.
    pub fn share(&self, steps: usize) -> Instant {
        Instant::now() + self.limit.saturating_sub(self.start.elapsed()) / steps as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_deadline_passes_the_whole_limit() {
        let limit = Duration::from_secs(56);
        let clock = Clock { start: Instant::now(), limit };
        assert_eq!(clock.within(100_000), clock.start + limit);
        assert!(clock.within(100) <= Instant::now() + Duration::from_secs(10));
        assert!(clock.share(4) <= Instant::now() + limit / 4);
    }
}
