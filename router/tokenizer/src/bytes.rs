//! The bytes that a token stands for, which may be a part of a character.

use penstock_protocol::Token;

use crate::Tokenizer;

impl Tokenizer {
    /// Returns the token's bytes as they would read in the middle of other tokens.
    pub fn bytes_of(&self, token: Token) -> tokenizers::Result<Vec<u8>> {
        let text = self.text_of(token)?;
        let piece = || self.output().id_to_token(token).filter(|_| text.contains(char::REPLACEMENT_CHARACTER));
        let spelled = |piece: String| match piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
            Some(digits) => u8::from_str_radix(digits, 16).ok().map(|byte| vec![byte]),
            None => piece.chars().map(byte_level).collect(),
        };
        Ok(piece().and_then(spelled).unwrap_or_else(|| text.into_bytes()))
    }

    /// Whether a word's token loses its space when it is the first of a text, as with SentencePiece.
    pub fn drops_first_space(&self) -> bool {
        let word = ["▁the", "▁a", "▁"].into_iter().find_map(|piece| self.id_of(piece));
        word.is_some_and(|word| self.decode(&[word]).is_ok_and(|text| !text.starts_with(' ')))
    }
}

/// A byte-level vocabulary writes each printable byte as itself, and the others in their order from U+0100 on.
fn byte_level(letter: char) -> Option<u8> {
    let is_printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
    match u8::try_from(letter) {
        Ok(byte) => Some(byte).filter(is_printable),
        Err(_) => (0..=u8::MAX).filter(|byte| !is_printable(byte)).nth(letter as usize - 0x100),
    }
}

#[cfg(test)]
mod tests {
    use tokenizers::pre_tokenizers::byte_level::ByteLevel;

    #[test]
    fn each_letter_of_the_byte_level_alphabet_is_another_byte() {
        let mut bytes: Vec<_> = ByteLevel::alphabet().into_iter().filter_map(super::byte_level).collect();
        bytes.sort_unstable();
        assert!(bytes.into_iter().eq(0..=u8::MAX));
        assert_eq!(['Ġ', 'Ċ', 'Ã', '▁'].map(super::byte_level), [Some(b' '), Some(b'\n'), Some(0xc3), None]);
    }
}
