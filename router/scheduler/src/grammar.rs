//! The scheduler's view of a grammar, for structured output.

use penstock_protocol::{Mask, Token};

/// Says which tokens may follow one sequence's output. It stays with the sequence through forks and preemption.
pub trait GrammarMatcher: Send {
    fn fork(&self) -> Box<dyn GrammarMatcher>;

    /// Each call's `output` begins with that of the call before. An error fails the request.
    fn allowed(&mut self, output: &[Token]) -> Result<Mask, GrammarError>;

    /// Whether it may forbid a token after `output`, or after up to `drafted` more. If not, no masks are sent. `output`
    /// counts as that of a call to `allowed`.
    fn may_forbid(&mut self, _output: &[Token], _drafted: usize) -> bool {
        true
    }

    /// The likeliest tokens for the text that must follow `output`, from one up to `most` of them, or none if there is
    /// a choice. The model may yet spell that text with other tokens. `output` counts as that of a call to `allowed`.
    fn forced(&mut self, output: &[Token], most: usize) -> Vec<Token>;

    /// The masks after `output` and after each token of a `draft`, or none if they would forbid nothing.
    fn masks(&mut self, output: &[Token], draft: &[Token]) -> Result<Vec<Mask>, GrammarError> {
        if !self.may_forbid(output, draft.len()) {
            return Ok(Vec::new());
        }
        let mut masks = vec![self.allowed(output)?];
        if !draft.is_empty() {
            // A draft may break the grammar, or lead it where it fails. Only the masks end there.
            let (mut ahead, drafted) = (self.fork(), [output, draft].concat());
            masks.extend((output.len() + 1..=drafted.len()).map_while(|len| ahead.allowed(&drafted[..len]).ok()));
        }
        Ok(masks)
    }
}

/// Gives the scheduler what a sequence's [`GrammarMatcher`] says, which may be computed elsewhere and take its time.
/// Each call's `output` begins with that of the call before.
pub trait MaskSource: Send {
    fn fork(&self) -> Box<dyn MaskSource>;

    /// Whether its masks take so long that a step should not be planned to wait for one.
    fn is_slow(&self) -> bool;

    /// Begins the mask after `output`, and returns whether a step that is planned now can count on it. If not, the
    /// sequence sits the step out, and the source must see to it that another is planned once the mask is ready.
    fn is_ready(&mut self, output: &[Token]) -> bool;

    /// Begins the [masks](GrammarMatcher::masks) for a step that is under way.
    fn begin(&mut self, output: &[Token], draft: &[Token]);

    /// Those masks, which may end before the draft does. `None` means that the first is late, and preempts the sequence.
    fn take_masks(&mut self, output: &[Token], draft: &[Token]) -> Option<Result<Vec<Mask>, GrammarError>>;

    /// The [forced](GrammarMatcher::forced) tokens, or none if they are not known in time.
    fn forced(&mut self, output: &[Token], most: usize) -> Vec<Token>;
}

impl Clone for Box<dyn MaskSource> {
    fn clone(&self) -> Self {
        self.fork()
    }
}

impl Clone for Box<dyn GrammarMatcher> {
    fn clone(&self) -> Self {
        self.fork()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GrammarError {
    #[error("the model's vocabulary has no token that the grammar allows next")]
    NoTokenAllowed,
    /// The parser gave up, for example at one of its limits. This holds its own explanation.
    #[error("the grammar cannot go on: {0}")]
    Parser(String),
    #[error("the server has no memory left for the grammar (--max-router-memory); ask again later")]
    OutOfMemory,
}
