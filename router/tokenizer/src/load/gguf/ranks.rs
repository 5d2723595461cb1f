//! Which pieces are preferred: a BPE's merges, or the scores of SentencePiece.

use penstock_gguf::{Metadata, Strings, Value};
use penstock_protocol::{LoadError, Token};

use super::keys;
use super::tokens::Tokens;
use crate::model::Merges;
use crate::sentencepiece::Kind;

const SCORES: &str = "tokenizer.ggml.scores";

/// The score of each normal token. No word is cut into one of another kind.
pub(super) fn scores(metadata: &Metadata, tokens: &Tokens) -> Result<Vec<Option<f32>>, LoadError> {
    let scores: Vec<f32> = match metadata.values.get(SCORES) {
        Some(Value::Integers(scores)) => scores.iter().map(|&score| score as f32).collect(),
        _ => metadata.require::<&[f32]>(SCORES)?.to_vec(),
    };
    keys::check_length(metadata, SCORES, scores.len())?;
    if scores.iter().any(|score| score.is_nan()) {
        return Err(metadata.invalid(SCORES, "one of them is not a number"));
    }
    Ok(scores.into_iter().zip(&tokens.kinds).map(|(score, kind)| (*kind == Kind::Normal).then_some(score)).collect())
}

pub(super) fn merges(metadata: &Metadata, tokens: &Tokens) -> Result<Merges, LoadError> {
    let Some(lines) = metadata.get::<&Strings>(keys::MERGES)? else {
        return ranks(metadata, tokens).map(Merges::ByResult);
    };
    if let Some(rank) = lines.iter().position(|line| pair(line).is_none()) {
        return Err(keys::damaged(metadata, format_args!("merge {rank} is not two tokens with a space between them")));
    }
    Ok(Merges::listed(&tokens.vocabulary, lines.iter().filter_map(pair)))
}

fn pair(line: &[u8]) -> Option<(&str, &str)> {
    str::from_utf8(line).ok()?.split_once(' ')
}

/// Ranks the tokens by their scores. Those of one score share a rank, so the leftmost is merged first.
fn ranks(metadata: &Metadata, tokens: &Tokens) -> Result<Vec<u32>, LoadError> {
    let scores = metadata.values.contains_key(SCORES).then(|| scores(metadata, tokens)).transpose()?;
    let scores = scores.unwrap_or_default();
    let mut distinct: Vec<f32> = scores.iter().flatten().copied().collect();
    distinct.sort_unstable_by(|a, b| b.total_cmp(a));
    distinct.dedup();
    let rank = |(kind, id): (&Kind, Token)| match scores.get(id as usize) {
        _ if *kind != Kind::Normal => Merges::NEVER,
        Some(&Some(score)) if distinct.len() > 1 => distinct.partition_point(|&other| other > score) as u32,
        // A vocabulary from tokenizer.json or tiktoken has no real scores, but is in the order that it was learned in.
        // Only Llama's and Mistral's runs of spaces are merged last, wherever they stand.
        _ if tokens.vocabulary.text(id).is_some_and(|text| text.chars().all(|it| it == '▁')) => Merges::NEVER - 1,
        _ => id,
    };
    Ok(tokens.kinds.iter().zip(0..).map(rank).collect())
}
