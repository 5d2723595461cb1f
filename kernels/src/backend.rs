//! The whole contract between the forward pass and a device.

use std::ops::Range;

use candle_core::Tensor;

use crate::{Batch, Choice, ChoiceError, Chosen, Error, Result};

/// The widest attention head that every back end serves.
pub const MAX_HEAD_SIZE: usize = 256;

/// The id of a token whose embedding another shard holds.
pub const NO_ROW: u32 = u32::MAX;

/// Operations on buffers that are allocated once. Each operation gives its output buffer a shape, then fills it.
///
/// A row of any output depends on that row's inputs alone: never on the other rows, their number, or the threads. On a
/// GPU that holds to the last bit only if it is asked for.
pub trait Backend {
    /// Whether an operation only joins a queue, which the device works through while the host goes on.
    const QUEUES: bool = false;

    /// Rows of float32 activations. A GPU rounds those that it multiplies to the type of the weights.
    type Buffer;
    /// Weights of shape `[outputs, inputs]`, laid out as the device likes them.
    type Matrix;
    /// A small float32 weight: a bias, a norm's gain, a table of position biases.
    type Vector;
    /// Keys and values, in blocks of [`BLOCK_TOKENS`](crate::BLOCK_TOKENS) positions.
    type Cache;

    /// A buffer that can hold `rows` rows of up to `width` values.
    fn buffer(&self, rows: usize, width: usize) -> Result<Self::Buffer>;

    /// Joins `parts`, each `[outputs, inputs]`, and rounds them to `dtype`.
    fn matrix(&self, parts: &[Tensor], fusion: Fusion, dtype: Dtype) -> Result<Self::Matrix>;

    /// As [`Backend::matrix`], of one that is never a table, and whose inputs have no values thousands of times the rest.
    /// A product with it may round each term by the size of the row and of the weights, and not by its own.
    fn layer_matrix(&self, parts: &[Tensor], fusion: Fusion, dtype: Dtype) -> Result<Self::Matrix> {
        self.matrix(parts, fusion, dtype)
    }

    /// As [`Backend::matrix`], but the weights are rounded to integers, in a form of the back end's own. A GPU rounds the
    /// inputs of its products to `dtype`.
    fn quantized(&self, _parts: &[Tensor], _fusion: Fusion, _dtype: Dtype, _bits: Bits) -> Result<Self::Matrix> {
        Err(Error::NoIntegers)
    }

    /// As [`Backend::quantized`] in eight bits, of a head whose input comes from a norm with this `gain`. It tells which
    /// inputs are large.
    fn quantized_head(&self, parts: &[Tensor], dtype: Dtype, _gain: &Tensor) -> Result<Self::Matrix> {
        self.quantized(parts, Fusion::Stacked, dtype, Bits::Eight)
    }

    /// The values of a tensor of any shape, in row-major order.
    fn vector(&self, values: &Tensor) -> Result<Self::Vector>;

    fn cache(&self, shape: CacheShape) -> Result<Self::Cache>;

    /// Runs `work`, a whole step's operations, with the device held ready between them.
    fn step<R>(&self, work: impl FnOnce() -> R) -> R;

    /// Runs `work`, which asks for the same operations on the same buffers whenever it has this many `rows`, so that a
    /// device can replay them. Ids, values and batches may differ. It must not read, choose, submit or wait.
    fn repeatable(&self, _rows: usize, work: impl FnOnce() -> Result<()>) -> Result<()> {
        work()
    }

    /// Starts the operations in the queue. Whatever waits for a result does so too.
    fn submit(&self) -> Result<()> {
        Ok(())
    }

    /// Returns when every operation so far has run.
    fn wait(&self) -> Result<()> {
        Ok(())
    }

    /// Fills `output` with rows of `width` values from the host.
    fn write(&self, values: &[f32], width: usize, output: &mut Self::Buffer) -> Result<()>;

    /// A buffer's rows, one after another.
    fn read(&self, input: &Self::Buffer) -> Result<Vec<f32>>;

    /// The rows `ids` of `table`, times `scale`. For [`NO_ROW`], zeros.
    fn embed(&self, table: &Self::Matrix, ids: &[u32], scale: f32, output: &mut Self::Buffer) -> Result<()>;

    /// As [`Backend::embed`], of a `table` that has the rows of the tokens `held`. Other tokens give zeros.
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

    /// Adds `delta` to the residual stream `hidden`, and writes its norm (without one, its copy) to `output`.
    fn add_norm(
        &self,
        hidden: &mut Self::Buffer,
        delta: Option<&Self::Buffer>,
        norm: Option<&Norm<Self::Vector>>,
        residual: Residual,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// `activation(input · weightsᵀ + bias)`. Of a gated matrix, the activated gate times the other part.
    fn matmul(
        &self,
        input: &Self::Buffer,
        weights: &Self::Matrix,
        epilogue: Epilogue<Self::Vector>,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// Sends each row of `input` through the experts that its row of `scores` picks, and adds up their outputs by weight.
    fn experts(
        &self,
        input: &Self::Buffer,
        scores: &Self::Buffer,
        experts: Experts<Self::Matrix>,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    /// Norms some `heads` of each row in place, each by itself. A head is as wide as the norm.
    fn norm_heads(&self, projected: &mut Self::Buffer, heads: Range<usize>, norm: &Norm<Self::Vector>) -> Result<()>;

    /// Each row of `projected` holds any number of query heads, then the cache's key heads, then its value heads.
    /// Rotates the queries in place, and stores the rotated keys and the values at the row's position.
    fn rope_store(
        &self,
        projected: &mut Self::Buffer,
        rope: Option<Rope<Self::Buffer>>,
        batch: &Batch,
        cache: &mut Self::Cache,
        layer: usize,
    ) -> Result<()>;

    /// Attends from the query heads at the start of each row of `queries` to its span's cached keys.
    fn attention(
        &self,
        queries: &Self::Buffer,
        attention: &Attention<Self::Vector>,
        batch: &Batch,
        cache: &Self::Cache,
        layer: usize,
        output: &mut Self::Buffer,
    ) -> Result<()>;

    fn select_rows(&self, input: &Self::Buffer, rows: &[u32], output: &mut Self::Buffer) -> Result<()>;

    /// Applies one choice to each row of `logits`, which it may overwrite.
    fn choose(
        &self,
        logits: &mut Self::Buffer,
        choices: &[Choice],
    ) -> Result<Vec<std::result::Result<Chosen, ChoiceError>>>;

    /// As [`Backend::choose`], without waiting. A queue keeps each row's first pick for [`Input::Picked`], in the places
    /// from `first` on; a row that fails or picks nothing leaves token 0 there.
    fn choose_later(&self, logits: &mut Self::Buffer, choices: &[Choice], _first: usize) -> Result<Later> {
        let chosen = self.choose(logits, choices)?;
        Ok(Box::new(|| Ok(chosen)))
    }

    /// Makes `buffer` the sum of every shard's. A back end that runs alone has nothing to add.
    fn all_reduce(&self, buffer: &mut Self::Buffer) -> Result<()>;

    /// Lays every shard's `input` side by side. `widths` has the width of each.
    fn all_gather(&self, input: &Self::Buffer, widths: &[usize], output: &mut Self::Buffer) -> Result<()>;

    /// Copies block `from`, with all its layers, over block `to`.
    fn copy_block(&self, cache: &mut Self::Cache, from: u32, to: u32) -> Result<()>;
}

/// Waits for some choices, and for nothing that was submitted after them. Call it within two further submissions.
pub type Later = Box<dyn FnOnce() -> Result<Vec<std::result::Result<Chosen, ChoiceError>>>>;

/// A row's token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    Token(u32),
    /// What [`Backend::choose_later`] last kept in this place. The host may not know it yet.
    Picked(usize),
}

impl Input {
    /// Its row in a table that has the tokens `held`.
    pub(crate) fn row_in(self, held: &Range<u32>) -> u32 {
        match self {
            Input::Token(token) if held.contains(&token) => token - held.start,
            Input::Token(_) => NO_ROW,
            Input::Picked(_) => panic!("only a back end with a queue keeps its picks"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    F32,
    Bf16,
    F16,
}

impl Dtype {
    pub fn bytes(self) -> usize {
        candle_core::DType::from(self).size_in_bytes()
    }
}

impl From<Dtype> for candle_core::DType {
    fn from(dtype: Dtype) -> Self {
        match dtype {
            Dtype::F32 => Self::F32,
            Dtype::Bf16 => Self::BF16,
            Dtype::F16 => Self::F16,
        }
    }
}

/// The size of a quantized weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Bits {
    Eight,
    Four,
}

impl Bits {
    /// This many of an output's weights share one 16-bit scale on a GPU.
    pub const GROUP: usize = 32;

    /// What the weights of one output take on a GPU, with their scales.
    pub fn row_bytes(self, inputs: usize) -> usize {
        self.bytes_in_groups(inputs, Self::GROUP)
    }

    pub fn row_bytes_on_cpu(self, inputs: usize) -> usize {
        self.bytes_in_groups(inputs, crate::cpu::GROUP)
    }

    fn bytes_in_groups(self, inputs: usize, group: usize) -> usize {
        inputs.div_ceil(group) * (if self == Bits::Eight { group } else { group / 2 } + size_of::<u16>())
    }
}

/// How several weights that read the same input become one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fusion {
    /// The parts' outputs side by side.
    Stacked,
    /// Two parts of one shape: a gate, and what it multiplies. A bias lists the gate's values first.
    Gated,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Identity,
    Relu,
    Silu,
    /// The exact form, by the error function.
    Gelu,
    GeluTanh,
    /// `cap · tanh(x / cap)`
    SoftCap(f32),
}

pub struct Epilogue<'a, V> {
    pub bias: Option<&'a V>,
    pub activation: Activation,
}

pub struct Experts<'a, M> {
    /// Each expert's widening and narrowing matrices. All experts have one shape.
    pub weights: &'a [[&'a M; 2]],
    pub activation: Activation,
    pub routing: Routing,
}

/// A row goes to the experts with the highest scores, and their weights are the scores' softmax.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub chosen: usize,
    /// Whether the softmax is over the chosen alone.
    pub normalize: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// Subtracts the mean first.
    Layer,
}

pub struct Norm<V> {
    pub kind: NormKind,
    pub eps: f32,
    pub gain: V,
    pub bias: Option<V>,
}

/// What the residual stream carries on with after a norm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Residual {
    /// The plain sum, as in a pre-norm model.
    Sum,
    /// The norm's output, as in a post-norm model.
    Normed,
}

pub struct Rope<'a, B> {
    /// For each row, the cosine of every pair's angle and then the sines. Its width is the rotated part of a head.
    pub angles: &'a B,
    pub pairing: Pairing,
}

/// Which two of a head's values turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    Halves,
    Adjacent,
}

pub struct Attention<V> {
    /// Query heads: a multiple of the cache's heads.
    pub heads: usize,
    pub scale: f32,
    /// Scores become `cap · tanh(score / cap)`, before the bias.
    pub soft_cap: Option<f32>,
    pub bias: Option<RelativeBias<V>>,
    pub mask: Mask,
}

/// For each head, the biases of the distances (key minus query) `-reach..=reach`. Farther keys take the nearer end's.
pub struct RelativeBias<V> {
    pub table: V,
    pub reach: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mask {
    Full,
    Causal,
    /// Causal, and only this many keys, the query's own included.
    Window(usize),
}

impl Mask {
    /// The keys that a query at `position` sees, out of `keys`.
    pub fn visible(self, position: usize, keys: usize) -> Range<usize> {
        let end = keys.min(position + 1);
        match self {
            Mask::Full => 0..keys,
            Mask::Causal => 0..end,
            Mask::Window(size) => end.saturating_sub(size)..end,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheShape {
    pub blocks: usize,
    pub layers: usize,
    pub heads: usize,
    pub head_size: usize,
    pub dtype: Dtype,
}

impl CacheShape {
    /// What one position's keys and values take, without any padding that a back end adds.
    pub fn bytes_per_token(&self) -> usize {
        2 * self.layers * self.heads * self.head_size * self.dtype.bytes()
    }
}
