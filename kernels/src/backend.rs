//! The whole contract between the forward pass and a device.

use std::borrow::Borrow;
use std::ops::Range;
use std::sync::Arc;

use penstock_ops::{
    Activation, Attention, CacheSlot, Heads, KvCacheShape, LoraWeights, Norm, RopeStyle, Routing, Weights,
};

use crate::{Batch, Result, RowAdapters, SampleError, SampleOutput, SampleRequest};
use crate::{Convolution, GatedNorm, Scan, StateCacheShape, States};

/// The row id of a token whose embedding is on another tensor-parallel shard.
pub const NO_ROW: u32 = u32::MAX;

/// Operations on buffers that are allocated once. Each operation gives its output buffer a shape, then fills it.
///
/// Operations are batch-invariant: an output row depends on that row's inputs alone, and never on the other rows, their
/// number or the threads. On a GPU that holds to the last bit only with `batch_invariant`.
pub trait Backend {
    /// Whether operations are asynchronous: they join a queue, which the device runs while the host goes on.
    const QUEUES: bool = false;

    /// Rows of float32 activations. A GPU rounds those that it multiplies to the type of the weights.
    type Buffer;
    /// A weight matrix of shape `[outputs, inputs]`, packed for the device's matmul.
    type Matrix;
    /// The factors of a LoRA for one matrix, packed likewise.
    type Lora;
    /// A small float32 weight: a bias, a norm's weight or a table of position biases.
    type Vector;
    /// The paged KV cache, in blocks of [`BLOCK_TOKENS`](crate::BLOCK_TOKENS) positions.
    type KvCache;
    /// The slots of recurrent state.
    type StateCache;

    /// A buffer that can hold `rows` rows of up to `width` values.
    fn buffer(&self, rows: usize, width: usize) -> Result<Self::Buffer>;

    /// Joins the parts into one matrix, in the format that is asked for.
    fn matrix(&self, weights: Weights) -> Result<Self::Matrix>;

    /// A matrix that shares the weights of `base`, and adds a LoRA to them in every operation. That comes before a
    /// matmul's epilogue. The experts of a layer, and the heads, may each have one of any rank, or none.
    fn adapt(&self, base: &Self::Matrix, lora: &LoraWeights) -> Result<Self::Matrix>;

    /// As [`Backend::adapt`], with the LoRA that each row's [`Adapter`](crate::Adapter) has for `site`. The result of a
    /// row without one is that of `base`, which must have no LoRA of its own.
    fn adaptable(&self, base: &Self::Matrix, rows: &RowAdapters<Self::Lora>, site: usize) -> Self::Matrix;

    /// Packs a LoRA for an [`Adapter`](crate::Adapter). On a GPU, that of an expert or a head may not be scaled.
    fn lora(&self, base: &Self::Matrix, lora: &LoraWeights) -> Result<Self::Lora>;

    fn vector(&self, values: &[f32]) -> Result<Self::Vector>;

    fn kv_cache(&self, shape: KvCacheShape) -> Result<Self::KvCache>;

    /// If a [`Backend::repeatable`] of so many `rows` would be replayed, how many to pad them to. Steps of nearly one
    /// size then share a CUDA graph.
    fn bucket(&self, _rows: usize) -> Option<usize> {
        None
    }

    /// Runs `work`, which must ask for the same operations on the same buffers whenever it has this many `rows`, so
    /// that a GPU can replay them as a CUDA graph. Ids, values and batches may differ. It must not read, sample, submit
    /// or wait.
    fn repeatable(&self, _rows: usize, work: impl FnOnce() -> Result<()>) -> Result<()> {
        work()
    }

    /// Starts the queued operations. Any call that waits for a result submits them too.
    fn submit(&self) -> Result<()> {
        Ok(())
    }

    /// Returns when every operation so far has run.
    fn wait(&self) -> Result<()> {
        Ok(())
    }

    /// Fills `output` with rows of `width` values from the host.
    fn write(&self, values: &[f32], width: usize, output: &mut Self::Buffer) -> Result<()>;

    /// Fills `output` for [`Rope`]. Each row has the cosines of the next so many `pairs` of `angles` and then their
    /// sines, each times `factor`. The list may grow, as scratch.
    fn write_cos_sin(&self, angles: &mut Vec<f32>, pairs: usize, factor: f32, output: &mut Self::Buffer) -> Result<()> {
        let count = angles.len();
        angles.resize(3 * count, 0.0);
        let (angles, values) = angles.split_at_mut(count);
        for (row, values) in angles.chunks(pairs).zip(values.chunks_mut(2 * pairs)) {
            for (pair, angle) in row.iter().enumerate() {
                (values[pair], values[pairs + pair]) = (angle.cos() * factor, angle.sin() * factor);
            }
        }
        self.write(values, 2 * pairs, output)
    }

    /// Copies a buffer's rows to the host, one after another.
    fn read(&self, input: &Self::Buffer) -> Result<Vec<f32>>;

    /// Looks up the rows `ids` of `table` and multiplies them by `scale`. [`NO_ROW`] gives zeros.
    fn embed(&self, table: &Self::Matrix, ids: &[u32], scale: f32, output: &mut Self::Buffer) -> Result<()>;

    /// As [`Backend::embed`], for a shard's `table`, which has only the tokens `held`. Other tokens give zeros.
    fn embed_tokens(
        &self,
        table: &Self::Matrix,
        tokens: &[Input],
        held: Range<u32>,
        scale: f32,
        output: &mut Self::Buffer,
    ) -> Result<()> {
        self.embed(table, &tokens.iter().map(|token| token.row_in(&held)).collect::<Vec<_>>(), scale, output)
    }

    /// Looks up a row of each of the `tables`, which have one width, and lays them side by side. `ids` has those of all
    /// the output's rows for the first table, then those for the second, and so on.
    fn embed_concat(&self, tables: &[impl Borrow<Self::Matrix>], ids: &[u32], output: &mut Self::Buffer) -> Result<()>;

    /// Adds `delta` to the residual stream `hidden`, and writes the normalized sum to `output`. Without a norm, it
    /// writes a copy.
    fn add_norm(
        &self,
        hidden: &mut Self::Buffer,
        delta: Option<&Self::Buffer>,
        norm: Option<&Norm<Self::Vector>>,
        residual: Residual,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// As [`Backend::add_norm`] for hyper-connections, where a row has several residual `streams` side by side. Each is
    /// normalized by itself, with its own part of an RMSNorm's weight.
    fn add_norm_streams(
        &self,
        streams: &mut Self::Buffer,
        spread: Spread<Self::Buffer>,
        norm: &Norm<Self::Vector>,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// Multiplies a row's `count` streams by `weights` of the same shape, and adds them up to one.
    fn mix_streams(
        &self,
        streams: &Self::Buffer,
        weights: &Self::Buffer,
        count: usize,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// Gives each of a row's `count` streams the gate `sigmoid(sign(d) · √max(|d|, 1e-6))`, where `d` is the scaled dot
    /// product of its query and its key.
    fn stream_gates(
        &self,
        queries: &Self::Buffer,
        keys: &Self::Buffer,
        count: usize,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// A GEMM with a fused epilogue: `activation(input · weightsᵀ + bias)`. For a gated matrix (SwiGLU, GeGLU), the
    /// activated gate is multiplied by the other part.
    fn matmul(
        &self,
        input: &Self::Buffer,
        weights: &Self::Matrix,
        epilogue: Epilogue<Self::Vector>,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// Each row of `input` is as many heads as there are `weights`, which have one shape. Multiplies the start of each
    /// head by its own matrix. The rest of the head follows that product unchanged.
    fn matmul_heads(
        &self,
        input: &Self::Buffer,
        weights: &[Arc<Self::Matrix>],
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// A mixture of experts (MoE): sends each row through the top-k experts of its router's `logits`, and adds up their
    /// weighted outputs.
    fn experts(
        &self,
        input: &Self::Buffer,
        logits: &Self::Buffer,
        experts: Experts<Self::Matrix, Self::Vector>,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// Normalizes some `groups` of each row in place, such as its heads (QK-norm). The norm's weight is as wide as one
    /// group, and then serves each, or as wide as all of them.
    fn norm_groups(
        &self,
        values: &mut Self::Buffer,
        groups: Groups<Self::Buffer>,
        norm: &Norm<Self::Vector>,
    ) -> Result<()>;

    /// Gives `output` a column for each of the `parts`: the sum of the squares in those columns, times that factor.
    fn sum_squares(&self, input: &Self::Buffer, parts: &[(Range<usize>, f32)], output: &mut Self::Buffer)
    -> Result<()>;

    /// Multiplies the first columns of `values` in place by the activated `gate`.
    fn gate(&self, values: &mut Self::Buffer, gate: Gate<Self::Buffer>) -> Result<()>;

    /// Keeps these `columns` of `values` between the least and the greatest value of `bounds`, in place.
    fn clamp(&self, values: &mut Self::Buffer, columns: Range<usize>, bounds: [f32; 2]) -> Result<()>;

    /// Each row of `projected` holds any number of query heads, then the slot's key heads, then any value heads of its own.
    /// Applies RoPE to the queries in place, and writes the rotated keys and the values to the KV cache.
    fn rope_store(
        &self,
        projected: &mut Self::Buffer,
        rope: Option<Rope<Self::Buffer>>,
        batch: &Batch,
        cache: &mut Self::KvCache,
        slot: CacheSlot,
    ) -> Result<()>;

    /// Applies RoPE to the query heads at the start of each row, in place.
    fn rope(&self, queries: &mut Self::Buffer, heads: Heads, rope: Rope<Self::Buffer>) -> Result<()>;

    /// Paged attention from the query heads at the start of each row of `queries` to its span's keys in the KV cache.
    fn attention(
        &self,
        queries: &Self::Buffer,
        attention: &Attention<Self::Vector>,
        batch: &Batch,
        cache: &Self::KvCache,
        slot: CacheSlot,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// As [`Backend::attention`], with one softmax over the keys of both `parts`. They have the same heads, and no ALiBi.
    fn merged_attention(
        &self,
        queries: &Self::Buffer,
        parts: [Keys<Self::Vector>; 2],
        cache: &Self::KvCache,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// Stores each row of `keys` whose position finishes a group as that group's [index key](crate::SparseIndex).
    fn store_index_keys(
        &self,
        keys: &Self::Buffer,
        batch: &Batch,
        cache: &mut Self::KvCache,
        slot: CacheSlot,
    ) -> Result<()>;

    /// Gives each row its `top_k` best finished groups in ascending order, and -1 for those that it lacks. A group's
    /// score is the sum of the positive dot products of its index key with the heads of `queries`. Of two groups with
    /// one score the earlier is better.
    fn select_groups(
        &self,
        queries: &Self::Buffer,
        batch: &Batch,
        cache: &Self::KvCache,
        slot: CacheSlot,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// Attention with the slot's own heads, which reads only the keys of each row's selected groups and of its
    /// unfinished one.
    fn sparse_attention(
        &self,
        queries: SparseQueries<Self::Buffer>,
        batch: &Batch,
        cache: &Self::KvCache,
        slot: CacheSlot,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// A slot of the new cache must be stored to before it is read.
    fn state_cache(&self, shape: StateCacheShape) -> Result<Self::StateCache>;

    /// Computes with this `part` of the host's threads that it was made with, and at least one. No result changes.
    fn use_threads(&mut self, _part: f32) -> Result<()> {
        Ok(())
    }

    /// For an idle moment: gets the system to back a little of the lowest blocks and slots that were never used, and
    /// returns whether there was any left. Page faults would otherwise take a tenth of a short request's time.
    fn prefault(&self, _cache: &mut Self::KvCache, _states: Option<&mut Self::StateCache>) -> bool {
        false
    }

    /// Convolves each span's rows, after the earlier inputs that its state holds.
    fn convolve(
        &self,
        input: &Self::Buffer,
        convolution: &Convolution<Self::Vector>,
        states: States<Self::StateCache>,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// Runs the recurrence over each span's rows, one after another, so that no bit depends on where a span ends.
    /// `steps` has each row's [time steps](Scan::steps).
    fn scan(
        &self,
        input: &Self::Buffer,
        steps: &Self::Buffer,
        scan: &Scan<Self::Vector>,
        states: States<Self::StateCache>,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// For a norm whose group is [split](GatedNorm::split), gives each row a column for each group. Its own group's
    /// has the sum of the squares of what the norm would normalize, and the others have zeros.
    fn group_squares(
        &self,
        input: &Self::Buffer,
        gates: &Self::Buffer,
        norm: &GatedNorm<Self::Vector>,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// A norm whose group is split needs the `squares` of [`Backend::group_squares`], summed over the shards.
    fn gated_norm(
        &self,
        input: &Self::Buffer,
        gates: &Self::Buffer,
        norm: &GatedNorm<Self::Vector>,
        squares: Option<&Self::Buffer>,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    fn select_rows(&self, input: &Self::Buffer, rows: &[u32], output: &mut Self::Buffer) -> Result<()>;

    /// Gives `output` a row for each of the `runs` of rows, with their sum.
    fn sum_rows(&self, input: &Self::Buffer, runs: &[Range<usize>], output: &mut Self::Buffer) -> Result<()>;

    /// Samples from each row of `logits` as its request says. It may overwrite the logits.
    fn sample(
        &self,
        logits: &mut Self::Buffer,
        requests: &[SampleRequest],
    ) -> Result<Vec<std::result::Result<SampleOutput, SampleError>>>;

    /// As [`Backend::sample`], without waiting. An asynchronous back end keeps each row's first token on the device for
    /// [`Input::Sampled`], in the slots from `first` on. A row that fails or samples nothing leaves token 0 there.
    fn sample_async(
        &self,
        logits: &mut Self::Buffer,
        requests: &[SampleRequest],
        _first: usize,
    ) -> Result<PendingSamples> {
        let outputs = self.sample(logits, requests)?;
        Ok(Box::new(|| Ok(outputs)))
    }

    /// Makes `buffer` the sum of every shard's. A back end that runs alone has nothing to add. A GPU adds the results
    /// of bfloat16 weights in bfloat16.
    fn all_reduce(&self, buffer: &mut Self::Buffer) -> Result<()>;

    /// Lays every shard's `input` side by side. `widths` has the width of each.
    fn all_gather(&self, input: &Self::Buffer, widths: &[usize], output: &mut Self::Buffer) -> Result<()>;

    /// Copies block `from`, with all its layers, over block `to`.
    fn copy_block(&self, cache: &mut Self::KvCache, from: u32, to: u32) -> Result<()>;
}

/// Waits for some samples, and for nothing that was submitted after them. Call it within two further submissions.
pub type PendingSamples = Box<dyn FnOnce() -> Result<Vec<std::result::Result<SampleOutput, SampleError>>>>;

/// A row's token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    Token(u32),
    /// The token that [`Backend::sample_async`] last kept in this slot. The host may not know it yet.
    Sampled(usize),
}

impl Input {
    /// Its row in a table that has the tokens `held`.
    pub(crate) fn row_in(self, held: &Range<u32>) -> u32 {
        match self {
            Input::Token(token) if held.contains(&token) => token - held.start,
            Input::Token(_) => NO_ROW,
            Input::Sampled(_) => panic!("only a back end with a queue keeps its sampled tokens"),
        }
    }
}

pub struct Epilogue<'a, V> {
    pub bias: Option<&'a V>,
    pub activation: Activation,
}

/// Some keys in the KV cache, and how they are scored.
pub struct Keys<'a, V> {
    pub attention: &'a Attention<V>,
    pub batch: &'a Batch,
    pub slot: CacheSlot,
}

impl<V> Keys<'_, V> {
    /// Returns the heads of two parts, which must be fit to merge.
    pub(crate) fn merged_heads([first, second]: &[Self; 2]) -> Heads {
        let (first, second) = (first.attention, second.attention);
        let fit = first.heads == second.heads && first.alibi.is_none() && second.alibi.is_none();
        assert!(fit && second.sinks.is_none(), "merged_attention: the parts do not fit each other");
        first.heads
    }
}

pub struct Experts<'a, M, V> {
    /// Each expert's up and down projections. All experts have one shape.
    pub weights: &'a [[Arc<M>; 2]],
    /// The biases of the up and of the down projections, each with one expert's after another's.
    pub biases: [Option<&'a V>; 2],
    pub activation: Activation,
    pub routing: &'a Routing<V>,
    pub shared: SharedExpert,
}

impl<M, V> Experts<'_, M, V> {
    /// Whether the routing suits these experts, and a row of so many `logits` suits both.
    pub(crate) fn fit(&self, logits: usize) -> bool {
        let count = self.weights.len();
        self.routing.fits(count) && logits == count + usize::from(self.shared == SharedExpert::Gated)
    }
}

/// What the output of [`Backend::experts`] holds when it is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SharedExpert {
    None,
    /// A shared expert's output, which the others' are added to.
    Added,
    /// The same, but it is first multiplied by the sigmoid of one more logit, which follows the experts'.
    Gated,
}

/// Which value stays in the residual stream after a norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Residual {
    /// The plain sum, as in a pre-norm model.
    Sum,
    /// The norm's output, as in a post-norm model.
    Normed,
    /// The sum times this factor, which is also what the norm reads.
    Scaled(f32),
}

/// Some columns of each row, in groups of `size` that are normalized one by one.
pub struct Groups<'a, B> {
    pub columns: Range<usize>,
    pub size: usize,
    /// A buffer, and its column that has each row's mean square, for an RMSNorm over values that several shards hold.
    pub mean_square: Option<(&'a B, usize)>,
}

impl<B> Groups<'_, B> {
    pub fn new(columns: Range<usize>, size: usize) -> Self {
        Self { columns, size, mean_square: None }
    }

    /// Checks that they are whole groups within rows of `width`. Returns the distance between two groups' weights, in a
    /// norm that has so many `weights`.
    pub(crate) fn weight_step(&self, width: usize, weights: usize) -> usize {
        let Self { ref columns, size, .. } = *self;
        assert!(columns.end <= width && columns.len().is_multiple_of(size), "norm_groups: the rows lack these groups");
        assert!(weights == size || weights == columns.len(), "norm_groups: the norm has another width");
        if weights == size { 0 } else { size }
    }
}

/// Each of the `columns` of `by` multiplies the next `span` values: one, a head or a whole row.
pub struct Gate<'a, B> {
    pub by: &'a B,
    pub columns: Range<usize>,
    pub span: usize,
    pub activation: Activation,
}

pub struct Rope<'a, B> {
    /// For each row, the cosines of all pairs' angles and then the sines. Its width is the rotary dimension.
    pub angles: &'a B,
    pub style: RopeStyle,
}

/// What each residual stream gains: `values`, which are as wide as one stream, times its own gate and `scale`.
pub struct Spread<'a, B> {
    pub values: &'a B,
    /// A column for each stream. Without them, every gate is one.
    pub gates: Option<&'a B>,
    pub scale: f32,
    /// Whether the streams start from zeros.
    pub replaces: bool,
}

pub struct SparseQueries<'a, B> {
    /// The query heads are at the start of each row.
    pub queries: &'a B,
    pub scale: f32,
    /// The output of [`Backend::select_groups`].
    pub selected: &'a B,
}
