//! N-gram proposals (prompt lookup): the text is guessed to go on as it did where its last tokens occurred before.
//!
//! Every token of the output is guessed and scored, whether or not the guess was sent as a draft. So the odds are known
//! before any row is spent on them.

use std::collections::HashMap;

use penstock_protocol::Token;

use super::hit_rate::HitRate;

/// The longest n-gram that is indexed. A match grows longer as its guesses come true.
const ORDER: usize = 4;
/// It marks the end of the source, and pads the key of a shorter n-gram.
const NO_TOKEN: Token = Token::MAX;
/// For matches of at least so many tokens, the hit rate that is assumed until the sequence has shown its own.
const PRIORS: [(usize, f32); 7] = [(1, 0.1), (2, 0.25), (3, 0.4), (4, 0.55), (6, 0.68), (10, 0.8), (16, 0.9)];
const PRIOR_WEIGHT: f32 = 6.0;
const LONG_MATCH: usize = PRIORS[PRIORS.len() - 1].0;
/// After an edit, a copy is looked for this far past the place where it broke off.
const EDIT_REACH: usize = 8;

#[derive(Default)]
pub(crate) struct NgramProposer {
    /// The source, the prompt, and the output so far.
    text: Vec<Token>,
    output_start: usize,
    /// For each n-gram, the index of the token that last followed it.
    followers: HashMap<[Token; ORDER], u32>,
    /// The index of the next guess.
    cursor: usize,
    /// How many tokens before the cursor match the end of the text.
    matched: usize,
    /// Where a match of some length last broke off.
    broke_at: usize,
    odds: [HitRate; PRIORS.len()],
}

impl NgramProposer {
    pub(crate) fn new(source: &[Token], prompt: &[Token]) -> Self {
        let mut ngrams = Self { output_start: source.len() + 1 + prompt.len(), ..Self::default() };
        source.iter().chain(&[NO_TOKEN]).chain(prompt).for_each(|&token| ngrams.push(token));
        ngrams.search();
        ngrams
    }

    /// Reads what is new of `output`.
    pub(crate) fn follow(&mut self, output: &[Token]) {
        for &token in &output[self.text.len() - self.output_start..] {
            let is_hit = self.matched > 0 && self.text[self.cursor] == token;
            if let Some(class) = class_of(self.matched) {
                self.odds[class].add(is_hit);
            }
            self.push(token);
            if is_hit {
                (self.cursor, self.matched) = (self.cursor + 1, self.matched + 1);
            } else {
                self.broke_at = if self.matched >= ORDER { self.cursor } else { self.broke_at };
                self.search();
            }
        }
    }

    /// The tokens to come, each with the chance that it and all before it are right. They may go on for ever.
    pub(crate) fn guesses(&self) -> impl Iterator<Item = (Token, f32)> {
        // A copy that reaches the end of the text goes on with what it has just written.
        let tokens = self.text[self.cursor..].iter().cycle().take_while(|&&token| token != NO_TOKEN);
        tokens.zip(self.matched..).scan(1.0, |chance, (&token, matched)| {
            let class = class_of(matched)?;
            *chance *= self.odds[class].chance(PRIORS[class].1, PRIOR_WEIGHT);
            Some((token, *chance))
        })
    }

    fn push(&mut self, token: Token) {
        self.followers.extend(keys(&self.text).map(|key| (key, self.text.len() as u32)));
        self.text.push(token);
    }

    /// Finds the longest match among a few places. Of equals, it takes the one that resumes the last copy soonest.
    fn search(&mut self) {
        let text = &self.text;
        let indexed = keys(text).filter_map(|key| self.followers.get(&key)).map(|&place| place as usize);
        let resumed = (self.broke_at + 1..text.len()).take(EDIT_REACH).rev();
        let matched = |place: usize| {
            text[..place].iter().rev().zip(text.iter().rev()).take(LONG_MATCH).take_while(|(a, b)| a == b).count()
        };
        let best = indexed.chain(resumed).map(|place| (place, matched(place))).max_by_key(|&(_, matched)| matched);
        (self.cursor, self.matched) = best.unwrap_or_default();
    }
}

/// The keys of the n-grams that `text` ends with, shortest first.
fn keys(text: &[Token]) -> impl Iterator<Item = [Token; ORDER]> {
    text.iter().rev().take(ORDER).enumerate().scan([NO_TOKEN; ORDER], |key, (index, &token)| {
        key[index] = token;
        Some(*key)
    })
}

fn class_of(matched: usize) -> Option<usize> {
    PRIORS.iter().rposition(|&(least, _)| matched >= least)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(source: &str, prompt: &str, output: &str) -> NgramProposer {
        let [source, prompt, output] = [source, prompt, output].map(|it| Vec::from_iter(it.bytes().map(Token::from)));
        let mut ngrams = NgramProposer::new(&source, &prompt);
        ngrams.follow(&output);
        ngrams
    }

    fn guessed(ngrams: NgramProposer) -> String {
        ngrams.guesses().take(5).map(|(token, _)| token as u8 as char).collect()
    }

    #[test]
    fn the_longest_match_is_followed_to_the_end_of_a_source_or_round_a_loop() {
        assert_eq!(guessed(after("", "xab12345 yab67890 ", "xab")), "12345");
        assert_eq!(guessed(after("abcde", "^", "bc")), "de");
        assert_eq!(guessed(after("", "xy", "aba")), "babab");
        assert_eq!(guessed(after("", "abc", "d")), "");
    }

    #[test]
    fn a_copy_resumes_after_an_edit_rather_than_at_the_latest_match() {
        assert_eq!(guessed(after("", "abcdefX ghijk lmnop:", "abcdefYZ ")), "ghijk");
        assert_eq!(guessed(after("", "0123456789abcdefX ghijk lmnop:", "abcdefYZ ")), "ghijk");
        // This edit is as long as one can be.
        assert_eq!(guessed(after("", "abcdef1234567 ghijk lmnop:", "abcdefYZ ")), "ghijk");
    }

    #[test]
    fn the_odds_follow_how_the_guesses_would_have_fared() {
        let chance = |output: &str| after("", "abcdefghijklmnopqrstuvwxyz", output).guesses().next().unwrap().1;
        assert!(chance("abc1def2ghi3jkl4mno5pqr6stu") < 0.25);
        assert!(chance("abcd1efgh2ijkl3mnop4qrst5uvw") > 0.6);
    }
}
