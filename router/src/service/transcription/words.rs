//! Groups timed tokens into words, by the rules of transformers' pipeline.

use super::transcript::Word;

/// Punctuation that belongs to the word after it, and that which belongs to the word before it.
const OPENING: &str = "\"'“¡¿([{-";
const CLOSING: &str = "\"'.。,，!！?？:：”)]}、";

/// Each token has its bytes, its start and its end. Without spaces, every whole character or token is a word.
pub(super) fn words(tokens: impl Iterator<Item = (Vec<u8>, f64, f64)>, has_spaces: bool) -> Vec<Word> {
    let mut pieces: Vec<(Vec<u8>, f64, f64)> = Vec::new();
    for (bytes, start, end) in tokens {
        let lacks_bytes = |piece: &[u8]| str::from_utf8(piece).is_err_and(|error| error.error_len().is_none());
        match pieces.last_mut() {
            Some(last) if lacks_bytes(&last.0) => {
                last.0.extend(bytes);
                last.2 = end;
            }
            _ => pieces.push((bytes, start, end)),
        }
    }
    let pieces = pieces.into_iter().map(|(bytes, start, end)| Word {
        word: String::from_utf8_lossy(&bytes).into_owned(),
        start,
        end,
    });
    let is_mark =
        |text: &str, is_wanted: &dyn Fn(char) -> bool| text.chars().count() == 1 && text.chars().all(is_wanted);
    let begins_word = |text: &str| text.starts_with(' ') || is_mark(text.trim(), &|it| it.is_ascii_punctuation());
    let words = joined(pieces, |_, next| has_spaces && !begins_word(next));
    let opens = |text: &str| text.starts_with(' ') && text.chars().all(|it| it == ' ' || OPENING.contains(it));
    let words = joined(words, |last, _| opens(last));
    let words = joined(words, |last, next| !last.ends_with(' ') && is_mark(next, &|it| CLOSING.contains(it)));
    let trimmed = words.into_iter().map(|word| Word { word: word.word.trim().to_owned(), ..word });
    trimmed.filter(|word| !word.word.is_empty()).collect()
}

/// Appends each word to the one before it, if their texts `belong` together.
fn joined(words: impl IntoIterator<Item = Word>, belong: impl Fn(&str, &str) -> bool) -> Vec<Word> {
    let mut all: Vec<Word> = Vec::new();
    for next in words {
        match all.last_mut() {
            Some(last) if belong(&last.word, &next.word) => {
                last.word += &next.word;
                last.end = next.end;
            }
            _ => all.push(next),
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each token takes one second.
    fn timed(tokens: &[&[u8]], has_spaces: bool) -> String {
        let tokens = tokens.iter().zip(0..).map(|(bytes, at)| (bytes.to_vec(), f64::from(at), f64::from(at + 1)));
        words(tokens, has_spaces).iter().map(|it| format!("{} {}-{};", it.word, it.start, it.end)).collect()
    }

    #[test]
    fn punctuation_stays_with_its_word() {
        let tokens = [" Pen", "stock", ",", " (", "it", "'s", ")", " -", " so", "."].map(str::as_bytes);
        assert_eq!(timed(&tokens, true), "Penstock, 0-3;(it's) 3-7;- so. 7-10;");
    }

    #[test]
    fn a_character_of_several_tokens_is_one_word() {
        let tokens: [&[u8]; 4] = ["水".as_bytes(), b"\xe8\xbb", b"\x8a", "。".as_bytes()];
        assert_eq!(timed(&tokens, false), "水 0-1;車。 1-4;");
    }
}
