//! One file's header: the version, the metadata and the tensor table.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use penstock_files::lfs_pointer;
use penstock_protocol::LoadError;

use crate::metadata::Metadata;
use crate::source::{COPY_AGAIN, Source};
use crate::tensor::{TensorInfo, TensorType};
use crate::value::{Strings, Value};

pub(crate) const MAGIC: [u8; 4] = *b"GGUF";
pub(crate) const ALIGNMENT: &str = "general.alignment";
pub(crate) const DEFAULT_ALIGNMENT: usize = 32;

const MOST_KEYS: u64 = 1 << 16;
const MOST_TENSORS: u64 = 1 << 18;
const MOST_ITEMS: u64 = 1 << 23;
const MOST_DIMENSIONS: u32 = 4;
/// In values, or in bytes for an offset. It is far more than any file holds, and sums of such sizes cannot overflow.
const LARGEST_TENSOR: u64 = 1 << 44;

/// The numbers of the types of values.
pub(crate) mod tag {
    pub const U8: u32 = 0;
    pub const I8: u32 = 1;
    pub const U16: u32 = 2;
    pub const I16: u32 = 3;
    pub const U32: u32 = 4;
    pub const I32: u32 = 5;
    pub const F32: u32 = 6;
    pub const BOOL: u32 = 7;
    pub const STRING: u32 = 8;
    pub const ARRAY: u32 = 9;
    pub const U64: u32 = 10;
    pub const I64: u32 = 11;
    pub const F64: u32 = 12;
}

/// Whether the file starts as a GGUF file does, whatever its name.
pub fn is_gguf(path: &Path) -> bool {
    let mut start = [0; 4];
    path.is_file() && File::open(path).is_ok_and(|file| file.read_exact_at(&mut start, 0).is_ok()) && start == MAGIC
}

/// How many bytes at the start of a file it takes to read its header, or to find it wrong. A download that has fetched
/// fewer than that has not got the whole header, whether its file ends there or goes on in zeros.
pub fn header_bytes(path: &Path) -> Result<u64, LoadError> {
    let mut source = Source::open(path)?;
    _ = read_metadata(&mut source, path).and_then(|(_, tensor_count)| read_table(&mut source, tensor_count));
    Ok(source.needed)
}

impl Metadata {
    /// Reads no further than the metadata, so the rest of the file need not be there.
    pub fn read(path: &Path) -> Result<Self, LoadError> {
        Ok(Header::read(path)?.metadata)
    }
}

/// A file that has been read up to its tensor table.
pub(crate) struct Header {
    pub(crate) metadata: Metadata,
    source: Source,
    tensor_count: usize,
}

impl Header {
    pub(crate) fn read(path: &Path) -> Result<Self, LoadError> {
        let mut source = Source::open(path)?;
        let (metadata, tensor_count) = read_metadata(&mut source, path)?;
        Ok(Self { metadata, source, tensor_count })
    }

    /// Adds the file's tensors to those of the files before it.
    pub(crate) fn read_tensors(self, tensors: &mut BTreeMap<String, TensorInfo>) -> Result<Metadata, LoadError> {
        let Self { metadata, mut source, tensor_count } = self;
        let alignment = metadata.get::<u32>(ALIGNMENT)?.map_or(DEFAULT_ALIGNMENT as u64, u64::from);
        if !alignment.is_power_of_two() {
            return Err(metadata.invalid(ALIGNMENT, "it must be a power of 2"));
        }
        let mut table = read_table(&mut source, tensor_count)?;
        table.sort_by_key(|(_, tensor, _)| tensor.offset);
        let data_start = source.position.next_multiple_of(alignment);
        let mut end = 0;
        for (name, tensor, bytes) in table {
            source.place = format!("the tensor `{name:.200}`");
            if tensor.offset < end || tensor.offset % alignment != 0 || tensor.offset > LARGEST_TENSOR {
                let offset = tensor.offset;
                return Err(source.damaged(format_args!("claims the offset {offset}, where no tensor can start")));
            }
            end = tensor.offset + bytes;
            if tensors.insert(name, TensorInfo { offset: data_start + tensor.offset, ..tensor }).is_some() {
                return Err(source.damaged("is there twice"));
            }
        }
        source.place = "its tensors".into();
        source.reaches(if tensor_count == 0 { 0 } else { data_start + end }).map(|()| metadata)
    }
}

/// The metadata, and how many tensors the table after it has.
fn read_metadata(source: &mut Source, path: &Path) -> Result<(Metadata, usize), LoadError> {
    check_magic(source, path)?;
    check_version(source)?;
    let tensor_count = source.count("tensors", 0, MOST_TENSORS)?;
    let mut values = BTreeMap::new();
    for index in 0..source.count("keys", 0, MOST_KEYS)? {
        source.place = format!("key {index} of the metadata");
        let key = source.name()?;
        source.place = format!("the key `{key:.200}`");
        let tag = source.u32()?;
        if values.insert(key, read_value(source, tag)?).is_some() {
            return Err(source.damaged("is there twice"));
        }
    }
    Ok((Metadata { file: source.shown.clone(), values }, tensor_count))
}

fn check_magic(source: &mut Source, path: &Path) -> Result<(), LoadError> {
    let magic = source.array()?;
    if magic == MAGIC {
        return Ok(());
    }
    let shown = source.shown.clone();
    if [b"lmgg", b"fmgg", b"tjgg"].contains(&&magic) {
        let cause = format!("{shown} is in the GGML format, which came before GGUF");
        return Err(LoadError::new(cause, "Download the model as GGUF, or convert the original again."));
    }
    let start = [&magic[..], &source.bytes(source.size.min(32) as usize - magic.len())?].concat();
    Err(lfs_pointer(path, &start).unwrap_or_else(|| {
        LoadError::new(format!("{shown} is not a GGUF file: it starts with \"{}\"", start.escape_ascii()), COPY_AGAIN)
    }))
}

fn check_version(source: &mut Source) -> Result<(), LoadError> {
    let (what, remedy) = match source.u32()? {
        2 | 3 => return Ok(()),
        swapped if (1..=3).contains(&swapped.swap_bytes()) => {
            ("is big-endian".into(), "Use a little-endian file. llama.cpp's gguf_convert_endian.py makes one.")
        }
        other => (
            format!("is of GGUF version {other}, and Penstock reads versions 2 and 3"),
            "Download another file of the model, or convert the original again.",
        ),
    };
    Err(LoadError::new(format!("{} {what}", source.shown), remedy))
}

fn read_value(source: &mut Source, tag: u32) -> Result<Value, LoadError> {
    Ok(match tag {
        tag::F32 => Value::of_f32(f32::from_le_bytes(source.array()?)),
        tag::F64 => Value::Float(f64::from_le_bytes(source.array()?)),
        tag::BOOL => Value::Bool(source.array()? != [0]),
        tag::STRING => Value::String(source.length().and_then(|len| source.bytes(len))?),
        tag::ARRAY => source.u32().and_then(|tag| read_array(source, tag))?,
        _ => Value::Integer(integer(tag, &number_bytes(source, tag).and_then(|len| source.bytes(len))?)),
    })
}

fn read_array(source: &mut Source, tag: u32) -> Result<Value, LoadError> {
    if tag == tag::STRING {
        let mut strings = Strings::default();
        for _ in 0..source.count("strings", 8, MOST_ITEMS)? {
            let len = source.length()?;
            source.fill(strings.push_zeros(len))?;
        }
        return Ok(Value::Strings(strings));
    }
    let width = number_bytes(source, tag)?;
    let count = source.count("items", width as u64, MOST_ITEMS)?;
    let bytes = source.bytes(count * width)?;
    Ok(match tag {
        tag::U8 | tag::I8 => Value::Bytes(bytes),
        tag::BOOL => Value::Bools(bytes.iter().map(|&byte| byte != 0).collect()),
        tag::F32 => Value::Floats(bytes.as_chunks().0.iter().map(|it| f32::from_le_bytes(*it)).collect()),
        tag::F64 => Value::Floats(bytes.as_chunks().0.iter().map(|it| f64::from_le_bytes(*it) as f32).collect()),
        _ => Value::Integers(bytes.chunks(width).map(|bytes| integer(tag, bytes)).collect()),
    })
}

fn number_bytes(source: &Source, tag: u32) -> Result<usize, LoadError> {
    match tag {
        tag::U8 | tag::I8 | tag::BOOL => Ok(1),
        tag::U16 | tag::I16 => Ok(2),
        tag::U32 | tag::I32 | tag::F32 => Ok(4),
        tag::U64 | tag::I64 | tag::F64 => Ok(8),
        tag::ARRAY => Err(source.damaged("is an array of arrays, which llama.cpp does not read either")),
        _ => Err(source.damaged(format_args!("has a value of the unknown type {tag}"))),
    }
}

/// A uint64 keeps its bits, so one from 2^63 up reads as negative.
fn integer(tag: u32, bytes: &[u8]) -> i64 {
    let is_negative = [tag::I8, tag::I16, tag::I32].contains(&tag) && bytes.last().is_some_and(|&top| top >= 0x80);
    let mut wide = [if is_negative { 0xff } else { 0 }; 8];
    wide[..bytes.len()].copy_from_slice(bytes);
    i64::from_le_bytes(wide)
}

/// A tensor's name, the tensor with its offset from the start of the data, and its size in bytes.
type Entry = (String, TensorInfo, u64);

fn read_table(source: &mut Source, count: usize) -> Result<Vec<Entry>, LoadError> {
    (0..count).map(|index| read_entry(source, index)).collect()
}

fn read_entry(source: &mut Source, index: usize) -> Result<Entry, LoadError> {
    source.place = format!("tensor {index} of the table");
    let name = source.name()?;
    source.place = format!("the tensor `{name:.200}`");
    let dimensions = source.u32()?;
    if dimensions > MOST_DIMENSIONS {
        return Err(source.damaged(format_args!("claims {dimensions} dimensions, and the limit is {MOST_DIMENSIONS}")));
    }
    let mut shape = (0..dimensions).map(|_| source.u64().map(|it| it as usize)).collect::<Result<Vec<_>, _>>()?;
    shape.reverse();
    if shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size.max(1))) as u64 > LARGEST_TENSOR {
        return Err(source.damaged(format_args!("claims the shape {shape:?}, which no file can hold")));
    }
    let id = source.u32()?;
    let kind = TensorType::from_id(id).ok_or_else(|| {
        let kind = TensorType::retired(id).map_or(format!("unknown type {id}"), |it| format!("retired type {it}"));
        let remedy = "Use a file of another type, such as Q8_0, Q4_0 or Q4_K_M.";
        LoadError::new(format!("in {}, {} has the {kind}", source.shown, source.place), remedy)
    })?;
    let (row, block) = (shape.last().copied().unwrap_or(1), kind.block_values());
    if row % block != 0 {
        return Err(source.damaged(format_args!("has rows of {row} values, and a block of {kind} holds {block}")));
    }
    let bytes = kind.bytes_of(shape.iter().product()) as u64;
    Ok((name, TensorInfo { shape, kind, offset: source.u64()?, file: source.file().clone() }, bytes))
}
