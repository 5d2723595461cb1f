//! How a model that has only an encoder makes one vector of a passage's rows: its logits, or its embedding.

use penstock_kernels::{Activation, Norm};

use super::{Linear, MatrixSlot, VectorSlot};

pub(crate) const TANH: Activation = Activation::SoftCap(1.0);

pub(crate) struct Readout<M, V> {
    /// Their results lie side by side.
    pub(crate) poolings: Vec<Pooling>,
    pub(crate) stages: Vec<Stage<M, V>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pooling {
    First,
    Max,
    Mean,
    /// The sum, over the root of the count.
    RootMean,
    /// Each row weighs its position, from one.
    WeightedMean,
    Last,
}

pub(crate) enum Stage<M, V> {
    Dense(Linear<M, V>, Activation),
    Norm(Norm<V>),
    /// To unit length.
    Normalize,
}

impl Pooling {
    /// With their names in sentence-transformers, and the flags that its older versions have for them.
    pub(crate) const ALL: [(Self, &str, &str); 6] = [
        (Self::First, "cls", "pooling_mode_cls_token"),
        (Self::Max, "max", "pooling_mode_max_tokens"),
        (Self::Mean, "mean", "pooling_mode_mean_tokens"),
        (Self::RootMean, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
        (Self::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
        (Self::Last, "lasttoken", "pooling_mode_lasttoken"),
    ];

    /// Appends what it makes of `rows` of `width` values, which come after `skipped` others.
    pub(crate) fn apply(self, rows: &[f32], width: usize, skipped: usize, to: &mut Vec<f32>) {
        let (start, count) = (to.len(), rows.len() / width);
        match self {
            Self::First => to.extend_from_slice(&rows[..width]),
            Self::Last => to.extend_from_slice(&rows[rows.len() - width..]),
            Self::Max => {
                to.extend_from_slice(&rows[..width]);
                for row in rows.chunks(width) {
                    to[start..].iter_mut().zip(row).for_each(|(most, &value)| *most = most.max(value));
                }
            }
            Self::Mean | Self::RootMean | Self::WeightedMean => {
                let weight = |index: usize| if self == Self::WeightedMean { (skipped + index + 1) as f32 } else { 1.0 };
                to.resize(start + width, 0.0);
                for (index, row) in rows.chunks(width).enumerate() {
                    to[start..].iter_mut().zip(row).for_each(|(sum, value)| *sum += weight(index) * value);
                }
                let total: f32 = (0..count).map(weight).sum();
                let divisor = if self == Self::RootMean { total.sqrt() } else { total };
                to[start..].iter_mut().for_each(|sum| *sum /= divisor);
            }
        }
    }
}

impl Readout<MatrixSlot, VectorSlot> {
    /// The width of the pooled vector, and then of each dense layer's output.
    pub(crate) fn widths(&self, width: usize) -> impl Iterator<Item = usize> {
        [self.poolings.len() * width].into_iter().chain(self.matrices().map(MatrixSlot::outputs))
    }

    pub(crate) fn matrices(&self) -> impl Iterator<Item = &MatrixSlot> {
        self.stages
            .iter()
            .filter_map(|stage| if let Stage::Dense(dense, _) = stage { Some(&dense.weights) } else { None })
    }

    /// Its steps, in words.
    pub(crate) fn describe(&self) -> String {
        let name = |pooling: &Pooling| Pooling::ALL.iter().find(|it| it.0 == *pooling).map_or("", |it| it.1);
        let pooling = self.poolings.iter().map(name).collect::<Vec<_>>().join(" and ") + " pooling";
        let stages = self.stages.iter().map(|stage| match stage {
            Stage::Dense(dense, _) => format!("a dense layer of {}", dense.weights.outputs()),
            Stage::Norm(_) => "a layer norm".into(),
            Stage::Normalize => "normalization".into(),
        });
        [pooling].into_iter().chain(stages).collect::<Vec<_>>().join(", ")
    }
}
