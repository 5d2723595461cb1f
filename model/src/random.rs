//! Weights that need no file, for measuring and testing. A name always gives the same values.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use penstock_kernels::{Dtype, Result};
use safetensors::View;
use serde_json::{Map, json};

use crate::Model;
use crate::spec::Part;

/// A tensor repeats after this many values, so that it is made at the speed of a copy. It is prime, so no two of a
/// matrix's rows are alike.
const PERIOD: usize = 262_139;
/// A product's outputs are this much of its inputs in size. T5, which does not scale its scores, needs it under one.
const GAIN: f32 = 0.7;
/// A checkpoint is saved as so many files, which are written side by side.
const FILES: usize = 8;

/// A tensor that is made only when it is wanted.
struct Uniform {
    name: String,
    shape: Vec<usize>,
    middle: f32,
    reach: f32,
    dtype: DType,
}

/// An `[outputs, inputs]` matrix whose products keep activations near their size.
pub fn random_matrix(name: &str, outputs: usize, inputs: usize, dtype: Dtype) -> Result<Tensor> {
    Uniform::matrix(&Part::new(name, [outputs, inputs]), dtype.into()).make()
}

/// A part of a matrix, as a checkpoint would store it.
pub fn matrix_part(part: &Part, dtype: DType) -> Result<Tensor> {
    Uniform::matrix(part, dtype).make()
}

pub fn vector_part(part: &Part) -> Result<Tensor> {
    Uniform::vector(part, DType::F32).make()
}

impl Model {
    /// Saves random weights of this model's shape and type in `folder`, as safetensors files with their index.
    pub fn save_random(&self, folder: &Path) -> io::Result<()> {
        let (slots, dtype) = (self.spec.network.slots(), self.layers_dtype().into());
        let matrices = slots.matrices.iter().flat_map(|slot| {
            // Tied tables are saved once, under their first name.
            let name = |part: &Part| self.shared_as(slot).unwrap_or(&part.name).to_owned();
            slot.parts.iter().map(move |part| Uniform { name: name(part), ..Uniform::matrix(part, dtype) })
        });
        let vectors = slots.vectors.iter().flat_map(|slot| &slot.0).map(|part| Uniform::vector(part, dtype));
        let by_name: BTreeMap<_, _> = matrices.chain(vectors).map(|tensor| (tensor.name.clone(), tensor)).collect();
        let tensors: Vec<_> = by_name.into_values().collect();
        let parts = tensors.chunks(tensors.len().div_ceil(FILES));
        let file = |index: usize| format!("model-{:05}-of-{:05}.safetensors", index + 1, parts.len());
        let files: Vec<_> = parts.clone().enumerate().map(|(index, tensors)| (file(index), tensors)).collect();
        let save = |(file, tensors): &(String, &[Uniform])| {
            let named = tensors.iter().map(|tensor| (&tensor.name, tensor));
            safetensors::serialize_to_file(named, None, &folder.join(file)).map_err(io::Error::other)
        };
        std::thread::scope(|scope| {
            let threads: Vec<_> = files.iter().map(|file| scope.spawn(|| save(file))).collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("saving does not panic"))
        })?;
        let places =
            files.iter().flat_map(|(file, tensors)| tensors.iter().map(move |it| (it.name.clone(), json!(file))));
        let index = json!({"metadata": {}, "weight_map": places.collect::<Map<_, _>>()});
        std::fs::write(folder.join("model.safetensors.index.json"), index.to_string())
    }
}

impl Uniform {
    fn matrix(part: &Part, dtype: DType) -> Self {
        let reach = GAIN * (3.0 / part.viewed_shape()[1] as f32).sqrt();
        Self { name: part.name.clone(), shape: part.shape.clone(), middle: 0.0, reach, dtype }
    }

    /// A norm's gains are near one, and biases near zero.
    fn vector(part: &Part, dtype: DType) -> Self {
        let is_gain = part.shape.len() == 1 && part.name.ends_with("weight");
        Self { name: part.name.clone(), shape: part.shape.clone(), middle: f32::from(is_gain), reach: 0.3, dtype }
    }

    fn count(&self) -> usize {
        self.shape.iter().product()
    }

    fn period(&self) -> Result<Tensor> {
        let mut draws = vec![0_i16; self.count().min(PERIOD)];
        blake3::Hasher::new().update(self.name.as_bytes()).finalize_xof().fill(bytemuck::cast_slice_mut(&mut draws));
        // The half keeps every value off zero, which a GPU multiplies with less power, and so at a higher clock.
        let period = draws.iter().map(|&draw| self.middle + self.reach * (f32::from(draw) + 0.5) / 32_768.0);
        Ok(Tensor::from_iter(period, &Device::Cpu)?.to_dtype(self.dtype)?)
    }

    fn make(&self) -> Result<Tensor> {
        let periods = Tensor::cat(&vec![self.period()?; self.count().div_ceil(PERIOD)], 0)?;
        Ok(periods.narrow(0, 0, self.count())?.reshape(&*self.shape)?)
    }
}

impl View for &Uniform {
    fn dtype(&self) -> safetensors::Dtype {
        self.dtype.into()
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let period = self.period().expect("floats convert on the host");
        let mut bytes = period.data().repeat(self.count().div_ceil(PERIOD));
        bytes.truncate(self.data_len());
        bytes.into()
    }

    fn data_len(&self) -> usize {
        self.count() * self.dtype.size_in_bytes()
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
        let head = [
            saved.var_builder().get((9000, 32), "lm_head.weight").unwrap(),
            random_matrix("lm_head.weight", 9000, 32, Dtype::Bf16).unwrap(),
        ];
        let [saved, random] = head.map(|values| values.to_dtype(DType::F32).unwrap().to_vec2::<f32>().unwrap());
        assert!(saved == random);
    }

    #[test]
    fn a_matrix_has_the_gain_no_zero_and_no_two_rows_alike() {
        let rows =
            |name| random_matrix(name, 1100, 512, Dtype::Bf16)?.to_dtype(DType::F32)?.to_vec2().map_err(Into::into);
        let [first, again, other]: [Vec<Vec<f32>>; 3] = ["a", "a", "b"].map(|name| Result::unwrap(rows(name)));
        assert!(first == again && first != other);
        for (index, row) in first.iter().enumerate() {
            let gain = row.iter().map(|value| value * value).sum::<f32>().sqrt();
            assert!((gain - GAIN).abs() < 0.1 && !row.contains(&0.0) && !first[..index].contains(row));
        }
    }
}
