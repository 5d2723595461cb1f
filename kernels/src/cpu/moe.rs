//! A mixture of experts (MoE) as two grouped matmuls. A *place* is one of a row's top-k experts, and a *slot* is where
//! that lies once the places are sorted by expert.

use std::ops::Range;

use super::context::Context;
use super::lora::Adapted;
use super::matmul::{Group, Grouped};
use super::memory::{Buffer, Shared};
use super::routing::{Choice, route};
use super::simd::{Simd, vectorized, with_simd};
use super::thread_pool::share;
use crate::{Activation, Result, SharedExpert};

type Experts<'a> = crate::Experts<'a, Adapted, Vec<f32>>;

/// Rows go through in chunks of at most this many places, which bounds the buffers.
const MOST_PLACES: usize = 8192;
/// What routing costs for each logit, as a multiple of copying it.
const ROUTING_COST: usize = 8;

#[derive(Default)]
pub(super) struct Workspace {
    /// For each slot, the expert's activations and its output. They cost no memory until they are touched.
    buffers: Option<[Buffer; 2]>,
    /// The rows of those buffers, and the width of each.
    room: [usize; 3],
    order: Order,
}

#[derive(Default)]
struct Order {
    /// These two have an item for each place.
    choices: Vec<Choice>,
    slots: Vec<u32>,
    /// The input row of each slot.
    sources: Vec<u32>,
    /// Each expert's next free slot, while they are handed out.
    next: Vec<usize>,
    groups: Vec<Group>,
}

impl Workspace {
    pub(super) fn forward(
        &mut self,
        context: &Context,
        input: &Buffer,
        logits: &Buffer,
        experts: &Experts,
        output: &mut Buffer,
    ) -> Result<()> {
        let ([up, down], routing, rows) = (&experts.weights[0], experts.routing, input.rows());
        assert!(logits.rows() == rows && experts.fit(logits.width()), "experts: the logits do not fit");
        assert_eq!(down.shape.outputs, input.width(), "experts: their outputs are not as wide as their inputs");
        up.check_rows(rows);
        match experts.shared {
            SharedExpert::None => output.reshape(rows, input.width()),
            _ => assert_eq!((output.rows(), output.width()), (rows, input.width()), "experts: no shared output"),
        }
        let needed = [MOST_PLACES.max(routing.top_k), up.shape.outputs, input.width()];
        let room @ [places, inner_width, width] = std::array::from_fn(|at| self.room[at].max(needed[at]));
        let [inner, parts] = match &mut self.buffers {
            Some(buffers) if room == self.room => buffers,
            buffers => buffers.insert([Buffer::new(places, inner_width)?, Buffer::new(places, width)?]),
        };
        self.room = room;

        let (order, chunks) = (&mut self.order, rows.div_ceil(needed[0] / routing.top_k));
        for rows in (0..chunks).map(|chunk| share(rows, chunks, chunk)) {
            order.choose(context, logits, rows.clone(), experts);
            order.sort(rows.start, experts);
            if routing.weights_inputs {
                order.weight_inputs(context, input, parts);
            }
            let (groups, [up_biases, down_biases]) =
                (&order.groups[..], experts.biases.map(|it| it.map(Vec::as_slice)));
            let up = Grouped {
                input: if routing.weights_inputs { parts } else { input },
                sources: &order.sources,
                gathers: !routing.weights_inputs,
                groups,
                experts: experts.weights,
                projection: 0,
                biases: up_biases,
                activation: experts.activation,
            };
            up.multiply(context, inner);
            let down = Grouped {
                input: inner,
                sources: &order.sources,
                gathers: false,
                groups,
                experts: experts.weights,
                projection: 1,
                biases: down_biases,
                activation: Activation::Identity,
            };
            down.multiply(context, parts);
            order.mix(context, parts, logits, rows, experts, output);
        }
        Ok(())
    }
}

impl Order {
    fn choose(&mut self, context: &Context, logits: &Buffer, rows: Range<usize>, experts: &Experts) {
        let (count, routing, isa) = (experts.weights.len(), experts.routing, context.isa);
        self.choices.resize(rows.len() * routing.top_k, Choice::default());
        let choices = Shared::new(&mut self.choices);
        let tasks = context.pool.tasks_for(ROUTING_COST * rows.len() * count).min(rows.len());
        context.pool.run(tasks, |task, scratch| {
            for row in share(rows.len(), tasks, task) {
                // SAFETY: each row has one task.
                let chosen = unsafe { choices.part(row * routing.top_k, routing.top_k) };
                let logits = &logits.row(rows.start + row)[..count];
                with_simd!(isa, |s| vectorized!(s, route(s, logits, routing, scratch, chosen)));
            }
        });
    }

    /// A counting sort of the places, whose rows start at `first_row`.
    fn sort(&mut self, first_row: usize, experts: &Experts) {
        let Self { choices, slots, sources, next, groups } = self;
        next.clear();
        next.resize(experts.weights.len(), 0);
        choices.iter().for_each(|choice| next[choice.expert as usize] += 1);
        groups.clear();
        // The warm-up may choose fewer experts than a later step, which must not allocate.
        groups.reserve(choices.len());
        let mut end = 0;
        for (expert, next) in next.iter_mut().enumerate() {
            (*next, end) = (end, end + *next);
            groups.extend(Group::cut(expert, *next..end));
        }
        slots.clear();
        sources.resize(choices.len(), 0);
        for (place, choice) in choices.iter().enumerate() {
            let slot = &mut next[choice.expert as usize];
            sources[*slot] = (first_row + place / experts.routing.top_k) as u32;
            slots.push(*slot as u32);
            *slot += 1;
        }
    }

    /// Gives each slot its row of the input times its weight, which is then one.
    fn weight_inputs(&mut self, context: &Context, input: &Buffer, weighted: &mut Buffer) {
        weighted.reshape(self.choices.len(), input.width());
        let (isa, stride, weighted) = (context.isa, weighted.stride(), weighted.share());
        context.pool.run_rows(self.choices.len(), input.width(), |places| {
            for place in places {
                let slot = self.slots[place] as usize;
                // SAFETY: each place has one task, and a slot of its own.
                let to = unsafe { weighted.part(slot, 0..stride) };
                let from = input.row(self.sources[slot] as usize);
                to.fill(0.0);
                with_simd!(isa, |s| vectorized!(s, add_weighted(s, from, self.choices[place].weight, to)));
            }
        });
        self.choices.iter_mut().for_each(|choice| choice.weight = 1.0);
    }

    /// A row's experts are added in the order of its places, so the sum does not depend on the other rows.
    fn mix(
        &self,
        context: &Context,
        parts: &Buffer,
        logits: &Buffer,
        rows: Range<usize>,
        experts: &Experts,
        output: &mut Buffer,
    ) {
        let (top_k, isa, stride, output) = (experts.routing.top_k, context.isa, output.stride(), output.share());
        context.pool.run_rows(rows.len(), top_k * parts.width(), |own| {
            for row in own {
                // SAFETY: `run_rows` gives each row to one task.
                let to = unsafe { output.part(rows.start + row, 0..stride) };
                match experts.shared {
                    SharedExpert::None => to.fill(0.0),
                    SharedExpert::Added => {}
                    SharedExpert::Gated => {
                        let gate = (1.0 + (-logits.row(rows.start + row)[experts.weights.len()]).exp()).recip();
                        to.iter_mut().for_each(|value| *value *= gate);
                    }
                }
                for place in row * top_k..(row + 1) * top_k {
                    let from = parts.row(self.slots[place] as usize);
                    with_simd!(isa, |s| vectorized!(s, add_weighted(s, from, self.choices[place].weight, to)));
                }
            }
        });
    }
}

/// `to` is padded to whole vectors.
#[inline(always)]
fn add_weighted<S: Simd>(s: S, from: &[f32], weight: f32, to: &mut [f32]) {
    for (to, from) in to.chunks_exact_mut(S::LANES).zip(from.chunks(S::LANES)) {
        s.write(to, s.fma(s.read_padded(from), s.splat(weight), s.read(to)));
    }
}
