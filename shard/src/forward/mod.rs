//! The one forward pass, for every spec and back end. It ends in logits to sample from, or in pooled vectors.

mod alignment_heads;
mod buffers;
mod draft_head;
mod images;
mod kv_cache;
mod linear;
mod pass;
mod pooler;
mod recurrence;
mod rows;
mod stem;
mod tower;
mod vision;

use penstock_kernels::{Activation, Backend, Groups, Input, KvCacheShape, PendingSamples, Result};
use penstock_model::spec::{Embedding, Network, SelfAttention};
use penstock_model::{Model, ModelKind};
use penstock_protocol::{AdapterId, Block, PoolingInput, Source, SourceView, StateSpan, WorkerSize};

use self::alignment_heads::AlignmentHeads;
use self::buffers::Buffers;
use self::kv_cache::KvCache;
use self::linear::{project, project_and_activate};
use self::pass::Pass;
use self::pooler::PoolingHead;
pub(crate) use self::rows::{BlockTables, Rows};
use crate::adapters::Adapters;
use crate::load::{Loaded, Matrix, load};
use crate::sampling::SamplingBatch;

/// How many rows of logits are held at once, since a long prompt's logprobs would otherwise take gigabytes. The head is
/// read once for each lot, so a GPU with large steps holds more.
fn logit_rows<B: Backend>(size: WorkerSize) -> usize {
    if B::QUEUES { (size.step_tokens / 16).clamp(128, 512) } else { 128 }
}

pub(crate) struct Forward<B: Backend> {
    network: Network<Matrix<B>, B::Vector>,
    /// The main stack's paged KV cache, or its scratch cache if the model pools.
    cache: KvCache<B>,
    /// The scratch cache of an encoder-decoder's encoder.
    encoder_cache: Option<KvCache<B>>,
    buffers: Buffers<B>,
    /// Room for the wanted rows of a step, if the last layers share their keys and values.
    tail: Option<Rows>,
    /// The adapters of the rows that the decoder's last pass wanted.
    wanted_adapters: Vec<Option<AdapterId>>,
    head: Head<B>,
    size: WorkerSize,
    /// The width of the embeddings.
    width: usize,
    /// Whether this shard samples. On the CPU only rank 0 does. On GPUs all do, and all alike, so that each has the
    /// next step's tokens on its own device.
    samples: bool,
    /// Only rank 0 reads pooled vectors back from the device.
    is_first_rank: bool,
    /// A back end finds a pass to replay (a CUDA graph) by its number of rows alone, so only one model may record any.
    replays: bool,
}

enum Head<B: Backend> {
    /// Under tensor parallelism, `own` takes this shard's part of the logits before they are gathered.
    Logits {
        all: B::Buffer,
        own: Option<B::Buffer>,
    },
    Pooling(PoolingHead<B>),
}

impl<B: Backend> Forward<B> {
    /// `rank` is `None` for the only shard.
    pub(crate) fn new(backend: &B, model: &Model, size: WorkerSize, rank: Option<usize>) -> Result<Self> {
        Self::of_loaded(backend, model, load(backend, model, None)?, size, rank)
    }

    fn of_loaded(
        backend: &B,
        model: &Model,
        (network, adapters): Loaded<B>,
        size: WorkerSize,
        rank: Option<usize>,
    ) -> Result<Self> {
        let spec = &model.spec.network;
        let scratch = |stack| KvCache::scratch(backend, model, stack, size.source_tokens);
        let (cache, head, rows) = if model.kind() == ModelKind::Pooling {
            let head = PoolingHead::new(backend, model, size.source_tokens)?;
            (scratch(&spec.main)?, Head::Pooling(head), size.source_tokens)
        } else {
            let own =
                rank.and(model.head()).map(|head| backend.buffer(logit_rows::<B>(size), head.outputs())).transpose()?;
            let head = Head::Logits { all: backend.buffer(logit_rows::<B>(size), model.output_vocabulary())?, own };
            (KvCache::paged(backend, model, size.blocks)?, head, size.step_tokens.max(size.source_tokens))
        };
        let mut buffers = Buffers { adapters, ..Buffers::new(backend, spec, rows)? };
        buffers.alignment_heads.first_head = model.first_cross_head();
        let is_first_rank = rank.is_none_or(|rank| rank == 0);
        Ok(Self {
            network,
            cache,
            encoder_cache: spec.encoder.as_ref().map(scratch).transpose()?,
            tail: (spec.main.last_to_store() + 1 < spec.main.layers.len()).then(Rows::default),
            buffers,
            wanted_adapters: Vec::new(),
            head,
            size,
            width: model.spec.hidden_size(),
            samples: B::QUEUES || is_first_rank,
            is_first_rank,
            replays: true,
        })
    }

    /// Makes it a draft model's pass. Every shard needs the draft tokens for its next rows, so every shard samples.
    pub(crate) fn for_drafts(self) -> Self {
        Self { samples: true, replays: false, ..self }
    }

    pub(crate) fn adapters(&mut self) -> &mut Adapters<B> {
        &mut self.buffers.adapters
    }

    pub(crate) fn source_groups(&self) -> usize {
        self.cache.groups.source_groups
    }

    pub(crate) fn groups(&self) -> usize {
        self.cache.groups.groups.len()
    }

    pub(crate) fn cache_shape(&self) -> KvCacheShape {
        self.cache.shape.clone()
    }

    /// Allocates an empty KV cache of this many blocks. A model that pools has none, and keeps its scratch cache.
    pub(crate) fn replace_cache(&mut self, backend: &B, blocks: usize) -> Result<()> {
        if let Head::Logits { .. } = self.head {
            self.cache.resize(backend, blocks)?;
        }
        Ok(())
    }

    /// The bytes of one slot of this shard's recurrent state.
    pub(crate) fn state_bytes(&self) -> usize {
        self.buffers.recurrence.as_ref().map_or(0, |recurrence| recurrence.slot_len * size_of::<f32>())
    }

    /// Allocates a state cache of this many slots, if the model has recurrent layers. It starts with none.
    pub(crate) fn replace_states(&mut self, backend: &B, slots: usize) -> Result<()> {
        self.buffers.recurrence.as_mut().map_or(Ok(()), |recurrence| recurrence.replace_cache(backend, slots))
    }

    pub(crate) fn prefault(&mut self, backend: &B) -> bool {
        backend.prefault(&mut self.cache.data, self.buffers.recurrence.as_mut().map(|it| &mut it.cache))
    }

    /// Whether a row's token may be one that only the device knows yet. It may not if the model gives a padding token
    /// its own position, replaces a token's embedding or hashes n-grams, since the host works those out.
    pub(crate) fn takes_device_tokens(&self) -> bool {
        let Embedding { positions, replaced, .. } = &self.network.main.embedding;
        let hashes = self.network.main.ngrams().next().is_some();
        B::QUEUES && !hashes && replaced.is_none() && positions.as_ref().is_none_or(|positions| positions.pad.is_none())
    }

    pub(crate) fn copy_block(&mut self, backend: &B, from: Block, to: Block) -> Result<()> {
        backend.copy_block(&mut self.cache.data, from, to)
    }

    /// Encodes the sources, and stores the keys and values for each decoder layer's cross-attention in the KV cache.
    pub(crate) fn encode(&mut self, backend: &B, mut sources: &[Source]) -> Result<()> {
        let (Some(stack), Some(scratch)) = (&self.network.encoder, &mut self.encoder_cache) else { return Ok(()) };
        while !sources.is_empty() {
            let together;
            (together, sources) = sources.split_at(scratch.fitting(sources.iter().map(Source::positions)));
            // Behind a stem, the ids are the positions.
            let longest = stack.embedding.stem.as_ref().and(together.iter().map(Source::positions).max());
            let positions = longest.map(|count| Vec::from_iter(0..count as u32));
            let ids = together.iter().map(|it| positions.as_ref().map_or(&it.tokens[..], |all| &all[..it.positions()]));
            let mut rows = Rows::of_whole_texts(stack, ids).with_adapters(together.iter().map(|it| it.adapter));
            for source in together {
                let len = source.positions();
                rows.cross_batches(len, &source.table).for_each(|(batch, table)| batch.push(len, 0, len, table));
            }
            if let Some(stem) = &stack.embedding.stem {
                self.buffers.alignment_heads.admit(together);
                stem::convolve(backend, stem, together, &mut self.buffers)?;
            }
            Pass::new(backend, stack, &rows, scratch, &mut self.buffers).run(None)?;

            let Buffers { normed: encoded, wide, alignment_heads, .. } = &mut self.buffers;
            let KvCache { data, groups, .. } = &mut self.cache;
            for (index, (layer, &slot)) in self.network.main.layers.iter().zip(&groups.cross).enumerate() {
                let Some((projection, slot)) = layer.source_projection().zip(slot) else { continue };
                project(backend, encoded, projection, wide)?;
                if let Some(SelfAttention { head_norms: Some([_, norm]), side: Some(side), .. }) = layer.attention() {
                    let heads = side.scores.heads;
                    backend.norm_groups(
                        wide,
                        Groups::new(0..heads.num_kv_heads * heads.head_dim, heads.head_dim),
                        norm,
                    )?;
                }
                backend.rope_store(wide, None, &rows.cross[slot.group - groups.groups.len()], data, slot)?;
                if let Some(heads) = layer.cross_attention.as_ref().map(|cross| cross.body.scores.heads) {
                    alignment_heads.keep_keys(backend, together, index, [heads.num_kv_heads, heads.head_dim], wide)?;
                }
            }
            self.buffers.adapters.clear();
        }
        Ok(())
    }

    pub(crate) fn alignment_heads(&mut self) -> &mut AlignmentHeads {
        &mut self.buffers.alignment_heads
    }

    /// Makes `values` the sum of every shard's. It leaves the decoder's output as it is.
    pub(crate) fn sum_over_shards(&mut self, backend: &B, values: &mut [f32]) -> Result<()> {
        let (rows, width, delta) = (self.size.source_tokens, self.width, &mut self.buffers.delta);
        for part in values.chunks_mut(rows * width).filter(|_| self.network.logit_widths.len() > 1) {
            let mut padded = part.to_vec();
            padded.resize(part.len().next_multiple_of(width), 0.0);
            backend.write(&padded, width, delta)?;
            backend.all_reduce(delta)?;
            part.copy_from_slice(&backend.read(delta)?[..part.len()]);
        }
        Ok(())
    }

    /// The rows that a pure decode step of so many is padded to, if it is replayed.
    pub(crate) fn bucket(&self, backend: &B, rows: usize) -> Option<usize> {
        backend.bucket(rows).map(|padded| padded.min(self.size.step_tokens))
    }

    /// Pads a pure decode step to its bucket. The added rows come last, so nothing is sampled from them.
    pub(crate) fn pad(&self, backend: &B, rows: &mut Rows, wanted: &mut Vec<u32>) {
        let count = rows.tokens.len();
        let Some(padded) = self.bucket(backend, count).filter(|&it| it > count && rows.is_pure_decode(wanted)) else {
            return;
        };
        let spare = self.cache.shape.blocks as Block - 1;
        let source =
            self.network.encoder.as_ref().map(|_| SourceView { len: 1, table: vec![spare; self.source_groups()] });
        let blocks = BlockTables { rope_length: 0, adapter: None, tables: vec![vec![spare]; self.groups()], source };
        for _ in count..padded {
            wanted.extend(rows.push([Input::Token(0)].into_iter(), &[], &blocks, &StateSpan::default()));
        }
    }

    /// Runs the decoder, and keeps the hidden states of the rows `wanted` for [`Forward::sample`].
    pub(crate) fn run_decoder(&mut self, backend: &B, rows: &Rows, wanted: &[u32]) -> Result<()> {
        let count = rows.tokens.len();
        let images = self.buffers.images.as_ref().filter(|images| !images.runs.is_empty());
        let replays = self.replays && self.buffers.alignment_heads.queries.is_empty() && images.is_none();
        // Bidirectional attention finds the rows of images by their places among all rows.
        let goes_alone = wanted.len() < count && images.is_none_or(|images| images.bidirectional.is_none());
        let pass = Pass::new(backend, &self.network.main, rows, &mut self.cache, &mut self.buffers);
        let mut tail = self.tail.as_mut().filter(|_| goes_alone);
        tail.iter_mut().for_each(|tail| tail.select(rows, wanted));
        let run = || pass.with_tail(tail.as_deref()).run(Some(wanted));
        let ran = match count {
            0 => Ok(()),
            _ if rows.is_pure_decode(wanted) && replays => backend.repeatable(count, run),
            _ => run(),
        };
        self.buffers.adapters.clear();
        self.wanted_adapters.clear();
        self.wanted_adapters.extend(wanted.iter().map(|&row| rows.adapters[row as usize]));
        ran
    }

    /// Computes the logits of each row that was wanted. If this shard samples, it applies one request of the `batch` to each
    /// row and adds the results to `samples`. [`Input::Sampled`](penstock_kernels::Input) counts rows in the same order.
    pub(crate) fn sample(
        &mut self,
        backend: &B,
        batch: &mut SamplingBatch,
        samples: &mut Vec<PendingSamples>,
    ) -> Result<()> {
        let Buffers { normed, delta: some, adapters, .. } = &mut self.buffers;
        let activation = self.network.logit_cap.map_or(Activation::Identity, Activation::SoftCap);
        // A queue has already sent the pass, so it needs one copy anyway, to give the rows the head's type.
        let at_once = logit_rows::<B>(self.size);
        let all_at_once = batch.all().len() <= at_once && !B::QUEUES;
        for first in (0..batch.all().len()).step_by(at_once) {
            let rows = first..batch.all().len().min(first + at_once);
            let (Some(head), Head::Logits { all, own }) = (self.network.head.tokens(), &mut self.head) else {
                panic!("a model that pools is never asked for a token");
            };
            if !all_at_once {
                backend.select_rows(normed, &(first as u32..).take(rows.len()).collect::<Vec<_>>(), some)?;
            }
            let input = if all_at_once { &*normed } else { &*some };
            adapters.assign(&self.wanted_adapters[rows.clone()]);
            project_and_activate(backend, input, head, activation, own.as_mut().unwrap_or(all))?;
            adapters.clear();
            if let Some(own) = own {
                backend.all_gather(own, &self.network.logit_widths, all)?;
            }
            if self.samples {
                if batch.follows_timestamps(rows.clone()) {
                    // Reading submits the queue, which earlier samples would not outlast.
                    for later in &mut *samples {
                        let outputs = std::mem::replace(later, Box::new(|| Ok(Vec::new())))()?;
                        *later = Box::new(|| Ok(outputs));
                    }
                    batch.apply_timestamp_rules(rows.clone(), &mut backend.read(all)?);
                }
                samples.push(backend.sample_async(all, &batch.all()[rows], first)?);
            }
        }
        Ok(())
    }

    /// Runs the whole model on `inputs`, and waits for it. Rank 0 returns a vector for each, and other ranks none.
    pub(crate) fn pool(&mut self, backend: &B, mut inputs: &[PoolingInput]) -> Result<Vec<Vec<f32>>> {
        let Self { network, cache, encoder_cache, buffers, head, is_first_rank, .. } = self;
        let mut vectors = Vec::new();
        while !inputs.is_empty() {
            let (Some(pooler), Head::Pooling(head)) = (network.head.pooler(), &mut *head) else {
                panic!("a model that generates is never asked to pool");
            };
            let together;
            (together, inputs) = inputs.split_at(cache.fitting(inputs.iter().map(|it| it.tokens.len())));
            if let (Some(stack), Some(scratch), Some((_, encoded))) =
                (&network.encoder, &mut *encoder_cache, &mut head.encoder)
            {
                let rows = Rows::of_whole_texts(stack, together.iter().map(|input| &input.tokens[..]));
                let rows = rows.with_adapters(together.iter().map(|input| input.adapter));
                Pass::new(backend, stack, &rows, scratch, buffers).run(None)?;
                backend.select_rows(&buffers.normed, &(0..rows.tokens.len() as u32).collect::<Vec<_>>(), encoded)?;
            }
            let (rows, only_rows) = (head.rows(&network.main, together), PoolingHead::<B>::only_rows(pooler, together));
            let pass = Pass::new(backend, &network.main, &rows, cache, buffers);
            pass.with_source(head.encoder.as_ref().map(|(_, encoded)| encoded)).run(only_rows.as_deref())?;
            buffers.adapters.clear();
            if !*is_first_rank {
                backend.wait()?;
                continue;
            }
            let hidden = backend.read(&buffers.normed)?;
            let pooled = if only_rows.is_some() { hidden } else { head.pool(pooler, together, &hidden) };
            head.run_stages(backend, pooler, (&pooled, together), &buffers.adapters, &mut vectors)?;
            buffers.adapters.clear();
        }
        Ok(vectors)
    }
}
