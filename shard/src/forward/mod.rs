//! The one forward pass, for every spec and back end.

mod pass;
mod passages;
mod whole;

use std::ops::Range;

use penstock_kernels::{
    Activation, Backend, Batch, Epilogue, Input, KvCacheShape, PendingSamples, Result, SampleRequest,
};
use penstock_model::Model;
use penstock_model::spec::{CacheGroups, Network};
use penstock_protocol::{Block, Setup, Source, SourceView};

use self::pass::{Buffers, Pass, project};
pub(crate) use self::passages::Encoder;
use self::whole::Scratch;
use crate::load::{Matrix, load};

/// Rows of logits held at once. Scoring a long prompt would otherwise take gigabytes.
const LOGIT_ROWS: usize = 128;

/// The rows of one pass through a stack.
#[derive(Default)]
pub(crate) struct Rows {
    pub(crate) tokens: Vec<Input>,
    pub(crate) positions: Vec<u32>,
    /// Which text of its pair each row is from, for a stack that has a table of them.
    pub(crate) segments: Vec<u32>,
    /// The length of sequence that each row's position is rotated for.
    pub(crate) lengths: Vec<usize>,
    /// One for each cache group.
    pub(crate) own: Vec<Batch>,
    /// Where each row's source is.
    pub(crate) cross: Batch,
}

/// Where a sequence's keys and values are.
#[derive(Clone)]
pub(crate) struct Placement {
    pub(crate) rope_length: usize,
    /// One for each cache group.
    pub(crate) tables: Vec<Vec<Block>>,
    pub(crate) source: Option<SourceView>,
}

impl Rows {
    /// Empties it for a decoder with this many cache groups, and keeps its memory.
    pub(crate) fn reset(&mut self, groups: usize) {
        self.tokens.clear();
        self.positions.clear();
        self.lengths.clear();
        self.own.resize_with(groups, Batch::default);
        self.own.iter_mut().chain([&mut self.cross]).for_each(Batch::clear);
    }

    /// Adds one sequence's `tokens` from `position` on, and returns their rows.
    pub(crate) fn push(&mut self, tokens: impl Iterator<Item = Input>, position: usize, at: &Placement) -> Range<u32> {
        let first = self.tokens.len();
        self.tokens.extend(tokens);
        let count = self.tokens.len() - first;
        let end = position + count;
        self.positions.extend(position as u32..end as u32);
        self.lengths.extend((position + 1..=end).map(|length| length.max(at.rope_length)));
        self.own.iter_mut().zip(&at.tables).for_each(|(batch, table)| batch.push(count, position, end, table));
        if let Some(source) = &at.source {
            self.cross.push_unordered(count, source.len, &source.table);
        }
        first as u32..self.tokens.len() as u32
    }
}

pub(crate) struct Forward<B: Backend> {
    network: Network<Matrix<B>, B::Vector>,
    plan: CacheGroups,
    cache: B::KvCache,
    cache_shape: KvCacheShape,
    scratch: Option<Scratch<B>>,
    buffers: Buffers<B>,
    logits: B::Buffer,
    /// This shard's part of the logits, if there are several.
    own_logits: Option<B::Buffer>,
    /// With a queue every shard chooses, and all alike, so that each has the next step's tokens on its own device.
    chooses: bool,
    /// A back end knows a pass that it can replay by its rows alone, so only one model may offer it any.
    replays: bool,
}

impl<B: Backend> Forward<B> {
    pub(crate) fn new(backend: &B, model: &Model, setup: &Setup) -> Result<Self> {
        let (spec, rows) = (&model.spec.network, setup.step_tokens.max(setup.source_tokens));
        let plan = CacheGroups::of(&spec.main);
        let cache_shape = model.cache_shape(spec.main.heads, plan.layers_per_block, setup.blocks);
        let scratch =
            spec.encoder.as_ref().map(|encoder| Scratch::new(backend, model, encoder.heads, setup.source_tokens));
        Ok(Self {
            network: load(backend, model)?,
            cache: backend.kv_cache(cache_shape)?,
            cache_shape,
            scratch: scratch.transpose()?,
            buffers: Buffers::new(backend, spec, rows)?,
            logits: backend.buffer(LOGIT_ROWS, model.output_vocabulary())?,
            own_logits: model
                .head()
                .filter(|_| setup.peers.is_some())
                .map(|head| backend.buffer(LOGIT_ROWS, head.outputs()))
                .transpose()?,
            chooses: B::QUEUES || setup.peers.as_ref().is_none_or(|peers| peers.rank == 0),
            replays: true,
            plan,
        })
    }

    /// As a second model on the back end, whose picks every shard needs for its next rows.
    pub(crate) fn for_drafts(self) -> Self {
        Self { chooses: true, replays: false, ..self }
    }

    pub(crate) fn groups(&self) -> usize {
        self.plan.groups.len()
    }

    pub(crate) fn cache_shape(&self) -> KvCacheShape {
        self.cache_shape
    }

    pub(crate) fn replace_cache(&mut self, backend: &B, blocks: usize) -> Result<()> {
        let shape = KvCacheShape { blocks, ..self.cache_shape };
        (self.cache, self.cache_shape) = (backend.kv_cache(shape)?, shape);
        Ok(())
    }

    /// Whether a row's token may be one that only the device knows. Not if its position depends on which it is.
    pub(crate) fn takes_picks(&self) -> bool {
        B::QUEUES && self.network.main.embedding.positions.as_ref().is_none_or(|positions| positions.pad.is_none())
    }

    pub(crate) fn copy_block(&mut self, backend: &B, from: Block, to: Block) -> Result<()> {
        backend.copy_block(&mut self.cache, from, to)
    }

    /// Encodes the sources, and caches the keys and values that each decoder layer will read from them.
    pub(crate) fn encode(&mut self, backend: &B, mut sources: &[Source]) -> Result<()> {
        while let Some(scratch) = self.scratch.as_ref().filter(|_| !sources.is_empty()) {
            let (together, rest) = sources.split_at(scratch.fitting(sources.iter().map(|it| it.tokens.len())));
            self.encode_together(backend, together)?;
            sources = rest;
        }
        Ok(())
    }

    fn encode_together(&mut self, backend: &B, sources: &[Source]) -> Result<()> {
        let (Some(stack), Some(scratch)) = (&self.network.encoder, &mut self.scratch) else { return Ok(()) };
        let mut rows = Rows::of_whole(stack, sources.iter().map(|source| &source.tokens[..]));
        sources.iter().for_each(|Source { tokens, table }| rows.cross.push(tokens.len(), 0, tokens.len(), table));
        Pass::new(backend, stack, &rows, &mut scratch.cache, &mut self.buffers).run_whole(None)?;

        let Buffers { normed: encoded, wide, .. } = &mut self.buffers;
        for (index, layer) in self.network.main.layers.iter().enumerate() {
            if let Some(cross) = &layer.cross_attention {
                project(backend, encoded, &cross.body.source, wide)?;
                backend.rope_store(wide, None, &rows.cross, &mut self.cache, index)?;
            }
        }
        Ok(())
    }

    /// Runs the decoder, and keeps the output of the rows `wanted` for [`Forward::choose`].
    pub(crate) fn decode(&mut self, backend: &B, rows: &Rows, wanted: &[u32]) -> Result<()> {
        let count = rows.tokens.len();
        let pass = Pass::new(backend, &self.network.main, rows, &mut self.cache, &mut self.buffers);
        let run = || pass.run(&self.plan.places, Some(wanted));
        let is_pure_decode = wanted.len() == count && rows.own[0].spans().len() == count;
        match count {
            0 => Ok(()),
            _ if is_pure_decode && self.replays => backend.repeatable(count, run),
            _ => run(),
        }
    }

    /// Applies one choice to the logits of each row that was wanted, if this shard chooses. A choice's place among them
    /// is that of its [`Input::Sampled`]. The results are added to `chosen`.
    pub(crate) fn choose(
        &mut self,
        backend: &B,
        choices: &[SampleRequest],
        chosen: &mut Vec<PendingSamples>,
    ) -> Result<()> {
        let Buffers { normed, delta: some, .. } = &mut self.buffers;
        let head = self.network.head.tokens().expect("only a decoder chooses tokens");
        let activation = self.network.logit_cap.map_or(Activation::Identity, Activation::SoftCap);
        // A queue has already sent the pass, so it needs one copy anyway, to give the rows the head's type.
        let all_at_once = choices.len() <= LOGIT_ROWS && !B::QUEUES;
        for (first, choices) in (0..).step_by(LOGIT_ROWS).zip(choices.chunks(LOGIT_ROWS)) {
            if !all_at_once {
                backend.select_rows(normed, &(first as u32..).take(choices.len()).collect::<Vec<_>>(), some)?;
            }
            let (input, epilogue) =
                (if all_at_once { &*normed } else { &*some }, Epilogue { bias: head.bias.as_ref(), activation });
            backend.matmul(input, &head.weights, epilogue, self.own_logits.as_mut().unwrap_or(&mut self.logits))?;
            if let Some(own) = &self.own_logits {
                backend.all_gather(own, &self.network.logit_widths, &mut self.logits)?;
            }
            if self.chooses {
                chosen.push(backend.sample_async(&mut self.logits, choices, first)?);
            }
        }
        Ok(())
    }
}
