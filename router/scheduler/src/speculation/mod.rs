//! The parts of speculative decoding that know nothing of jobs: proposers, acceptance statistics and the cost model.

mod hit_rate;
mod ngrams;
mod settings;
mod sizing;
mod stats;

pub(crate) use self::hit_rate::HitRate;
pub(crate) use self::ngrams::NgramProposer;
pub(crate) use self::settings::COMPUTE_BOUND_ROWS;
pub use self::settings::Speculation;
pub(crate) use self::sizing::{ModelEstimate, Proposal, size_drafts};
pub use self::stats::DraftCounts;
pub(crate) use self::stats::{AcceptanceStats, Proposer};

/// One job's state of speculative decoding.
#[derive(Default)]
pub(crate) struct DraftState {
    /// It is built when a step first has room for drafts, and updated only in such steps.
    pub(crate) ngrams: Option<Box<NgramProposer>>,
    /// How many of the sequence's tokens the draft model has read.
    pub(crate) model_read: usize,
    /// Whether the draft model has run out of positions or KV cache for this sequence.
    pub(crate) is_beyond_model: bool,
    pub(crate) acceptance: HitRate,
    /// Who proposed the draft that is being verified, if there is one.
    pub(crate) in_flight: Option<Proposer>,
    /// Whether a step with a draft has failed. The job then gets no more drafts.
    pub(crate) has_failed: bool,
}

impl DraftState {
    /// Notes that the sequence has stopped running, so that the draft model has forgotten it.
    pub(crate) fn stop(&mut self) {
        (self.model_read, self.is_beyond_model, self.in_flight) = (0, false, None);
    }
}
