//! Whisper's timestamp rules, as in transformers' `WhisperTimeStampLogitsProcessor`.

use std::ops::Range;

use penstock_kernels::{LogSoftmax, LogitEdit, SampleRequest};
use penstock_protocol::{Mask, TimestampRules, Token};

/// What may follow an output.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Allowed {
    /// Tokens that are not timestamps.
    text: Range<Token>,
    timestamps: Range<Token>,
}

impl Allowed {
    pub(super) fn after(output: &[Token], TimestampRules { end, first, latest_start }: TimestampRules) -> Self {
        let (text, latest) = (0..first - 1, output.iter().copied().rfind(|&token| token >= first));
        let (text, timestamps) = match *output {
            [] => (0..0, first..latest_start.map_or(Token::MAX, |steps| first.saturating_add(steps).saturating_add(1))),
            [.., before, last] if last >= first && before < first => (end..text.end, last..Token::MAX),
            [.., last] if last >= first => (text, 0..0),
            _ => (text, latest.map_or(first, |latest| latest + 1)..Token::MAX),
        };
        Self { text, timestamps }
    }

    /// The mask of these tokens, or of the timestamps alone if those are together likelier than any other
    /// token. It overwrites the row's `logits`.
    pub(super) fn mask(&self, request: &SampleRequest, logits: &mut [f32]) -> Mask {
        let within =
            |range: &Range<Token>| (range.start as usize).min(logits.len())..(range.end as usize).min(logits.len());
        let (text, timestamps) = (within(&self.text), within(&self.timestamps));
        let penalizes = request.edits.iter().any(|(_, edit)| matches!(edit, LogitEdit::Penalize(_)));
        // A beam's penalty scales logprobs. Every other edit has the same effect on logits.
        if penalizes && request.log_softmax != LogSoftmax::Last {
            let total = log_sum_exp(logits);
            logits.iter_mut().for_each(|logit| *logit -= total);
        }
        for &(token, edit) in &request.edits {
            let logit = &mut logits[token as usize];
            *logit = match edit {
                LogitEdit::Penalize(penalty) if *logit > 0.0 => *logit / penalty,
                LogitEdit::Penalize(penalty) => *logit * penalty,
                LogitEdit::Add(amount) => *logit + amount,
            };
        }
        let is_due = log_sum_exp(&logits[timestamps.clone()]) > largest(&logits[text.clone()]);
        let bits = |word: usize, range: &Range<usize>| {
            let below = |token: usize| (1_u64 << token.saturating_sub(32 * word).min(32)) - 1;
            (below(range.end) & !below(range.start)) as u32
        };
        let text = if is_due { 0..0 } else { text };
        (0..logits.len().div_ceil(32)).map(|word| bits(word, &text) | bits(word, &timestamps)).collect()
    }
}

fn largest(logits: &[f32]) -> f32 {
    // Separate lanes let the compiler vectorize it.
    let ((chunks, rest), mut lanes) = (logits.as_chunks::<16>(), [f32::NEG_INFINITY; 16]);
    for chunk in chunks {
        lanes = std::array::from_fn(|lane| if chunk[lane] > lanes[lane] { chunk[lane] } else { lanes[lane] });
    }
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, f32::max)
}

fn log_sum_exp(logits: &[f32]) -> f32 {
    match largest(logits) {
        f32::NEG_INFINITY => f32::NEG_INFINITY,
        top => top + logits.iter().map(|logit| (logit - top).exp()).sum::<f32>().ln(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tokens 0 and 1 are text, 2 is the end, 3 turns timestamps off, and 4 to 7 are timestamps.
    fn allowed(output: &[Token], mut logits: [f32; 8], edits: &[(Token, LogitEdit)]) -> Vec<Token> {
        let (edits, samplers) = (edits.to_vec(), Vec::new());
        let request =
            SampleRequest { log_softmax: LogSoftmax::Last, edits, allowed: None, filter: None, samplers, top: 0 };
        let rules = TimestampRules { end: 2, first: 4, latest_start: Some(1) };
        let mask = Allowed::after(output, rules).mask(&request, &mut logits);
        (0..32).filter(|token| mask[0] >> token & 1 == 1).collect()
    }

    #[test]
    fn timestamps_open_the_output_come_in_pairs_and_never_go_back() {
        let after = |output: &[Token]| allowed(output, [9.0, 9.0, 9.0, 9.0, 0.0, 0.0, 0.0, 0.0], &[]);
        assert_eq!(after(&[]), [4, 5]);
        assert_eq!(after(&[5]), [0, 1, 2]);
        assert_eq!(after(&[5, 0]), [0, 1, 2, 6, 7]);
        assert_eq!(after(&[5, 0, 6]), [2, 6, 7]);
        assert_eq!(after(&[5, 0, 6, 6]), [0, 1, 2]);
        assert_eq!(after(&[5, 0, 7, 7, 1]), [0, 1, 2]);
    }

    #[test]
    fn a_timestamp_is_due_when_those_allowed_outweigh_the_best_text_that_is_not_banned() {
        // Each timestamp has a weight of 1, and token 0 one of 2.7.
        let logits = [1.0, -9.0, -9.0, 9.0, 0.0, 0.0, 0.0, 0.0];
        assert_eq!(allowed(&[4, 0], logits, &[]), [5, 6, 7]);
        assert_eq!(allowed(&[5, 0], logits, &[]), [0, 1, 2, 6, 7]);
        assert_eq!(allowed(&[5, 0], logits, &[(0, LogitEdit::Add(f32::NEG_INFINITY))]), [6, 7]);
    }
}
