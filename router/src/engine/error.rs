//! Why the engine gave a request no answer.

use penstock_scheduler::Failure;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum EngineError {
    #[error(transparent)]
    Failed(#[from] Failure),
    #[error("the request's output was left unread for more than --max-unread-tokens")]
    OutputUnread,
    /// The step loop's thread has ended.
    #[error("the engine has stopped")]
    Stopped,
    /// The server is shutting down, for the reason that it gave.
    #[error("{0}")]
    Aborted(String),
}
