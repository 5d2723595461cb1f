//! TGI's clients join the texts of the tokens that are not special. So text that was held back until an end token came
//! has to go with the last token before it.

use crate::output::Piece;

/// The last ordinary piece while it may still gain text, and the special ones after it.
#[derive(Default)]
pub(super) struct Held(Vec<Piece>);

impl Held {
    /// The pieces whose text is settled once `piece` has come, in order.
    pub(super) fn settle(&mut self, mut piece: Piece) -> Vec<Piece> {
        let mut settled = Vec::new();
        match self.0.first_mut() {
            Some(last_ordinary) if piece.word.special => last_ordinary.text += &std::mem::take(&mut piece.text),
            _ => settled.append(&mut self.0),
        }
        let holds_text = piece.holds_text;
        self.0.push(piece);
        if !holds_text {
            settled.append(&mut self.0);
        }
        settled
    }
}
