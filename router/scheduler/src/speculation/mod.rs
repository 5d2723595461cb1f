//! The parts of speculative decoding that know nothing of jobs: proposers, acceptance statistics and the cost model.

mod costs;
mod hit_rate;
mod ngrams;
mod settings;
mod sizing;
mod stats;

use penstock_protocol::Token;

pub(crate) use self::costs::{CostModel, StepShape};
pub(crate) use self::hit_rate::HitRate;
pub(crate) use self::ngrams::NgramProposer;
pub(crate) use self::settings::COMPUTE_BOUND_ROWS;
pub use self::settings::Speculation;
pub(crate) use self::sizing::{ModelEstimate, Proposal, size_drafts};
pub use self::stats::DraftCounts;
pub(crate) use self::stats::{AcceptanceStats, Proposer};

/// The draft model is left alone for this many tokens when it has no room, and for twice as many each further time.
const FIRST_PAUSE: usize = 8;

/// One job's state of speculative decoding.
#[derive(Default)]
pub(crate) struct DraftState {
    /// It is built when a step first has room for drafts, and updated only in such steps.
    pub(crate) ngrams: Option<Box<NgramProposer>>,
    /// How many of the sequence's tokens the draft model has read.
    pub(crate) model_read: usize,
    /// The length from which the draft model is asked again, after it had no position, block or slot for a draft.
    pub(crate) model_resumes_at: usize,
    /// How often in a row that has happened.
    model_refusals: u32,
    pub(crate) acceptance: HitRate,
    /// Who proposed the draft that is being verified, if there is one.
    pub(crate) in_flight: Option<Proposer>,
    /// That draft, if the scheduler made it and its grammar masks are still to be built.
    pub(crate) guided: Vec<Token>,
    /// Whether a step with a draft has failed. The job then gets no more drafts.
    pub(crate) has_failed: bool,
}

impl DraftState {
    /// Notes that the sequence has stopped running, so that the draft model has forgotten it.
    pub(crate) fn stop(&mut self) {
        (self.model_read, self.model_resumes_at, self.model_refusals, self.in_flight) = (0, 0, 0, None);
        self.guided.clear();
    }

    /// Notes the draft model's answer for a sequence of `len` tokens.
    pub(crate) fn note_model_draft(&mut self, len: usize, drafted: usize, accepted: usize) {
        self.acceptance.add_draft(drafted, accepted);
        if drafted == 0 {
            // It forgets a sequence that it has no room for.
            (self.model_read, self.model_resumes_at) = (0, len + (FIRST_PAUSE << self.model_refusals));
            self.model_refusals += 1;
        } else {
            // It never reads the last token that it drafts.
            (self.model_read, self.model_refusals) = (len + accepted.min(drafted - 1), 0);
        }
    }
}
