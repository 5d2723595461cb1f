//! Turns an `mmproj` file's metadata into the fields of a multimodal `config.json`, and of an image processor.
//!
//! Where the converter writes no key, a field follows from the tensors, or has the value of the published models.

use penstock_gguf::{Gguf, Metadata};
use penstock_protocol::LoadError;
use serde_json::{Map, Value, json};

use crate::config::MAX_LAYERS;
use crate::spec::ModelSpec;

const OTHER_FILE: &str = "Name the file that was converted from the same model with --mmproj.";

/// What transformers would have saved for a model's images.
#[derive(Clone)]
pub struct ImageSettings {
    pub config: Map<String, Value>,
    /// The fields of the processor and of its image processor together.
    pub processor: Map<String, Value>,
}

struct File<'a> {
    gguf: &'a Gguf,
    /// The metadata and the spec of the model that it goes with.
    model: &'a Metadata,
    spec: &'a ModelSpec,
}

/// Gives the fields of the config and of the processor in which a projector differs from the others.
type Projector = fn(&File) -> Result<[Value; 2], LoadError>;

/// By `clip.projector_type`, each with the architectures of the models that it can go with.
const PROJECTORS: &[(&str, &[&str], Projector)] = &[
    ("gemma3", &["gemma3"], gemma3),
    ("gemma4v", &["gemma4"], gemma4),
    ("idefics3", &["llama"], idefics3),
    ("pixtral", &["llama", "mistral3"], mistral3),
    ("qwen2vl_merger", &["qwen2vl"], qwen2_vl),
    ("qwen2.5vl_merger", &["qwen2vl"], qwen2_5_vl),
    ("qwen3vl_merger", &["qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"], qwen3_vl),
];

pub(super) fn read(gguf: &Gguf, model: &Metadata, spec: &ModelSpec) -> Result<ImageSettings, LoadError> {
    let (metadata, file) = (&gguf.metadata, File { gguf, model, spec });
    let name = metadata.get::<&str>("clip.vision.projector_type")?.or(metadata.get("clip.projector_type")?);
    let Some(name) = name.filter(|_| gguf.tensors.contains_key("v.patch_embd.weight")) else {
        return Err(LoadError::new(format!("{} has no vision tower", metadata.file), OTHER_FILE));
    };
    let Some((_, architectures, own)) = PROJECTORS.iter().find(|(known, ..)| *known == name) else {
        let known = Vec::from_iter(PROJECTORS.iter().map(|(name, ..)| *name)).join(", ");
        let cause = format!("{} has the projector {name:.80}, which Penstock does not implement", metadata.file);
        return Err(LoadError::new(cause, format!("It reads images with {known}.")));
    };
    if !architectures.contains(&file.architecture()?) || file.size("projection_dim")? != spec.hidden_size() {
        return Err(LoadError::new(format!("{} was not made for {}", metadata.file, model.file), OTHER_FILE));
    }

    // Earlier converters wrote a wrong size for the feed-forward, and swapped the names of its matrices.
    let width = file.size("embedding_length")?;
    let inner = file.shape("v.blk.0.ffn_up.weight")?.iter().copied().find(|&size| size != width).unwrap_or(width);
    let config = json!({"text_config": {"hidden_size": spec.hidden_size()}, "vision_config": {
        "hidden_size": width, "intermediate_size": inner, "patch_size": file.size("patch_size")?,
        "num_hidden_layers": file.layers()?, "num_attention_heads": file.size("attention.head_count")?,
    }});
    let [mean, std] = ["mean", "std"].map(|name| metadata.require::<&[f32]>(&format!("clip.vision.image_{name}")));
    let processor =
        json!({"do_normalize": true, "image_mean": mean?, "image_std": std?, "patch_size": file.size("patch_size")?});
    let [own_config, own_processor] = own(&file)?;
    Ok(ImageSettings { config: merged([config, own_config]), processor: merged([processor, own_processor]) })
}

/// The second object adds to the first, and to each of its sections.
fn merged(objects: [Value; 2]) -> Map<String, Value> {
    let mut fields = Map::new();
    for (name, value) in objects.into_iter().flat_map(|it| if let Value::Object(it) = it { it } else { Map::new() }) {
        match (fields.entry(name).or_insert(Value::Null), value) {
            (Value::Object(section), Value::Object(more)) => section.extend(more),
            (field, value) => *field = value,
        }
    }
    fields
}

impl File<'_> {
    fn architecture(&self) -> Result<&str, LoadError> {
        self.model.require("general.architecture")
    }

    /// A size under `clip.vision`, which is small enough to multiply and is never zero.
    fn size_or(&self, key: &str, default: Option<usize>) -> Result<usize, LoadError> {
        let (metadata, key) = (&self.gguf.metadata, format!("clip.vision.{key}"));
        match metadata.get(&key)?.or(default).map_or_else(|| metadata.require(&key), Ok)? {
            size @ 1..=0x1000_0000 => Ok(size),
            _ => Err(metadata.invalid(&key, "it is out of range")),
        }
    }

    fn size(&self, key: &str) -> Result<usize, LoadError> {
        self.size_or(key, None)
    }

    /// A count that is too large is refused with the config.
    fn layers(&self) -> Result<usize, LoadError> {
        Ok(self.size("block_count")?.min(MAX_LAYERS + 1))
    }

    /// How many patches each side of a tile has.
    fn side(&self) -> Result<usize, LoadError> {
        Ok(self.size("image_size")? / self.size("patch_size")?)
    }

    fn eps(&self) -> Result<Option<f64>, LoadError> {
        self.gguf.metadata.get("clip.vision.attention.layer_norm_epsilon")
    }

    fn has(&self, tensor: &str) -> bool {
        self.gguf.tensors.contains_key(tensor)
    }

    fn shape(&self, tensor: &str) -> Result<&[usize], LoadError> {
        let found = self.gguf.tensors.get(tensor).map(|it| &it.shape[..]).filter(|shape| !shape.is_empty());
        found
            .ok_or_else(|| LoadError::new(format!("in {}, `{tensor}` is missing", self.gguf.metadata.file), OTHER_FILE))
    }
}

fn idefics3(file: &File) -> Result<[Value; 2], LoadError> {
    let (tile, scale) = (file.size("image_size")?, file.size_or("projector.scale_factor", Some(2))?);
    // The converter writes 1e-5 for a config without the field, where transformers takes 1e-6.
    let vision = json!({"image_size": tile, "layer_norm_eps": file.eps()?.filter(|&eps| eps != 1e-5)});
    let processor = json!({
        "max_image_size": {"longest_edge": tile}, "image_seq_len": (file.side()? / scale).pow(2),
        "size": {"longest_edge": file.size_or("preproc_image_size", Some(4 * tile))?},
    });
    Ok([json!({"model_type": "idefics3", "scale_factor": scale, "vision_config": vision}), processor])
}

fn gemma3(file: &File) -> Result<[Value; 2], LoadError> {
    let (tile, rows) =
        (file.size("image_size")?, (file.side()? / file.size_or("projector.scale_factor", Some(4))?).pow(2));
    let vision = json!({"image_size": tile, "layer_norm_eps": file.eps()?});
    let processor = json!({"size": {"height": tile, "width": tile}, "image_seq_length": rows});
    Ok([json!({"model_type": "gemma3", "mm_tokens_per_image": rows, "vision_config": vision}), processor])
}

fn gemma4(file: &File) -> Result<[Value; 2], LoadError> {
    let (head_dim, pooling) =
        (file.shape("v.blk.0.attn_q_norm.weight")?[0], file.size_or("projector.scale_factor", Some(3))?);
    let vision = json!({
        "head_dim": head_dim, "num_key_value_heads": file.shape("v.blk.0.attn_k.weight")?[0] / head_dim.max(1),
        "position_embedding_size": file.shape("v.position_embd.weight")?.get(1), "pooling_kernel_size": pooling,
        "rms_norm_eps": file.eps()?, "use_clipped_linears": file.has("v.blk.0.attn_q.input_max"),
        "standardize": file.has("v.std_bias"),
    });
    // No key says so, but the models with per-layer embeddings are those that stay causal within an image.
    let is_bidirectional = file.spec.network.main.embedding.per_layer.is_none();
    let text = json!({"use_bidirectional_attention": is_bidirectional.then_some("vision")});
    let config = json!({"model_type": "gemma4", "vision_config": vision, "text_config": text});
    Ok([config, json!({"pooling_kernel_size": pooling})])
}

fn mistral3(file: &File) -> Result<[Value; 2], LoadError> {
    let (metadata, merge) = (&file.gguf.metadata, file.size_or("spatial_merge_size", Some(1))?);
    let activation = if metadata.get("clip.use_silu")? == Some(true) { "silu" } else { "gelu" };
    let eps = file.spec.network.main.final_norm.as_ref().map(|norm| norm.eps);
    let config = json!({
        "model_type": "mistral3", "spatial_merge_size": merge, "multimodal_projector_bias": file.has("mm.1.bias"),
        "vision_config": {"hidden_act": activation}, "text_config": {"rms_norm_eps": eps},
    });
    let longest = file.size_or("preproc_image_size", Some(file.size("image_size")?))?;
    Ok([config, json!({"size": {"longest_edge": longest}, "spatial_merge_size": merge})])
}

fn qwen2_vl(file: &File) -> Result<[Value; 2], LoadError> {
    let (width, up) = (file.size("embedding_length")?, file.shape("v.blk.0.ffn_up.weight")?);
    let vision = json!({"embed_dim": width, "mlp_ratio": up.iter().max().map(|inner| inner / width)});
    qwen(file, "qwen2_vl", vision, [56 * 56, 3584 * 3584])
}

fn qwen2_5_vl(file: &File) -> Result<[Value; 2], LoadError> {
    let (period, layers) = (file.size("n_wa_pattern")?, file.layers()?);
    let whole = Vec::from_iter((period - 1..layers).step_by(period));
    let vision = json!({"fullatt_block_indexes": whole, "window_size": file.size_or("window_size", Some(112))?});
    qwen(file, "qwen2_5_vl", vision, [56 * 56, 3584 * 3584])
}

fn qwen3_vl(file: &File) -> Result<[Value; 2], LoadError> {
    let taps = Vec::from_iter((0..file.layers()?).filter(|layer| file.has(&format!("v.deepstack.{layer}.fc1.weight"))));
    let positions = file.shape("v.position_embd.weight")?[0];
    let vision = json!({"deepstack_visual_indexes": taps, "num_position_embeddings": positions});
    qwen(file, "qwen3_vl", vision, [256 * 256, 4096 * 4096])
}

/// `pixels` has the fewest and the most that the published processor leaves an image.
fn qwen(file: &File, model_type: &str, own: Value, pixels: [usize; 2]) -> Result<[Value; 2], LoadError> {
    let merge = file.size_or("spatial_merge_size", Some(2))?;
    let vision =
        json!({"depth": file.layers()?, "num_heads": file.size("attention.head_count")?, "spatial_merge_size": merge});
    let sections = file.model.require::<&[i64]>(&format!("{}.rope.dimension_sections", file.architecture()?))?;
    let text = json!({"rope_parameters": {"mrope_section": sections.get(..3).unwrap_or(sections)}});
    let processor = json!({
        "merge_size": merge, "min_pixels": file.size_or("image_min_pixels", Some(pixels[0]))?,
        "max_pixels": file.size_or("image_max_pixels", Some(pixels[1]))?,
    });
    Ok([json!({"model_type": model_type, "vision_config": merged([vision, own]), "text_config": text}), processor])
}
