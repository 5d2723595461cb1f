//! A checkpoint whose every weight has been found, and the sizes that follow from its spec.

use std::path::Path;

use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use penstock_kernels::{BLOCK_TOKENS, CacheShape, Dtype};
use penstock_protocol::{CacheLayout, LoadError, Precision};

use crate::checkpoint::Checkpoint;
use crate::resolver::{Resolved, resolve};
use crate::spec::{CachePlan, Heads, MatrixSlot, ModelSpec, Part};
use crate::{Config, families};

pub struct Model {
    pub config: Config,
    pub(crate) spec: ModelSpec,
    pub(crate) resolved: Resolved,
    precision: Option<Precision>,
}

impl Model {
    /// Reads the config and the weight files' headers. Without a `precision`, each weight keeps its saved type.
    pub fn open(folder: &Path, weights_folder: &Path, precision: Option<Precision>) -> Result<Self, LoadError> {
        let config = Config::read(&folder.join("config.json"))?;
        let spec = families::describe(&config)?;
        let resolved = resolve(&spec, &Checkpoint::open(weights_folder)?)?;
        Ok(Self { config, spec, resolved, precision })
    }

    /// Refuses a config that no checkpoint could make up for, which spares downloading one.
    pub fn check_config(config: &Config) -> Result<(), LoadError> {
        families::describe(config).map(drop)
    }

    /// The weights under the names that transformers gives them in the whole model, however they were saved.
    pub fn var_builder(&self) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(self.resolved.clone()), DType::F32, Device::Cpu)
    }

    /// Each rule that finding the weights needed, in words.
    pub fn fallbacks(&self) -> &[String] {
        &self.resolved.fallbacks
    }

    pub fn unused_tensors(&self) -> &[String] {
        &self.resolved.unused
    }

    pub fn has_encoder(&self) -> bool {
        self.spec.network.encoder.is_some()
    }

    /// The rows of the embedding that reads a request's tokens.
    pub fn input_vocabulary(&self) -> usize {
        self.spec.network.stacks().next().map_or(0, |stack| stack.embedding.tokens.outputs())
    }

    pub fn output_vocabulary(&self) -> usize {
        self.spec.network.head.weights.outputs()
    }

    /// The longest source, and the longest decoder sequence, if the model has a limit.
    pub fn positions(&self) -> Option<usize> {
        self.spec.positions
    }

    /// The type that the layers' weights are served in.
    pub fn precision(&self) -> Precision {
        match self.dtype_of(&self.spec.network.decoder.layers[0].attention.body.input.weights) {
            Dtype::F32 => Precision::Float32,
            Dtype::Bf16 => Precision::Bfloat16,
            Dtype::F16 => Precision::Float16,
        }
    }

    /// What the weights take in memory, counting tied ones once.
    pub fn weight_bytes(&self) -> usize {
        let (slots, mut counted) = (self.spec.network.slots(), Vec::new());
        let vectors = slots.vectors.iter().flat_map(|slot| &slot.0);
        let mut bytes = vectors.map(|part| part.viewed_shape().iter().product::<usize>() * size_of::<f32>()).sum();
        for slot in slots.matrices.iter().map(|slot| (slot, self.as_stored(slot))) {
            if !counted.contains(&slot.1) {
                bytes += slot.0.outputs() * slot.0.inputs() * self.dtype_of(slot.0).bytes();
                counted.push(slot.1);
            }
        }
        bytes
    }

    pub fn cache_layout(&self) -> CacheLayout {
        CacheLayout { block_tokens: BLOCK_TOKENS, groups: CachePlan::of(&self.spec.network.decoder).groups }
    }

    pub fn block_bytes(&self) -> usize {
        let decoder = &self.spec.network.decoder;
        self.cache_shape(decoder.heads, CachePlan::of(decoder).layers_per_block, 1).bytes_per_token() * BLOCK_TOKENS
    }

    pub(crate) fn cache_shape(&self, heads: Heads, layers: usize, blocks: usize) -> CacheShape {
        // Float16 even for bfloat16 weights: it is as small, and eight times as precise.
        let wide = self.precision() == Precision::Float32 || self.spec.overflows_float16;
        let dtype = if wide { Dtype::F32 } else { Dtype::F16 };
        CacheShape { blocks, layers, heads: heads.cached, head_size: heads.size, dtype }
    }

    /// The slot under its tensors' stored names. Slots that are equal in this form share one matrix.
    pub(crate) fn as_stored(&self, slot: &MatrixSlot) -> MatrixSlot {
        let stored = |part: &Part| {
            let name = self.resolved.source(&part.name).map_or(part.name.as_str(), |source| source.0);
            Part { name: name.to_owned(), ..part.clone() }
        };
        MatrixSlot { parts: slot.parts.iter().map(stored).collect(), fusion: slot.fusion }
    }

    pub(crate) fn dtype_of(&self, slot: &MatrixSlot) -> Dtype {
        let all_are = |dtype: DType| {
            slot.parts.iter().all(|part| self.resolved.source(&part.name).is_some_and(|it| it.1 == dtype))
        };
        match self.precision {
            Some(Precision::Bfloat16) => Dtype::Bf16,
            Some(Precision::Float16) => Dtype::F16,
            None if all_are(DType::BF16) => Dtype::Bf16,
            None if all_are(DType::F16) => Dtype::F16,
            Some(Precision::Float32) | None => Dtype::F32,
        }
    }
}
