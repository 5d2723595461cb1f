//! A transcript's text as it grows.

use std::sync::Arc;

use futures::SinkExt;
use futures::channel::mpsc::Sender;
use penstock_protocol::Token;
use penstock_tokenizer::{CleanUp, Detokenizer, Tokenizer};

use crate::error::Error;

/// The deltas that it sends add up to the whole text, which has no white space at either end.
pub(super) struct Text {
    tokenizer: Arc<Tokenizer>,
    /// The tokens from this one on are not text.
    end: Token,
    detokenizer: Detokenizer,
    clean_up: CleanUp,
    text: String,
    sent: usize,
    deltas: Option<Sender<String>>,
}

impl Text {
    pub(super) fn new(tokenizer: Arc<Tokenizer>, end: Token, deltas: Option<Sender<String>>) -> Self {
        let (detokenizer, clean_up) = (Detokenizer::default(), tokenizer.clean_up(None));
        Self { tokenizer, end, detokenizer, clean_up, text: String::new(), sent: 0, deltas }
    }

    /// It waits until the delta has been taken.
    pub(super) async fn push(&mut self, tokens: &[Token]) -> Result<(), Error> {
        let mut piece = String::new();
        for &token in tokens.iter().filter(|&&token| token < self.end) {
            piece += &self.detokenizer.push(&self.tokenizer, token)?;
        }
        self.write(piece, false).await
    }

    pub(super) async fn finish(mut self) -> Result<String, Error> {
        let rest = self.detokenizer.flush(&self.tokenizer)?;
        self.write(rest, true).await?;
        self.text.truncate(self.sent);
        Ok(self.text)
    }

    async fn write(&mut self, piece: String, is_last: bool) -> Result<(), Error> {
        let piece = self.clean_up.push(piece, is_last);
        self.text += if self.text.is_empty() { piece.trim_start() } else { &piece };
        let delta = self.text[self.sent..].trim_end();
        self.sent += delta.len();
        match self.deltas.as_mut().filter(|_| !delta.is_empty()) {
            Some(deltas) => deltas.send(delta.to_owned()).await.or(Err(Error::Incomplete)),
            None => Ok(()),
        }
    }
}
