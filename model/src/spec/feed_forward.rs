//! The feed-forward of a layer: one MLP, or a mixture of experts (MoE).

use penstock_ops::{Norm, Routing};

use super::slots::{Linear, MatrixSlot, Role, VectorSlot};

pub enum FeedForward<M, V> {
    Dense(Dense<M, V>),
    Moe(Box<Moe<M, V>>),
    /// The layer is only a mixer.
    Absent,
}

pub struct Dense<M, V> {
    /// The up projection, fused with the gate projection if there is one.
    pub up: Linear<M, V>,
    pub down: Linear<M, V>,
    /// One row that multiplies the inputs of `down`, and its width. So the weights of `down` can stay as they were quantized.
    pub factors: Option<(M, usize)>,
}

impl<M, V> Dense<M, V> {
    pub fn new(up: Linear<M, V>, down: Linear<M, V>) -> Self {
        Self { up, down, factors: None }
    }
}

pub struct Moe<M, V> {
    /// It gives each expert a logit for a token, and then one for the shared expert's gate if there is one.
    pub router: Linear<M, V>,
    /// Whether the router runs in float32 whatever the model's type, as transformers has it for some families.
    pub float32_router: bool,
    pub routing: Routing<V>,
    /// Each expert's `up` and `down`.
    pub experts: Vec<[M; 2]>,
    /// The biases of `up` and of `down`, with a row for each expert.
    pub biases: [Option<V>; 2],
    /// An MLP that every token goes through. Its output is added to that of the routed experts.
    pub shared: Option<Dense<M, V>>,
    /// Whether a sigmoid gates the shared expert's output.
    pub gates_shared: bool,
    /// Nemotron's projections into and out of the narrower space that the routed experts work in.
    pub latent: Option<[Linear<M, V>; 2]>,
    pub norms: Option<BranchNorms<V>>,
}

/// In Gemma 4 only the shared expert reads the sublayer's norm, and each branch's output is normalized by itself.
pub struct BranchNorms<V> {
    /// These two are norms of the residual stream, for the router and for the routed experts.
    pub router: Norm<V>,
    pub input: Norm<V>,
    pub output: Norm<V>,
    pub shared_output: Norm<V>,
}

impl<M, V> From<Moe<M, V>> for FeedForward<M, V> {
    fn from(moe: Moe<M, V>) -> Self {
        Self::Moe(Box::new(moe))
    }
}

impl<M, V> Moe<M, V> {
    /// The matrices that every token goes through.
    pub fn dense_matrices(&self) -> impl Iterator<Item = &M> {
        let shared = self.shared.iter().flat_map(|shared| [&shared.up, &shared.down]);
        [&self.router].into_iter().chain(shared).chain(self.latent.iter().flatten()).map(|linear| &linear.weights)
    }
}

impl Moe<MatrixSlot, VectorSlot> {
    /// The least intermediate size of its experts, the shared one included.
    pub(super) fn least_intermediate_size(&self) -> usize {
        self.shared.iter().map(|shared| shared.down.weights.inputs()).fold(self.experts[0][1].inputs(), usize::min)
    }

    pub(super) fn router_role(&self) -> Role {
        if self.float32_router { Role::Float32Router } else { Role::MoeRouter }
    }
}
