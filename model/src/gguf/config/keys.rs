//! Reads the metadata under a file's architecture, and what its tensor table tells beyond that.

use std::cell::RefCell;

use penstock_gguf::{FromValue, Gguf, Value};
use penstock_protocol::LoadError;

use crate::config::MAX_LAYERS;

const SERVE_ORIGINAL: &str = "Serve the model as transformers saved it, or another GGUF file of it.";

/// A wrong key reads as an absent one and records an error, so that one pass finds all of them.
pub(super) struct Keys<'a> {
    pub(super) gguf: &'a Gguf,
    pub(super) architecture: &'a str,
    /// Without those for multi-token prediction, which follow them.
    pub(super) layers: usize,
    faults: RefCell<Vec<LoadError>>,
}

impl<'a> Keys<'a> {
    pub(super) fn new(gguf: &'a Gguf, architecture: &'a str) -> Self {
        let keys = Self { gguf, architecture, layers: 0, faults: RefCell::default() };
        let layers = keys.size("block_count").saturating_sub(keys.get("nextn_predict_layers").unwrap_or(0));
        if !(1..=MAX_LAYERS).contains(&layers) {
            keys.invalid("block_count", &format!("a model has from 1 to {MAX_LAYERS} layers"));
        }
        Self { layers: layers.clamp(1, MAX_LAYERS), ..keys }
    }

    pub(super) fn finish(self) -> Result<(), LoadError> {
        LoadError::all(self.faults.into_inner())
    }

    fn full(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn value(&self, key: &str) -> Option<&'a Value> {
        self.gguf.metadata.values.get(&self.full(key))
    }

    pub(super) fn fault(&self, fault: LoadError) {
        self.faults.borrow_mut().push(fault);
    }

    pub(super) fn invalid(&self, key: &str, reason: &str) {
        self.fault(self.gguf.metadata.invalid(&self.full(key), reason));
    }

    /// Refuses a setting that would change the result and is not implemented.
    pub(super) fn unsupported(&self, key: &str) {
        let (set, architecture) = (self.gguf.metadata.quote(&self.full(key)), self.architecture);
        self.fault(LoadError::new(
            format!("{set}, which Penstock does not implement for {architecture}"),
            SERVE_ORIGINAL,
        ));
    }

    /// Refuses any value of `key` but the one that is implemented.
    pub(super) fn only<T: FromValue<'a> + PartialEq>(&self, key: &str, implemented: T) {
        if self.get::<T>(key).is_some_and(|value| value != implemented) {
            self.unsupported(key);
        }
    }

    pub(super) fn refuse(&self, key: &str) {
        self.value(key).into_iter().for_each(|_| self.unsupported(key));
    }

    pub(super) fn get<T: FromValue<'a>>(&self, key: &str) -> Option<T> {
        self.gguf.metadata.get(&self.full(key)).map_err(|fault| self.fault(fault)).ok()?
    }

    pub(super) fn require<T: FromValue<'a>>(&self, key: &str) -> Option<T> {
        self.gguf.metadata.require(&self.full(key)).map_err(|fault| self.fault(fault)).ok()
    }

    /// Converters write zero for a setting that is off.
    pub(super) fn count(&self, key: &str) -> Option<usize> {
        self.get::<u32>(key).filter(|&count| count > 0).map(|count| count as usize)
    }

    pub(super) fn number(&self, key: &str) -> Option<f64> {
        let number = self.get::<f64>(key).filter(|&number| number != 0.0)?;
        if !number.is_finite() {
            self.invalid(key, "it must be finite");
        }
        Some(number)
    }

    /// A size that the file must have. It is never zero, so that others may be divided by it.
    pub(super) fn size(&self, key: &str) -> usize {
        let size = self.require::<u32>(key);
        if size == Some(0) {
            self.invalid(key, "it must be above 0");
        }
        size.unwrap_or(1).max(1) as usize
    }

    /// A count for each layer, which may be written once for all.
    pub(super) fn by_layer(&self, key: &str) -> Option<Vec<usize>> {
        let counts = match self.value(key)? {
            Value::Integers(counts) => counts.iter().map(|&count| Some(u32::try_from(count).ok()? as usize)).collect(),
            Value::Bools(flags) => Some(flags.iter().map(|&flag| usize::from(flag)).collect()),
            _ => Some(vec![self.get::<u32>(key)? as usize; self.layers]),
        };
        let counts = counts.and_then(|counts: Vec<usize>| Some(counts.get(..self.layers)?.to_vec()));
        if counts.is_none() {
            self.invalid(key, &format!("it must have a count for each of the {} layers", self.layers));
        }
        counts
    }

    /// The count in the layers that have one.
    pub(super) fn largest(&self, key: &str) -> Option<usize> {
        self.by_layer(key)?.into_iter().max().filter(|&count| count > 0)
    }

    /// Whether each layer has the sliding window. The file lists them, or gives the period whose last layer has none.
    pub(super) fn slides(&self, usual_period: usize) -> Vec<bool> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let period = match self.value(PATTERN) {
            _ if self.count("attention.sliding_window").is_none() => 1,
            Some(Value::Integers(_) | Value::Bools(_)) => {
                return self.by_layer(PATTERN).unwrap_or(vec![0; self.layers]).into_iter().map(|it| it != 0).collect();
            }
            _ => self.get(PATTERN).unwrap_or(usual_period),
        };
        (1..=self.layers).map(|count| !count.is_multiple_of(period)).collect()
    }

    pub(super) fn layer_has(&self, layer: usize, tensor: &str) -> bool {
        self.gguf.tensors.contains_key(&format!("blk.{layer}.{tensor}"))
    }

    /// The shape of a tensor outside the layers, or else of that in the first layer that has it.
    fn shape(&self, tensor: &str) -> Option<&'a [usize]> {
        let in_layers = (0..self.layers).map(|layer| format!("blk.{layer}.{tensor}"));
        [tensor.to_owned()].into_iter().chain(in_layers).find_map(|name| Some(&self.gguf.tensors.get(&name)?.shape[..]))
    }

    pub(super) fn has(&self, tensor: &str) -> bool {
        self.shape(tensor).is_some()
    }

    /// `llama-quantize` saves a matrix of one row as a vector, and that has one row here too.
    pub(super) fn rows(&self, tensor: &str) -> Option<usize> {
        Some(self.shape(tensor)?.iter().rev().nth(1).copied().unwrap_or(1))
    }

    pub(super) fn columns(&self, tensor: &str) -> Option<usize> {
        self.shape(tensor)?.last().copied()
    }

    pub(super) fn each_layer<T>(&self, value: impl Fn(usize) -> T) -> Vec<T> {
        (0..self.layers).map(value).collect()
    }
}
