//! Divides the memory of one device among its models. It only calculates.
//!
//! Each model gets its weights and a *share* for its cache and its steps. The shares are level: all are the same, except
//! that none is above what its model would take alone, or below what its flags need.

/// Models that come and go are given less, so that more of them fit at once, only down to this share.
const COMFORTABLE_SHARE: usize = 1 << 30;

/// What a model needs of the memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    /// The weights, and all else that does not depend on the share.
    pub fixed: usize,
    pub least_share: usize,
    pub wanted_share: usize,
    pub stays_loaded: bool,
}

impl Needs {
    pub fn share_at(&self, level: usize) -> usize {
        level.min(self.wanted_share).max(self.least_share)
    }
}

/// The highest level at which the `models` fit in `total`, with as many as is comfortable of those that come and go. A
/// model that does not fit beside those before it is left out.
pub fn level(models: impl IntoIterator<Item = Needs>, total: usize) -> usize {
    let mut fitting = Vec::new();
    for model in models {
        fitting.push(model);
        if peak(&fitting, 0, 1) > total {
            fitting.pop();
        }
    }
    let level_with = |at_once: usize| highest(total, |level| peak(&fitting, level, at_once) <= total);
    let is_comfortable = |level: &usize| fitting.iter().all(|it| *level >= it.wanted_share.min(COMFORTABLE_SHARE));
    let leaving = fitting.iter().filter(|model| !model.stays_loaded).count();
    (2..=leaving).rev().filter_map(level_with).find(is_comfortable).or(level_with(1)).unwrap_or(0)
}

/// The most that the models take at this `level`, with so many `at_once` of those that come and go.
fn peak(models: &[Needs], level: usize, at_once: usize) -> usize {
    let sizes =
        |stays: bool| models.iter().filter(move |it| it.stays_loaded == stays).map(|it| it.fixed + it.share_at(level));
    let mut leaving: Vec<usize> = sizes(false).collect();
    leaving.sort_unstable();
    sizes(true).chain(leaving.into_iter().rev().take(at_once)).sum()
}

/// The highest number up to `most` for which `holds`, which it does for all below that.
pub fn highest(most: usize, mut holds: impl FnMut(usize) -> bool) -> Option<usize> {
    let (mut low, mut high) = (holds(0).then_some(0)?, most);
    while low < high {
        let middle = high - (high - low) / 2;
        if holds(middle) { low = middle } else { high = middle - 1 }
    }
    Some(low)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each model is its weights, its least and its wanted share, in MiB.
    fn shares(total: usize, staying: &[[usize; 3]], leaving: &[[usize; 3]]) -> Vec<usize> {
        let needs = |stays_loaded| {
            move |sizes: &[usize; 3]| {
                let [fixed, least_share, wanted_share] = sizes.map(|size| size << 20);
                Needs { fixed, least_share, wanted_share, stays_loaded }
            }
        };
        let models: Vec<Needs> = staying.iter().map(needs(true)).chain(leaving.iter().map(needs(false))).collect();
        let level = level(models.clone(), total << 20);
        models.iter().map(|model| model.share_at(level) >> 20).collect()
    }

    #[test]
    fn shares_are_level_between_what_each_model_needs_and_wants() {
        assert_eq!(shares(20_000, &[[1000, 1, 5000], [100, 10, 10]], &[]), [5000, 10]);
        assert_eq!(shares(4110, &[[1000, 1, 5000], [1000, 1, 5000], [100, 10, 10]], &[]), [1000, 1000, 10]);
        assert_eq!(shares(4000, &[[1000, 1500, 5000], [1000, 1, 5000]], &[]), [1500, 500]);
    }

    #[test]
    fn a_model_that_does_not_fit_takes_nothing_from_the_others() {
        assert_eq!(shares(4000, &[[1000, 1, 5000], [3500, 1, 5000], [1000, 1, 5000]], &[])[0], 1000);
    }

    #[test]
    fn models_that_come_and_go_share_the_memory_only_while_that_is_comfortable() {
        let three = [[8000, 1, 5000]; 3];
        assert_eq!(shares(30_000, &[], &three), [2000; 3]);
        assert_eq!(shares(25_000, &[], &three), [4500; 3]);
        assert_eq!(shares(12_000, &[], &three), [4000; 3]);
        assert_eq!(shares(12_000, &[[1000, 1, 5000]], &three), [1500; 4]);
    }
}
