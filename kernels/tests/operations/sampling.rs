//! The sampler's paths that seeded cases do not reach.

use penstock_kernels::cpu::Cpu;
use penstock_kernels::{Backend, Filter, LogSoftmax, LogitEdit, SampleOutput, SampleRequest, Sampler};

use crate::instruction_sets;

/// What each instruction set makes of one row.
fn sample(logits: &[f32], request: SampleRequest) -> impl Iterator<Item = SampleOutput> {
    instruction_sets().into_iter().map(move |isa| {
        let cpu = Cpu::new(isa, 1).unwrap();
        let mut row = cpu.buffer(1, logits.len()).unwrap();
        cpu.write(logits, logits.len(), &mut row).unwrap();
        cpu.sample(&mut row, std::slice::from_ref(&request)).unwrap().remove(0).unwrap()
    })
}

fn plain() -> SampleRequest {
    let (edits, samplers) = (Vec::new(), Vec::new());
    SampleRequest { log_softmax: LogSoftmax::Last, edits, allowed: None, filter: None, samplers, top: 0 }
}

#[test]
fn top_k_keeps_exactly_k_tokens_however_many_that_is() {
    let logits = Vec::from_iter((0..600).map(|token| (token * 7 % 600) as f32 / 100.0));
    for k in [256, 257, 599] {
        let (top_p, min_p, typical_p) = (None, None, None);
        let filter = Filter { temperature: 1.0, top_k: Some(k), top_p, min_p, typical_p, logprobs_before_cuts: false };
        for output in sample(&logits, SampleRequest { filter: Some(filter), top: 600, ..plain() }) {
            let ranks = output.top.iter().map(|it| it.token as usize * 7 % 600);
            assert!(ranks.eq((600 - k..600).rev()), "{k}");
        }
    }
}

/// In some of these rows, the total is rounded up to more than the weights' sum.
#[test]
fn the_largest_random_number_takes_the_last_token_that_is_not_banned() {
    for gap in 1..20 {
        let (edits, samplers) =
            (vec![(2, LogitEdit::Add(f32::NEG_INFINITY))], vec![Sampler::Random(1_f64.next_down())]);
        for output in sample(&[0.0, -0.3 * gap as f32, 0.0], SampleRequest { edits, samplers, ..plain() }) {
            assert_eq!(output.sampled[0].token, 1, "{gap}");
        }
    }
}
