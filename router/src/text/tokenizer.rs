use std::collections::HashSet;
use std::path::Path;

use penstock_protocol::{LoadError, Token};
use tokenizers::{PostProcessor, TruncationDirection};

/// Cutting a text changes only the tokens near the cut: fewer than this.
const CUT_MARGIN: usize = 64;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    special: HashSet<Token>,
}

impl Tokenizer {
    pub fn load(folder: &Path) -> Result<Self, LoadError> {
        let path = folder.join("tokenizer.json");
        let save =
            "Save the tokenizer beside the model: `AutoTokenizer.from_pretrained(base).save_pretrained(folder)`.";
        let fault =
            |error: &dyn std::fmt::Display| LoadError::new(format!("cannot read {}: {error}", path.display()), save);
        let bytes = std::fs::read(&path).map_err(|error| fault(&error))?;
        let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        tokenizers::Tokenizer::from_bytes(json).and_then(Self::new).map_err(|error| fault(&error))
    }

    pub(crate) fn new(mut inner: tokenizers::Tokenizer) -> tokenizers::Result<Self> {
        // A trainer's last settings are saved with the file, and would cut or pad every prompt in silence.
        inner.with_truncation(None)?.with_padding(None);
        let added = inner.get_added_tokens_decoder();
        Ok(Self { special: added.into_iter().filter(|(_, token)| token.special).map(|(id, _)| id).collect(), inner })
    }

    pub fn id_of(&self, token: &str) -> Option<Token> {
        self.inner.token_to_id(token)
    }

    /// With `keep_last`, the tokens that `add_special` adds survive the cut and count towards it.
    pub(crate) fn encode(
        &self,
        text: &str,
        add_special: bool,
        keep_last: Option<usize>,
    ) -> tokenizers::Result<Vec<Token>> {
        let Some(count) = keep_last else { return Ok(self.inner.encode_fast(text, add_special)?.get_ids().to_vec()) };
        let added = self.inner.get_post_processor().filter(|_| add_special).map_or(0, |it| it.added_tokens(false));
        let mut encoding = self.inner.encode_fast(text, false)?;
        encoding.truncate(count.saturating_sub(added), 0, TruncationDirection::Left);
        encoding.take_overflowing();
        Ok(self.inner.post_process(encoding, None, add_special)?.get_ids().to_vec())
    }

    /// A count that `text` is sure to pass, if a part of it is past `limit` already. That spares tokenizing megabytes.
    pub(crate) fn count_if_far_past(&self, text: &str, limit: usize) -> tokenizers::Result<Option<usize>> {
        let mut bytes = 8 * (limit + CUT_MARGIN);
        while 2 * bytes < text.len() {
            let cut = (0..=bytes).rfind(|&at| text.is_char_boundary(at)).unwrap_or(0);
            let count = self.inner.encode_fast(&text[..cut], false)?.len().saturating_sub(CUT_MARGIN);
            if count > limit {
                return Ok(Some(count));
            }
            bytes *= 4;
        }
        Ok(None)
    }

    pub(crate) fn is_special(&self, token: Token) -> bool {
        self.special.contains(&token)
    }

    /// An id that the tokenizer lacks, as in a padded vocabulary, has no text.
    pub(crate) fn decode(&self, tokens: &[Token]) -> tokenizers::Result<String> {
        self.inner.decode(tokens, false)
    }

    /// A token's text as it would read in the middle of others.
    pub(crate) fn text_of(&self, token: Token) -> tokenizers::Result<String> {
        // Many decoders drop the space that a first token begins with, so the second of two is the true one.
        let (once, twice) = (self.decode(&[token])?, self.decode(&[token, token])?);
        Ok(twice.strip_prefix(&once).filter(|_| !self.is_special(token)).map_or_else(|| once.clone(), str::to_owned))
    }
}
