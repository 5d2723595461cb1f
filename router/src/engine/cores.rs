//! How the engines of several models divide the processor.
//!
//! A model that steps alone has all its threads, since an idle shard's threads sleep. Models that step at once each use
//! a part of theirs. Otherwise threads would lose their cores in the middle of an operation, and keep the others waiting.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Its clones count together.
#[derive(Clone)]
pub struct Cores {
    total: usize,
    /// The threads of all the engines that are stepping.
    wanted: Arc<AtomicUsize>,
}

/// One engine's claim on the cores.
pub(super) struct CoreClaim {
    cores: Cores,
    threads: usize,
    is_stepping: bool,
    /// The part of their threads that its shards were last told to use.
    part: f32,
}

impl Cores {
    pub fn new(total: usize) -> Self {
        Self { total, wanted: Arc::default() }
    }
}

impl CoreClaim {
    pub(super) fn new(cores: Cores, threads: usize) -> Self {
        Self { cores, threads, is_stepping: false, part: 1.0 }
    }

    /// Returns the part of their threads that the shards should use for the next step, if they must be told.
    pub(super) fn begin_step(&mut self) -> Option<f32> {
        if !std::mem::replace(&mut self.is_stepping, true) {
            self.cores.wanted.fetch_add(self.threads, Ordering::Relaxed);
        }
        let wanted = self.cores.wanted.load(Ordering::Relaxed);
        let part = (self.cores.total.max(self.threads) as f32 / wanted as f32).min(1.0);
        (std::mem::replace(&mut self.part, part) != part).then_some(part)
    }

    /// Leaves the cores to the others, until the next step.
    pub(super) fn rest(&mut self) {
        if std::mem::take(&mut self.is_stepping) {
            self.cores.wanted.fetch_sub(self.threads, Ordering::Relaxed);
        }
    }

    /// New shards use all their threads.
    pub(super) fn forget_shards(&mut self) {
        self.part = 1.0;
    }
}

impl Drop for CoreClaim {
    fn drop(&mut self) {
        self.rest();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_engines_that_step_at_once_divide_the_cores_and_by_their_threads() {
        let cores = Cores::new(12);
        let [mut large, mut other, mut small] = [12, 12, 4].map(|threads| CoreClaim::new(cores.clone(), threads));
        assert_eq!(large.begin_step(), None);
        assert_eq!([other.begin_step(), large.begin_step(), large.begin_step()], [Some(0.5), Some(0.5), None]);
        other.rest();
        assert_eq!([small.begin_step(), large.begin_step()], [Some(0.75); 2]);
        drop(small);
        assert_eq!(large.begin_step(), Some(1.0));
    }
}
