//! A made-up step. Nobody reads its result, so every position of it is kept in the cache's first block.

use std::sync::Arc;

use penstock_kernels::BLOCK_TOKENS;
use penstock_protocol::{
    Block, Change, Entry, LargestStep, SamplingMetadata, Source, SourceView, Step, TableEdit, Want,
};

/// One token through every weight.
pub(super) const SMALLEST_STEP: LargestStep =
    LargestStep { sequences: 1, prefill_tokens: 0, source_tokens: 1, length: 1, source_length: 1, top: 0 };

/// Every row is scored or sampled, so it also has as many rows of logits as any step.
pub(super) fn rehearsal(size: LargestStep, groups: usize, has_encoder: bool) -> Step {
    let mut step = Step::default();
    if has_encoder {
        let lengths = pieces(size.source_tokens, size.source_length);
        step.sources.extend(lengths.map(|len| Source { tokens: vec![0; len], table: table(len) }));
    }
    let sampling = Arc::new(SamplingMetadata { top: size.top, ..SamplingMetadata::default() });
    let lengths = pieces(size.prefill_tokens, size.length).chain(std::iter::repeat_n(1, size.sequences));
    for (sequence, len) in (0..).zip(lengths) {
        let source = step.sources.first().map(|it| SourceView { len: it.tokens.len(), table: it.table.clone() });
        let sampling = sampling.clone();
        step.changes.push(Change::Open {
            sequence,
            sampling,
            prompt_len: len,
            rope_length: 0,
            tokens: Vec::new(),
            source,
        });
        step.entries.push(Entry {
            sequence,
            position: 0,
            tokens: vec![0; len],
            tables: vec![TableEdit { keep: 0, append: table(len) }; groups],
            score: vec![0; len - 1],
            want: Want::Sample(0..1),
        });
    }
    step
}

/// Lengths of at most `longest` that add up to `total`.
fn pieces(total: usize, longest: usize) -> impl Iterator<Item = usize> {
    (0..total).step_by(longest).map(move |start| longest.min(total - start))
}

fn table(tokens: usize) -> Vec<Block> {
    vec![0; tokens.div_ceil(BLOCK_TOKENS)]
}
