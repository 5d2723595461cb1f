//! A checkpoint whose every weight has been found, and the sizes that follow from its spec.

mod draft_head;
mod vision;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;

use penstock_ops::{BLOCK_TOKENS, Dtype, Heads, KvCacheShape, KvCodes, WeightFormat};
use penstock_protocol::{CacheLayout, Folders, KvCacheDtype, LoadError, Precision, Quantization};

use crate::checkpoint::Checkpoint;
use crate::config::{CONFIG, Config};
use crate::config_file::ConfigFile;
use crate::purpose::{check_unused, follow_saved_head, read_config, require_classifier};
use crate::resolver::{
    Adapter, Resolved, follow_activation_scales, follow_saved_experts, follow_saved_hashes, is_for_drafts, resolve,
};
use crate::spec::{BORROWED, CacheGroups, Head, MatrixSlot, ModelSpec, Part, Role, Rotary, Slots, shard_heads};
use crate::vision::{TileBound, Vision};
use crate::{ModelKind, SavedQuantization, WeightFiles, families, gguf};

pub struct Model {
    /// The config's `model_type`.
    pub family: &'static str,
    pub spec: ModelSpec,
    /// The groups of the main stack, which stay the same when it is split.
    pub cache_groups: CacheGroups,
    /// The whole embedding's, of which a shard holds only a part.
    input_vocabulary: usize,
    /// A model without it has random weights.
    pub(crate) resolved: Option<Resolved>,
    /// Maps each tied tensor to the first tensor that has the same values.
    tied_to: HashMap<String, String>,
    pub(crate) precision: Option<Precision>,
    quantization: Option<Quantization>,
    pub(crate) saved_quantization: Option<SavedQuantization>,
    pub(crate) on_gpu: bool,
    pub(crate) compact: bool,
    kv_cache_dtype: Option<KvCacheDtype>,
    /// Decoders and T5 have outliers among their activations, and the encoders of BERT's kind do not.
    pub(crate) has_outliers: bool,
    pub(crate) modules_folder: Option<PathBuf>,
    pub(crate) pools_prompt: bool,
    own_head: Option<Result<Box<Model>, LoadError>>,
    vision: Option<Result<Box<Vision>, LoadError>>,
    /// It is `None` unless the tower is to be loaded.
    tile_bound: Option<TileBound>,
}

/// The size of an encoder or a decoder, with the heads of its first attention.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct StackShape {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub key_value_heads: usize,
    pub head_size: usize,
    /// With latent attention (MLA), the width of the latent that all heads' keys and values are projected from.
    pub latent_size: Option<usize>,
}

impl Model {
    /// Reads the configs and the weight files' headers. Without a `precision`, each weight keeps its saved type.
    pub fn open(folders: &Folders, precision: Option<Precision>) -> Result<Self, LoadError> {
        Self::open_with(folders, &ConfigFile::of(folders)?, precision)
    }

    /// As [`Model::open`], for a caller that shares the `config` with other readers.
    pub fn open_with(folders: &Folders, config: &ConfigFile, precision: Option<Precision>) -> Result<Self, LoadError> {
        let files = LoadError::both(
            folders.gguf.as_deref().map_or_else(|| Checkpoint::open(&folders.weights, WeightFiles::MODEL), gguf::open),
            folders.adapter.as_deref().map(Adapter::open).transpose(),
        );
        let described = read_config(folders, config).and_then(|read| Ok((families::describe(&read.0)?, read)));
        let (((family, mut spec), (mut config, modules)), (mut checkpoint, adapter)) =
            LoadError::both(described, files)?;
        if folders.gguf.is_none() {
            checkpoint.bundle(&config, &folders.config)?;
        }
        let vocabulary = adapter.as_ref().and_then(|adapter| adapter.vocabulary(&spec));
        vocabulary.into_iter().for_each(|rows| config.set_vocabulary(rows));
        let head_notes = follow_saved_head(&mut config, &checkpoint, adapter.as_ref())?;
        if head_notes.is_some() || vocabulary.is_some() {
            spec = families::describe(&config)?.1;
        }
        require_classifier(&spec, &checkpoint, adapter.as_ref())?;
        follow_saved_hashes(&mut spec, &checkpoint)?;
        follow_saved_experts(&mut spec, &checkpoint);
        follow_activation_scales(&mut spec, &checkpoint);
        let mut pools_prompt = true;
        if let Some(modules) = modules.as_ref().filter(|modules| modules.embed()) {
            let pooler;
            (pooler, pools_prompt) = modules.pooler(spec.hidden_size(), &mut checkpoint)?;
            spec.network.head = Head::Embedding(pooler);
        } else if let Some(pooler) = gguf::pooler(&config).filter(|_| folders.gguf.is_some()) {
            spec.network.head = Head::Embedding(pooler);
        }
        let mut resolved =
            resolve(&spec, &checkpoint, adapter.as_ref()).map_err(|error| blame_nulls(&config, error))?;
        if spec.network.head.pooler().is_some() {
            // The base of a classifier or an embedder may have been saved to generate.
            resolved.unused.retain(|name| !name.ends_with("embed_out.weight") && !name.ends_with("final_logits_bias"));
        }
        resolved.unused.retain(|name| !is_for_drafts(&config, name));
        check_unused(&config, &spec, &checkpoint, &resolved.unused)?;
        resolved.fallbacks.extend(head_notes.into_iter().flatten().chain(config.nulls()));
        let first_tied = |(index, name): (usize, &String)| {
            let tied_name = spec.tied[..index].iter().find(|other| resolved.have_same_values(other, name));
            (name.clone(), tied_name.unwrap_or(name).clone())
        };
        let tied_to = spec.tied.iter().enumerate().map(first_tied).collect();
        let modules_folder = modules.map(|modules| modules.folder().into());
        Ok(Self {
            saved_quantization: SavedQuantization::of(&checkpoint, &resolved, &config),
            vision: Vision::find(folders, (&config, &spec), (&checkpoint, adapter.as_ref()), &mut resolved),
            resolved: Some(resolved),
            own_head: Self::saved_head(&spec, &config, &checkpoint),
            precision,
            modules_folder,
            pools_prompt,
            ..Self::of(family, spec, tied_to)
        })
    }

    fn of(family: &'static str, mut spec: ModelSpec, tied_to: HashMap<String, String>) -> Self {
        let tied_name_of = |slot: &MatrixSlot| tied_to.get(&slot.parts[0].name);
        let head = spec.network.head.tokens().and_then(|head| tied_name_of(&head.weights));
        spec.network.assign_roles(|embedding| head.is_some() && tied_name_of(embedding) == head);
        let reader = spec.network.stacks().find(|stack| stack.embedding.stem.is_none());
        let input_vocabulary = reader.map_or(0, |stack| stack.embedding.tokens.outputs());
        Self {
            family,
            cache_groups: CacheGroups::of(&spec.network.main),
            has_outliers: spec.is_causal() || spec.overflows_float16,
            input_vocabulary,
            spec,
            resolved: None,
            tied_to,
            precision: None,
            quantization: None,
            saved_quantization: None,
            on_gpu: false,
            compact: false,
            kv_cache_dtype: None,
            modules_folder: None,
            pools_prompt: true,
            own_head: None,
            vision: None,
            tile_bound: None,
        }
    }

    /// The model that the fields of a `config.json` describe, with random weights and a head of its own.
    pub fn random(config: &serde_json::Value, precision: Precision) -> Result<Self, LoadError> {
        let (family, spec) = families::describe(&Config::new(CONFIG, config.as_object().cloned().unwrap_or_default()))?;
        let head = spec.network.head.tokens().map(|head| &head.weights.parts[0].name);
        let tables = spec.tied.iter().filter(|&name| Some(name) != head);
        let tied_to = tables.map(|name| (name.clone(), spec.tied[0].clone())).collect();
        Ok(Self { precision: Some(precision), ..Self::of(family, spec, tied_to) })
    }

    pub fn max_shards(&self) -> usize {
        self.spec.max_shards()
    }

    /// Keeps the part that tensor-parallel shard `rank` holds. `ranks` is at most [`Model::max_shards`].
    pub fn for_shard(mut self, rank: usize, ranks: usize) -> Self {
        self.spec.split(rank, ranks);
        self.vision.iter_mut().flatten().for_each(|vision| vision.tower.split(rank, ranks));
        self
    }

    /// The same model with its weights held in another type.
    pub fn in_precision(self, precision: Option<Precision>) -> Self {
        Self { precision, ..self }
    }

    /// The same model with its matrices quantized on loading, or not. One that was saved quantized stays as it is.
    pub fn quantized(self, quantization: Option<Quantization>) -> Self {
        Self { quantization: quantization.filter(|_| self.saved_quantization.is_none()), ..self }
    }

    pub fn quantization(&self) -> Option<Quantization> {
        self.quantization
    }

    pub fn saved_quantization(&self) -> Option<&SavedQuantization> {
        self.saved_quantization.as_ref()
    }

    /// The name of the type that the layers' weights are held in: a [`Precision`], a [`Quantization`] or the saved formats.
    /// Those are followed by any precision that was asked for, as in "nf4 with float32".
    pub fn dtype_name(&self) -> String {
        match (&self.saved_quantization, self.precision) {
            (Some(saved), Some(precision)) => format!("{} with {precision}", saved.formats.join("+")),
            (Some(saved), None) => saved.formats.join("+"),
            (None, _) => self.quantization.map_or_else(|| self.precision().to_string(), |it| it.to_string()),
        }
    }

    /// The same model with its KV cache in 8 bits, or not.
    pub fn with_kv_cache(self, kv_cache_dtype: Option<KvCacheDtype>) -> Self {
        Self { kv_cache_dtype, ..self }
    }

    pub fn kv_cache_dtype(&self) -> Option<KvCacheDtype> {
        self.kv_cache_dtype
    }

    /// The same model as a GPU holds it, where a matmul's inputs are rounded to the type of its weights. Float32 has no
    /// tensor cores of its own, so unless it was asked for, it becomes bfloat16.
    pub fn on_gpu(self) -> Self {
        let model = Self { on_gpu: true, ..self };
        let lowered = (model.layers_dtype() == Dtype::F32).then_some(Precision::Bfloat16);
        Self { precision: model.precision.or(lowered), ..model }
    }

    /// The same model as a CPU holds it that has bfloat16 weights in 12 bits, with a scale for every 256, or has not.
    pub fn compact(self, compact: bool) -> Self {
        Self { compact, ..self }
    }

    /// Describes each fallback rule that was needed to find the weights.
    pub fn fallbacks(&self) -> &[String] {
        self.resolved.as_ref().map_or(&[], |resolved| &resolved.fallbacks)
    }

    pub fn unused_tensors(&self) -> &[String] {
        self.resolved.as_ref().map_or(&[], |resolved| &resolved.unused)
    }

    pub fn kind(&self) -> ModelKind {
        ModelKind::of(&self.spec)
    }

    /// The shapes of the encoder and of the decoder, as far as the model has them.
    pub fn shapes(&self) -> Vec<StackShape> {
        let shapes = self.spec.network.stacks().map(|stack| {
            let Heads { num_heads: heads, num_kv_heads, head_dim, value_dim, .. } = stack.heads();
            // The heads that a latent attention runs are those of its absorbed form, and not the model's own.
            let latent = stack.attentions().next().and_then(|attention| attention.latent.as_ref());
            StackShape {
                layers: stack.layers.len(),
                width: stack.embedding.stream_width(),
                heads,
                key_value_heads: latent.map_or(num_kv_heads, |_| heads),
                head_size: latent.map_or(head_dim, |latent| latent.queries.weights.outputs() / heads),
                latent_size: latent.map(|_| value_dim),
            }
        });
        shapes.collect()
    }

    /// The vocabulary size of the embedding that reads a request's tokens.
    pub fn input_vocabulary(&self) -> usize {
        self.input_vocabulary
    }

    pub fn output_vocabulary(&self) -> usize {
        self.spec.network.logit_widths.iter().sum()
    }

    /// The ids that the decoder can both read and write.
    pub fn decoder_vocabulary(&self) -> usize {
        self.output_vocabulary().min(if self.spec.network.encoder.is_some() {
            usize::MAX
        } else {
            self.input_vocabulary()
        })
    }

    /// The longest sequence of the main stack, if the model has a limit.
    pub fn positions(&self) -> Option<usize> {
        self.spec.positions
    }

    /// The longest input, which for an encoder-decoder is a source.
    pub fn input_positions(&self) -> Option<usize> {
        self.spec.source_positions.or(self.spec.positions)
    }

    /// The type that the layers' weights are served in.
    pub fn precision(&self) -> Precision {
        match self.layers_dtype() {
            Dtype::F32 => Precision::Float32,
            Dtype::Bf16 => Precision::Bfloat16,
            Dtype::F16 => Precision::Float16,
        }
    }

    pub(crate) fn layers_dtype(&self) -> Dtype {
        self.layers_format().dtype()
    }

    /// The format of the layers' weights.
    pub fn layers_format(&self) -> WeightFormat {
        let mut slots = Slots::default();
        let Ok(_) = self.spec.network.main.layers[0].fill(&mut slots);
        let first = slots.matrices.iter().find(|slot| slot.role == Role::Projection);
        self.format_of(first.expect("every layer has a projection"))
    }

    /// What the weights take in memory, counting tied ones once and borrowed ones not at all.
    pub fn weight_bytes(&self) -> usize {
        self.bytes_of_all(&self.spec.network.slots())
    }

    /// What the weights of each of so many `shards` take. Some are whole on every shard, such as hyper-connections.
    pub fn shard_weight_bytes(&self, shards: usize) -> Vec<usize> {
        (0..shards).map(|rank| self.bytes_of_all(&self.spec.network.of_shard(rank, shards).slots())).collect()
    }

    fn bytes_of_all(&self, slots: &Slots) -> usize {
        let mut counted = HashSet::from(BORROWED);
        let values = |part: &Part| part.viewed_shape().iter().product::<usize>();
        let vectors = slots.vectors.iter().flat_map(|slot| &slot.0).map(|part| values(part) * size_of::<f32>());
        let matrices =
            slots.matrices.iter().filter(|slot| self.shared_as(slot).is_none_or(|tied_name| counted.insert(tied_name)));
        vectors.chain(matrices.map(|slot| self.bytes_of(slot))).sum()
    }

    pub fn cache_layout(&self) -> CacheLayout {
        let decoder = &self.spec.network.main;
        let rope_length = decoder.rotaries.iter().find_map(Rotary::rope_length);
        let CacheGroups { groups, source_groups, .. } = &self.cache_groups;
        CacheLayout { block_tokens: BLOCK_TOKENS, groups: groups.clone(), source_groups: *source_groups, rope_length }
    }

    /// The bytes of one KV cache block, summed over all `shards`. Each shard has at least one KV head, so heads may be
    /// replicated.
    pub fn block_bytes(&self, shards: usize) -> usize {
        let of_shard = |index: usize| {
            let mut shape = self.cache_shape(1);
            shape.groups.iter_mut().flatten().for_each(|heads| *heads = shard_heads(*heads, index, shards));
            shape.bytes_per_token() * BLOCK_TOKENS
        };
        (0..shards).map(of_shard).sum()
    }

    /// The bytes of one sequence's recurrent state, summed over all `shards`. It is zero without recurrent layers.
    pub fn state_bytes(&self, shards: usize) -> usize {
        let stack = &self.spec.network.main;
        let others = stack.other_convolutions().map(|convolution| convolution.state_len() * shards);
        stack.recurrents().map(|layer| layer.state_len_over(shards)).chain(others).sum::<usize>() * size_of::<f32>()
    }

    /// The shape of the main stack's paged KV cache.
    pub fn cache_shape(&self, blocks: usize) -> KvCacheShape {
        let codes = self.kv_cache_dtype.map(|dtype| match dtype {
            KvCacheDtype::Int8 => KvCodes::Int8,
            KvCacheDtype::Fp8E4m3 => KvCodes::E4m3,
            KvCacheDtype::Fp8E5m2 => KvCodes::E5m2,
        });
        KvCacheShape {
            blocks,
            groups: self.cache_groups.heads(&self.spec.network.main),
            dtype: self.cache_dtype(),
            codes,
        }
    }

    pub fn cache_dtype(&self) -> Dtype {
        match self.layers_dtype() {
            dtype if self.on_gpu => dtype,
            // Beside quantized weights, a float32 cache would be the larger part of what a step reads. Even T5's keys
            // and values fit float16: what overflows it is the feed-forward's output.
            _ if self.quantization.is_some() && self.precision != Some(Precision::Float32) => Dtype::F16,
            Dtype::F32 => Dtype::F32,
            _ if self.spec.overflows_float16 => Dtype::F32,
            // Even for bfloat16 weights: it is as small, and eight times as precise.
            _ => Dtype::F16,
        }
    }

    /// For a tied slot, returns a name that it has in common with all slots that can share its matrix.
    pub fn shared_as(&self, slot: &MatrixSlot) -> Option<&str> {
        self.tied_to.get(&slot.parts[0].name).map(String::as_str)
    }

    /// The `lm_head`, unless the model pools.
    pub fn head(&self) -> Option<&MatrixSlot> {
        self.spec.network.head.tokens().map(|head| &head.weights)
    }
}

/// Weights of the wrong shape do not say which field is wrong, and a null one is the likeliest.
fn blame_nulls(config: &Config, error: LoadError) -> LoadError {
    match config.nulls().join("\n") {
        none if none.is_empty() => error,
        nulls => LoadError::new(
            format!("{}\n{nulls}", error.cause),
            format!("{}\nGive a null field the value that the model was trained with.", error.remedy),
        ),
    }
}
