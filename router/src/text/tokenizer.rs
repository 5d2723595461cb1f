use std::collections::HashSet;
use std::path::Path;

use penstock_protocol::{LoadError, Token};
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{Encoding, TruncationDirection};

use super::load::{self, Segmenter};
use super::passage::Pairing;
use super::{CleanUp, Languages, Prompt, files};

/// The tokens that go around a text's own.
#[derive(Clone, Debug, Default)]
pub(crate) struct Frame {
    pub(crate) before: Vec<Token>,
    pub(super) after: Vec<Token>,
}

/// How many tokens of an input are kept, and from which end.
#[derive(Clone, Copy)]
pub(crate) struct Truncation {
    pub(crate) count: usize,
    pub(crate) keeps_start: bool,
}

pub struct Tokenizer {
    pub(super) input: tokenizers::Tokenizer,
    /// Cuts text into pieces where `input` only numbers them.
    pub(super) segmenter: Option<Segmenter>,
    pub(crate) frame: Frame,
    pub(super) pairing: Pairing,
    /// Whether a passage that is too long loses its start, not its end.
    pub(crate) cuts_start: bool,
    pub(crate) languages: Option<Languages>,
    /// Its `clean_up_tokenization_spaces`. There is none where transformers passes over that setting.
    pub(super) cleans_up: Option<bool>,
    /// For a model that writes with another vocabulary than it reads.
    separate_output: Option<tokenizers::Tokenizer>,
    special: HashSet<Token>,
}

impl Tokenizer {
    pub fn load(folder: &Path) -> Result<Self, LoadError> {
        load::load(folder)
    }

    /// Of the files that a model `has`, those that its tokenizer, its settings and its chat template are read from.
    pub fn files(has: impl Fn(&str) -> bool) -> Vec<&'static str> {
        files::needed(has)
    }

    /// Whether the folder has a vocabulary in some form. Settings alone are no tokenizer.
    pub fn is_in(folder: &Path) -> bool {
        !files::vocabulary_files(&|file| folder.join(file).exists()).is_empty()
    }

    pub(super) fn new(
        mut input: tokenizers::Tokenizer,
        separate_output: Option<tokenizers::Tokenizer>,
    ) -> tokenizers::Result<Self> {
        let cuts_start = input.get_truncation().is_some_and(|it| it.direction == TruncationDirection::Left);
        // A trainer's last settings are saved with the file, and would cut or pad every prompt in silence.
        input.with_truncation(None)?.with_padding(None);
        let added = separate_output.as_ref().unwrap_or(&input).get_added_tokens_decoder();
        let special = added.into_iter().filter(|(_, token)| token.special).map(|(id, _)| id).collect();
        let frame = Frame::of(&input)?;
        let pairing = Pairing::from_frame(&frame, false);
        Ok(Self {
            frame,
            pairing,
            cuts_start,
            input,
            segmenter: None,
            languages: None,
            cleans_up: None,
            separate_output,
            special,
        })
    }

    /// Has it read every text in lower case. Special tokens are found before that, and stay what they are.
    pub fn lower_case(&mut self) -> Result<(), LoadError> {
        let steps = [Lowercase.into()].into_iter().chain(self.input.get_normalizer().cloned()).collect();
        self.input.with_normalizer(Some(Sequence::new(steps))).map(drop).map_err(|error| {
            LoadError::new(format!("the tokenizer cannot lower the case: {error}"), "Set `do_lower_case` to false.")
        })
    }

    pub(super) fn output(&self) -> &tokenizers::Tokenizer {
        self.separate_output.as_ref().unwrap_or(&self.input)
    }

    /// Its id in the model's output.
    pub fn id_of(&self, token: &str) -> Option<Token> {
        self.output().token_to_id(token)
    }

    /// Whether an id means the same in the model's input and in its output.
    pub fn has_one_vocabulary(&self) -> bool {
        self.separate_output.is_none()
    }

    /// The first id that is one token here and another in `other`, and those two. Either may have more ids than the
    /// other, and special tokens may have other names.
    pub fn first_difference(&self, other: &Self) -> Option<(Token, [String; 2])> {
        [(&self.input, &other.input), (self.output(), other.output())].into_iter().find_map(|(ours, theirs)| {
            let differences = ours.get_vocab(true).into_values().filter_map(|id| {
                let tokens = [ours.id_to_token(id)?, theirs.id_to_token(id)?];
                (tokens[0] != tokens[1] && !(self.is_special(id) && other.is_special(id))).then_some((id, tokens))
            });
            differences.min()
        })
    }

    pub(crate) fn encode(
        &self,
        prompt: &Prompt,
        frame: &Frame,
        cut: Option<Truncation>,
    ) -> tokenizers::Result<Vec<Token>> {
        let tokens = match (&prompt.typed, cut) {
            (Some(_), _) => self.encode_prompt(prompt)?,
            (None, Some(cut)) => self.encode_side(&prompt.text, cut.count, !cut.keeps_start)?,
            (None, None) => self.encode_bare(&prompt.text)?,
        };
        Ok(frame.around(&tokens, cut))
    }

    fn encode_prompt(&self, prompt: &Prompt) -> tokenizers::Result<Vec<Token>> {
        Ok(self.encode_spanned(prompt, &Frame::default())?.into_iter().map(|token| token.id).collect())
    }

    pub(super) fn encode_bare(&self, text: &str) -> tokenizers::Result<Vec<Token>> {
        match &self.segmenter {
            Some(_) => self.encode_prompt(&text.into()),
            None => Ok(self.input.encode_fast(text, false)?.get_ids().to_vec()),
        }
    }

    pub(crate) fn is_special(&self, token: Token) -> bool {
        self.special.contains(&token)
    }

    /// An id that the tokenizer lacks, as in a padded vocabulary, has no text.
    pub(crate) fn decode(&self, tokens: &[Token]) -> tokenizers::Result<String> {
        self.output().decode(tokens, false)
    }

    /// What transformers does to a decoded text, where a request may have `asked` for or against cleaning up spaces.
    pub(crate) fn clean_up(&self, asked: Option<bool>) -> CleanUp {
        // The classes that run SentencePiece itself, Marian's and M2M-100's, strip their text.
        CleanUp::new(self.segmenter.is_some(), self.cleans_up.is_some_and(|saved| asked.unwrap_or(saved)))
    }

    /// A token's text as it would read in the middle of others.
    pub(crate) fn text_of(&self, token: Token) -> tokenizers::Result<String> {
        // Many decoders drop the space that a first token begins with, so the second of two is the true one.
        let (once, twice) = (self.decode(&[token])?, self.decode(&[token, token])?);
        Ok(twice.strip_prefix(&once).filter(|_| !self.is_special(token)).map_or_else(|| once.clone(), str::to_owned))
    }
}

impl Frame {
    /// The frame survives a cut, and counts towards it.
    pub(crate) fn around(&self, tokens: &[Token], cut: Option<Truncation>) -> Vec<Token> {
        let room = cut.map_or(usize::MAX, |cut| cut.count.saturating_sub(self.before.len() + self.after.len()));
        let lost = tokens.len().saturating_sub(room);
        let kept =
            if cut.is_some_and(|cut| cut.keeps_start) { &tokens[..tokens.len() - lost] } else { &tokens[lost..] };
        [&self.before, kept, &self.after].concat()
    }

    /// What the tokenizer's post-processor puts around a text.
    fn of(tokenizer: &tokenizers::Tokenizer) -> tokenizers::Result<Self> {
        const TEXT: Token = Token::MAX;
        let text = Encoding::from_tokens(vec![tokenizers::Token::new(TEXT, "text".into(), (0, 4))], 0);
        let framed = tokenizer.post_process(text, None, true)?;
        match framed.get_ids().split(|&token| token == TEXT).collect::<Vec<_>>()[..] {
            [before, after] => Ok(Self { before: before.to_vec(), after: after.to_vec() }),
            _ => Err("its `post_processor` must have the text exactly once".into()),
        }
    }
}
