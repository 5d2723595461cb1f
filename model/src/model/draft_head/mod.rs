//! Draft heads for speculative decoding. Each is a small model whose spec has [`Features`], and which may borrow the
//! served model's embedding and `lm_head`.

mod eagle;
mod mtp;

use std::ops::Range;

use penstock_ops::Mask;
use penstock_protocol::{AttentionType, LoadError};

use super::Model;
use crate::SavedQuantization;
use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::resolver::{follow_saved_experts, resolve};
use crate::spec::{BORROWED, Features, MatrixSlot, ModelSpec, VectorSlot, View};

impl Model {
    /// It is `None` unless this is a draft head.
    pub fn features(&self) -> Option<&Features<MatrixSlot, VectorSlot>> {
        self.spec.network.main.embedding.features.as_deref()
    }

    /// Takes the MTP head that was saved with the model, or the reason why that cannot be used. Call it before
    /// [`Model::for_shard`].
    pub fn take_own_head(&mut self) -> Option<Result<Model, LoadError>> {
        Some(self.own_head.take()?.map(|head| head.fitted_to(self)))
    }

    /// The cache group whose block tables a draft head uses for its own keys and values.
    pub fn group_for_head(&self) -> usize {
        self.cache_groups.groups.iter().position(|&group| group == AttentionType::Full).unwrap_or(0)
    }

    /// The bytes that this draft model or head reads for each token that it drafts for `served`.
    pub fn drafting_bytes(&self, served: &Model) -> f64 {
        let bytes = |model: &Model, slot: Option<&MatrixSlot>| slot.map_or(0.0, |slot| model.bytes_of(slot) as f64);
        let borrowed = self.head().filter(|slot| BORROWED.contains(&slot.parts[0].name.as_str()));
        let own = self.features().into_iter().flat_map(Features::matrices).map(|slot| bytes(self, Some(slot)));
        self.decode_bytes(1, 1, 0) + own.sum::<f64>() - bytes(self, borrowed)
            + bytes(served, borrowed.and(served.head()))
    }

    /// `spec` has the names that the tensors are stored under.
    fn of_head(
        family: &'static str,
        mut spec: ModelSpec,
        config: &Config,
        checkpoint: &Checkpoint,
    ) -> Result<Self, LoadError> {
        (spec.base_prefix, spec.tied, spec.positions) = ("", Vec::new(), None);
        follow_saved_experts(&mut spec, checkpoint);
        let resolved = resolve(&spec, checkpoint, None)?;
        Ok(Self {
            saved_quantization: SavedQuantization::of(checkpoint, &resolved, config),
            resolved: Some(resolved),
            ..Self::of(family, spec, BORROWED.map(|name| (name.to_owned(), name.to_owned())).into())
        })
    }

    /// The same head, held as `served` is, and attending no further back than that keeps its blocks.
    fn fitted_to(mut self, served: &Model) -> Self {
        if let AttentionType::SlidingWindow(size) = served.cache_groups.groups[served.group_for_head()] {
            // The head is one position behind the served model.
            let mask = Mask::Window((size - 1).max(1));
            self.spec.network.main.attentions_mut().for_each(|(_, attention)| attention.scores.mask = mask);
        }
        Self { precision: served.precision, on_gpu: served.on_gpu, kv_cache_dtype: served.kv_cache_dtype, ..self }
            .quantized(served.quantization)
    }
}

/// The part of `slot` that multiplies these of its inputs.
fn with_inputs(slot: &MatrixSlot, inputs: Range<usize>) -> MatrixSlot {
    let parts = slot.parts.iter().map(|part| part.clone().viewed(View::Columns(inputs.clone())));
    MatrixSlot { parts: parts.collect(), ..slot.clone() }
}

fn replace_prefix(name: &mut String, old: &str, new: &str) -> bool {
    name.strip_prefix(old).map(|rest| format!("{new}{rest}")).map(|renamed| *name = renamed).is_some()
}

fn unreadable(cause: impl Into<String>) -> LoadError {
    LoadError::new(cause.into(), "Penstock drafts without it.")
}
