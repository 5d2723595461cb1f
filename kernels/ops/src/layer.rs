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
    /// The square of ReLU.
    Relu2,
    Sigmoid,
    /// That of gpt-oss: `x · sigmoid(alpha · x)`, with `x` capped at `limit`. What it gates is clamped to `±limit`, and
    /// then raised by one.
    ClampedSwiglu {
        alpha: f32,
        limit: f32,
    },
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
