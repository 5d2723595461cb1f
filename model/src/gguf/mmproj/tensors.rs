//! Finds each of a tower's tensors in an `mmproj` file, and undoes what llama.cpp's converter did to it.

use penstock_ops::Tensor;

use crate::checkpoint::StoredTensor;
use crate::gguf::layout::{interleaving, mapped, reordered};
use crate::gguf::tensors::Tensors;
use crate::spec::{MatrixSlot, Part, PixelOrder, Tower, VectorSlot};

/// Each module of a layer, after the file's name for it.
const IN_LAYERS: &[(&str, &[&str])] = &[
    ("attn_q", &["self_attn.q_proj", "attention.q_proj"]),
    ("attn_k", &["self_attn.k_proj", "attention.k_proj"]),
    ("attn_v", &["self_attn.v_proj", "attention.v_proj"]),
    ("attn_qkv", &["attn.qkv"]),
    ("attn_out", &["self_attn.out_proj", "self_attn.o_proj", "attention.o_proj", "attn.proj"]),
    ("attn_q_norm", &["self_attn.q_norm"]),
    ("attn_k_norm", &["self_attn.k_norm"]),
    ("attn_post_norm", &["post_attention_layernorm"]),
    ("ln1", &["layer_norm1", "norm1", "attention_norm", "input_layernorm"]),
    ("ln2", &["layer_norm2", "norm2", "ffn_norm", "pre_feedforward_layernorm"]),
    ("ffn_gate", &["mlp.gate_proj", "feed_forward.gate_proj"]),
    ("ffn_up", &["mlp.fc1", "mlp.linear_fc1", "mlp.up_proj", "feed_forward.up_proj"]),
    ("ffn_down", &["mlp.fc2", "mlp.linear_fc2", "mlp.down_proj", "feed_forward.down_proj"]),
    ("ffn_post_norm", &["post_feedforward_layernorm"]),
];

/// The other modules, without the tower's outermost.
const OUTSIDE: &[(&str, &[&str])] = &[
    ("v.patch_embd", &["embeddings.patch_embedding", "patch_embed.proj", "patch_conv", "patch_embedder.input_proj"]),
    ("v.position_embd", &["embeddings.position_embedding", "pos_embed"]),
    ("v.pre_ln", &["ln_pre"]),
    ("v.post_ln", &["post_layernorm", "merger.ln_q", "merger.norm"]),
    ("mm.0", &["merger.mlp.0", "merger.linear_fc1"]),
    ("mm.1", &["linear_1"]),
    ("mm.2", &["merger.mlp.2", "merger.linear_fc2", "linear_2"]),
    ("mm.input_norm", &["norm"]),
    ("mm.input_projection", &["embedding_projection"]),
    ("mm.model.fc", &["modality_projection.proj"]),
    ("mm.patch_merger", &["patch_merger.merging_layer"]),
    ("mm.soft_emb_norm", &["mm_soft_emb_norm"]),
];

const PATCHES: &str = "v.patch_embd.weight";

pub(super) struct Converted<'a> {
    pub(super) tensors: Tensors<'a>,
    pub(super) tower: &'a Tower<MatrixSlot, VectorSlot>,
}

impl Converted<'_> {
    /// The tensor as transformers saves it. If it is `None`, a fault has been recorded.
    pub(super) fn tensor(&mut self, part: &Part) -> Option<StoredTensor> {
        let shape = part.alias.as_ref().map_or(&part.shape, |alias| &alias.shape);
        let Some(name) = self.name(&part.name) else {
            return self.tensors.fault(&part.name, "has no place in the file");
        };
        match shape[..] {
            [] => self.tensors.take(&name, &[1])?.subtensor(0, &[]),
            _ if name == PATCHES => self.patches(shape),
            // Qwen2.5-VL's fused projection is saved in three parts.
            _ if name.contains(".attn_qkv.") && self.tensors.info(&name).is_none() => self.fused(&name, shape),
            // Pixtral's heads are reordered, so that RoPE's pairs are neighbours.
            _ if ["attention.q_proj", "attention.k_proj"].iter().any(|it| part.name.contains(it)) => {
                let (saved, size) = (self.tensors.take(&name, shape)?, self.tower.heads().head_dim);
                Some(reordered(&saved, 0, |row| row - row % size + interleaving(row % size, 2, size / 2)))
            }
            _ if name == "mm.soft_emb_norm.weight" => Some(mapped(self.tensors.take(&name, shape)?, |it| it - 1.0)),
            _ => self.tensors.take(&name, shape),
        }
    }

    fn name(&self, name: &str) -> Option<String> {
        let find = |table: &[(&'static str, &[&str])], module: &str| {
            table.iter().find(|(_, modules)| modules.contains(&module)).map(|(own, _)| *own)
        };
        let name = name.replace(".linear.", ".");
        let name = match name.split_once('.')?.1 {
            "mm_input_projection_weight" => return Some("mm.input_projection.weight".into()),
            "patch_embedder.position_embedding_table" => return Some("v.position_embd.weight".into()),
            name @ ("std_bias" | "std_scale") => return Some(format!("v.{name}")),
            name => name,
        };
        let (module, suffix) = name.rsplit_once('.')?;
        let after = |list: &str| module.split_once(list)?.1.split_once('.');
        if let Some((index, module)) = after("deepstack_merger_list.") {
            let (layer, _) = self.tower.deepstack.get(index.parse::<usize>().ok()?)?;
            return Some(format!("v.deepstack.{layer}.{}.{suffix}", module.trim_start_matches("linear_")));
        }
        let Some((layer, module)) = after("layers.").or(after("blocks.")) else {
            return Some(format!("{}.{suffix}", find(OUTSIDE, module)?));
        };
        let module = match find(IN_LAYERS, module)? {
            "ffn_up" if self.swaps_feed_forward() => "ffn_down",
            "ffn_down" if self.swaps_feed_forward() => "ffn_up",
            module => module,
        };
        Some(format!("v.blk.{layer}.{module}.{suffix}"))
    }

    /// Earlier converters gave each of the two matrices the other's name.
    fn swaps_feed_forward(&self) -> bool {
        let up = self.tensors.info("v.blk.0.ffn_up.weight");
        up.is_some_and(|up| up.shape.last() != Some(&self.tower.width()))
    }

    /// The file has a plain convolution, and for Qwen one for each frame.
    fn patches(&mut self, shape: &[usize]) -> Option<StoredTensor> {
        let (width, side) = (shape[0], self.tower.grid.patch);
        let (mut take, area) = (|name: &str| self.tensors.take(name, &[width, 3, side, side]), side * side);
        let frames = match self.tower.pixels {
            PixelOrder::Planar { frames: 1 } => return take(PATCHES),
            PixelOrder::Planar { .. } => vec![take(PATCHES)?, take(&format!("{PATCHES}.1"))?],
            PixelOrder::Interleaved => vec![take(PATCHES)?],
        };
        let columns = frames.len() * 3 * area;
        Some(StoredTensor::computed(shape.to_vec(), move || {
            let frames =
                frames.iter().map(|frame| Ok(frame.read()?.into_f32())).collect::<std::io::Result<Vec<_>>>()?;
            let value = |at: usize| match (&frames[..], at / columns * 3 * area, at % columns) {
                ([only], row, column) => only[row + column % 3 * area + column / 3],
                (_, row, column) => frames[column / area % 2][row + column / area / 2 * area + column % area],
            };
            Ok(Tensor::new((0..width * columns).map(value).collect(), columns))
        }))
    }

    fn fused(&mut self, name: &str, shape: &[usize]) -> Option<StoredTensor> {
        let third = [&[shape[0] / 3], &shape[1..]].concat();
        let parts = ["q", "k", "v"].map(|part| self.tensors.take(&name.replace("qkv", part), &third));
        let parts = parts.into_iter().collect::<Option<Vec<_>>>()?;
        if shape.len() == 2 {
            return Some(StoredTensor::joined(parts, None));
        }
        Some(StoredTensor::computed(shape.to_vec(), move || {
            let values = parts.iter().map(|part| Ok(part.read()?.into_f32())).collect::<std::io::Result<Vec<_>>>()?;
            Ok(Tensor::new(values.concat(), 1))
        }))
    }
}
