//! The tensors that one quantized weight is saved as, and the checks of their headers.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;

use penstock_ops::Scales;
use safetensors::Dtype;

use crate::checkpoint::{InFile, StoredTensor};

/// What is wrong with one of them.
pub(crate) enum Fault {
    Missing(String),
    /// Its name, and the rest of a sentence.
    Misfit(String, String),
}

/// Whether the tensor is for quantizing activations or the KV cache. Penstock computes those more precisely.
pub(crate) fn is_for_activations(name: &str) -> bool {
    const ENDINGS: [&str; 6] =
        ["input_scale", "input_global_scale", "input_scale_ub", "input_zero_point", "activation_scale", "output_scale"];
    const OF_ATTENTION: [&str; 5] = ["q", "k", "v", "kv", "prob"];
    let last = name.rsplit('.').next().unwrap_or(name);
    let of_attention = |(of, role)| OF_ATTENTION.contains(&of) && ["scale", "zero_point", "bias"].contains(&role);
    ENDINGS.iter().any(|ending| last.ends_with(ending)) || last.split_once('_').is_some_and(of_attention)
}

/// A weight's tensors, by the way that their names end.
pub(super) struct Members {
    weight: String,
    pub(super) codes: Member,
    others: Vec<(&'static str, Member)>,
}

impl Members {
    /// Removes the weight's other tensors from `tensors`.
    pub(super) fn take(
        weight: &str,
        (name, codes): (String, &StoredTensor),
        roles: &[&'static str],
        tensors: &mut BTreeMap<String, StoredTensor>,
    ) -> Option<Self> {
        let names = roles.iter().map(|&role| (role, name_of(weight, role)));
        let take = |(role, name): (_, String)| {
            Some((role, Member { tensor: tensors.remove(&name)?.in_file()?.clone(), name }))
        };
        let codes = Member { name, tensor: codes.in_file()?.clone() };
        Some(Self { weight: weight.into(), codes, others: names.filter_map(take).collect() })
    }

    pub(super) fn get(&self, role: &str) -> Option<&Member> {
        self.others.iter().find(|it| it.0 == role).map(|it| &it.1)
    }

    pub(super) fn require(&self, role: &str) -> Result<&Member, Fault> {
        self.get(role).ok_or_else(|| self.missing(role))
    }

    pub(super) fn missing(&self, role: &str) -> Fault {
        Fault::Missing(name_of(&self.weight, role))
    }
}

/// A role that begins with a letter is a tensor of the weight's module, and any other is added to the weight's name.
fn name_of(weight: &str, role: &str) -> String {
    let module = weight.strip_suffix("weight").filter(|_| role.starts_with(char::is_alphabetic));
    format!("{}{role}", module.unwrap_or(weight))
}

#[derive(Clone)]
pub(super) struct Member {
    name: String,
    pub(super) tensor: InFile,
}

impl Member {
    pub(super) fn misfit(&self, fault: String) -> Fault {
        Fault::Misfit(self.name.clone(), fault)
    }

    /// The error for values that are wrong.
    pub(super) fn invalid(&self, fault: impl Display) -> io::Error {
        io::Error::new(io::ErrorKind::InvalidData, format!("`{:.200}` {fault}", self.name))
    }

    pub(super) fn with(&self, tensor: InFile) -> Self {
        Self { name: self.name.clone(), tensor }
    }

    pub(super) fn of_type(&self, dtypes: &[Dtype]) -> Result<&Self, Fault> {
        let found = self.tensor.dtype;
        let fault = || self.misfit(format!("is of the type {found} where its format has one of {dtypes:?}"));
        dtypes.contains(&found).then_some(self).ok_or_else(fault)
    }

    pub(super) fn of_floats(&self) -> Result<&Self, Fault> {
        self.of_type(&[Dtype::F32, Dtype::BF16, Dtype::F16])
    }

    /// The same tensor in `shape`. Tools differ in the dimensions of size one that they save.
    pub(super) fn shaped(&self, shape: &[usize]) -> Result<Self, Fault> {
        self.shaped_as_any([((), shape.to_vec())]).map(|it| it.1)
    }

    /// As [`Member::shaped`], for the first of some settings whose shape fits.
    pub(super) fn shaped_as_any<T>(
        &self,
        choices: impl IntoIterator<Item = (T, Vec<usize>)>,
    ) -> Result<(T, Self), Fault> {
        let mut shapes = Vec::new();
        for (choice, shape) in choices {
            match self.tensor.with_shape(&shape) {
                Some(tensor) => return Ok((choice, self.with(tensor))),
                None => shapes.push(format!("{shape:?}")),
            }
        }
        shapes.dedup();
        let (found, shapes) = (format!("{:?}", self.tensor.shape), shapes.join(" or "));
        Err(self.misfit(format!("is {found:.80} where config.json implies {shapes:.200}")))
    }

    /// The type that holds its values, which are scales.
    pub(super) fn scales(&self) -> Scales {
        match self.tensor.dtype {
            Dtype::F16 => Scales::Float(penstock_ops::Dtype::F16),
            Dtype::BF16 => Scales::Float(penstock_ops::Dtype::Bf16),
            Dtype::F8_E4M3 => Scales::E4m3,
            Dtype::F8_E8M0 => Scales::E8m0,
            _ => Scales::Float(penstock_ops::Dtype::F32),
        }
    }

    pub(super) fn read_scales(&self) -> io::Result<Vec<f32>> {
        let scales = self.tensor.read()?.into_f32();
        match scales.iter().find(|scale| !scale.is_finite()) {
            Some(scale) => Err(self.invalid(format_args!("has the scale {scale}"))),
            None => Ok(scales),
        }
    }
}
