//! Hands out a GGUF file's tensors by name and shape, and keeps count, so that none is left out of the model unnoticed.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use penstock_gguf::{BlockRows, Gguf, TensorInfo, TensorType};
use penstock_ops::{QuantizedTensor, Scheme};
use penstock_protocol::LoadError;
use safetensors::Dtype;

use crate::checkpoint::{InFile, Reader, StoredTensor};

const OTHER_FILE: &str = "Check that the file is whole, or convert the model again with llama.cpp.";

struct Blocks {
    tensor: TensorInfo,
    scheme: Scheme,
    /// NVFP4's scale for the whole tensor, or for each matrix of a stack.
    outer_scales: Option<StoredTensor>,
}

impl Reader for Blocks {
    fn name(&self) -> String {
        self.tensor.kind.to_string()
    }

    fn scheme(&self) -> Scheme {
        self.scheme
    }

    fn open(&self, rows: Range<usize>) -> io::Result<QuantizedTensor> {
        let mut source = BlockRows::new(&self.tensor).expect("its scheme came from one");
        if let Some(scales) = &self.outer_scales {
            source.outer_scales = scales.read()?.into_f32();
        }
        let columns = self.tensor.shape[self.tensor.shape.len() - 1];
        Ok(QuantizedTensor::new(Arc::new(source), self.scheme, rows.end, columns).select_rows(rows))
    }
}

/// It is `None` for a type that is not read.
pub(super) fn stored(tensor: &TensorInfo, outer_scales: Option<StoredTensor>) -> Option<StoredTensor> {
    let TensorInfo { shape, kind, file, offset } = tensor.clone();
    let dtype = match kind {
        TensorType::F32 => Dtype::F32,
        TensorType::F16 => Dtype::F16,
        TensorType::BF16 => Dtype::BF16,
        _ => {
            let reader = Blocks { scheme: BlockRows::new(tensor)?.scheme, tensor: tensor.clone(), outer_scales };
            return Some(StoredTensor::quantized(shape, Arc::new(reader)));
        }
    };
    Some(InFile { shape, dtype, file, offset, strides: None }.into())
}

/// Refuses the types that are not read, before anything else is found wrong with their tensors.
pub(super) fn check_types(gguf: &Gguf) -> Result<(), LoadError> {
    let mut unread = BTreeMap::new();
    for (name, tensor) in gguf.tensors.iter().filter(|(_, tensor)| stored(tensor, None).is_none()) {
        unread.entry(tensor.kind).or_insert(name);
    }
    let read = Vec::from_iter(BlockRows::types().map(|kind| kind.to_string())).join(", ");
    LoadError::all(unread.into_iter().map(|(kind, name)| {
        LoadError::new(
            format!("in {}, `{name:.200}` is of the type {kind}, which Penstock does not read", gguf.metadata.file),
            format!("Use a file such as Q4_K_M or Q8_0. Penstock reads F32, F16, BF16, {read}."),
        )
    }))
}

pub(super) struct Tensors<'a> {
    gguf: &'a Gguf,
    /// Tied weights must come to the same reader.
    taken: BTreeMap<String, StoredTensor>,
    /// How many rows were cut from each tensor that fuses several.
    cut_rows: BTreeMap<String, usize>,
    faults: Vec<LoadError>,
}

impl<'a> Tensors<'a> {
    pub(super) fn new(gguf: &'a Gguf) -> Self {
        Self { gguf, taken: BTreeMap::new(), cut_rows: BTreeMap::new(), faults: Vec::new() }
    }

    pub(super) fn info(&self, name: &str) -> Option<&'a TensorInfo> {
        self.gguf.tensors.get(name)
    }

    pub(super) fn fault<T>(&mut self, name: &str, fault: &str) -> Option<T> {
        self.faults.push(LoadError::new(format!("in {}, `{name:.200}` {fault}", self.gguf.metadata.file), OTHER_FILE));
        None
    }

    fn misshapen<T>(&mut self, name: &str, implied: &str) -> Option<T> {
        self.fault(name, &format!("is {:?} where the metadata implies {implied}", self.info(name)?.shape))
    }

    /// The converter drops and adds dimensions of size one, and saves some vectors by group.
    pub(super) fn take(&mut self, name: &str, shape: &[usize]) -> Option<StoredTensor> {
        if let Some(taken) = self.taken.get(name).filter(|taken| taken.shape == shape) {
            return Some(taken.clone());
        }
        let Some(saved) = self.info(name) else { return self.fault(name, "is missing") };
        let squeezed = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size != 1));
        let fits = squeezed(&saved.shape) == squeezed(shape) || shape == [saved.shape.iter().product::<usize>()];
        if !fits || shape.contains(&0) || !shape[shape.len() - 1].is_multiple_of(saved.kind.block_values()) {
            return self.misshapen(name, &format!("{shape:?}"));
        }
        let scales = name.replace(".weight", ".scale");
        let outer_scales = match self.info(&scales).filter(|_| saved.kind == TensorType::NVFP4 && scales != name) {
            Some(_) => Some(self.take(&scales, &[if shape.len() == 3 { shape[0] } else { 1 }])?),
            None => None,
        };
        let tensor = stored(&TensorInfo { shape: shape.to_vec(), ..saved.clone() }, outer_scales)?;
        self.taken.insert(name.into(), tensor.clone());
        Some(tensor)
    }

    /// The rows of `shape` from a vector or a matrix that has more. `start` is given how many more.
    pub(super) fn cut(
        &mut self,
        name: &str,
        shape: &[usize],
        start: impl Fn(usize) -> Option<usize>,
    ) -> Option<StoredTensor> {
        let Some(saved) = self.info(name) else { return self.fault(name, "is missing") };
        let all = saved.shape.first().copied().unwrap_or(1);
        let Some(start) = all.checked_sub(shape[0]).and_then(start) else {
            return self.misshapen(name, "more rows");
        };
        let whole = self.take(name, &[&[all], &shape[1..]].concat())?;
        *self.cut_rows.entry(name.into()).or_default() += shape[0];
        Some(rows_of(&whole, start..start + shape[0]))
    }

    /// Fails if a tensor was not taken, or only in part, unless it `is_spare`.
    pub(super) fn finish(mut self, is_spare: impl Fn(&str) -> bool) -> Result<(), LoadError> {
        LoadError::all(std::mem::take(&mut self.faults))?;
        for (name, rows) in std::mem::take(&mut self.cut_rows) {
            if self.taken[&name].shape[0] != rows && !is_spare(&name) {
                self.misshapen::<()>(&name, &format!("{rows} rows"));
            }
        }
        let left = self.gguf.tensors.keys().filter(|name| !self.taken.contains_key(*name) && !is_spare(name));
        let unknown = left.map(|name| {
            LoadError::new(
                format!("{} has `{name:.200}`, which Penstock does not implement", self.gguf.metadata.file),
                "Serve the model as transformers saved it, or a file that llama.cpp's own converter made of it.",
            )
        });
        LoadError::all(self.faults.iter().cloned().chain(unknown))
    }
}

/// Of a vector or a matrix.
pub(super) fn rows_of(tensor: &StoredTensor, rows: Range<usize>) -> StoredTensor {
    match tensor.shape[..] {
        [_, columns] => tensor.window([rows, 0..columns]),
        _ => tensor.select(0, rows.into()),
    }
}
