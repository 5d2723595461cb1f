//! The two kinds of message, and the order in which they come.

use serde::{Deserialize, Serialize};

use crate::{
    AdapterLoads, AdapterOrders, CacheSize, FreeMemory, LoadError, Masks, ModelDrafts, Setup, Step, StepOutput,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToShard {
    /// The first message. A shard on the CPU answers `Ready`, and one on a GPU answers `WarmedUp`.
    Load(Box<Setup>),
    /// Follows `WarmedUp`, with the same size for every shard. The answer is `Ready`.
    AllocateCache(CacheSize),
    /// Each step is answered by one `Output`. A shard on a GPU keeps two steps in flight, so it sends that answer only
    /// when it gets the next step or a `Flush`.
    Step(Step),
    /// Follows a step that is [`masked`](Step::masked).
    Masks(Masks),
    /// Asks for the output of the step in flight, when there is no next step to send.
    Flush,
    /// Has the next steps on the CPU use this part of the threads, since other models need the rest. It has no answer.
    UseThreads(f32),
    /// Gives the memory of a KV cache on the CPU back to the system, with all that it held. It has no answer.
    EmptyCache,
    /// May come between any two steps, if the setup says so. The answer is `Adapters`.
    Adapters(AdapterOrders),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromShard {
    /// The shard has run its largest step on its GPU, and the KV cache can have the memory that is left.
    WarmedUp(FreeMemory),
    /// The shard takes steps from here on, and runs them with the named kernels.
    Ready {
        kernels: String,
    },
    /// Comes in place of `WarmedUp` or `Ready`. The shard then exits.
    LoadFailed(LoadError),
    /// See [`Step::reports_drafts`].
    Drafts(ModelDrafts),
    Output(StepOutput),
    Adapters(AdapterLoads),
}

impl FromShard {
    pub fn into_output(self) -> Option<StepOutput> {
        if let Self::Output(output) = self { Some(output) } else { None }
    }
}
