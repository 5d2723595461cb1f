//! Tensors on the wire, as JSON or as bytes after it.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::error::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "UPPERCASE")]
pub(super) enum Datatype {
    Bool,
    Uint8,
    Uint16,
    Uint32,
    Uint64,
    Int8,
    Int16,
    Int32,
    Int64,
    Fp16,
    Fp32,
    Fp64,
    Bytes,
}

#[derive(Deserialize, ToSchema)]
pub(super) struct InputTensor {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    pub(super) datatype: Datatype,
    /// With `binary_data_size`, its data is that many of the bytes after the JSON.
    parameters: Option<Map<String, Value>>,
    /// The elements in row-major order, flat or nested.
    data: Option<Value>,
}

pub(super) struct Input {
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    /// There are as many elements as the shape says.
    pub(super) values: Vec<Value>,
}

pub(super) struct Output {
    pub(super) name: &'static str,
    pub(super) shape: Vec<usize>,
    pub(super) data: Data,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[schema(as = TensorData)]
pub(super) enum Data {
    Texts(Vec<String>),
    Floats(Vec<f32>),
    Counts(Vec<u32>),
}

impl std::fmt::Display for Datatype {
    fn fmt(&self, to: &mut std::fmt::Formatter) -> std::fmt::Result {
        to.write_str(&format!("{self:?}").to_uppercase())
    }
}

/// Refuses the parameters of a tensor that would put its data elsewhere, or make other data of it.
pub(super) fn check_parameters(name: &str, parameters: Option<&Map<String, Value>>) -> Result<(), Error> {
    let is_on = |(key, value): &(&String, &Value)| {
        key.starts_with("shared_memory_") || *key == "classification" && **value != 0
    };
    let refusal =
        |(key, _)| Err(Error::invalid(name, format!("has `{key:.40}`, which is not supported; leave it out")));
    parameters.into_iter().flatten().find(is_on).map_or(Ok(()), refusal)
}

impl InputTensor {
    /// Takes its bytes, if it has any, from the start of `binary`. It may have `most` elements.
    pub(super) fn read(self, binary: &mut &[u8], most: usize) -> Result<Input, Error> {
        let Self { name, shape, datatype, parameters, data } = self;
        check_parameters(&name, parameters.as_ref())?;
        let invalid = |reason: String| Error::invalid(&name, reason);
        let count = shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size)).filter(|&it| it <= most);
        let count = count.ok_or_else(|| invalid(format!("must have at most {most} elements (--max-list-length)")))?;
        let mut values = Vec::new();
        match (data, parameters.as_ref().and_then(|it| it.get("binary_data_size")).and_then(Value::as_u64)) {
            (Some(data), None) => flatten(data, &mut values),
            (None, Some(size)) => {
                let left = binary.len();
                let Some(mut own) = usize::try_from(size).ok().and_then(|size| binary.split_off(..size)) else {
                    let reason =
                        format!("has a `binary_data_size` of {size}, and only {left} bytes are left after the JSON");
                    return Err(invalid(reason));
                };
                while !own.is_empty() && values.len() <= count {
                    values.push(datatype.take(&mut own).map_err(|fault| invalid(format!("has {fault}")))?);
                }
            }
            _ => return Err(invalid("must have either `data` or `parameters.binary_data_size`".into())),
        }
        if values.len() != count {
            let given = if values.len() > count { "more".into() } else { values.len().to_string() };
            return Err(invalid(format!("must have {count} elements for its shape {shape:?}. Given: {given}")));
        }
        if !values.iter().all(|value| datatype.admits(value)) {
            return Err(invalid(format!("has data that is not {datatype}")));
        }
        Ok(Input { name, shape, values })
    }
}

fn flatten(data: Value, values: &mut Vec<Value>) {
    match data {
        Value::Array(items) => items.into_iter().for_each(|item| flatten(item, values)),
        value => values.push(value),
    }
}

impl Datatype {
    fn admits(self, value: &Value) -> bool {
        match self {
            Self::Bool => value.is_boolean(),
            Self::Bytes => value.is_string(),
            Self::Fp16 | Self::Fp32 | Self::Fp64 => value.is_number(),
            _ => value.is_i64() || value.is_u64(),
        }
    }

    /// The first element of `bytes`.
    fn take(self, bytes: &mut &[u8]) -> Result<Value, &'static str> {
        const CUT: &str = "an element that is cut short";
        fn next<const N: usize>(bytes: &mut &[u8]) -> Result<[u8; N], &'static str> {
            bytes.split_off(..N).and_then(|first| first.try_into().ok()).ok_or(CUT)
        }
        Ok(match self {
            Self::Bool => (next(bytes)? != [0]).into(),
            Self::Uint8 => u8::from_le_bytes(next(bytes)?).into(),
            Self::Uint16 => u16::from_le_bytes(next(bytes)?).into(),
            Self::Uint32 => u32::from_le_bytes(next(bytes)?).into(),
            Self::Uint64 => u64::from_le_bytes(next(bytes)?).into(),
            Self::Int8 => i8::from_le_bytes(next(bytes)?).into(),
            Self::Int16 => i16::from_le_bytes(next(bytes)?).into(),
            Self::Int32 => i32::from_le_bytes(next(bytes)?).into(),
            Self::Int64 => i64::from_le_bytes(next(bytes)?).into(),
            Self::Fp16 => half::f16::from_le_bytes(next(bytes)?).to_f32().into(),
            Self::Fp32 => f32::from_le_bytes(next(bytes)?).into(),
            Self::Fp64 => f64::from_le_bytes(next(bytes)?).into(),
            Self::Bytes => {
                let length = u32::from_le_bytes(next(bytes)?) as usize;
                str::from_utf8(bytes.split_off(..length).ok_or(CUT)?).or(Err("a text that is not UTF-8"))?.into()
            }
        })
    }
}

impl Data {
    pub(super) fn datatype(&self) -> Datatype {
        match self {
            Self::Texts(_) => Datatype::Bytes,
            Self::Floats(_) => Datatype::Fp32,
            Self::Counts(_) => Datatype::Uint32,
        }
    }

    pub(super) fn write(&self, to: &mut Vec<u8>) {
        match self {
            Self::Texts(texts) => {
                to.extend(texts.iter().flat_map(|it| (it.len() as u32).to_le_bytes().into_iter().chain(it.bytes())));
            }
            Self::Floats(values) => to.extend(values.iter().flat_map(|value| value.to_le_bytes())),
            Self::Counts(counts) => to.extend(counts.iter().flat_map(|count| count.to_le_bytes())),
        }
    }
}
