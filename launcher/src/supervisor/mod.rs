//! Keeps shards behind the engine: when one dies or freezes, all are started again.

mod files;
mod launch;
mod shards;

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use metrics::counter;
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

#[derive(Clone, Copy)]
pub struct RestartPolicy {
    pub step_timeout: Option<Duration>,
    /// How many restarts in a row are allowed before the server exits.
    pub restarts: u32,
    /// How long the shards took to load at first.
    pub start_time: Duration,
}

/// Dropping it ends the shards.
pub struct Supervisor {
    engine: Engine,
    launch: LaunchConfig,
    policy: RestartPolicy,
    shards: Shards,
    disconnect: Disconnect,
}

impl Supervisor {
    /// Hands `engine` the `shards`, which are ready, and which `launch` can make again.
    pub fn new(
        engine: Engine,
        mut shards: Shards,
        launch: LaunchConfig,
        policy: RestartPolicy,
    ) -> Result<Self, LoadError> {
        counter!("penstock_shard_restarts").absolute(0);
        let disconnect = attach(&engine, &mut shards)?;
        Ok(Self { engine, launch, policy, shards, disconnect })
    }

    pub fn engine(&self) -> Engine {
        self.engine.clone()
    }

    /// Returns only when it gives up, with the reason. It may be dropped at any time, but not called again.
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
            self.engine.detach();
            loop {
                self.shards.stop().await;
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
                counter!("penstock_shard_restarts").increment(1);
                if let Err(changed) = self.launch.check_files() {
                    return changed;
                }
                match self.restart().await {
                    Ok(()) => break,
                    Err(next) => fault = next,
                }
            }
        }
    }

    pub async fn stop(mut self) {
        self.shards.stop().await;
    }

    /// Waits for the shards to fail. Returns `None` if the engine has stopped instead.
    async fn fault(&mut self) -> Option<LoadError> {
        let lost: io::Error = tokio::select! {
            biased;
            fault = self.shards.fault(self.policy.step_timeout) => return Some(fault),
            ended = &mut self.disconnect => ended.ok()?.err()?,
        };
        Some(match self.policy.step_timeout.filter(|_| lost.kind() == ErrorKind::TimedOut) {
            Some(limit) => LoadError::new(
                format!("a shard has frozen: it did not answer a step within {limit:?} (--step-timeout)"),
                "If steps are that slow here, raise --step-timeout or lower --max-batch-prefill-tokens.",
            ),
            None => timeout(EXIT_STATUS_TIMEOUT, self.shards.fault(None)).await.unwrap_or_else(|_| {
                LoadError::new(format!("a shard's answer cannot be read: {lost}"), "Run `penstock selftest`.")
            }),
        })
    }

    async fn restart(&mut self) -> Result<(), LoadError> {
        let (began, RestartPolicy { step_timeout, start_time, .. }) = (Instant::now(), self.policy);
        let load_timeout = step_timeout.map_or(Duration::MAX, |step| step.saturating_add(start_time * SLOWER_START));
        let (launch, _unpacked) = self.launch.with_files().await?;
        self.shards = launch.spawn()?;
        timeout(load_timeout, launch.load(&mut self.shards)).await.unwrap_or_else(|_| {
            let cause = format!("a shard has frozen: it did not load the model within {load_timeout:.0?}");
            Err(LoadError::new(cause, "Check the disk that the model is on, or raise --step-timeout."))
        })?;
        // A file may have changed while they read it.
        self.launch.check_files()?;
        self.disconnect = attach(&self.engine, &mut self.shards)?;
        let (took, ids) = (began.elapsed().as_secs_f64(), self.shards.process_ids().join(" "));
        info!("restarted in {took:.1} s; shard processes: {ids}");
        Ok(())
    }
}

fn attach(engine: &Engine, shards: &mut Shards) -> Result<Disconnect, LoadError> {
    shards.take_sockets().and_then(|sockets| engine.attach(sockets)).map_err(system_error("connect to the shards"))
}

/// The first two restarts have no delay, since it takes two to isolate a poison request.
fn backoff(restart: u32) -> Duration {
    restart.checked_sub(3).map_or(Duration::ZERO, |more| (FIRST_BACKOFF * 2_u32.pow(more.min(16))).min(LONGEST_BACKOFF))
}
