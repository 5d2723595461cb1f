//! What `torch.save` writes: a pickle that describes tensors as views of storages, and the storages' bytes.
//!
//! Since torch 1.6 they are the entries of a zip archive. Before, they follow one another, after three small pickles.

use std::collections::{HashMap, HashSet};
use std::io::{self, BufReader, Read, Seek};
use std::ops::Range;

use penstock_protocol::LoadError;
use safetensors::Dtype;
use zip::{CompressionMethod, ZipArchive};

use super::pickle::{Id, Object, Pickle};
use super::weight_file::WeightFile;
use super::{InFile, StoredTensor};

const ZIP: &[u8] = b"PK\x03\x04";
/// The pickle of torch's magic number, after its protocol.
const OLD_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const LONGEST_NAME: usize = 512;
const MOST_TENSORS: usize = 1 << 18;
const MOST_DIMENSIONS: usize = 8;

/// Where each storage's bytes are, by its key.
type Storages = HashMap<String, Range<u64>>;

pub(super) fn is_torch(start: &[u8]) -> bool {
    start.starts_with(ZIP) || start.windows(OLD_MAGIC.len()).any(|bytes| bytes == OLD_MAGIC)
}

pub(super) fn read_header(file: &WeightFile) -> Result<Vec<(String, StoredTensor)>, LoadError> {
    let mut reader = BufReader::new(&*file.file);
    let layout = reader.rewind().and_then(|()| if file.start.starts_with(ZIP) { zipped(reader) } else { old(reader) });
    let (pickle, storages) = layout.map_err(|error| file.damaged("PyTorch", error))?;
    file.reaches(storages.values().map(|bytes| bytes.end).max().unwrap_or(0))?;

    // A trainer may have put the state dict under a key, which then is only one more prefix to its names.
    let (mut tensors, mut dicts, mut seen) = (Vec::new(), vec![(String::new(), pickle.root)], HashSet::new());
    while let Some((prefix, id)) = dicts.pop() {
        let Object::Dict(entries) = &pickle.objects[id] else { continue };
        for &[key, value] in
            entries.as_chunks().0.iter().filter(|[key, _]| prefix.len() + pickle.text(*key).len() < LONGEST_NAME)
        {
            let name = format!("{prefix}{}", pickle.text(key));
            match rebuild_arguments(&pickle, value) {
                _ if tensors.len() + seen.len() > MOST_TENSORS => {
                    return Err(file.damaged("PyTorch", format_args!("it has more than {MOST_TENSORS} entries")));
                }
                Some(arguments) => {
                    let stored = tensor(file, &pickle, &storages, arguments);
                    let stored = stored
                        .ok_or_else(|| file.damaged("PyTorch", format_args!("`{name}` does not fit its storage")))?;
                    tensors.push((name, stored));
                }
                None if seen.insert(value) => dicts.push((name + ".", value)),
                None => {}
            }
        }
    }
    let is_empty_dict = matches!(&pickle.objects[pickle.root], Object::Dict(entries) if entries.is_empty());
    if tensors.is_empty() && !is_empty_dict {
        return Err(LoadError::new(
            format!("{} holds no state dict; a pickled model object would need its code to be run", file.shown),
            "Save the model with `save_pretrained`, or with `torch.save(model.state_dict(), path)`.",
        ));
    }
    Ok(tensors)
}

fn zipped(reader: impl Read + Seek) -> io::Result<(Pickle, Storages)> {
    let mut archive = ZipArchive::new(reader)?;
    let (mut pickle, mut storages) = (None, Storages::new());
    for index in 0..archive.len() {
        let mut entry = archive.by_index_raw(index)?;
        let name = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let Some((_, name)) = name.split_once('/') else { continue };
        if entry.compression() != CompressionMethod::Stored {
            return Err(io::Error::other("it was zipped again with compression, which torch never uses"));
        }
        if name == "data.pkl" {
            pickle = Some(Pickle::read(&mut BufReader::new(entry))?);
        } else if let (Some(key), Some(start)) = (name.strip_prefix("data/"), entry.data_start()) {
            storages.insert(key.to_owned(), start..start.saturating_add(entry.size()));
        } else if name == "byteorder" && io::read_to_string((&mut entry).take(6))? != "little" {
            return Err(io::Error::other("it was saved on a big-endian machine"));
        }
    }
    Ok((pickle.ok_or_else(|| io::Error::other("it has no data.pkl"))?, storages))
}

fn old(mut reader: BufReader<impl Read + Seek>) -> io::Result<(Pickle, Storages)> {
    (0..3).try_for_each(|_| Pickle::read(&mut reader).map(drop))?;
    let (pickle, keys) = (Pickle::read(&mut reader)?, Pickle::read(&mut reader)?);
    let known: HashMap<&str, Storage> =
        (0..pickle.objects.len()).filter_map(|id| Storage::at(&pickle, id)).map(|it| (it.key, it)).collect();
    let (mut storages, mut end) = (Storages::new(), reader.stream_position()?);
    for key in keys.items(keys.root).iter().map(|&key| keys.text(key)) {
        let storage = known.get(key).ok_or_else(|| io::Error::other("it lists a storage that no tensor uses"))?;
        // Each begins with its own count of values.
        let start = end.saturating_add(8);
        end = start.saturating_add(storage.count.saturating_mul(storage.value_bytes()) as u64);
        if storages.insert(key.to_owned(), start..end).is_some() {
            return Err(io::Error::other("it lists a storage twice"));
        }
    }
    Ok((pickle, storages))
}

struct Storage<'a> {
    key: &'a str,
    count: usize,
    dtype: Dtype,
}

impl<'a> Storage<'a> {
    fn at(pickle: &'a Pickle, id: Id) -> Option<Self> {
        let Object::Persistent(reference) = pickle.objects[id] else { return None };
        let &[_, class, key, _, count, ..] = pickle.items(reference) else { return None };
        let class = pickle.global(class).rsplit('.').next()?.trim_end_matches("Storage");
        let dtype = match class {
            "Half" => Dtype::F16,
            "BFloat16" => Dtype::BF16,
            "Float" => Dtype::F32,
            "Double" => Dtype::F64,
            "ComplexFloat" => Dtype::C64,
            "Long" => Dtype::I64,
            "Int" => Dtype::I32,
            "Short" => Dtype::I16,
            "Char" => Dtype::I8,
            "Byte" | "Untyped" => Dtype::U8,
            _ => Dtype::BOOL,
        };
        Some(Self { key: pickle.text(key), count: pickle.size(count)?, dtype })
    }

    fn value_bytes(&self) -> usize {
        self.dtype.bitsize() / 8
    }
}

/// If the object is a tensor, returns the arguments that rebuild it: its storage, offset, shape, strides and more.
fn rebuild_arguments(pickle: &Pickle, mut id: Id) -> Option<&[Id]> {
    // A parameter wraps a tensor once, and a subclass once more.
    for _ in 0..3 {
        let Object::Call { callable, arguments } = pickle.objects[id] else { return None };
        let (function, arguments) = (pickle.global(callable), pickle.items(arguments));
        if function.starts_with("torch._utils._rebuild_tensor") {
            return Some(arguments);
        } else if function == "torch._tensor._rebuild_from_type_v2" {
            return Some(pickle.items(*arguments.get(2)?));
        }
        id = *arguments.first().filter(|_| function.starts_with("torch._utils._rebuild_parameter"))?;
    }
    None
}

fn tensor(file: &WeightFile, pickle: &Pickle, storages: &Storages, arguments: &[Id]) -> Option<StoredTensor> {
    let &[storage, first, shape, strides, ..] = arguments else { return None };
    let sizes = |id: Id| {
        let items = Some(pickle.items(id)).filter(|items| items.len() <= MOST_DIMENSIONS)?;
        items.iter().map(|&item| pickle.size(item)).collect::<Option<Vec<usize>>>()
    };
    let (storage, first, shape, strides) =
        (Storage::at(pickle, storage)?, pickle.size(first)?, sizes(shape)?, sizes(strides)?);
    let bytes = storages.get(storage.key).filter(|_| shape.len() == strides.len())?;
    let room = (bytes.end - bytes.start) as usize / storage.value_bytes();

    let (mut count, mut last, mut in_order) = (1_usize, first, true);
    for (&size, &stride) in shape.iter().zip(&strides).rev() {
        in_order &= size == 1 || stride == count;
        count = count.checked_mul(size)?;
        last = last.checked_add(size.saturating_sub(1).checked_mul(stride)?)?;
    }
    if first > room || count > 0 && last >= room {
        return None;
    }
    if count > room {
        return Some(StoredTensor::unreadable(shape, "a view that repeats its values"));
    }
    // The newer types have an untyped storage, and are named after the backward hooks.
    let dtype = match arguments.get(6).map(|&id| pickle.global(id)).filter(|_| storage.dtype == Dtype::U8) {
        Some("torch.float8_e4m3fn") => Dtype::F8_E4M3,
        Some("torch.float8_e5m2") => Dtype::F8_E5M2,
        Some("torch.float8_e8m0fnu") => Dtype::F8_E8M0,
        _ => storage.dtype,
    };
    let offset = bytes.start + (first * storage.value_bytes()) as u64;
    let strides = (!in_order && count > 0).then_some(strides);
    Some(InFile { shape, dtype, file: file.file.clone(), offset, strides }.into())
}
