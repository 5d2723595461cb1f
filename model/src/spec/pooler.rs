//! How a pooling model makes one vector of a text's hidden states: its logits, or its embedding.

use penstock_ops::{Activation, Norm};
use penstock_protocol::Token;

use super::{Linear, MatrixSlot, VectorSlot};

pub const TANH: Activation = Activation::SoftCap(1.0);

pub struct Pooler<M, V> {
    /// Their results are concatenated.
    pub poolings: Vec<Pooling>,
    pub stages: Vec<PoolerStage<M, V>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    Cls,
    Max,
    Mean,
    /// The sum, divided by the square root of the count.
    MeanSqrtLen,
    /// Each token is weighted by its position, counted from one.
    WeightedMean,
    Last,
    /// The last row of this token.
    LastOf(Token),
    /// The last row of any other token.
    LastBut(Token),
}

/// An encoder-decoder that classifies has its decoder read the input too, shifted right behind this token.
#[derive(Clone, Copy)]
pub enum DecoderStart {
    Token(Token),
    /// The input's own last token, where mBART has its language. Each `pad` in it moves that place back by one.
    Language {
        pad: Token,
    },
}

impl DecoderStart {
    /// Builds the decoder's input from the encoder's. Both have the same length.
    pub fn shift_right(self, tokens: &[Token]) -> Vec<Token> {
        let start = match self {
            Self::Token(token) => token,
            Self::Language { pad } => {
                let count = tokens.iter().filter(|&&token| token != pad).count();
                tokens[count.checked_sub(1).unwrap_or(tokens.len() - 1)]
            }
        };
        [&[start], &tokens[..tokens.len() - 1]].concat()
    }
}

pub enum PoolerStage<M, V> {
    Dense(Linear<M, V>, Activation),
    Norm(Norm<V>),
    /// L2 normalization.
    Normalize,
}

impl Pooling {
    /// Each mode with its name in sentence-transformers, and the flag that older versions have for it.
    pub const ALL: [(Self, &str, &str); 6] = [
        (Self::Cls, "cls", "pooling_mode_cls_token"),
        (Self::Max, "max", "pooling_mode_max_tokens"),
        (Self::Mean, "mean", "pooling_mode_mean_tokens"),
        (Self::MeanSqrtLen, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
        (Self::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
        (Self::Last, "lasttoken", "pooling_mode_lasttoken"),
    ];

    /// The place among `tokens` of the row that it takes, if it takes only one.
    pub fn only_row(self, tokens: &[Token]) -> Option<usize> {
        match self {
            Self::Cls => Some(0),
            Self::Last => Some(tokens.len() - 1),
            // Only a warm-up lacks the token, since the router refuses such an input.
            Self::LastOf(end) => Some(tokens.iter().rposition(|&token| token == end).unwrap_or(0)),
            Self::LastBut(pad) => Some(tokens.iter().rposition(|&token| token != pad).unwrap_or(0)),
            Self::Max | Self::Mean | Self::MeanSqrtLen | Self::WeightedMean => None,
        }
    }

    /// Pools the hidden states `rows` of `tokens`, and appends the result. `skipped` tokens of a prompt came before
    /// them.
    pub fn apply(self, rows: &[f32], tokens: &[Token], skipped: usize, to: &mut Vec<f32>) {
        let (start, count, hidden_size) = (to.len(), tokens.len(), rows.len() / tokens.len());
        match self {
            Self::Cls | Self::Last | Self::LastOf(_) | Self::LastBut(_) => {
                to.extend(self.only_row(tokens).iter().flat_map(|row| &rows[row * hidden_size..][..hidden_size]));
            }
            Self::Max => {
                to.extend_from_slice(&rows[..hidden_size]);
                for row in rows.chunks(hidden_size) {
                    to[start..].iter_mut().zip(row).for_each(|(most, &value)| *most = most.max(value));
                }
            }
            Self::Mean | Self::MeanSqrtLen | Self::WeightedMean => {
                let weight = |index: usize| if self == Self::WeightedMean { (skipped + index + 1) as f32 } else { 1.0 };
                to.resize(start + hidden_size, 0.0);
                for (index, row) in rows.chunks(hidden_size).enumerate() {
                    to[start..].iter_mut().zip(row).for_each(|(sum, value)| *sum += weight(index) * value);
                }
                let total: f32 = (0..count).map(weight).sum();
                let divisor = if self == Self::MeanSqrtLen { total.sqrt() } else { total };
                to[start..].iter_mut().for_each(|sum| *sum /= divisor);
            }
        }
    }
}

impl<M, V> Pooler<M, V> {
    /// The stages, without a normalization at their end.
    pub fn unnormalized(&self) -> &[PoolerStage<M, V>] {
        if let [before @ .., PoolerStage::Normalize] = &self.stages[..] { before } else { &self.stages }
    }
}

impl Pooler<MatrixSlot, VectorSlot> {
    /// The width of the pooled vector, and then of each dense layer's output.
    pub fn widths(&self, hidden_size: usize) -> impl Iterator<Item = usize> {
        [self.poolings.len() * hidden_size].into_iter().chain(self.matrices().map(MatrixSlot::outputs))
    }

    pub fn matrices(&self) -> impl Iterator<Item = &MatrixSlot> {
        self.stages
            .iter()
            .filter_map(|stage| if let PoolerStage::Dense(dense, _) = stage { Some(&dense.weights) } else { None })
    }

    /// Describes its steps, for the log and for `inspect`.
    pub fn describe(&self) -> String {
        let name = |pooling: &Pooling| match pooling {
            Pooling::LastOf(_) => "last end token",
            Pooling::LastBut(_) => "lasttoken",
            _ => Pooling::ALL.iter().find(|it| it.0 == *pooling).map_or("", |it| it.1),
        };
        let pooling = self.poolings.iter().map(name).collect::<Vec<_>>().join(" and ") + " pooling";
        let stages = self.stages.iter().map(|stage| match stage {
            PoolerStage::Dense(dense, _) => format!("a dense layer of {}", dense.weights.outputs()),
            PoolerStage::Norm(_) => "a layer norm".into(),
            PoolerStage::Normalize => "normalization".into(),
        });
        [pooling].into_iter().chain(stages).collect::<Vec<_>>().join(", ")
    }
}
