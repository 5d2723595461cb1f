//! Incremental detokenization: turns tokens into text one at a time, without splitting a character or losing a space.
//!
//! A token's text depends on its neighbours, so each is decoded at the end of a short window, and what the window's
//! text has gained is the token's.

use penstock_protocol::Token;

use crate::Tokenizer;

const INCOMPLETE: char = char::REPLACEMENT_CHARACTER;
/// A character has at most this many bytes, and so tokens.
const CHARACTER_TOKENS: usize = 4;

#[derive(Clone, Default)]
pub struct Detokenizer {
    window: Vec<Token>,
    /// Where the tokens begin whose text is not yet complete.
    pending: usize,
    /// How many bytes of the window's text have been given out.
    given: usize,
}

impl Detokenizer {
    /// Starts a text that continues `prompt`. If the prompt `is_whole`, a replacement character at its end is a real
    /// one and not an incomplete character.
    pub fn after(tokenizer: &Tokenizer, prompt: &[Token], is_whole: bool) -> tokenizers::Result<Self> {
        let plain = prompt.iter().rev().filter(|&&token| !tokenizer.is_special(token));
        let (mut window, mut best) = (Vec::new(), (usize::MAX, Self::default()));
        // The window should start where a character does, and there the fewest bytes fail to decode.
        for &token in plain.take(CHARACTER_TOKENS) {
            window.insert(0, token);
            let text = tokenizer.decode(&window)?;
            let given = if is_whole { text.len() } else { text.trim_end_matches(INCOMPLETE).len() };
            let broken = text.chars().take_while(|&character| character == INCOMPLETE).count();
            if broken <= best.0 {
                best = (broken, Self { window: window.clone(), pending: window.len(), given });
            }
            if broken == 0 {
                break;
            }
        }
        Ok(best.1)
    }

    /// Returns the text that `token` completes. It is empty while a character lacks some of its bytes.
    pub fn push(&mut self, tokenizer: &Tokenizer, token: Token) -> tokenizers::Result<String> {
        self.window.push(token);
        let text = tokenizer.decode(&self.window)?;
        let gained = self.give(text.trim_end_matches(INCOMPLETE));
        if !gained.is_empty() && !text.ends_with(INCOMPLETE) {
            let newest = tokenizer.decode(&self.window[self.pending..])?;
            if !newest.starts_with(INCOMPLETE) {
                self.window.drain(..self.pending);
                self.given = newest.len();
            }
            self.pending = self.window.len();
        }
        Ok(gained)
    }

    /// Returns the bytes that never became a character, as the replacement characters that transformers gives for them.
    pub fn flush(&mut self, tokenizer: &Tokenizer) -> tokenizers::Result<String> {
        Ok(if self.holds_text() { self.give(&tokenizer.decode(&self.window)?) } else { String::new() })
    }

    /// Whether the next token is the first of a text, which many decoders write without its space.
    pub fn is_at_start(&self) -> bool {
        self.window.is_empty()
    }

    /// Whether it has tokens whose text is still to come.
    pub fn holds_text(&self) -> bool {
        self.pending < self.window.len()
    }

    fn give(&mut self, text: &str) -> String {
        let start = (self.given..text.len()).find(|&at| text.is_char_boundary(at)).unwrap_or(text.len());
        self.given = self.given.max(text.len());
        text[start..].to_owned()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use serde_json::{Value, json};
    use tokenizers::pre_tokenizers::byte_level::ByteLevel;

    use super::*;

    fn tokenizer(vocabulary: Vec<String>, merges: Value, normalizer: Value, pre: Value, decoder: Value) -> Tokenizer {
        let vocab: serde_json::Map<_, _> =
            vocabulary.into_iter().zip(0..).map(|(text, id)| (text, json!(id))).collect();
        let model = json!({"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": true});
        let file = json!({"normalizer": normalizer, "pre_tokenizer": pre, "decoder": decoder, "model": model});
        Tokenizer::new(file.to_string().parse().unwrap(), None).unwrap()
    }

    /// A byte-level tokenizer like GPT-2's. One token is a space and the first byte of a character.
    fn byte_level() -> Tokenizer {
        let mut alphabet: Vec<String> = ByteLevel::alphabet().into_iter().map(String::from).collect();
        alphabet.extend(["Ġa", "Ġð"].map(String::from));
        let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
        tokenizer(alphabet, json!(["Ġ a", "Ġ ð"]), Value::Null, level.clone(), level)
    }

    /// A tokenizer like Llama 2's, which strips a leading space and spells unknown characters in bytes.
    fn sentence_piece() -> Tokenizer {
        let pieces = (0..=255).map(|byte| format!("<0x{byte:02X}>")).chain(["▁", "a", "b", "▁a"].map(String::from));
        let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let normalizers = [json!({"type": "Prepend", "prepend": "▁"}), replace(" ", "▁")];
        let strip = json!({"type": "Strip", "content": " ", "start": 1, "stop": 0});
        let decoders = [replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"}), strip];
        let normalizer = json!({"type": "Sequence", "normalizers": normalizers});
        tokenizer(
            pieces.collect(),
            json!(["▁ a"]),
            normalizer,
            Value::Null,
            json!({"type": "Sequence", "decoders": decoders}),
        )
    }

    fn stream(tokenizer: &Tokenizer, prompt: &[Token], output: &[Token]) -> String {
        let mut detokenizer = Detokenizer::after(tokenizer, prompt, true).unwrap();
        let text: String = output.iter().map(|&token| detokenizer.push(tokenizer, token).unwrap()).collect();
        text + &detokenizer.flush(tokenizer).unwrap()
    }

    #[test]
    fn the_pieces_add_up_to_the_text_wherever_the_prompt_ends() {
        let tokenizers = [byte_level(), sentence_piece()];
        let config = Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
        proptest!(config, |(text in "[ab \né日🐧]{1,16}")| {
            for tokenizer in &tokenizers {
                let tokens = tokenizer.encode(&text.as_str().into(), &tokenizer.frame, None).unwrap();
                for cut in 0..tokens.len() {
                    let before = tokenizer.decode(&tokens[..cut]).unwrap();
                    if let Some(rest) = text.strip_prefix(&before) {
                        prop_assert_eq!(stream(tokenizer, &tokens[..cut], &tokens[cut..]), rest);
                    }
                }
            }
        });
    }

    #[test]
    fn a_replacement_character_that_ends_the_prompt_stays_there() {
        for tokenizer in [byte_level(), sentence_piece()] {
            let tokens = tokenizer.encode(&"é\u{fffd}é".into(), &Default::default(), None).unwrap();
            let (prompt, output) = tokens.split_at(tokens.len() - 2);
            assert_eq!(stream(&tokenizer, prompt, output), "é");
        }
    }

    #[test]
    fn bytes_that_are_no_character_read_as_they_do_when_decoded_at_once() {
        let tokenizer = byte_level();
        let config = Config { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Config::default() };
        proptest!(config, |(tokens in prop::collection::vec(0..260_u32, 1..24))| {
            prop_assert_eq!(stream(&tokenizer, &[], &tokens), tokenizer.decode(&tokens).unwrap());
        });
    }
}
