//! Turns a step into a forward pass and its outcomes.
//!
//! A step has two halves. The pass needs only the step's tokens, which may still be on the device. The choosing needs
//! them on the host, for penalties, bans and grammars. So the last step's outcomes are awaited between the two, while the device
//! has the pass to work on.

mod answers;
mod drafter;
mod rehearsal;
mod sequences;

use penstock_kernels::{Backend, Input, KvCacheShape, Result};
use penstock_model::{Model, ModelKind};
use penstock_protocol::{Change, Entry, LAST_SAMPLED, LargestStep, Masks, Setup, Step, StepOutput};

use self::answers::Awaited;
use self::drafter::Drafter;
use self::rehearsal::{SMALLEST_STEP, rehearsal};
use self::sequences::{Sequences, token_of};
use crate::forward::{Forward, Rows};
use crate::sampling::Choices;

pub struct Worker<B: Backend> {
    backend: B,
    forward: Forward<B>,
    drafter: Option<Drafter<B>>,
    sequences: Sequences,
    work: Work,
    /// The number and the entries of a step whose masks have yet to come.
    unmasked: Option<(u64, Vec<Entry>)>,
    awaited: Awaited,
    /// Only the first shard's outcomes are read.
    reports: bool,
    has_encoder: bool,
}

/// What a pass is told. Each fills it anew, in the same memory.
#[derive(Default)]
struct Work {
    rows: Rows,
    /// The rows whose logits are needed.
    wanted: Vec<u32>,
    choices: Choices,
}

impl<B: Backend> Worker<B> {
    /// Loads the weights and runs one step, so that the first request finds everything in place.
    pub fn new(backend: B, model: &Model, setup: &Setup) -> Result<Self> {
        Self::with_draft(backend, model, None, setup)
    }

    /// As [`Worker::new`], and with a `draft` model it can answer [`Draft::Model`](penstock_protocol::Draft::Model).
    pub fn with_draft(backend: B, model: &Model, draft: Option<&Model>, setup: &Setup) -> Result<Self> {
        let forward = Forward::new(&backend, model, setup)?;
        let drafter = draft.map(|draft| {
            let blocks = draft_blocks(setup.blocks, forward.groups(), draft.cache_layout().groups.len());
            Drafter::new(&backend, draft, model, &Setup { blocks, ..setup.clone() })
        });
        let mut worker = Self {
            sequences: Sequences::new(forward.groups()),
            drafter: drafter.transpose()?,
            backend,
            forward,
            work: Work::default(),
            unmasked: None,
            awaited: Awaited::default(),
            reports: setup.peers.as_ref().is_none_or(|peers| peers.rank == 0),
            has_encoder: model.kind() == ModelKind::EncoderDecoder,
        };
        worker.rehearse(SMALLEST_STEP)?;
        Ok(worker)
    }

    /// Runs a made-up step of this size, so that the back end takes all the memory that one needs. It comes before any
    /// real step, since it writes over the cache's first block.
    pub fn rehearse(&mut self, size: LargestStep) -> Result<()> {
        if let Some(drafter) = &mut self.drafter {
            self.backend.step(|| drafter.rehearse(&self.backend, size, &mut self.work))?;
        }
        self.step(rehearsal(size, self.forward.groups(), self.has_encoder))?;
        self.sequences = Sequences::new(self.forward.groups());
        Ok(())
    }

    pub fn cache_shape(&self) -> KvCacheShape {
        self.forward.cache_shape()
    }

    /// What each block of the pool takes, with its share of the draft model's, if one of a shape takes `bytes`.
    pub(crate) fn block_bytes(&self, bytes: impl Fn(KvCacheShape) -> usize) -> usize {
        let of_draft = self.drafter.as_ref().map_or(0, |it| bytes(it.forward.cache_shape()) * it.forward.groups());
        bytes(self.cache_shape()) + of_draft.div_ceil(self.forward.groups())
    }

    /// Gives it an empty cache of this many blocks.
    pub fn replace_cache(&mut self, blocks: usize) -> Result<()> {
        if let Some(drafter) = &mut self.drafter {
            drafter
                .replace_cache(&self.backend, draft_blocks(blocks, self.forward.groups(), drafter.forward.groups()))?;
        }
        self.forward.replace_cache(&self.backend, blocks)
    }

    /// Runs a step to its end. A step that contradicts the earlier ones is a bug in the scheduler, and panics: a
    /// doubtful cache must never yield a token.
    pub fn step(&mut self, step: Step) -> Result<StepOutput> {
        assert!(!step.masked, "a step with masks goes in halves");
        self.begin(step, |_| panic!("a step is still in flight"))?;
        Ok(self.finish()?.expect("a step was begun"))
    }

    /// Leaves `step` in flight. If the last one still is, `deliver` gets that one's output as soon as there is one. A
    /// step that is `masked` needs [`Worker::mask`] next.
    pub fn begin(&mut self, step: Step, deliver: impl FnOnce(StepOutput)) -> Result<()> {
        let Self { backend, forward, drafter, sequences, work, unmasked, awaited, reports, .. } = self;
        let needs_picks_first = !forward.takes_picks() && step.entries.iter().any(|it| it.tokens == [LAST_SAMPLED]);
        let mut deliver = Some(deliver);
        let mut await_last = |awaited: &mut Awaited| -> Result<()> {
            if let Some((output, deliver)) = awaited.output(*reports)?.zip(deliver.take()) {
                deliver(output);
            }
            Ok(())
        };

        for change in step.changes {
            if let (&Change::Close(sequence), Some(drafter)) = (&change, &mut *drafter) {
                drafter.forget(sequence);
            }
            sequences.apply(change);
        }
        sequences.extend(&step.entries);
        backend.step(|| {
            drafter.iter_mut().try_for_each(|drafter| drafter.draft(backend, &step.entries, sequences, work))?;
            sequences.lay_out(&step.entries, &mut work.rows, &mut work.wanted);
            if needs_picks_first {
                await_last(awaited)?;
                work.rows.tokens.iter_mut().for_each(|input| *input = Input::Token(token_of(*input, &awaited.picks)));
            }
            step.copies.iter().try_for_each(|&(from, to)| forward.copy_block(backend, from, to))?;
            forward.encode(backend, &step.sources)?;
            forward.decode(backend, &work.rows, &work.wanted)?;
            backend.submit()?;

            await_last(awaited)?;
            if step.masked {
                *unmasked = Some((step.number, step.entries));
                return Ok(());
            }
            sequences.ask(&step.entries, &Masks::new(), awaited, &mut work.choices);
            choose(backend, forward, step.number, &work.choices, awaited)
        })
    }

    /// The second half of the step that was begun.
    pub fn mask(&mut self, masks: &Masks) -> Result<()> {
        let Self { backend, forward, sequences, work, awaited, .. } = self;
        let (number, entries) = self.unmasked.take().expect("masks follow their step");
        sequences.ask(&entries, masks, awaited, &mut work.choices);
        backend.step(|| choose(backend, forward, number, &work.choices, awaited))
    }

    /// Waits for the output of the step in flight, if there is one.
    pub fn finish(&mut self) -> Result<Option<StepOutput>> {
        self.awaited.output(self.reports)
    }
}

fn choose<B: Backend>(
    backend: &B,
    forward: &mut Forward<B>,
    number: u64,
    choices: &Choices,
    awaited: &mut Awaited,
) -> Result<()> {
    forward.choose(backend, choices.all(), &mut awaited.chosen)?;
    awaited.number = Some(number);
    backend.submit()
}

/// The draft model's pool holds as many tokens as the other, which has `blocks` for `groups`.
fn draft_blocks(blocks: usize, groups: usize, draft_groups: usize) -> usize {
    (blocks * draft_groups / groups).max(1)
}
