//! Lends the KV cache that a model does not use to those that would fill it. That is done on the CPU, where a block
//! costs nothing until it is touched, and only if the memory is too small for every model's whole cache.
//!
//! A model can always have its own share, so what a request may ask for does not depend on the others. A loan is called
//! in by emptying the borrower's cache, which changes no reply.

use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::owner::{Lendable, Owner};

/// A model's cache grows by very little in this time.
const INTERVAL: Duration = Duration::from_millis(100);
/// A model that has been idle this long gives up its prefix cache for one whose KV cache is full.
const IDLE: Duration = Duration::from_secs(30);
/// A model keeps one part in so many of its share while it has touched at most half of that part. So occasional requests
/// cost no borrower its cache, and there is time to call the rest in.
const KEPT_PART: usize = 8;
/// A borrower that has lost its cache to a recall borrows no more for this long, or a lender that wakes every minute
/// would empty it every minute.
const PAUSE_AFTER_RECALL: Duration = Duration::from_secs(600);
/// A borrower gives memory back between two steps, unless it is stuck in one.
const LONGEST_RECALL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy)]
struct Cache {
    size: Lendable,
    touched: usize,
    granted: usize,
    is_idle: bool,
}

impl Cache {
    /// The most blocks that it may be granted now.
    fn most(&self) -> usize {
        let Lendable { share, most, recalled, .. } = self.size;
        if recalled.is_some_and(|time| time.elapsed() < PAUSE_AFTER_RECALL) {
            self.granted.clamp(share, most)
        } else {
            most
        }
    }
}

#[derive(Debug, PartialEq)]
struct Grant {
    blocks: usize,
    empties: bool,
}

pub async fn run(owner: &Owner) {
    loop {
        owner.borrower().await;
        rebalance(owner);
        sleep(INTERVAL).await;
    }
}

/// Waits until the borrowers have given back what a model that is about to load needs.
pub async fn recall(owner: &Owner) {
    let settled = async {
        while !rebalance(owner) {
            sleep(INTERVAL).await;
        }
    };
    _ = timeout(LONGEST_RECALL, settled).await;
}

/// Returns whether every cache was already within its grant.
fn rebalance(owner: &Owner) -> bool {
    let (free, engines) = owner.caches();
    let caches = Vec::from_iter(engines.iter().map(|(_, engine, size)| {
        let (touched, granted) = engine.cache_blocks();
        let is_idle = engine.activity.idle_since().is_some_and(|since| since.elapsed() >= IDLE);
        Cache { size: *size, touched, granted, is_idle }
    }));
    let mut is_settled = true;
    // The memory plan leaves a quarter of the spare memory to a step's activations.
    for (((place, engine, _), cache), Grant { blocks, empties }) in
        engines.iter().zip(&caches).zip(grants(free / 4 * 3, &caches))
    {
        if empties || blocks != cache.granted {
            engine.resize_cache(blocks, empties);
        }
        if cache.touched > blocks {
            owner.note_recall(*place);
            is_settled = false;
        }
    }
    is_settled
}

/// Divides the `free` bytes, and what the `caches` lend, equally among those that want more.
fn grants(free: usize, caches: &[Cache]) -> Vec<Grant> {
    let lends = |cache: &Cache| cache.touched <= cache.size.share / KEPT_PART / 2;
    let lent = |Cache { size, .. }: &Cache| (size.share - size.share / KEPT_PART) * size.block_bytes;
    let mut left = free + caches.iter().filter(|cache| lends(cache)).map(lent).sum::<usize>();
    let is_any_full = caches.iter().any(|it| !it.is_idle && it.touched >= it.granted && it.granted < it.most());
    let own =
        |cache: &Cache| Grant { blocks: cache.size.share, empties: is_any_full && cache.is_idle && !lends(cache) };
    let mut grants: Vec<Grant> = caches.iter().map(own).collect();

    let lacking = |cache: &Cache| (cache.most() - cache.size.share) * cache.size.block_bytes;
    let mut borrowers: Vec<_> = caches.iter().zip(&mut grants).filter(|(cache, _)| !lends(cache)).collect();
    borrowers.sort_by_key(|(cache, _)| lacking(cache));
    for (others, (cache, grant)) in (0..borrowers.len()).rev().zip(borrowers) {
        let loan = lacking(cache).min(left / (others + 1));
        grant.blocks += loan / cache.size.block_bytes;
        left -= loan;
    }
    grants
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A cache of blocks of one byte, with a share of 800.
    fn cache(touched: usize, granted: usize, most: usize, is_idle: bool) -> Cache {
        Cache { size: Lendable { block_bytes: 1, share: 800, most, recalled: None }, touched, granted, is_idle }
    }

    fn blocks(free: usize, caches: &[Cache]) -> Vec<usize> {
        grants(free, caches).iter().map(|grant| grant.blocks).collect()
    }

    #[test]
    fn a_busy_model_has_what_the_others_do_not_use_until_they_do() {
        let busy = cache(800, 800, 5000, false);
        assert_eq!(blocks(0, &[busy, cache(0, 800, 5000, true), cache(50, 800, 5000, false)]), [2200, 800, 800]);
        assert_eq!(blocks(0, &[busy, cache(0, 800, 5000, true), cache(51, 800, 5000, false)]), [1150, 800, 1150]);
        assert_eq!(blocks(1000, &[busy, cache(800, 800, 900, false)]), [1700, 900]);
    }

    #[test]
    fn a_borrower_that_has_just_lost_its_cache_keeps_what_it_has_and_borrows_no_more() {
        let mut busy = cache(900, 900, 5000, false);
        busy.size.recalled = Some(std::time::Instant::now());
        assert_eq!(blocks(0, &[busy, cache(0, 800, 5000, true)]), [900, 800]);
        assert!(!grants(1000, &[busy, cache(700, 800, 5000, true)])[1].empties);
    }

    #[test]
    fn an_idle_model_keeps_its_prefix_cache_until_a_busy_one_is_full() {
        let empties = |busy, other| grants(0, &[busy, other])[1].empties;
        let (full, idle) = (cache(800, 800, 5000, false), cache(700, 800, 5000, true));
        assert!(empties(full, idle));
        assert!(!empties(cache(799, 800, 5000, false), idle));
        assert!(!empties(cache(800, 800, 800, false), idle));
        assert!(!empties(full, Cache { is_idle: false, ..idle }));
    }
}
