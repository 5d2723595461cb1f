//! A moving average of how often proposed tokens are right.

/// About this many guesses are remembered.
const MEMORY: f32 = 48.0;
/// The counts are scaled by this after each step. Otherwise a run of misses would turn drafts off for good.
const DECAY: f32 = 0.998;

#[derive(Clone, Copy, Default)]
pub(crate) struct HitRate {
    hits: f32,
    guesses: f32,
}

impl HitRate {
    pub(crate) fn add(&mut self, is_hit: bool) {
        self.scale(1.0 - 1.0 / MEMORY);
        self.hits += f32::from(is_hit);
        self.guesses += 1.0;
    }

    /// The tokens after a draft's first miss were never verified, so they do not count.
    pub(crate) fn add_draft(&mut self, drafted: usize, accepted: usize) {
        (0..drafted.min(accepted + 1)).for_each(|index| self.add(index < accepted));
    }

    pub(crate) fn decay(&mut self) {
        self.scale(DECAY);
    }

    fn scale(&mut self, factor: f32) {
        (self.hits, self.guesses) = (self.hits * factor, self.guesses * factor);
    }

    /// The chance of a hit, given a `prior` chance that counts as `weight` guesses.
    pub(crate) fn chance(&self, prior: f32, weight: f32) -> f32 {
        (self.hits + prior * weight) / (self.guesses + weight)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_draft_counts_up_to_its_first_miss() {
        for (drafted, accepted, expected) in [(7, 0, 0.0), (7, 1, 0.5), (7, 3, 0.75), (3, 3, 1.0)] {
            let mut rate = HitRate::default();
            rate.add_draft(drafted, accepted);
            assert!((rate.chance(0.0, 0.0) - expected).abs() < 0.02, "{accepted} of {drafted}");
        }
    }

    #[test]
    fn old_misses_give_way_to_new_hits_and_in_time_to_the_prior() {
        let mut missed = HitRate::default();
        (0..1000).for_each(|_| missed.add(false));
        let (mut hit, mut idle) = (missed, missed);
        (0..200).for_each(|_| hit.add(true));
        (0..5000).for_each(|_| idle.decay());
        let [missed, hit, idle] = [missed, hit, idle].map(|rate| rate.chance(0.5, 4.0));
        assert!(missed < 0.1 && hit > 0.9 && (idle - 0.5).abs() < 0.01, "{missed} {hit} {idle}");
    }
}
