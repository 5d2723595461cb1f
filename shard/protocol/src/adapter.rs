//! The LoRA adapters that requests choose, and how the router has the shards load and drop them.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::LoadError;

/// A hash of an adapter's files. The prefix cache is keyed by it, so it never serves an adapter that was replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct AdapterId(pub [u8; 32]);

/// A shard reads adapters on a thread of their own, and packs what has been read only when it gets one of these. So the
/// router sends one between any two steps, until each load has ended.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AdapterOrders {
    /// No later step has a row for any of these.
    pub unload: Vec<AdapterId>,
    /// Each with its folder.
    pub load: Vec<(AdapterId, PathBuf)>,
    /// After this long, the shard answers and leaves the rest for the next time.
    pub time: Duration,
}

/// The loads that have ended since the last answer.
pub type AdapterLoads = Vec<(AdapterId, Result<(), AdapterFailure>)>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AdapterFailure {
    /// The folder no longer holds the adapter that was asked for.
    Replaced,
    Refused(LoadError),
}
