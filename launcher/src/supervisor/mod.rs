//! Keeps shards behind the engine: when one dies or freezes, all are started again.

mod files;
mod launch;
mod parent_thread;
mod shards;

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use metrics::{Counter, counter};
use penstock_protocol::LoadError;
use penstock_router::engine::{Disconnect, Engine};
use tokio::time::{sleep, timeout};
use tracing::{error, info};

pub use self::launch::LaunchConfig;
pub use self::shards::Shards;
use crate::error::system_error;

/// Shards that have served this long start a new count of restarts in a row.
const STABLE_UPTIME: Duration = Duration::from_secs(20);
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(8);
/// A shard's socket closes before its exit status is known, so the status is awaited for this long.
const EXIT_STATUS_TIMEOUT: Duration = Duration::from_secs(2);
/// A restart may take this many times as long as the start did, and a step timeout on top.
const SLOWER_START: u32 = 10;
/// Shards that fail to load for a request are started again this often, since they may have been killed meanwhile.
const RETRIES_ON_DEMAND: u32 = 2;

#[derive(Clone, Copy)]
pub struct RestartPolicy {
    pub step_timeout: Option<Duration>,
    /// How many restarts in a row are allowed before the model counts as failed.
    pub restarts: u32,
}

/// Dropping it ends the shards.
pub struct Supervisor {
    engine: Engine,
    launch: LaunchConfig,
    policy: RestartPolicy,
    /// There are none while the model is not loaded.
    attached: Option<(Shards, Disconnect)>,
    /// How long the shards took to load at first.
    start_time: Option<Duration>,
    restarts: Counter,
}

impl Supervisor {
    /// The `engine` has no shards until some are [adopted](Self::adopt) or [started](Self::start) from `launch`.
    pub fn new(engine: Engine, launch: LaunchConfig, policy: RestartPolicy) -> Self {
        let _model = engine.model.enter();
        Self { engine, launch, policy, attached: None, start_time: None, restarts: counter!("penstock_shard_restarts") }
    }

    /// Hands the engine `shards` that are ready, and that `took` this long to load.
    pub fn adopt(&mut self, mut shards: Shards, took: Duration) -> Result<(), LoadError> {
        let disconnect = shards.take_sockets().and_then(|sockets| self.engine.attach(sockets));
        self.attached = Some((shards, disconnect.map_err(system_error("connect to the shards"))?));
        self.start_time.get_or_insert(took);
        Ok(())
    }

    /// Loads a model that is not loaded.
    pub async fn start(&mut self) -> Result<(), LoadError> {
        for _ in 0..RETRIES_ON_DEMAND.min(self.policy.restarts) {
            match self.load("loaded").await {
                Ok(()) => return Ok(()),
                Err(fault) => error!("{}; loading it again", fault.cause),
            }
        }
        self.load("loaded").await
    }

    /// A file that is not as it was when the model was checked.
    pub fn changed_file(&self) -> Option<PathBuf> {
        self.launch.changed_file()
    }

    /// Returns only when it gives up, with the reason. It may be dropped at any time, and called again after a new start.
    pub async fn run(&mut self) -> LoadError {
        let (mut in_a_row, mut recoveries) = (0, 0);
        loop {
            let ready = Instant::now();
            let Some(mut fault) = self.fault().await else {
                return LoadError::new("the engine has stopped", "Its last log lines are above.");
            };
            // Crashes that stopped once a poison request was gone were that request's fault, so they do not count.
            let has_recovered = std::mem::replace(&mut recoveries, self.engine.recoveries()) < recoveries;
            if has_recovered || ready.elapsed() >= STABLE_UPTIME {
                in_a_row = 0;
            }
            self.stop().await;
            loop {
                if in_a_row == self.policy.restarts {
                    let cause =
                        format!("giving up after {in_a_row} restarts in a row (--max-restarts): {}", fault.cause);
                    return LoadError { cause, ..fault };
                }
                in_a_row += 1;
                let pause = backoff(in_a_row);
                let when = if pause.is_zero() { "now".into() } else { format!("in {pause:?}") };
                error!("{}; restart {in_a_row} of at most {} in a row, {when}", fault.cause, self.policy.restarts);
                sleep(pause).await;
                self.restarts.increment(1);
                if let Err(changed) = self.launch.check_files() {
                    return changed;
                }
                match self.load("restarted").await {
                    Ok(()) => break,
                    Err(next) => fault = next,
                }
            }
        }
    }

    /// Returns once the shards are gone. Requests then wait for new ones.
    pub async fn stop(&mut self) {
        self.engine.detach();
        if let Some((mut shards, _)) = self.attached.take() {
            shards.stop().await;
        }
    }

    /// Waits for the shards to fail. Returns `None` if the engine has stopped instead.
    async fn fault(&mut self) -> Option<LoadError> {
        let (shards, disconnect) = self.attached.as_mut()?;
        let lost: io::Error = tokio::select! {
            biased;
            fault = shards.fault(self.policy.step_timeout) => return Some(fault),
            ended = disconnect => ended.ok()?.err()?,
        };
        Some(match self.policy.step_timeout.filter(|_| lost.kind() == ErrorKind::TimedOut) {
            Some(limit) => LoadError::new(
                format!("a shard has frozen: it did not answer a step within {limit:?} (--step-timeout)"),
                "If steps are that slow here, raise --step-timeout or lower --max-batch-prefill-tokens.",
            ),
            None => timeout(EXIT_STATUS_TIMEOUT, shards.fault(None)).await.unwrap_or_else(|_| {
                LoadError::new(format!("a shard's answer cannot be read: {lost}"), "Run `penstock selftest`.")
            }),
        })
    }

    /// Starts new shards. The log then says that the model is `done`.
    async fn load(&mut self, done: &str) -> Result<(), LoadError> {
        let (began, times) = (Instant::now(), self.policy.step_timeout.zip(self.start_time));
        let load_timeout = times.map_or(Duration::MAX, |(step, start)| step.saturating_add(start * SLOWER_START));
        let (launch, _unpacked) = self.launch.with_files().await?;
        let mut shards = launch.spawn()?;
        let loaded = timeout(load_timeout, launch.load(&mut shards)).await.unwrap_or_else(|_| {
            let cause = format!("a shard has frozen: it did not load the model within {load_timeout:.0?}");
            Err(LoadError::new(cause, "Check the disk that the model is on, or raise --step-timeout."))
        });
        // A file may have changed while they read it.
        if let Err(fault) = loaded.and_then(|_| self.launch.check_files()) {
            shards.stop().await;
            return Err(fault);
        }
        let (took, ids) = (began.elapsed(), shards.process_ids().join(" "));
        self.adopt(shards, took)?;
        info!("{done} in {:.1} s; shard processes: {ids}", took.as_secs_f64());
        Ok(())
    }
}

/// The first two restarts have no delay, since it takes two to isolate a poison request.
fn backoff(restart: u32) -> Duration {
    restart.checked_sub(3).map_or(Duration::ZERO, |more| (FIRST_BACKOFF * 2_u32.pow(more.min(16))).min(LONGEST_BACKOFF))
}
