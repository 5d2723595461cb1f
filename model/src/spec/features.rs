//! What sets a draft head (MTP or EAGLE-3) apart from a model of its own: beside each token's embedding it reads
//! *features*, which are the served model's hidden states at the token before.

use penstock_ops::Norm;
use penstock_protocol::Token;

use super::absent::Absent;
use super::slots::{MatrixSlot, Part};

/// The names of the served model's embedding and `lm_head`, in the spec of a draft head that borrows them.
pub const BORROWED: [&str; 2] = ["served/embedding", "served/lm_head"];

pub struct Features<M, V> {
    /// The served model's layers whose inputs are read. One past the last layer stands for the stack's output.
    pub taps: Vec<usize>,
    /// A norm for each tap, or none.
    pub tap_norms: Vec<Norm<V>>,
    /// Whether those divide by the root mean square of all the taps together.
    pub norms_jointly: bool,
    /// A projection for each tap, whose sum is the features. Without any, the one tap is.
    pub reductions: Vec<M>,
    pub norm: Option<Norm<V>>,
    /// With it, as in MTP, the residual stream starts as the sum of the projected features and the projected embedding.
    /// Without it, as in EAGLE-3, it starts as the features, and the projected embedding is added to the first QKV.
    pub projection: Option<M>,
    pub embedding_norm: Norm<V>,
    pub embedding_projection: M,
    /// The head's own output is the features of a drafted token. This says whether that is after its final norm.
    pub feeds_back_normed: bool,
    /// The served model's token for each logit, if the head has a reduced vocabulary.
    pub tokens: Option<Vec<Token>>,
}

impl<M, V> Features<M, V> {
    pub fn matrices(&self) -> impl Iterator<Item = &M> {
        self.projection.iter().chain([&self.embedding_projection])
    }
}

impl MatrixSlot {
    /// The slot for one of [`BORROWED`]. No checkpoint fills it.
    pub(crate) fn borrowed(name: &str, rows: usize, width: usize) -> Self {
        let parts = vec![Part { absent: Some(Absent::Zeros), ..Part::new(name, [rows, width]) }];
        Self { parts, ..Self::table(name, rows, width) }
    }
}
