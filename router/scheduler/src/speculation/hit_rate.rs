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
