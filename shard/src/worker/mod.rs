//! Turns a step into a forward pass and its outcomes.
//!
//! A step has two halves. The forward pass needs only the step's tokens, which may still be on the device. Sampling
//! needs them on the host, for penalties, bans and grammars. So the previous step's output is awaited between the two
//! halves, while the device is busy with the forward pass.

mod alignment;
mod draft_head;
mod draft_states;
mod drafter;
mod drafts;
mod inputs;
mod output;
mod sequences;
mod warm_up;

use std::io;
use std::mem::take;

use penstock_kernels::{Backend, Error, Input, KvCacheShape, Result};
use penstock_model::{Model, ModelKind};
use penstock_protocol::{
    CacheSize, Change, Entry, FromShard, LAST_SAMPLED, LargestStep, Masks, PoolingInput, SequenceId, Step, StepOutput,
    VisionSetup, Want, WorkerSize,
};

use self::alignment::Aligner;
use self::draft_head::DraftHead;
use self::drafter::Drafter;
use self::inputs::PassInputs;
use self::output::PendingOutput;
use self::sequences::{Sequences, token_of};
use self::warm_up::{SMALLEST_STEP, dummy_step};
use crate::adapters::Adapters;
use crate::forward::Forward;

pub struct Worker<B: Backend> {
    backend: B,
    kind: ModelKind,
    forward: Forward<B>,
    drafter: Option<Drafter<B>>,
    head: Option<DraftHead<B>>,
    sequences: Sequences,
    /// Only a model that reads audio has one.
    aligner: Option<Aligner>,
    inputs: PassInputs,
    /// The number and the entries of a step whose grammar masks have yet to come.
    unmasked: Option<(u64, Vec<Entry>)>,
    pending: PendingOutput,
    /// Only rank 0 reports outcomes.
    reports: bool,
}

impl<B: Backend> Worker<B> {
    /// Loads the weights and runs one step, so that the first request finds everything in place. With a `draft` model
    /// or head it can answer [`Draft::Model`](penstock_protocol::Draft::Model). `rank` is `None` for the only shard.
    pub fn new(
        backend: B,
        model: &Model,
        draft: Option<&Model>,
        size: WorkerSize,
        rank: Option<usize>,
    ) -> Result<Self> {
        let mut forward = Forward::new(&backend, model, size, rank)?;
        forward.replace_states(&backend, size.slots)?;
        let head = draft.filter(|draft| draft.features().is_some()).map(|head| {
            forward.attach_head(&backend, [model, head], size, rank).map(|its| DraftHead::new(its, head, model))
        });
        let head = head.transpose().map_err(|error| match error {
            Error::Read(error) => Error::Read(io::Error::new(
                error.kind(),
                format!("{error}, in the draft head, which --speculate 0 leaves out"),
            )),
            error => error,
        })?;
        let drafter = draft.filter(|_| head.is_none()).map(|draft| {
            let blocks = draft_blocks(size.blocks, forward.groups(), draft.cache_layout().groups.len());
            Drafter::new(&backend, draft, model, WorkerSize { blocks, ..size }, rank)
        });
        let mut worker = Self {
            sequences: Sequences::new(forward.groups()),
            aligner: model.speech().map(|_| Aligner::default()),
            drafter: drafter.transpose()?,
            head,
            backend,
            kind: model.kind(),
            forward,
            inputs: PassInputs::default(),
            unmasked: None,
            pending: PendingOutput::default(),
            reports: rank.is_none_or(|rank| rank == 0),
        };
        worker.warm_up(SMALLEST_STEP)?;
        Ok(worker)
    }

    /// Loads the `model`'s vision tower, so that sequences may have images.
    pub(crate) fn load_tower(&mut self, model: &Model, setup: VisionSetup) -> Result<()> {
        self.forward.load_tower(&self.backend, model, setup)
    }

    /// Runs a dummy step of this size, so that the back end takes all the memory that one needs. Call it before any
    /// real step, since it overwrites the KV cache's first block.
    pub(crate) fn warm_up(&mut self, size: LargestStep) -> Result<()> {
        if let Some(drafter) = &mut self.drafter {
            drafter.warm_up(&self.backend, size, &mut self.inputs)?;
        }
        self.run_dummy_step(size)
    }

    /// As [`Worker::warm_up`], for the largest image.
    pub(crate) fn warm_up_tower(&mut self) -> Result<()> {
        self.forward.warm_up_tower(&self.backend)
    }

    /// Runs a decode step of each size that the back end replays, up to so many `sequences`. As for
    /// [`Worker::warm_up`], no real step may have run.
    pub(crate) fn run_buckets(&mut self, sequences: usize) -> Result<()> {
        // The largest goes first, since scratch memory that grows would make the earlier graphs stale.
        let mut buckets = Vec::from_iter((1..=sequences).rev().filter_map(|it| self.forward.bucket(&self.backend, it)));
        buckets.dedup();
        buckets.retain(|_| self.kind != ModelKind::Pooling);
        buckets.into_iter().try_for_each(|sequences| self.run_dummy_step(LargestStep { sequences, ..SMALLEST_STEP }))
    }

    fn run_dummy_step(&mut self, size: LargestStep) -> Result<()> {
        self.step(dummy_step(size, [self.forward.groups(), self.forward.source_groups()], self.kind))?;
        self.sequences = Sequences::new(self.forward.groups());
        Ok(())
    }

    /// Whether it has a growing cache on the host, and so may have work for [`Worker::prefault`].
    pub(crate) fn prefaults(&self) -> bool {
        !B::QUEUES && self.kind != ModelKind::Pooling
    }

    /// As [`Backend::use_threads`].
    pub(crate) fn use_threads(&mut self, part: f32) -> Result<()> {
        self.backend.use_threads(part)
    }

    /// As [`Backend::prefault`].
    pub(crate) fn prefault(&mut self) -> bool {
        self.forward.prefault(&self.backend)
    }

    pub(crate) fn adapters(&mut self) -> (&B, &mut Adapters<B>) {
        (&self.backend, self.forward.adapters())
    }

    pub fn cache_shape(&self) -> KvCacheShape {
        self.forward.cache_shape()
    }

    /// The memory for each KV cache block, with its share of the draft model's cache. `bytes` sizes a block of a shape.
    pub(crate) fn block_bytes(&self, bytes: impl Fn(KvCacheShape) -> usize) -> usize {
        let of_draft = self.drafter.as_ref().map_or(0, |it| bytes(it.forward.cache_shape()) * it.forward.groups());
        let of_head = self.head.as_ref().map_or(0, |head| bytes(head.forward.cache_shape()));
        bytes(self.cache_shape()) + of_head + of_draft.div_ceil(self.forward.groups())
    }

    /// The memory for each slot of recurrent state.
    pub(crate) fn slot_bytes(&self) -> usize {
        self.forward.state_bytes()
    }

    /// Allocates an empty KV cache, and slots for recurrent state.
    pub fn replace_cache(&mut self, CacheSize { blocks, slots }: CacheSize) -> Result<()> {
        if let Some(drafter) = &mut self.drafter {
            drafter
                .replace_cache(&self.backend, draft_blocks(blocks, self.forward.groups(), drafter.forward.groups()))?;
        }
        self.head.iter_mut().try_for_each(|head| head.forward.replace_cache(&self.backend, blocks))?;
        self.forward.replace_states(&self.backend, slots)?;
        self.forward.replace_cache(&self.backend, blocks)
    }

    /// Runs a step to its end. A step that contradicts the earlier ones is a bug in the scheduler, and panics: a
    /// doubtful KV cache must never yield a token.
    pub fn step(&mut self, step: Step) -> Result<StepOutput> {
        assert!(!step.masked, "a step with masks goes in halves");
        self.begin(step, |_| panic!("a step is still in flight"))?;
        Ok(self.finish()?.expect("a step was begun"))
    }

    /// Leaves `step` in flight. If the previous step still is, `send` gets that one's output as soon as there is one.
    /// It also gets the drafts of a step that reports them. A step that is `masked` needs [`Worker::mask`] next.
    pub fn begin(&mut self, mut step: Step, mut send: impl FnMut(FromShard)) -> Result<()> {
        let Self { backend, forward, drafter, head, sequences, aligner, inputs, unmasked, pending, reports, .. } = self;
        let (pooled_ids, pooling_inputs) = take_pooling_inputs(&mut step.entries);
        let needs_tokens_first =
            !forward.takes_device_tokens() && step.entries.iter().any(|it| it.tokens == [LAST_SAMPLED]);
        let await_previous = |pending: &mut PendingOutput, send: &mut dyn FnMut(FromShard)| -> Result<()> {
            pending.wait(*reports)?.map(FromShard::Output).into_iter().for_each(send);
            Ok(())
        };

        for change in take(&mut step.changes) {
            if let (&Change::Close(sequence), Some(drafter)) = (&change, &mut *drafter) {
                drafter.forget(sequence);
            }
            if let (&Change::Close(sequence), Some(aligner)) = (&change, &mut *aligner) {
                aligner.forget(sequence);
            }
            head.iter_mut().for_each(|head| head.apply(&change));
            sequences.apply(change);
        }
        sequences.extend(&step.entries);
        let aligns = aligner.is_some() && step.entries.iter().any(|it| sequences.alignment(it.sequence).is_some());
        // A stem, a vision tower and an alignment wait for the device, so the previous output must be delivered before them.
        if needs_tokens_first || aligns || aligner.is_some() && !step.sources.is_empty() || !step.encodes.is_empty() {
            await_previous(pending, &mut send)?;
        }
        if let Some(head) = head {
            step.copies.iter().try_for_each(|&(from, to)| head.forward.copy_block(backend, from, to))?;
            head.draft(backend, &step.entries, sequences, needs_tokens_first.then_some(&pending.sampled_tokens[..]))?;
        }
        drafter.iter_mut().try_for_each(|drafter| drafter.draft(backend, &step.entries, sequences, inputs))?;
        if step.reports_drafts {
            send(FromShard::Drafts(sequences.model_drafts(&step.entries)));
        }
        sequences.lay_out(&step.entries, &mut inputs.rows, &mut inputs.wanted);
        if needs_tokens_first {
            inputs.rows.tokens.iter_mut().for_each(|it| *it = Input::Token(token_of(*it, &pending.sampled_tokens)));
        }
        step.copies.iter().try_for_each(|&(from, to)| forward.copy_block(backend, from, to))?;
        forward.encode(backend, &step.sources)?;
        let images = step.entries.iter().map(|entry| sequences.images(entry.sequence));
        forward.prepare_images(backend, &step, &mut inputs.rows, images)?;
        forward.pad(backend, &mut inputs.rows, &mut inputs.wanted);
        if aligns {
            Aligner::ask(forward, &step.entries, sequences);
        }
        forward.run_decoder(backend, &inputs.rows, &inputs.wanted)?;
        if let Some(aligner) = aligner.as_mut().filter(|_| aligns) {
            pending.aligned = aligner.follow(backend, forward, &step.entries, sequences, inputs.rows.tokens.len())?;
        }
        head.iter_mut().try_for_each(|head| head.follow(backend, forward, &step.entries, sequences))?;
        backend.submit()?;

        await_previous(pending, &mut send)?;
        // Pooling waits for the device, so it must come after the previous output has been delivered.
        pending.pooled.extend(pooled_ids.into_iter().zip(forward.pool(backend, &pooling_inputs)?));
        if step.masked {
            *unmasked = Some((step.number, step.entries));
            return Ok(());
        }
        sequences.plan_sampling(&step.entries, &Masks::new(), pending, &mut inputs.batch);
        sample(backend, forward, step.number, inputs, pending)
    }

    /// Runs the second half of the step that was begun.
    pub(crate) fn mask(&mut self, masks: &Masks) -> Result<()> {
        let Self { backend, forward, sequences, inputs, pending, .. } = self;
        let (number, entries) = self.unmasked.take().expect("masks follow their step");
        sequences.plan_sampling(&entries, masks, pending, &mut inputs.batch);
        sample(backend, forward, number, inputs, pending)
    }

    /// Waits for the output of the step in flight. There is none if no step is in flight, or if it awaits its masks.
    pub fn finish(&mut self) -> Result<Option<StepOutput>> {
        self.pending.wait(self.reports)
    }
}

/// Takes out the entries that want a pooled vector, since they belong to no open sequence.
fn take_pooling_inputs(entries: &mut Vec<Entry>) -> (Vec<SequenceId>, Vec<PoolingInput>) {
    let pooling = entries.extract_if(.., |entry| matches!(entry.want, Want::Pool { .. }));
    let input = |Entry { sequence, tokens, want, .. }| match want {
        Want::Pool { types, unpooled, adapter } => Some((sequence, PoolingInput { tokens, types, unpooled, adapter })),
        _ => None,
    };
    pooling.filter_map(input).unzip()
}

fn sample<B: Backend>(
    backend: &B,
    forward: &mut Forward<B>,
    number: u64,
    inputs: &mut PassInputs,
    pending: &mut PendingOutput,
) -> Result<()> {
    forward.sample(backend, &mut inputs.batch, &mut pending.samples)?;
    pending.number = Some(number);
    backend.submit()
}

/// The draft model's KV cache holds as many tokens as the served model's, which has `blocks` for `groups`.
fn draft_blocks(blocks: usize, groups: usize, draft_groups: usize) -> usize {
    (blocks * draft_groups / groups).max(1)
}
