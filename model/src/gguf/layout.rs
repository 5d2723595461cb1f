//! Undoes what llama.cpp's converter does to a tensor, so that it is again what transformers saved. All of it is lazy,
//! and quantized weights stay in their blocks.

use penstock_gguf::TensorType;
use penstock_ops::Tensor;

use super::names::Name;
use super::tensors::{Tensors, rows_of};
use crate::checkpoint::{Picks, StoredTensor};
use crate::config::Config;

/// The rows of each query and key head are reordered, so that RoPE's pairs are neighbours.
const PAIRED_HEADS: &[&str] =
    &["granite", "granitehybrid", "granitemoe", "llama", "mistral3", "nemotron_h", "nemotron_h_moe", "smollm3"];
/// The fused projection has all queries, all keys and all values, where transformers has them by KV head.
const SORTED_QKV: &[&str] = &["bloom", "falcon", "gptneox"];
/// The one that a norm adds to its weight is already added.
const SHIFTED_NORMS: &[&str] = &["gemma", "gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next", "qwen4exp"];
/// A delta net has the first value head of every key head, then the second of each, and so on.
const TILED_VALUE_HEADS: &[&str] = &["qwen35", "qwen35moe", "qwen4exp"];
/// Transformers has the experts as `[inputs, outputs]`.
const TRANSPOSED_EXPERTS: &[&str] = &["gpt-oss", "llama4"];

/// Where a module lies in a tensor that fuses several. It is given the rows of the others, and its own.
type Start = fn(usize, usize) -> Option<usize>;
const FIRST: Start = |_, _| Some(0);
const LAST: Start = |others, _| Some(others);
const BEFORE_VALUES: Start = |others, own| others.checked_sub(own);

/// Each module that some files fuse with others, and the tensor that it is then in.
const FUSED: &[(&str, &str, Start)] = &[
    ("attn_q", "attn_qkv", FIRST),
    ("attn_k", "attn_qkv", BEFORE_VALUES),
    ("attn_v", "attn_qkv", LAST),
    ("attn_qkv", "attn_qkv_gate", FIRST),
    ("attn_gate", "attn_qkv_gate", LAST),
    ("ssm_beta", "ssm_beta_alpha", FIRST),
    ("ssm_alpha", "ssm_beta_alpha", LAST),
    ("hc_attn_down", "hc_attn_down_inject", FIRST),
    ("hc_attn_inject", "hc_attn_down_inject", LAST),
    ("hc_ffn_down", "hc_ffn_down_inject", FIRST),
    ("hc_ffn_inject", "hc_ffn_down_inject", LAST),
];

/// Qwen4's n-gram table, which has rows of padding at its end.
pub(super) const NGRAM_TABLE: &str = "per_layer_token_embd.weight";

pub(super) struct Layout<'a> {
    pub(super) architecture: &'static str,
    pub(super) config: &'a Config,
    pub(super) tensors: Tensors<'a>,
}

/// The sizes of a delta net.
struct DeltaNet {
    key_heads: usize,
    key_dim: usize,
    /// The value heads of one key head.
    group: usize,
    value_dim: usize,
}

impl Layout<'_> {
    /// Transformers' tensor of this `shape`. If it is `None`, a fault has been recorded.
    pub(super) fn tensor(&mut self, name: &Name, shape: &[usize]) -> Option<StoredTensor> {
        let architecture = self.architecture;
        let is = |architectures: &[&str]| architectures.contains(&architecture);
        let is_transposed = match shape {
            [_, _] => architecture == "gpt2" && !name.layer.is_empty(),
            [_, _, _] => is(TRANSPOSED_EXPERTS),
            _ => false,
        };
        let mut saved_shape = shape.to_vec();
        saved_shape[shape.len().saturating_sub(2)..].rotate_left(usize::from(is_transposed));
        let saved = self.saved(name, &saved_shape)?;
        let tensor = if is_transposed { saved.transposed()? } else { saved };
        let tensor = if is(TILED_VALUE_HEADS) { self.by_key_head(name, tensor) } else { tensor };
        Some(match name.module {
            "attn_q" | "attn_k" if is(PAIRED_HEADS) => {
                let size = self.size("head_dim");
                reordered(&tensor, 0, |row| row - row % size + interleaving(row % size, 2, size.div_ceil(2)))
            }
            "attn_qkv" if is(SORTED_QKV) => {
                let kv_heads =
                    self.size(if architecture == "falcon" { "num_key_value_heads" } else { "num_attention_heads" });
                let (queries, keys) = (self.size("hidden_size") / kv_heads, (shape[0] - self.size("hidden_size")) / 2);
                reordered(&tensor, 0, by_head(kv_heads, &[queries, keys / kv_heads, keys / kv_heads]))
            }
            "ssm_a" => mapped(tensor, |decay| (-decay).ln()),
            norm if is(SHIFTED_NORMS) && norm.contains("norm") && norm != "ssm_norm" => mapped(tensor, |it| it - 1.0),
            _ => tensor,
        })
    }

    fn size(&self, field: &str) -> usize {
        self.config.size(field, 1)
    }

    pub(super) fn has(&self, name: &Name) -> bool {
        self.tensors.info(&name.whole()).is_some()
    }

    fn take(&mut self, name: &Name, shape: &[usize]) -> Option<StoredTensor> {
        self.tensors.take(&name.whole(), shape)
    }

    /// The tensor as it is saved, or put together from those that the converter cut it into or fused it with.
    fn saved(&mut self, name: &Name, shape: &[usize]) -> Option<StoredTensor> {
        if let Some(expert) = name.expert {
            return self.expert(name, expert, shape);
        }
        if name.module == "ffn_down_exps.scale" && self.is_nvfp4(&name.whole().replace(".scale", ".weight")) {
            // Gemma 4's scale for each expert has been multiplied into NVFP4's, which takes its name.
            let count = shape[0];
            return Some(StoredTensor::computed(shape.to_vec(), move || Ok(Tensor::new(vec![1.0; count], 1))));
        }
        if self.has(name) {
            return self.take(name, shape);
        }
        let fused = FUSED.iter().find(|(own, fused, _)| *own == name.module && self.has(&name.with(fused)));
        match (fused, name.module) {
            (Some((_, fused, start)), _) => {
                self.tensors.cut(&name.with(fused).whole(), shape, |others| start(others, shape[0]))
            }
            (_, "ple_table") => self.tensors.cut(NGRAM_TABLE, shape, |_| Some(0)),
            (_, "attn_kv_b") => self.latent_up(name, shape),
            (_, "ffn_gate_up_exps") => self.gate_and_up(name, ["ffn_gate_exps", "ffn_up_exps"], shape),
            // Granite's shared MLP has the names of a dense one in a model without experts.
            (_, "ffn_gate_up_shexp") if self.has(&name.with("ffn_gate")) => {
                self.gate_and_up(name, ["ffn_gate", "ffn_up"], shape)
            }
            (_, "ffn_gate_up_shexp") => self.gate_and_up(name, ["ffn_gate_shexp", "ffn_up_shexp"], shape),
            (_, "ffn_down_shexp") if self.has(&name.with("ffn_down")) => self.take(&name.with("ffn_down"), shape),
            (_, "indexer.qk_proj") => {
                let keys = self.size("indexer_head_dim");
                self.joined(name, [("indexer.q_proj", shape[0] - keys), ("indexer.k_proj", keys)], shape)
            }
            (_, "ssm_in") if self.architecture == "qwen3next" => {
                let DeltaNet { key_heads, key_dim, group, value_dim } = self.delta_net();
                let gates = key_heads * group * value_dim;
                let sorted = self.joined(name, [("attn_qkv", shape[0] - gates), ("attn_gate", gates)], shape)?;
                Some(reordered(
                    &sorted,
                    0,
                    by_head(key_heads, &[key_dim, key_dim, group * value_dim, group * value_dim]),
                ))
            }
            _ => self.take(name, shape),
        }
    }

    fn is_nvfp4(&self, name: &str) -> bool {
        self.tensors.info(name).is_some_and(|tensor| tensor.kind == TensorType::NVFP4)
    }

    fn expert(&mut self, name: &Name, expert: usize, shape: &[usize]) -> Option<StoredTensor> {
        let (&[rows, columns], count) = (shape, self.size("num_local_experts")) else { unreachable!("it is a matrix") };
        let fused = name.with("ffn_gate_up_exps");
        let apart = name.whole().replace("_exps", &format!(".{expert}"));
        match name.module {
            "ffn_gate_exps" | "ffn_up_exps" if self.has(&fused) => {
                let start = if name.module == "ffn_up_exps" { rows } else { 0 };
                Some(rows_of(&self.take(&fused, &[count, 2 * rows, columns])?.matrix(expert), start..start + rows))
            }
            // The first files of Mixtral do not stack them.
            _ if self.tensors.info(&apart).is_some() => self.tensors.take(&apart, shape),
            _ => Some(self.take(name, &[count, rows, columns])?.matrix(expert)),
        }
    }

    /// Two modules of so many rows each, one after the other in each matrix.
    fn joined(&mut self, name: &Name, modules: [(&'static str, usize); 2], shape: &[usize]) -> Option<StoredTensor> {
        let [first, second] = modules.map(|(module, rows)| {
            let mut shape = shape.to_vec();
            let at = shape.len() - 2;
            shape[at] = rows;
            self.take(&name.with(module), &shape)
        });
        Some(StoredTensor::joined(vec![first?, second?], None))
    }

    fn gate_and_up(&mut self, name: &Name, modules: [&'static str; 2], shape: &[usize]) -> Option<StoredTensor> {
        if self.architecture != "gpt-oss" {
            return self.joined(name, modules.map(|module| (module, shape[shape.len() - 2] / 2)), shape);
        }
        // Here each gate is followed by its up projection. A bias is a row for each expert, so it is joined transposed.
        let (half, is_bias) = ([&[shape[0], shape[1] / 2], &shape[2..]].concat(), shape.len() == 2);
        let turned = |tensor: StoredTensor| if is_bias { tensor.transposed() } else { Some(tensor) };
        let [gate, up] = modules.map(|module| turned(self.take(&name.with(module), &half)?));
        let pieces = vec![gate?, up?];
        let rows = (0..shape[1]).map(|row| interleaving(row, half[1], 2) as u32).collect();
        turned(StoredTensor::joined(pieces, Some(Picks::List(rows))))
    }

    /// Latent attention's `kv_b_proj`, from each head's matrices for its key and its value. The first is transposed.
    fn latent_up(&mut self, name: &Name, shape: &[usize]) -> Option<StoredTensor> {
        let (heads, rank) = (self.size("num_attention_heads"), shape[1]);
        let keys = self.take(&name.with("attn_k_b"), &[heads, rank, self.size("qk_nope_head_dim")]);
        let values = self.take(&name.with("attn_v_b"), &[heads, self.size("v_head_dim"), rank]);
        let stacks = [keys?.transposed()?, values?];
        Some(StoredTensor::joined(
            (0..heads).flat_map(|head| stacks.each_ref().map(|it| it.matrix(head))).collect(),
            None,
        ))
    }

    fn delta_net(&self) -> DeltaNet {
        let key_heads = self.size("linear_num_key_heads");
        DeltaNet {
            key_heads,
            key_dim: self.size("linear_key_head_dim"),
            group: self.size("linear_num_value_heads") / key_heads,
            value_dim: self.size("linear_value_head_dim"),
        }
    }

    /// Puts the value heads of each key head together again. They are the last rows or columns of a tensor.
    fn by_key_head(&self, name: &Name, tensor: StoredTensor) -> StoredTensor {
        let DeltaNet { key_heads, group, value_dim, .. } = self.delta_net();
        let (dimension, size) = match name.module {
            _ if key_heads == 1 || group == 1 => return tensor,
            "attn_qkv" | "attn_gate" | "ssm_conv1d" => (0, value_dim),
            "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt.bias" => (0, 1),
            "ssm_out" => (1, value_dim),
            _ => return tensor,
        };
        let first = tensor.shape[dimension] - key_heads * group * size;
        let saved = |at: usize| first + interleaving(at / size, key_heads, group) * size + at % size;
        reordered(&tensor, dimension, |at| at.checked_sub(first).map_or(at, saved))
    }
}

/// Where the item `at` goes when `runs` runs of `len` items each are dealt out in turn.
pub(super) fn interleaving(at: usize, runs: usize, len: usize) -> usize {
    at % len * runs + at / len
}

/// For rows that are wanted head by head and saved kind by kind. `sizes` has the rows of each kind in one head.
fn by_head(heads: usize, sizes: &[usize]) -> impl Fn(usize) -> usize {
    let period: usize = sizes.iter().sum();
    move |row| {
        let (head, mut within, mut before) = (row / period, row % period, 0);
        for size in sizes {
            if within < *size {
                return before + head * size + within;
            }
            (within, before) = (within - size, before + heads * size);
        }
        unreachable!("the sizes add up to the period")
    }
}

/// `saved` gives the place in the file of each row, or with a `dimension` of one of each column.
pub(super) fn reordered(tensor: &StoredTensor, dimension: usize, saved: impl Fn(usize) -> usize) -> StoredTensor {
    tensor.select(dimension, Picks::List((0..tensor.shape[dimension]).map(|at| saved(at) as u32).collect()))
}

pub(super) fn mapped(vector: StoredTensor, change: fn(f32) -> f32) -> StoredTensor {
    let shape = vector.shape.clone();
    StoredTensor::computed(shape, move || {
        Ok(Tensor::new(vector.read()?.into_f32().into_iter().map(change).collect(), 1))
    })
}
