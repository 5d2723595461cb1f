//! Computes grammars' masks on threads of their own, so that a slow grammar holds up only its own request.
//!
//! A mask is computed while the shards run the forward pass, and the step waits for it only briefly. A request whose
//! masks take longer than a step is *slow*: its sequences sit steps out until their masks are ready.

mod pool;
mod source;

pub(super) use self::pool::MaskPool;
