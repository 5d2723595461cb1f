//! TGI's clients join the texts of the tokens that are not special. So text that was held back until an end token came
//! has to go with the last token before it.

use crate::service::Delta;

/// The last ordinary delta while it may still gain text, and the special ones after it.
#[derive(Default)]
pub(super) struct HeldDeltas(Vec<Delta>);

impl HeldDeltas {
    /// Returns the deltas whose text is final once `delta` has come, in order.
    pub(super) fn settle(&mut self, mut delta: Delta) -> Vec<Delta> {
        let mut settled = Vec::new();
        match self.0.first_mut() {
            Some(last_ordinary) if delta.token.special => last_ordinary.text += &std::mem::take(&mut delta.text),
            _ => settled.append(&mut self.0),
        }
        let holds_text = delta.holds_text;
        self.0.push(delta);
        if !holds_text {
            settled.append(&mut self.0);
        }
        settled
    }
}
