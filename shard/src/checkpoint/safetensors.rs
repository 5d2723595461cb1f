//! A safetensors file's header, and what is wrong with a file that has none.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use candle_core::DType;
use penstock_protocol::LoadError;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::Stored;

/// The format's own limit.
const LARGEST_HEADER: u64 = 100_000_000;
const COPY_AGAIN: &str = "Copy or download the file again.";

pub(super) fn read_header(path: &Path) -> Result<Vec<(String, Stored)>, LoadError> {
    let shown = path.display();
    let unreadable = |error: std::io::Error| LoadError::new(format!("cannot read {shown}: {error}"), COPY_AGAIN);
    let file = Arc::new(File::open(path).map_err(unreadable)?);
    let size = file.metadata().map_err(unreadable)?.len();
    let cut_short = |expected: u64| {
        LoadError::new(format!("{shown} is cut short: it has {size} bytes, and needs {expected}"), COPY_AGAIN)
    };
    let damaged = |why: String| LoadError::new(format!("{shown} is not a safetensors file: {why}"), COPY_AGAIN);

    let mut start = [0; 8];
    (&*file).read_exact(&mut start).map_err(|error| if size < 8 { cut_short(8) } else { unreadable(error) })?;
    if &start == b"version " {
        return Err(LoadError::new(
            format!("{shown} is a Git LFS pointer of {size} bytes, not the weights"),
            "Run `git lfs pull` in the model's folder.",
        ));
    }
    let header_len = u64::from_le_bytes(start);
    if header_len > LARGEST_HEADER {
        return Err(damaged(format!("it starts with \"{}\"", start.escape_ascii())));
    }
    let data_start = 8 + header_len;
    if size < data_start {
        return Err(cut_short(data_start));
    }
    let mut header = vec![0; header_len as usize];
    (&*file).read_exact(&mut header).map_err(unreadable)?;
    // Deserializing also checks that each tensor's shape fits its place.
    let metadata: Metadata = serde_json::from_slice(&header).map_err(|error| damaged(error.to_string()))?;
    let end = data_start.saturating_add(metadata.data_len() as u64);
    if size < end {
        return Err(cut_short(end));
    }

    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let dtype = match info.dtype {
            Dtype::F16 => Ok(DType::F16),
            Dtype::BF16 => Ok(DType::BF16),
            Dtype::F32 => Ok(DType::F32),
            Dtype::F64 => Ok(DType::F64),
            other => Err(other.to_string()),
        };
        let offset = data_start + info.data_offsets.0 as u64;
        (name, Stored { shape: info.shape.clone(), dtype, file: file.clone(), offset })
    });
    Ok(tensors.collect())
}
