//! Machines on which drafts cost other than the first estimates say. Their speed drifts, and their steps are noisy.

use std::cell::Cell;
use std::rc::Rc;

use penstock_scheduler::Speculation;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::sim::{Limits, Sim, limits, request, speculation};

/// What the second row, each further one and a step of the draft model cost, as shares of a step with one row.
type Machine = [f32; 3];

const CHEAP_ROWS: Machine = [0.02, 0.02, 0.03];
/// Its rows are compute-bound from the first on.
const DEAR_ROWS: Machine = [0.95, 0.95, 0.1];
const DEAR_SECOND_ROW: Machine = [1.0, 0.05, 0.1];
const DEAR_DRAFT_MODEL: Machine = [0.1, 0.2, 0.9];
const MIDDLING: Machine = [0.4, 0.5, 0.3];

#[derive(Clone, Copy, Debug)]
struct Workload {
    streams: usize,
    /// Whether the outputs copy their prompts, with an edit every few tokens.
    copies: bool,
    /// How many of a hundred tokens the draft model gets right, if there is one.
    agreement: Option<u64>,
}

const WORKLOADS: [Workload; 5] = [
    Workload { streams: 1, copies: false, agreement: None },
    Workload { streams: 1, copies: true, agreement: None },
    Workload { streams: 1, copies: false, agreement: Some(40) },
    Workload { streams: 1, copies: false, agreement: Some(80) },
    Workload { streams: 3, copies: true, agreement: Some(60) },
];

/// The time that decoding takes, without the noise, as a share of the time without drafts.
fn relative_time([second, further, round]: Machine, workload: Workload, learns_costs: bool) -> f32 {
    const REQUESTS: usize = 10;
    const NEW_TOKENS: usize = 100;
    let model_cost = workload.agreement.map(|_| 0.1);
    let speculation = Speculation { model_cost, learns_costs, ..speculation(7) };
    let mut sim = Sim::new(Limits { speculation, prefill_tokens: 1000, ..limits(200) });
    let cost = move |rows: usize| if rows == 1 { 1.0 } else { 1.0 + second + further * (rows - 2) as f32 };
    let (spent, mut rng, mut speed) = (Rc::new(Cell::new(0.0)), StdRng::seed_from_u64(1), 1.0);
    let total = spent.clone();
    sim.agreement = workload.agreement.unwrap_or(0);
    sim.timer = Box::new(move |rows, rounds| {
        let time = cost(rows) + rounds as f32 * round * cost(workload.streams);
        // A prefill has more rows than any step with drafts.
        total.set(total.get() + if rows < 40 { time } else { 0.0 });
        speed *= rng.random_range(0.98..1.02);
        time * speed * if rng.random_bool(0.03) { 3.0 } else { rng.random_range(0.9..1.1) }
    });
    let rng = &mut StdRng::seed_from_u64(2);
    for _ in 0..REQUESTS {
        for _ in 0..workload.streams {
            let letter = |_| if rng.random_bool(0.2) { 'x' } else { rng.random_range('A'..='Z') };
            let text = String::from_iter((0..NEW_TOKENS).map(letter).chain(workload.copies.then_some('>')));
            sim.submit_unguided(request(&text, NEW_TOKENS));
        }
        sim.finish();
    }
    spent.get() / ((REQUESTS * (NEW_TOKENS - 1)) as f32 * cost(workload.streams))
}

#[test]
fn speculation_is_never_three_hundredths_slower() {
    for machine in [CHEAP_ROWS, DEAR_ROWS, DEAR_SECOND_ROW, DEAR_DRAFT_MODEL, MIDDLING] {
        let times = WORKLOADS.map(|workload| relative_time(machine, workload, true));
        assert!(times.iter().all(|&time| time < 1.03), "{machine:?}: {times:?}");
    }
}

#[test]
fn learnt_costs_beat_the_first_estimates_on_dear_machines_and_on_cheap_ones() {
    for (machine, workload) in [(DEAR_ROWS, 1), (DEAR_DRAFT_MODEL, 3), (CHEAP_ROWS, 4)] {
        let [assumed, learnt] = [false, true].map(|learns| relative_time(machine, WORKLOADS[workload], learns));
        assert!(learnt < 0.9 * assumed, "{machine:?}: {learnt} and {assumed}");
    }
}
