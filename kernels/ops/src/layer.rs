//! The settings of a layer's operations.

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

/// A row goes to the experts with the highest scores, and their weights are the scores' softmax.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub top_k: usize,
    /// Whether the softmax is over the top-k experts alone (`norm_topk_prob`).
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
    pub weight: V,
    pub bias: Option<V>,
}

/// Which two values of a head RoPE rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RopeStyle {
    /// Value `i` with value `i + rotary_dim / 2`, as in GPT-NeoX and Llama.
    Neox,
    /// Adjacent values (interleaved), as in GPT-J.
    GptJ,
}
