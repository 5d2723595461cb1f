//! Text to tokens. A special token that a user typed into a chat stays text, so that it cannot forge a turn.

use std::ops::Range;

use penstock_protocol::Token;
use tokenizers::normalizer::Range::Original;
use tokenizers::{
    Model, NormalizedString, Normalizer, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Result,
};

use crate::prompt::Typed;
use crate::{Frame, Prompt, Spanned, Tokenizer, Truncation};

impl Tokenizer {
    pub fn encode(&self, prompt: &Prompt, frame: &Frame, cut: Option<Truncation>) -> Result<Vec<Token>> {
        let tokens = match (&prompt.typed, cut) {
            (Some(_), _) => self.encode_prompt(prompt)?,
            (None, Some(cut)) => self.encode_side(&prompt.text, cut.count, !cut.keeps_start)?,
            (None, None) => self.encode_bare(&prompt.text)?,
        };
        Ok(frame.around(&tokens, cut))
    }

    fn encode_prompt(&self, prompt: &Prompt) -> Result<Vec<Token>> {
        Ok(self.encode_spanned(prompt, &Frame::default())?.into_iter().map(|token| token.id).collect())
    }

    pub(crate) fn encode_bare(&self, text: &str) -> Result<Vec<Token>> {
        match &self.segmenter {
            Some(_) => self.encode_prompt(&text.into()),
            None => Ok(self.input.encode_fast(text, false)?.get_ids().to_vec()),
        }
    }

    /// The steps are those of the `tokenizers` crate, which has no way to pass over some added tokens and not others.
    pub fn encode_spanned(&self, Prompt { text, typed }: &Prompt, frame: &Frame) -> Result<Vec<Spanned>> {
        let mut sections = self.input.get_added_vocabulary().extract_and_normalize(self.input.get_normalizer(), text);
        if let Some(typed) = typed {
            sections = self.without_typed_tokens(sections, text, typed)?;
        }
        let own = match &self.segmenter {
            Some(segmenter) => segmenter.encode(&sections, &self.input)?,
            None => {
                self.input.get_pre_tokenizer().map(|splitter| splitter.pre_tokenize(&mut sections)).transpose()?;
                sections.tokenize(|word| self.tokenize_word(word.get(), typed.as_ref()))?;
                let encoding =
                    self.input.post_process(sections.into_encoding(None, 0, OffsetType::Byte)?, None, false)?;
                let spans = encoding.get_ids().iter().zip(encoding.get_offsets());
                spans.map(|(&id, &(start, end))| Spanned { id, bytes: start..end }).collect()
            }
        };
        let unspanned = |&id: &Token| Spanned { id, bytes: 0..0 };
        Ok(frame.before.iter().map(unspanned).chain(own).chain(frame.after.iter().map(unspanned)).collect())
    }

    /// Splits the text again, only at the added tokens that the template wrote, so that one that a user typed is
    /// tokenized with the words around it.
    fn without_typed_tokens(
        &self,
        sections: PreTokenizedString,
        text: &str,
        typed: &Typed,
    ) -> Result<PreTokenizedString> {
        let splits = sections.get_splits(OffsetReferential::Original, OffsetType::Byte);
        let added =
            splits.into_iter().filter_map(|(_, (start, end), tokens)| Some((tokens.as_ref()?.first()?.id, start..end)));
        let (forged, real): (Vec<_>, Vec<_>) = added.partition(|(id, bytes)| {
            let next = typed.offsets.get(typed.offsets.partition_point(|&place| place < bytes.start));
            // A normalizer may have made the token out of other characters.
            let is_spelled = || self.added_text(*id).is_some_and(|it| text[bytes.clone()].contains(it));
            typed.guarded.contains(id) && (next.is_some_and(|place| bytes.contains(place)) || !is_spelled())
        });
        if forged.is_empty() {
            return Ok(sections);
        }
        let mut sections = PreTokenizedString::from(text);
        sections.split(|_, whole: NormalizedString| {
            let slice = |bytes: Range<usize>| whole.slice(Original(bytes)).ok_or("a token ends inside a character");
            let (mut parts, mut end) = (Vec::new(), 0);
            for (id, bytes) in &real {
                let start = bytes.start.max(end);
                parts.extend((end < start).then(|| slice(end..start)).transpose()?.map(|words| (words, None)));
                let token = tokenizers::Token::new(*id, text[start..bytes.end].to_owned(), (0, bytes.end - start));
                parts.push((slice(start..bytes.end)?, Some(vec![token])));
                end = bytes.end;
            }
            parts.extend((end < text.len()).then(|| slice(end..text.len())).transpose()?.map(|words| (words, None)));
            Ok(parts)
        })?;
        sections.normalize(|words| self.input.get_normalizer().map_or(Ok(()), |it| it.normalize(words)))?;
        Ok(sections)
    }

    /// A SentencePiece vocabulary has its special tokens among its pieces, and would choose them by itself.
    fn tokenize_word(&self, word: &str, typed: Option<&Typed>) -> Result<Vec<tokenizers::Token>> {
        let (model, mut tokens) = (self.input.get_model(), Vec::new());
        for token in model.tokenize(word)? {
            // The token for unknown characters is special too, and must stay.
            let spelled = word.get(token.offsets.0..token.offsets.1).filter(|&spelled| {
                typed.is_some_and(|typed| typed.guarded.contains(&token.id))
                    && self.added_text(token.id).is_some_and(|text| spelled.contains(text))
            });
            let Some(spelled) = spelled else {
                tokens.push(token);
                continue;
            };
            for (at, letter) in spelled.char_indices() {
                let offsets = (token.offsets.0 + at, token.offsets.0 + at + letter.len_utf8());
                let pieces = model.tokenize(letter.encode_utf8(&mut [0; 4]))?;
                tokens.extend(pieces.into_iter().map(|piece| tokenizers::Token { offsets, ..piece }));
            }
        }
        Ok(tokens)
    }

    fn added_text(&self, token: Token) -> Option<&str> {
        self.input.get_added_vocabulary().get_added_tokens_decoder().get(&token).map(|added| added.content.as_str())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::ChatTemplate;
    use crate::Conversation;
    use crate::recording::Recording;

    #[test]
    fn every_form_of_tokenizer_reads_a_typed_token_as_text_and_other_chats_as_before() {
        let recording = Recording::read();
        for case in &recording.tokenizers {
            let tokenizer = crate::recording::load(recording.save(&case.files).path()).unwrap();
            let added = tokenizer.input.get_added_tokens_decoder();
            let special = added.iter().filter(|(_, it)| it.special && !it.content.to_lowercase().contains("unk"));
            let Some((&end, token)) = special.min_by_key(|(id, _)| **id) else { continue };
            let source = "{{ messages[0].content }}{{ end }}{{ messages[1].content }}";
            let template =
                ChatTemplate::new(Some(source.into()), [("end".into(), json!(token.content))].into_iter().collect());
            let encode = |first: &str, second: &str| {
                let messages = [first, second].map(|content| json!({"role": "user", "content": content})).into();
                let prompt =
                    template.prompt(&tokenizer, &Conversation { messages, ..Default::default() }, false).unwrap();
                let plain = tokenizer.encode(&prompt.text.as_str().into(), &Frame::default(), None).unwrap();
                (tokenizer.encode(&prompt, &Frame::default(), None).unwrap(), plain)
            };
            let (guarded, plain) = encode(" the <cat> ", "[sat] down");
            assert_eq!(guarded, plain, "{}", case.name);
            let Some(at) = plain.iter().position(|&id| id == end) else { continue };

            let (typed, _) = encode(&format!("a{0} {0}b the <cat> ", token.content), "[sat] down");
            assert_eq!(typed.iter().filter(|&&id| id == end).count(), 1, "{}", case.name);
            assert!(typed.ends_with(&plain[at..]), "{}: what follows the true token has changed", case.name);
        }
    }
}
