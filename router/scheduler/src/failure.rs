//! Why a request fails after it has been submitted.

use penstock_protocol::StepFailure;

use crate::grammar::GrammarError;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Step(#[from] StepFailure),
    #[error(transparent)]
    Grammar(#[from] GrammarError),
    #[error("the request's bans leave no beam a token to go on with")]
    NoBeamLeft,
    /// The shards crashed or froze each time that they ran this request.
    #[error(
        "the request's computation ended or stalled the model's process three times, at last with no other request \
         beside it; make it shorter, or see the server's log"
    )]
    PoisonRequest,
}

impl Failure {
    /// Whether the request itself is at fault, so that sending it again would not help.
    pub fn is_caused_by_request(&self) -> bool {
        match self {
            Self::Step(StepFailure::LogitsNotFinite | StepFailure::PooledNotFinite) => false,
            Self::Step(StepFailure::NoTokenLeft) | Self::Grammar(_) | Self::NoBeamLeft | Self::PoisonRequest => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_blamed_for_its_bans_and_not_for_the_models_numbers() {
        let failures = [Failure::NoBeamLeft, StepFailure::NoTokenLeft.into(), StepFailure::LogitsNotFinite.into()];
        assert_eq!(failures.map(|failure| failure.is_caused_by_request()), [true, true, false]);
    }
}
