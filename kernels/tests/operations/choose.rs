use penstock_kernels::reference::Reference;
use penstock_kernels::{Backend, Choice, ChoiceError, Chosen, Edit, Filter, Pick, Scale};
use proptest::option::of;
use proptest::prelude::*;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::{assert_close, buffer, cases, for_each_cpu, random};

fn choose<B: Backend>(backend: &B, logits: &[f32], choices: &[Choice]) -> Vec<Result<Chosen, ChoiceError>> {
    backend.step(|| backend.choose(&mut buffer(backend, logits, logits.len() / choices.len()), choices)).unwrap()
}

fn greedy() -> Choice {
    Choice { scale: Scale::Last, edits: Vec::new(), filter: None, picks: vec![Pick::Best], top: 0 }
}

fn filters() -> impl Strategy<Value = Filter> {
    let share = || of(0.02..0.98_f32);
    (0.2..3.0_f32, of(1..60_usize), share(), of(0.0..0.3_f32), share()).prop_map(
        |(temperature, top_k, top_p, min_p, typical_p)| Filter { temperature, top_k, top_p, min_p, typical_p },
    )
}

proptest! {
    #![proptest_config(cases(256))]

    #[test]
    fn a_choice_is_the_references(
        vocabulary in prop_oneof![2..40_usize, 40..3000_usize],
        filter in of(filters()),
        (for_beams, top, seed) in (any::<bool>(), 0..25_usize, any::<u64>()),
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let edits = [Edit::Penalize(1.7), Edit::Add(6.0), Edit::Add(f32::NEG_INFINITY), Edit::Penalize(0.5)];
        let edits = edits.map(|edit| (rng.random_range(0..vocabulary as u32), edit)).to_vec();
        let choice = match for_beams {
            true => Choice { scale: if rng.random() { Scale::First } else { Scale::Both }, edits, top, ..greedy() },
            false => Choice { edits, filter, top, picks: vec![Pick::Best, Pick::Draw(rng.random()), Pick::Draw(rng.random())], ..greedy() },
        };
        let scoring = Choice { picks: vec![Pick::Token(1)], ..greedy() };
        let (logits, choices) = (random(rng, 2 * vocabulary, 8.0), [choice, scoring]);
        let flat = |rows: Vec<Result<Chosen, ChoiceError>>| -> (Vec<u32>, Vec<f32>) {
            rows.into_iter().map(Result::unwrap).flat_map(|row| [row.picked, row.top].concat()).map(|it| (it.token, it.logprob)).unzip()
        };
        let (tokens, logprobs) = flat(choose(&Reference, &logits, &choices));
        for_each_cpu(|cpu, _, isa| {
            let got = flat(choose(cpu, &logits, &choices));
            assert_eq!(got.0, tokens, "{isa}");
            assert_close(&got.1, &logprobs, 1e-5, isa);
        });
    }
}

#[test]
fn a_bad_row_fails_alone() {
    let all_banned = Choice { edits: (0..2).map(|token| (token, Edit::Add(f32::NEG_INFINITY))).collect(), ..greedy() };
    let (logits, choices) =
        ([f32::NAN, 0.0, 0.0, f32::INFINITY, 1.0, 2.0, 1.0, 2.0], [greedy(), greedy(), all_banned, greedy()]);
    for_each_cpu(|cpu, _, _| {
        let tokens: Vec<_> =
            choose(cpu, &logits, &choices).into_iter().map(|row| row.map(|it| it.picked[0].token)).collect();
        assert_eq!(
            tokens,
            [Err(ChoiceError::NotFinite), Err(ChoiceError::NotFinite), Err(ChoiceError::NothingLeft), Ok(1)]
        );
    });
}

#[test]
fn the_harshest_filters_leave_the_best_token() {
    let mild = Filter { temperature: 1.0, top_k: None, top_p: None, min_p: None, typical_p: None };
    let harsh = [
        Filter { temperature: 1e-45, ..mild },
        Filter { top_p: Some(0.0), ..mild },
        Filter { min_p: Some(1.0), ..mild },
    ];
    for filter in harsh {
        let choice =
            [Choice { filter: Some(filter), picks: vec![Pick::Draw(0.0), Pick::Draw(0.999_999_999)], ..greedy() }];
        for_each_cpu(|cpu, _, isa| {
            let picked = choose(cpu, &[1.0, 3.0, 2.9], &choice).remove(0).unwrap().picked;
            assert!(picked.iter().all(|it| (it.token, it.logprob) == (1, 0.0)), "{isa}: {filter:?} gave {picked:?}");
        });
    }
}
