//! Choices of tokens: random ones, extreme ones, and those that stay on the device for the next step.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::dealer::Dealer;
use super::values::{Operands, Output, buffer};
use super::{Case, Plan};
use crate::reference::Reference;
use crate::{Backend, Choice, ChoiceError, Chosen, Dtype, Edit, Filter, Fusion, Input, Pick, Result, Scale};

type Row = std::result::Result<Chosen, ChoiceError>;

const BAN: Edit = Edit::Add(f32::NEG_INFINITY);

fn greedy() -> Choice {
    Choice { scale: Scale::Last, edits: Vec::new(), allowed: None, filter: None, picks: vec![Pick::Best], top: 0 }
}

fn choose<B: Backend>(backend: &B, logits: &[f32], choices: &[Choice]) -> Result<Vec<Row>> {
    backend.step(|| backend.choose(&mut buffer(backend, logits, logits.len() / choices.len())?, choices))
}

fn flatten(rows: impl IntoIterator<Item = Row>) -> Output {
    let mut output = Output::default();
    for row in rows {
        output.tokens.extend(row.as_ref().err().map(|&error| Err(error)));
        for scored in row.into_iter().flat_map(|row| [row.picked, row.top].concat()) {
            output.tokens.push(Ok(scored.token));
            output.values.push(scored.logprob);
        }
    }
    output
}

/// A random choice, and beside it the scoring of a given token.
#[derive(Debug)]
pub(super) struct Choices {
    vocabulary: usize,
    /// Logits are multiples of this. Two of them tie or differ clearly, so their order does not hang on rounding.
    grain: f32,
    choice: Choice,
    seed: u64,
    plan: Plan,
}

impl Choices {
    pub(super) fn dealt(dealer: &mut Dealer) -> Self {
        let mut large = [2..40, 40..3000].iter().cycle().take(17).cloned().collect::<Vec<_>>();
        large.push(30_000..150_001);
        let vocabulary = dealer.size(&[2..40, 40..300, 1000..2500], &large);
        let grain = dealer.one_of(&[3.1e-4_f32, 3.1e-4, 0.77]).max(vocabulary as f32 * 1e-7);
        let share = |rng: &mut StdRng| rng.random_range(0.02..0.98);
        let filter = Filter {
            temperature: dealer.rng.random_range(0.2..3.0),
            top_k: dealer.maybe(|rng| rng.random_range(1..60)),
            top_p: dealer.maybe(share),
            min_p: dealer.maybe(|rng| rng.random_range(0.0..0.3)),
            typical_p: dealer.maybe(share),
            logprobs_before_cuts: dealer.rng.random(),
        };
        let [first, second, third] = [(); 3].map(|()| dealer.within(0..vocabulary) as u32);
        // Of one token's edits, no two commute.
        let edits = vec![
            (first, Edit::Penalize(1.7137)),
            (second, Edit::Add(6.0123)),
            (third, BAN),
            (second, Edit::Penalize(0.5)),
            (first, Edit::Add(3.0456)),
            (second, Edit::Add(-7.0789)),
        ];
        let sampled = (Scale::Last, Some(filter));
        let kinds = [(Scale::First, None), (Scale::Both, None), (Scale::Last, None), sampled, sampled, sampled];
        let (scale, filter) = dealer.one_of(&kinds);
        // About half the tokens, and at least one that is not banned. Those past its end are banned too.
        let allowed = dealer.maybe(|rng| (0..(vocabulary / 32).max(1)).map(|_| rng.random::<u32>() | 3).collect());
        let choice = Choice { scale, edits, allowed, filter, top: dealer.within(0..25), ..greedy() };
        let mut case = Self { vocabulary, grain, choice, seed: dealer.seed(), plan: dealer.plan };
        if scale == Scale::Last {
            case.add_draws(&mut dealer.rng);
        }
        case
    }

    /// Only at points that are clear of the border between two tokens, where float32 sums could fall on either side.
    fn add_draws(&mut self, rng: &mut StdRng) {
        const MARGIN: f64 = 5e-6;
        let points = [(); 8].map(|()| rng.random_range(MARGIN..1.0 - MARGIN));
        let picks = points.iter().flat_map(|point| [Pick::Draw(point - MARGIN), Pick::Draw(point + MARGIN)]).collect();
        let around = choose(&Reference, &self.logits()[..self.vocabulary], &[Choice { picks, ..self.choice.clone() }]);
        let tokens = flatten(around.into_iter().flatten()).tokens;
        let clear = points.into_iter().zip(tokens.chunks_exact(2)).filter(|(_, sides)| sides[0] == sides[1]);
        self.choice.picks.extend(clear.map(|(point, _)| Pick::Draw(point)).take(2));
    }

    fn logits(&self) -> Vec<f32> {
        let rng = &mut StdRng::seed_from_u64(self.seed);
        (0..2 * self.vocabulary).map(|_| (rng.random_range(-8.0..8.0) / self.grain).round() * self.grain).collect()
    }

    fn choices(&self) -> [Choice; 2] {
        [self.choice.clone(), Choice { picks: vec![Pick::Token(1)], ..greedy() }]
    }
}

impl Case for Choices {
    fn tolerance(&self) -> f32 {
        if self.plan.on_gpu { 3e-5 } else { 1e-5 }
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        choose(backend, &self.logits(), &self.choices()).map(flatten)
    }
}

/// A bad row fails alone, and the harshest filters leave the best token.
#[derive(Debug)]
pub(super) struct Extremes;

impl Extremes {
    pub(super) fn dealt(_: &mut Dealer) -> Self {
        Self
    }
}

impl Case for Extremes {
    fn tolerance(&self) -> f32 {
        0.0
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        let mild = Filter {
            temperature: 1.0,
            top_k: None,
            top_p: None,
            min_p: None,
            typical_p: None,
            logprobs_before_cuts: false,
        };
        let picks = vec![Pick::Draw(0.0), Pick::Draw(0.999_999_999)];
        let harsh = |filter| Choice { filter: Some(filter), picks: picks.clone(), ..greedy() };
        let close = [1.0, 3.0, 2.9];
        let (logits, choices): (Vec<_>, Vec<_>) = Vec::from([
            ([f32::NAN, 0.0, 0.0], greedy()),
            ([0.0, f32::INFINITY, 0.0], greedy()),
            (close, Choice { edits: (0..3).map(|token| (token, BAN)).collect(), ..greedy() }),
            ([-200.0, 3.0, -200.0], greedy()),
            (close, harsh(Filter { temperature: 1e-45, ..mild })),
            (close, harsh(Filter { top_k: Some(1), ..mild })),
            (close, harsh(Filter { top_p: Some(0.0), ..mild })),
            (close, harsh(Filter { min_p: Some(1.0), ..mild })),
        ])
        .into_iter()
        .unzip();
        choose(backend, &logits.concat(), &choices).map(flatten)
    }

    fn expected(&self) -> Result<Output> {
        let failures = [ChoiceError::NotFinite, ChoiceError::NotFinite, ChoiceError::NothingLeft].map(Err);
        Ok(Output { tokens: [&failures[..], &[Ok(1); 9]].concat(), values: vec![0.0; 9] })
    }
}

/// Two steps in flight: the second embeds the tokens that the first picks, and picks again from what it embedded.
#[derive(Debug)]
pub(super) struct Deferred {
    rows: usize,
    vocabulary: usize,
    /// The first step's first place.
    first: usize,
    seed: u64,
}

impl Deferred {
    pub(super) fn dealt(dealer: &mut Dealer) -> Self {
        let (rows, vocabulary) = (dealer.within(3..dealer.sized(6, 100)), dealer.within(20..300));
        Self { rows, vocabulary, first: dealer.size(&[0..1, 1..9], &[0..1, 1..130]), seed: dealer.seed() }
    }
}

impl Case for Deferred {
    fn tolerance(&self) -> f32 {
        3e-5
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        let Self { rows, vocabulary, first, seed } = *self;
        let random = &mut Operands::new(backend, seed);
        // As one shard of several, the table lacks the last tokens.
        let held = 0..vocabulary as u32 * 3 / 4;
        let table = random.matrix(&[held.len()], vocabulary, 30.0, Fusion::Stacked, Dtype::F32)?;
        let mut values = random.values(rows * vocabulary, 8.0);
        // The first row fails, and the second picks nothing.
        values[0] = f32::NAN;
        let mut choices = vec![greedy(); rows + 1];
        choices[1] = Choice { picks: Vec::new(), top: 2, ..greedy() };
        let (mut logits, mut embedded) = (buffer(backend, &values, vocabulary)?, backend.buffer(rows + 1, vocabulary)?);

        let known = choose(&Reference, &values, &choices[..rows])?;
        let input = |row: usize| match B::QUEUES {
            true => Input::Picked(first + row),
            false => Input::Token(known[row].iter().flat_map(|row| &row.picked).next().map_or(0, |it| it.token)),
        };
        let inputs: Vec<Input> = (0..rows).rev().map(input).chain([Input::Token(3)]).collect();
        let earlier = backend.choose_later(&mut logits, &choices[..rows], first)?;
        backend.submit()?;
        backend.embed_tokens(&table, &inputs, held, 1.0, &mut embedded)?;
        let later = backend.choose_later(&mut embedded, &choices, 0)?;
        backend.submit()?;
        Ok(flatten([earlier()?, later()?].concat()))
    }
}
