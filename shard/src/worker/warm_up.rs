//! A dummy step for the warm-up. Nobody reads its output, so all its positions share the KV cache's first block, and
//! it stores no recurrent state.

use std::sync::Arc;

use penstock_kernels::BLOCK_TOKENS;
use penstock_model::ModelKind;
use penstock_protocol::{
    Block, Change, Entry, LargestStep, PoolingInput, SamplingMetadata, Source, SourceView, StateSpan, Step, TableEdit,
    Want,
};

/// It takes one token through every weight.
pub(super) const SMALLEST_STEP: LargestStep =
    LargestStep { sequences: 1, prefill_tokens: 0, source_tokens: 1, length: 1, source_length: 1, top: 0 };

/// Every decoder row is scored or sampled, so the step also has as many rows of logits as any real one.
pub(super) fn dummy_step(size: LargestStep, [groups, source_groups]: [usize; 2], kind: ModelKind) -> Step {
    let mut step = Step::default();
    let texts = || pieces(size.source_tokens, size.source_length).map(|len| vec![0; len]);
    match kind {
        ModelKind::Decoder => {}
        ModelKind::EncoderDecoder => step.sources.extend(texts().map(|tokens| Source {
            table: table(tokens.len()).repeat(source_groups),
            audio: None,
            adapter: None,
            tokens,
        })),
        ModelKind::Pooling => {
            step.entries
                .extend(texts().map(|tokens| Entry::pooling(0, PoolingInput { tokens, ..PoolingInput::default() })));
            return step;
        }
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
            adapter: None,
        });
        step.entries.push(Entry {
            sequence,
            position: 0,
            tokens: vec![0; len],
            tables: vec![TableEdit { keep: 0, append: table(len) }; groups],
            state: StateSpan::default(),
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
