//! When a request is tried again, and after how long. The numbers are those of `huggingface_hub`.

use std::time::{Duration, SystemTime};

use reqwest::StatusCode;
use reqwest::header::{HeaderMap, RETRY_AFTER};

use super::failure::Failure;

const RETRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(8);
/// The hub rounds the time that it asks for.
const MARGIN: Duration = Duration::from_secs(1);
/// This is twice the window of the hub's rate limits. A start that would wait longer fails, and says how long.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// How long in all a model that is in the cache waits for a rate limit to end.
const LONGEST_WAIT_WHEN_CACHED: Duration = Duration::from_secs(30);

/// Calls `attempt` until it works, fails for good, or has failed too often in a row. It can reset that count.
pub(super) fn retrying<T>(what: &str, attempt: impl FnMut(&mut u32) -> Result<T, Failure>) -> Result<T, Failure> {
    retrying_if(what, attempt, |failure, pause| failure.is_retryable() && pause <= LONGEST_PAUSE)
}

/// Retries a request that the cache can answer instead, so only a short rate limit is worth waiting for.
pub(super) fn retrying_briefly<T>(what: &str, mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    let mut waited = Duration::ZERO;
    let is_worth = |failure: &Failure, pause: Duration| {
        waited = waited.saturating_add(pause);
        let ends = matches!(failure, Failure::Status { status: StatusCode::TOO_MANY_REQUESTS, retry_after: Some(_) });
        ends && waited <= LONGEST_WAIT_WHEN_CACHED
    };
    retrying_if(what, |_| attempt(), is_worth)
}

fn retrying_if<T>(
    what: &str,
    mut attempt: impl FnMut(&mut u32) -> Result<T, Failure>,
    mut is_worth: impl FnMut(&Failure, Duration) -> bool,
) -> Result<T, Failure> {
    let mut failures = 0;
    loop {
        let failure = match attempt(&mut failures) {
            Ok(value) => return Ok(value),
            Err(failure) => failure,
        };
        let backoff = (FIRST_PAUSE * 2_u32.pow(failures)).min(LONGEST_BACKOFF);
        let pause = match failure {
            Failure::Status { retry_after: Some(asked), .. } => asked.saturating_add(MARGIN).max(backoff),
            _ => backoff,
        };
        if failures == RETRIES || !is_worth(&failure, pause) {
            return Err(failure);
        }
        failures += 1;
        tracing::warn!("{what}: {failure}; trying again in {pause:?}");
        std::thread::sleep(pause);
    }
}

/// The longest of `Retry-After` and the time until each used-up `RateLimit` resets.
pub(super) fn retry_delay(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let values = |name: &str| headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    let until = |date: &str| Some(httpdate::parse_http_date(date).ok()?.duration_since(now).ok()?.as_secs());
    let retry_after = values(RETRY_AFTER.as_str()).filter_map(|value| value.parse().ok().or_else(|| until(value)));
    let reset = |limit: &str| {
        let mut parameters = limit.split(';').filter_map(|parameter| parameter.split_once('='));
        let is_used_up = parameters.clone().any(|(name, value)| (name.trim(), value.trim()) == ("r", "0"));
        parameters.find(|(name, _)| is_used_up && name.trim() == "t")?.1.trim().parse().ok()
    };
    let resets = values("ratelimit").flat_map(|limits| limits.split(',')).filter_map(reset);
    retry_after.chain(resets).max().map(Duration::from_secs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_is_read_from_either_header_in_each_of_its_forms() {
        let now = httpdate::parse_http_date("Tue, 05 Mar 2024 10:00:00 GMT").unwrap();
        for (headers, seconds) in [
            (&[("retry-after", "7")][..], Some(7)),
            (&[("retry-after", "Tue, 05 Mar 2024 10:01:30 GMT")], Some(90)),
            (&[("retry-after", "soon")], None),
            (&[("ratelimit", r#""api";r=0;t=55"#)], Some(55)),
            (&[("ratelimit", r#""api";r=12;t=55"#)], None),
            (&[("ratelimit", r#""day"; r=900; t=8000, "api"; t=20; r=0"#), ("retry-after", "3")], Some(20)),
        ] {
            let map = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
            assert_eq!(retry_delay(&map, now), seconds.map(Duration::from_secs), "{headers:?}");
        }
    }
}
