//! Generates each case's settings, so that few cases cover every option.

use std::ops::Range;

use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use crate::{Bits, Dtype, KvCodes};

pub(super) const DTYPES: [Dtype; 3] = [Dtype::F32, Dtype::Bf16, Dtype::F16];

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// Whether to run few cases, each just large enough to take its path through a kernel, which an emulator can
    /// afford.
    pub small: bool,
    /// Whether the back ends round what they multiply to 16 bits, as a GPU does, and have bfloat16 caches.
    pub on_gpu: bool,
    /// Whether they hold 16-bit weights in fixed point, and round what they multiply by those to it.
    pub fixed_point: bool,
}

impl Plan {
    /// `counts` are the numbers of small and of large cases.
    pub(super) fn cases<C>(self, counts: [usize; 2], case: fn(&mut Generator) -> C) -> impl Iterator<Item = C> {
        self.cases_with(None, counts, case)
    }

    pub(super) fn cases_with<C>(
        self,
        bits: Option<Bits>,
        counts: [usize; 2],
        case: fn(&mut Generator) -> C,
    ) -> impl Iterator<Item = C> {
        let count = counts[usize::from(!self.small)];
        // The int4 cases continue where the int8 cases stop, so each needs only half of the options.
        let first = if bits == Some(Bits::Four) { count } else { 0 };
        (first..first + count).map(move |index| case(&mut Generator::new(self, bits, index)))
    }

    /// The CPU's tolerance with weights of this type.
    pub(super) fn on_cpu(self, weights: Dtype, float32: f32, fixed_point: f32) -> f32 {
        if self.fixed_point && weights != Dtype::F32 { fixed_point } else { float32 }
    }

    /// The tolerance for `dtype` on a GPU, and otherwise `exact`.
    pub(super) fn tolerance(self, dtype: Dtype, exact: f32, [float32, bfloat16, float16]: [f32; 3]) -> f32 {
        match dtype {
            _ if !self.on_gpu => exact,
            Dtype::F32 => float32,
            Dtype::Bf16 => bfloat16,
            Dtype::F16 => float16,
        }
    }
}

pub(super) struct Generator {
    pub(super) plan: Plan,
    /// What the case's matrices are quantized to.
    pub(super) bits: Option<Bits>,
    /// What its KV cache is quantized to.
    pub(super) kv_codes: Option<KvCodes>,
    pub(super) rng: StdRng,
    case: usize,
    /// How many settings this case has taken. Every case must ask for its settings in the same order.
    settings: usize,
}

impl Generator {
    pub(super) fn new(plan: Plan, bits: Option<Bits>, case: usize) -> Self {
        Self { plan, bits, kv_codes: None, rng: StdRng::seed_from_u64(case as u64), case, settings: 0 }
    }

    /// Successive cases go through a shuffle of all the `options` before any is repeated.
    pub(super) fn one_of<T: Clone>(&mut self, options: &[T]) -> T {
        self.settings += 1;
        let mut shuffled = options.to_vec();
        shuffled
            .shuffle(&mut StdRng::seed_from_u64(((self.settings as u64) << 32) + (self.case / options.len()) as u64));
        shuffled.swap_remove(self.case % options.len())
    }

    /// As [`Self::one_of`] over every pair, for two settings that select a kernel together.
    pub(super) fn pair_of<A: Clone, B: Clone>(&mut self, first: &[A], second: &[B]) -> (A, B) {
        let index = self.one_of(&Vec::from_iter(0..first.len() * second.len()));
        (first[index % first.len()].clone(), second[index / first.len()].clone())
    }

    pub(super) fn flag(&mut self) -> bool {
        self.one_of(&[false, true])
    }

    pub(super) fn maybe<T>(&mut self, value: impl FnOnce(&mut StdRng) -> T) -> Option<T> {
        self.flag().then(|| value(&mut self.rng))
    }

    /// A number from one of the `small` ranges or the `large` ones, as the plan has it.
    pub(super) fn size(&mut self, small: &[Range<usize>], large: &[Range<usize>]) -> usize {
        let range = self.one_of(self.sized(small, large));
        self.within(range)
    }

    pub(super) fn within(&mut self, range: Range<usize>) -> usize {
        self.rng.random_range(range)
    }

    pub(super) fn sized<T>(&self, small: T, large: T) -> T {
        if self.plan.small { small } else { large }
    }

    pub(super) fn cache_dtypes(&self) -> &'static [Dtype] {
        if self.plan.on_gpu { &DTYPES } else { &[Dtype::F32, Dtype::F16] }
    }

    pub(super) fn seed(&mut self) -> u64 {
        self.rng.random()
    }
}
