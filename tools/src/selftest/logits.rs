//! A tiny model's whole distribution, after its prompts and after each of some further tokens.

use penstock_kernels::Backend;
use penstock_model::Model;
use penstock_protocol::{Precision, SamplingMetadata};

use super::suite::off_by;
use crate::harness::{Fallible, StepResult, SyntheticBatch};

/// With the decode steps, a sequence crosses from one block of the KV cache into the next.
const PROMPT_TOKENS: usize = 14;
pub const DECODE_STEPS: usize = 5;

/// The tokens are given, not sampled, so that a near tie cannot set two back ends on different paths.
pub fn logprobs<B: Backend>(backend: B, model: &Model) -> Fallible<Vec<f32>> {
    let run = SyntheticBatch { model, batch: 2, length: PROMPT_TOKENS, decode_steps: DECODE_STEPS };
    let (tokens, top) = (run.batch * run.length, model.output_vocabulary());
    let (mut worker, mut logprobs) = (SyntheticBatch::worker(backend, model, tokens, run.cache_size())?, Vec::new());
    let prefill = run.prefill(tokens, SamplingMetadata { top, ..SamplingMetadata::default() });
    for step in prefill.into_iter().chain(run.decode(|sequence, position| run.token(sequence, position))) {
        for (_, outcome) in worker.step(step)?.outcomes {
            let mut all = outcome?.top;
            all.sort_by_key(|scored| scored.token);
            logprobs.extend(all.iter().map(|scored| scored.logprob));
        }
    }
    match run.batch * (1 + DECODE_STEPS) * top {
        count if count == logprobs.len() => Ok(logprobs),
        count => Err(format!("{} logprobs came out, not {count}", logprobs.len()).into()),
    }
}

pub fn compare(got: &[f32], expected: &[f32], precision: Precision) -> StepResult {
    // A row's logprobs spread over about three. Rounding alone takes up to a third of these.
    let tolerance = match precision {
        Precision::Float32 => 2e-4,
        Precision::Bfloat16 => 0.1,
        Precision::Float16 => 1.2e-2,
    };
    let shares = got.iter().zip(expected).map(|(got, expected)| (got - expected).abs() / tolerance);
    match shares.clone().position(|share| share.is_nan() || share > 1.0) {
        Some(at) => Err(format!("logprob {at} is {}, not {}", got[at], expected[at]).into()),
        None => Ok(format!("{} logprobs, {}", got.len(), off_by(shares.fold(0.0, f32::max)))),
    }
}
