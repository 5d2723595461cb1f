//! What the engine's handles and its step loop share.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use penstock_protocol::PoolingInput;
use penstock_scheduler::{MaskSource, Owner, Request, RequestId, Speculation};

use super::adapter_cache::AdapterCache;
use super::clients::Clients;
use super::cores::CoreClaim;
use super::link::Link;

#[derive(Clone, Copy)]
pub struct EngineOptions {
    pub speculation: Speculation,
    /// Whether the shards keep two steps in flight: they answer a step when they get the next.
    pub overlaps: bool,
    pub step_timeout: Option<Duration>,
    /// How far a request's output may get ahead of its reader.
    pub unread_tokens: NonZeroUsize,
}

/// The step loop takes these between steps.
pub(super) enum Command {
    Generate(RequestId, Owner, Request, Option<Box<dyn MaskSource>>),
    Pool(RequestId, Owner, Vec<PoolingInput>),
    StopChoice(RequestId, u32),
    Cancel(RequestId),
    /// A sequence that has sat out for its mask can go on.
    MaskReady,
    LimitPrefixCache(usize),
    /// A request waits for an adapter.
    TendAdapters,
    ResizeCache {
        blocks: usize,
        empties: bool,
    },
    ShareCores(CoreClaim),
    Attach(Link),
    Detach,
}

/// The state that must be reachable while the step loop is stuck in a step.
#[derive(Default)]
pub(super) struct Shared {
    pub(super) clients: Clients,
    /// A request finds its adapter loaded without waiting for a step to end.
    pub(super) adapters: Mutex<AdapterCache>,
    pub(super) next_id: AtomicU64,
    pub(super) recoveries: AtomicU64,
    pub(super) cache_blocks: Mutex<(usize, usize)>,
    pub(super) has_shards: AtomicBool,
}
