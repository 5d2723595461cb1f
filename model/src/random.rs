//! Weights that need no file, for measuring and testing. A name always gives the same values.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use penstock_ops::{Dtype, Tensor};
use rayon::prelude::*;
use safetensors::View;
use serde_json::{Map, json};

use crate::Model;
use crate::spec::Part;

/// A tensor repeats after this many values, so that it is made at the speed of a copy. It is prime, so no two of a
/// matrix's rows are alike.
const PERIOD: usize = 262_139;
/// A matmul's outputs are this large, relative to its inputs.
const OUTPUT_SCALE: f32 = 0.7;
/// T5 does not scale its attention scores. With larger queries, 24 layers magnify rounding errors a hundred times more.
const T5_QUERY_SCALE: f32 = 0.35;
/// A checkpoint is saved as so many files, which are written side by side.
const FILES: usize = 8;

/// A tensor that is made only when it is wanted.
pub(crate) struct Uniform {
    name: String,
    shape: Vec<usize>,
    middle: f32,
    half_range: f32,
    dtype: Dtype,
}

/// Makes an `[outputs, inputs]` matrix that keeps activations near their size.
pub fn random_matrix(name: &str, outputs: usize, inputs: usize, dtype: Dtype) -> Tensor {
    Uniform::matrix(&Part::new(name, [outputs, inputs]), dtype).make()
}

impl Model {
    /// Saves random weights of this model's shape and type in `folder`, as safetensors files with their index.
    pub fn save_random(&self, folder: &Path) -> io::Result<()> {
        let (slots, dtype) = (self.spec.network.slots(), self.layers_dtype());
        let matrices = slots.matrices.iter().flat_map(|slot| {
            // Tied tables are saved once, under their first name.
            let name = |part: &Part| self.shared_as(slot).unwrap_or(&part.name).to_owned();
            slot.parts.iter().map(move |part| Uniform { name: name(part), ..Uniform::matrix(part, dtype) })
        });
        let vectors = slots.vectors.iter().flat_map(|slot| &slot.0).filter(|part| !part.name.is_empty());
        let vectors = vectors.map(|part| Uniform::vector(part, dtype));
        let by_name: BTreeMap<_, _> = matrices.chain(vectors).map(|tensor| (tensor.name.clone(), tensor)).collect();
        let tensors: Vec<_> = by_name.into_values().collect();
        let parts = tensors.chunks(tensors.len().div_ceil(FILES));
        let file = |index: usize| format!("model-{:05}-of-{:05}.safetensors", index + 1, parts.len());
        let files: Vec<_> = parts.clone().enumerate().map(|(index, tensors)| (file(index), tensors)).collect();
        files.par_iter().try_for_each(|(file, tensors)| {
            let named = tensors.iter().map(|tensor| (&tensor.name, tensor));
            safetensors::serialize_to_file(named, None, &folder.join(file)).map_err(io::Error::other)
        })?;
        let places =
            files.iter().flat_map(|(file, tensors)| tensors.iter().map(move |it| (it.name.clone(), json!(file))));
        let index = json!({"metadata": {}, "weight_map": places.collect::<Map<_, _>>()});
        std::fs::write(folder.join("model.safetensors.index.json"), index.to_string())
    }
}

impl Uniform {
    pub(crate) fn matrix(part: &Part, dtype: Dtype) -> Self {
        let scale = if part.name.ends_with("Attention.q.weight") { T5_QUERY_SCALE } else { OUTPUT_SCALE };
        let half_range = scale * (3.0 / part.viewed_shape()[1] as f32).sqrt();
        Self { name: part.name.clone(), shape: part.shape.clone(), middle: 0.0, half_range, dtype }
    }

    /// Norm weights and scales are near one, and biases are near zero.
    pub(crate) fn vector(part: &Part, dtype: Dtype) -> Self {
        let is_norm_weight =
            part.shape.len() == 1 && ["weight", "scale", "scalar"].iter().any(|end| part.name.ends_with(end));
        Self {
            name: part.name.clone(),
            shape: part.shape.clone(),
            middle: f32::from(is_norm_weight),
            half_range: 0.3,
            dtype,
        }
    }

    fn count(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn make(&self) -> Tensor {
        let mut samples = vec![0_i16; self.count().min(PERIOD)];
        blake3::Hasher::new().update(self.name.as_bytes()).finalize_xof().fill(bytemuck::cast_slice_mut(&mut samples));
        // The half keeps every value off zero, which a GPU multiplies with less power, and so at a higher clock.
        let period = samples.iter().map(|&sample| self.middle + self.half_range * (f32::from(sample) + 0.5) / 32_768.0);
        Tensor::new(period.collect(), 1).to_dtype(self.dtype).tiled(self.shape[0], self.count() / self.shape[0])
    }
}

impl View for &Uniform {
    fn dtype(&self) -> safetensors::Dtype {
        match self.dtype {
            Dtype::F32 => safetensors::Dtype::F32,
            Dtype::Bf16 => safetensors::Dtype::BF16,
            Dtype::F16 => safetensors::Dtype::F16,
        }
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        self.make().bytes().to_vec().into()
    }

    fn data_len(&self) -> usize {
        self.count() * self.dtype.bytes()
    }
}

#[cfg(test)]
mod tests {
    use penstock_protocol::{Folders, Precision};

    use super::*;

    #[test]
    fn a_saved_model_opens_with_the_values_that_a_random_one_has() {
        let config = json!({
            "model_type": "t5", "vocab_size": 9000, "d_model": 32, "d_ff": 48, "num_layers": 1, "num_heads": 2, "d_kv": 8,
            "tie_word_embeddings": false,
        });
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        Model::random(&config, Precision::Bfloat16).unwrap().save_random(folder.path()).unwrap();
        let saved = Model::open(&Folders::one(folder.path()), None).unwrap();
        assert_eq!((saved.precision(), saved.unused_tensors()), (Precision::Bfloat16, &[][..]));
        // It is longer than one period.
        let saved = saved.read_floats(saved.head().unwrap()).unwrap().remove(0);
        let random = random_matrix("lm_head.weight", 9000, 32, Dtype::Bf16).into_f32();
        assert!(saved == random);
    }

    #[test]
    fn a_matrix_has_the_output_scale_no_zero_and_no_two_rows_alike() {
        let rows = |name| {
            Vec::from_iter(random_matrix(name, 1100, 512, Dtype::Bf16).into_f32().chunks(512).map(<[f32]>::to_vec))
        };
        let [first, again, other] = ["a", "a", "b"].map(rows);
        assert!(first == again && first != other);
        for (index, row) in first.iter().enumerate() {
            let scale = row.iter().map(|value| value * value).sum::<f32>().sqrt();
            assert!((scale - OUTPUT_SCALE).abs() < 0.1 && !row.contains(&0.0) && !first[..index].contains(row));
        }
    }
}
