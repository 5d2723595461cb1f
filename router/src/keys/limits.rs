//! A key's limits on concurrent requests, and on requests and tokens a minute.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::settings::KeySettings;

/// A key's 429s are sent at once up to this rate.
const REFUSALS_PER_MINUTE: u64 = 600;
/// The most 429s of one key that are held back at a time. Each keeps a connection.
const MOST_DELAYED: usize = 256;

#[derive(Default)]
pub(super) struct Usage {
    /// Its HTTP requests that are being answered.
    pub(super) open: u64,
    most_open: Option<NonZeroU64>,
    requests: Bucket,
    tokens: Bucket,
    refusals: Bucket,
    /// Each 429 that is being held back has a clone.
    delayed: Arc<()>,
}

/// A limit that a key has reached.
#[derive(Debug, PartialEq)]
pub(super) struct Reached {
    /// Its name in the file.
    pub(super) field: &'static str,
    pub(super) limit: u64,
    pub(super) wait: Duration,
}

/// A token bucket that holds a minute's worth. It can be overdrawn, since a reply's length is not known at its start.
#[derive(Default)]
struct Bucket {
    per_minute: Option<NonZeroU64>,
    /// What had been taken and not yet refilled, and when.
    taken: Option<(f64, Instant)>,
}

impl Bucket {
    fn taken(&self, now: Instant) -> f64 {
        let Some(((taken, at), rate)) = self.taken.zip(self.per_minute) else { return 0.0 };
        (taken - now.saturating_duration_since(at).as_secs_f64() * rate.get() as f64 / 60.0).max(0.0)
    }

    fn take(&mut self, count: usize, now: Instant) {
        self.taken = self.per_minute.map(|_| (self.taken(now) + count as f64, now));
    }

    /// The limit, unless the bucket has at least one left.
    fn check(&self, field: &'static str, now: Instant) -> Option<Reached> {
        let limit = self.per_minute?.get();
        let lacking = self.taken(now) + 1.0 - limit as f64;
        (lacking > 0.0).then(|| Reached { field, limit, wait: Duration::from_secs_f64(lacking * 60.0 / limit as f64) })
    }
}

impl Usage {
    pub(super) fn set_limits(&mut self, settings: &KeySettings) {
        self.most_open = settings.max_concurrent_requests;
        self.refusals.per_minute = NonZeroU64::new(REFUSALS_PER_MINUTE);
        let rates =
            [(&mut self.requests, settings.requests_per_minute), (&mut self.tokens, settings.tokens_per_minute)];
        for (bucket, per_minute) in rates {
            // The time until now refills it at the old rate.
            bucket.take(0, Instant::now());
            bucket.per_minute = per_minute;
        }
    }

    /// Counts a new request, or counts nothing and returns the limit that it must wait longest for.
    pub(super) fn open_request(&mut self, now: Instant) -> Result<(), Reached> {
        let is_full = self.most_open.map(NonZeroU64::get).filter(|&most| self.open >= most);
        let open = is_full.map(|limit| Reached { field: "max_concurrent_requests", limit, wait: Duration::ZERO });
        let reached = [open, self.requests.check("requests_per_minute", now), self.check_tokens(now)];
        if let Some(reached) = reached.into_iter().flatten().max_by_key(|reached| reached.wait) {
            return Err(reached);
        }
        self.requests.take(1, now);
        self.open += 1;
        Ok(())
    }

    /// Counts a 429. If it should be held back, the result must be kept until it is sent.
    pub(super) fn note_refusal(&mut self, now: Instant) -> Option<Arc<()>> {
        if self.refusals.check("", now).is_none() {
            self.refusals.take(1, now);
            return None;
        }
        (Arc::strong_count(&self.delayed) <= MOST_DELAYED).then(|| self.delayed.clone())
    }

    pub(super) fn check_tokens(&self, now: Instant) -> Option<Reached> {
        self.tokens.check("tokens_per_minute", now)
    }

    pub(super) fn take_tokens(&mut self, count: usize, now: Instant) {
        self.tokens.take(count, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wait(usage: &mut Usage, now: Instant) -> Option<(&'static str, u64)> {
        usage.open_request(now).err().map(|reached| (reached.field, reached.wait.as_secs_f64().round() as u64))
    }

    #[test]
    fn a_minutes_requests_may_come_at_once_and_an_idle_hour_allows_no_more() {
        let (mut usage, start) = (Usage::default(), Instant::now());
        usage.set_limits(&KeySettings { requests_per_minute: NonZeroU64::new(3), ..KeySettings::default() });
        let refused = Some(("requests_per_minute", 20));
        for now in [start, start + Duration::from_secs(3600)] {
            assert_eq!([(); 5].map(|()| wait(&mut usage, now)), [None, None, None, refused, refused]);
            assert_eq!([(); 2].map(|()| wait(&mut usage, now + Duration::from_secs(20))), [None, refused]);
        }
    }

    #[test]
    fn only_a_storm_of_refusals_is_held_back_and_only_so_many_at_a_time() {
        let (mut usage, now) = (Usage::default(), Instant::now());
        usage.set_limits(&KeySettings::default());
        assert!((0..REFUSALS_PER_MINUTE).all(|_| usage.note_refusal(now).is_none()));
        let mut delayed = Vec::from_iter((0..1000).filter_map(|_| usage.note_refusal(now)));
        assert_eq!(delayed.len(), MOST_DELAYED);
        delayed.pop();
        assert!(usage.note_refusal(now).is_some() && usage.note_refusal(now + Duration::from_secs(1)).is_none());
    }

    #[test]
    fn tokens_past_the_limit_are_paid_back_before_the_next_request() {
        let (mut usage, start) = (Usage::default(), Instant::now());
        usage.set_limits(&KeySettings { tokens_per_minute: NonZeroU64::new(600), ..KeySettings::default() });
        usage.take_tokens(1799, start);
        let waits = [0, 100, 120].map(|seconds| wait(&mut usage, start + Duration::from_secs(seconds)));
        assert_eq!(waits, [Some(("tokens_per_minute", 120)), Some(("tokens_per_minute", 20)), None]);
    }
}
