//! A whole model, which `llama-gguf-split` may have spread over several files.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use penstock_protocol::LoadError;

use crate::header::Header;
use crate::metadata::Metadata;
use crate::tensor::TensorInfo;

const COUNT: &str = "split.count";
const NUMBER: &str = "split.no";
const TENSORS: &str = "split.tensors.count";
const SAME_SAVE: &str = "Put all the files of one split model in one folder, under the names that they came with.";

#[derive(Debug)]
pub struct Gguf {
    /// That of the first file. The others only say which they are.
    pub metadata: Metadata,
    pub tensors: BTreeMap<String, TensorInfo>,
}

/// All the files of the model that `path` is one of, in order, going by its name: `NAME-00002-of-00003.gguf` is one of
/// three, and any other name stands alone.
pub fn split_files(path: &Path) -> Vec<PathBuf> {
    let parts = || {
        let (rest, count) = path.file_name()?.to_str()?.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, own) = rest.rsplit_once('-')?;
        let number = |digits: &str| digits.parse::<u16>().ok().filter(|it| format!("{it:05}") == digits);
        let numbers = 1..=number(count)?;
        let file = |number| path.with_file_name(format!("{stem}-{number:05}-of-{count}.gguf"));
        numbers.contains(&number(own)?).then(|| numbers.map(file).collect())
    };
    parts().unwrap_or_else(|| vec![path.to_owned()])
}

impl Gguf {
    /// Reads the headers of `path`, and of the other files if it is one of a split model's.
    pub fn open(path: &Path) -> Result<Self, LoadError> {
        let mut tensors = BTreeMap::new();
        let given = Header::read(path)?;
        let count = given.metadata.get::<usize>(COUNT)?.unwrap_or(0);
        // A merged file keeps the key, with a count of 0.
        if count <= 1 {
            return Ok(Self { metadata: given.read_tensors(&mut tensors)?, tensors });
        }
        let files = split_files(path);
        if files.len() != count {
            let name = format!("NAME-00001-of-{count:05}.gguf");
            let cause = format!("{} is one of {count} files, but is not named like {name}", path.display());
            return Err(LoadError::new(cause, SAME_SAVE));
        }
        let missing = |file: &PathBuf| format!("{} is missing: the model is split into {count} files", file.display());
        let absent = files.iter().filter(|file| file.symlink_metadata().is_err());
        LoadError::all(absent.map(|file| LoadError::new(missing(file), SAME_SAVE)))?;

        let mut given = Some(given);
        let mut read = |index: usize| {
            let header = given.take_if(|_| files[index] == path).map_or_else(|| Header::read(&files[index]), Ok)?;
            for (key, expected) in [(NUMBER, index), (COUNT, count)] {
                if header.metadata.get(key)? != Some(expected) {
                    let cause = format!("{}, and by its name that is {expected}", header.metadata.quote(key));
                    return Err(LoadError::new(cause, SAME_SAVE));
                }
            }
            header.read_tensors(&mut tensors)
        };
        let metadata = read(0)?;
        (1..count).try_for_each(|index| read(index).map(drop))?;
        if metadata.get::<usize>(TENSORS)?.is_some_and(|declared| declared != tensors.len()) {
            let cause = format!("{}, but its {count} files hold {}", metadata.quote(TENSORS), tensors.len());
            return Err(LoadError::new(cause, SAME_SAVE));
        }
        Ok(Self { metadata, tensors })
    }
}
