//! The load generator, which sends requests in an open or a closed loop.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use clap::ValueEnum;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use reqwest::RequestBuilder;
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::task::JoinSet;

use super::failure::Failure;
use super::prompts::Prompts;
use super::reply::Reply;
use super::server::Server;

/// Without it, a server that refuses at once would be sent thousands of requests a second.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Arrivals {
    /// At random, as independent users send them.
    Poisson,
    /// At equal intervals.
    Steady,
}

#[derive(Clone, Copy, Serialize)]
#[serde(untagged)]
pub enum Load {
    /// Open loop: requests arrive at a rate, whatever the server does. Only Poisson arrivals have a seed.
    Open { rate: f64, arrivals: Arrivals, seed: Option<u64> },
    /// Closed loop: a request is sent when another ends.
    Closed { concurrency: usize },
}

/// Sending stops at whichever is reached first.
#[derive(Clone, Copy)]
pub struct SendLimit {
    pub requests: usize,
    pub duration: Option<Duration>,
}

pub struct Outcome {
    /// How long after it was due the request was sent.
    pub delay: Duration,
    pub reply: Result<Reply, Failure>,
}

pub struct Driver {
    pub server: Server,
    pub prompts: Prompts,
    pub output_tokens: usize,
    pub send_limit: SendLimit,
}

impl Load {
    /// The rate or the concurrency.
    pub fn amount(self) -> f64 {
        match self {
            Load::Open { rate, .. } => rate,
            Load::Closed { concurrency } => concurrency as f64,
        }
    }
}

impl SendLimit {
    fn allows(self, sent: usize, at: Duration) -> bool {
        sent < self.requests && self.duration.is_none_or(|duration| at < duration)
    }
}

impl Driver {
    /// Every request's outcome, and the time that they took together. It blocks until the last has ended.
    pub fn run(self: &Arc<Self>, load: Load) -> (Vec<Outcome>, Duration) {
        match load {
            Load::Open { rate, seed, .. } => self.open(schedule(rate, seed)),
            Load::Closed { concurrency } => self.closed(concurrency),
        }
    }

    fn open(self: &Arc<Self>, schedule: impl Iterator<Item = Duration>) -> (Vec<Outcome>, Duration) {
        let (mut tasks, start, mut window) = (JoinSet::new(), Instant::now(), Duration::ZERO);
        for (sent, at) in schedule.enumerate() {
            if !self.send_limit.allows(sent, at) {
                // The last request has its interval too, or a quick server would seem to outrun the rate.
                window = at.min(self.send_limit.duration.unwrap_or(at));
                break;
            }
            let (driver, request, due) = (self.clone(), self.request(), start + at);
            // tokio's timers round up to a millisecond, which would be added to every time.
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            tasks.spawn(async move { driver.send(request, due).await });
        }
        let outcomes = Handle::current().block_on(tasks.join_all());
        (outcomes, start.elapsed().max(window))
    }

    fn closed(self: &Arc<Self>, concurrency: usize) -> (Vec<Outcome>, Duration) {
        let (start, sent) = (Instant::now(), Arc::new(AtomicUsize::new(concurrency)));
        let user = |_| {
            let (driver, sent) = (self.clone(), sent.clone());
            async move {
                let mut outcomes = Vec::new();
                loop {
                    let outcome = driver.send(driver.request(), Instant::now()).await;
                    let pause = outcome.reply.is_err().then_some(PAUSE_AFTER_FAILURE);
                    outcomes.push(outcome);
                    let next = start.elapsed() + pause.unwrap_or_default();
                    if !driver.send_limit.allows(sent.fetch_add(1, Ordering::Relaxed), next) {
                        return outcomes;
                    }
                    if let Some(pause) = pause {
                        tokio::time::sleep(pause).await;
                    }
                }
            }
        };
        let outcomes = Handle::current().block_on((0..concurrency).map(user).collect::<JoinSet<_>>().join_all());
        (outcomes.into_iter().flatten().collect(), start.elapsed())
    }

    fn request(&self) -> RequestBuilder {
        self.server.request(&self.prompts.next(), self.output_tokens)
    }

    async fn send(&self, request: RequestBuilder, due: Instant) -> Outcome {
        Outcome { delay: due.elapsed(), reply: self.server.stream(request, due).await }
    }
}

/// When each request is due: at equal intervals, or with a `seed` as a Poisson process. The first is due at once.
fn schedule(rate: f64, seed: Option<u64>) -> impl Iterator<Item = Duration> {
    let mut random = seed.map(StdRng::seed_from_u64);
    let mut interval = move || random.as_mut().map_or(1.0, |random| -(1.0 - random.random::<f64>()).ln());
    std::iter::successors(Some(0.0), move |at| Some(at + interval())).map(move |at| Duration::from_secs_f64(at / rate))
}

#[cfg(test)]
mod tests {
    fn seconds(seed: Option<u64>, count: usize) -> Vec<f64> {
        super::schedule(4.0, seed).take(count).map(|at| at.as_secs_f64()).collect()
    }

    #[test]
    fn steady_arrivals_are_evenly_spaced() {
        assert_eq!(seconds(None, 4), [0.0, 0.25, 0.5, 0.75]);
    }

    #[test]
    fn poisson_arrivals_follow_their_seed_and_have_exponential_gaps() {
        assert_eq!(seconds(Some(1), 9), seconds(Some(1), 9));
        assert_ne!(seconds(Some(1), 9), seconds(Some(2), 9));
        let times = seconds(Some(1), 20_001);
        let longer_than_the_mean = times.windows(2).filter(|pair| pair[1] - pair[0] > 0.25).count() as f64 / 20_000.0;
        assert!((times[20_000] / 5000.0 - 1.0).abs() < 0.03);
        assert!((longer_than_the_mean - (-1.0_f64).exp()).abs() < 0.015);
    }
}
