//! One memory budget for all that requests make the router allocate (`--max-router-memory`).
//!
//! It has two parts, so that no request waits for memory that another waiting request has:
//!
//! - *Held* memory stays for as long as a client or the model takes: bodies, parsed requests, grammars and replies.
//!   Nobody waits for it. A request that finds no room is refused, which frees what it had.
//! - *Work* memory is needed only while a thread computes: to parse, tokenize, compile, decode or serialize. Requests
//!   wait their turn for it, and whoever has it waits for nothing else.
//!
//! Each request draws on both through its [`Account`].

mod account;
pub(crate) mod costs;
mod held;
mod unread;
mod work;

use std::sync::Arc;

pub(crate) use self::account::{Account, Held, Scope};
use self::held::Holdings;
pub(crate) use self::unread::Sending;
use self::unread::UnreadReplies;
pub(crate) use self::work::Work;
use self::work::WorkQueue;

/// Tells apart the API keys that share the budget.
pub(crate) type KeyId = [u8; 32];

/// Its clones share the memory.
#[derive(Clone)]
pub struct Budget(Arc<Parts>);

struct Parts {
    held: Holdings,
    work: Arc<WorkQueue>,
    unread: UnreadReplies,
}

impl Budget {
    /// At most `workers` large pieces of work run at once. Install the metrics' recorder first.
    pub fn new(bytes: usize, workers: usize) -> Self {
        metrics::gauge!("penstock_router_memory_limit_bytes").set(bytes as f64);
        metrics::counter!(held::REFUSALS).increment(0);
        let gauge = |part: &'static str| metrics::gauge!("penstock_router_memory_bytes", "part" => part);
        let waiting = metrics::gauge!("penstock_router_memory_waiting");
        Self::of(bytes, workers, [gauge("held"), gauge("work"), waiting])
    }

    /// Resolves once work that needed much memory has ended since it last did, so that the allocator can be trimmed.
    pub async fn much_is_freed(&self) {
        self.0.work.much_is_freed.notified().await;
    }

    /// Makes one that only limits the large pieces of work that run at once, for callers inside the process.
    pub(crate) fn unlimited(workers: usize) -> Self {
        Self::of(usize::MAX / 2, workers, std::array::from_fn(|_| metrics::Gauge::noop()))
    }

    fn of(bytes: usize, workers: usize, [held, work, waiting]: [metrics::Gauge; 3]) -> Self {
        Self(Arc::new(Parts {
            held: Holdings::new(bytes - bytes / 4, held),
            work: Arc::new(WorkQueue::new(bytes / 4, workers, work, waiting)),
            unread: UnreadReplies::default(),
        }))
    }
}
