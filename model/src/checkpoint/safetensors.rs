//! A safetensors file's header.

use std::os::unix::fs::FileExt;

use penstock_protocol::LoadError;
use safetensors::tensor::Metadata;

use super::weight_file::WeightFile;
use super::{InFile, StoredTensor, WeightFiles};

pub(super) fn read_header(file: &WeightFile) -> Result<Vec<(String, StoredTensor)>, LoadError> {
    let damaged = |why: &dyn std::fmt::Display| file.damaged("safetensors", why);
    file.reaches(8)?;
    let data_start = WeightFiles::header_end(&file.start).ok_or_else(|| {
        let format = if file.shown.ends_with(".bin") { "PyTorch" } else { "safetensors" };
        file.damaged(format, format_args!("it starts with \"{}\"", file.start.escape_ascii()))
    })?;
    file.reaches(data_start)?;
    let mut header = vec![0; data_start as usize - 8];
    file.file.read_exact_at(&mut header, 8).map_err(|error| damaged(&error))?;
    // Deserializing also checks that each tensor's shape fits its place.
    let metadata: Metadata = serde_json::from_slice(&header).map_err(|error| damaged(&error))?;
    file.reaches(data_start.saturating_add(metadata.data_len() as u64))?;

    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let (shape, offset) = (info.shape.clone(), data_start + info.data_offsets.0 as u64);
        (name, InFile { shape, dtype: info.dtype, file: file.file.clone(), offset, strides: None }.into())
    });
    Ok(tensors.collect())
}
