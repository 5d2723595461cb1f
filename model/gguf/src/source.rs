//! Reads a header's numbers and strings in order, and checks each length before anything is allocated for it.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;
use std::sync::Arc;

use penstock_files::dangling_link;
use penstock_protocol::LoadError;

pub(crate) const COPY_AGAIN: &str = "Copy or download the file again.";

/// The largest vocabularies take about 16 MiB, and a few files also embed their `tokenizer.json`.
const LARGEST_HEADER: u64 = 128 << 20;

pub(crate) struct Source {
    pub(crate) shown: String,
    pub(crate) size: u64,
    pub(crate) position: u64,
    /// The furthest that the file has had to reach.
    pub(crate) needed: u64,
    /// What is being read, for errors.
    pub(crate) place: String,
    reader: BufReader<Arc<File>>,
}

impl Source {
    pub(crate) fn open(path: &Path) -> Result<Self, LoadError> {
        let shown = path.display().to_string();
        let opened = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
        let (size, file) = opened.map_err(|error| dangling_link(path).unwrap_or_else(|| unreadable(&shown, error)))?;
        let reader = BufReader::with_capacity(1 << 16, Arc::new(file));
        Ok(Self { shown, size, position: 0, needed: 0, place: "the header".into(), reader })
    }

    pub(crate) fn file(&self) -> &Arc<File> {
        self.reader.get_ref()
    }

    pub(crate) fn damaged(&self, why: impl Display) -> LoadError {
        LoadError::new(format!("{} is a damaged GGUF file: {} {why}", self.shown, self.place), COPY_AGAIN)
    }

    /// Refuses a file that ends before `end`.
    pub(crate) fn reaches(&mut self, end: u64) -> Result<(), LoadError> {
        self.needed = self.needed.max(end);
        if end <= self.size {
            return Ok(());
        }
        let Self { shown, size, place, .. } = self;
        let cause = format!("{shown} is cut short: it has {size} bytes, and needs at least {end} for {place}");
        Err(LoadError::new(cause, COPY_AGAIN))
    }

    pub(crate) fn fill(&mut self, bytes: &mut [u8]) -> Result<(), LoadError> {
        self.position += bytes.len() as u64;
        self.reaches(self.position)?;
        self.reader.read_exact(bytes).map_err(|error| unreadable(&self.shown, error))
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N], LoadError> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    pub(crate) fn u32(&mut self) -> Result<u32, LoadError> {
        self.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64, LoadError> {
        self.array().map(u64::from_le_bytes)
    }

    /// A count of `items`, of which there may be `most`, and which each take at least `bytes` further on.
    pub(crate) fn count(&mut self, items: &str, bytes: u64, most: u64) -> Result<usize, LoadError> {
        let count = self.u64()?;
        if count > most {
            return Err(self.damaged(format_args!("claims {count} {items}, and the limit is {most}")));
        }
        let end = self.position.saturating_add(count.saturating_mul(bytes));
        if end > LARGEST_HEADER {
            let limit = LARGEST_HEADER >> 20;
            return Err(self.damaged(format_args!("claims {count} {items}, and a header may take {limit} MiB")));
        }
        self.reaches(end).map(|()| count as usize)
    }

    /// The length of a string.
    pub(crate) fn length(&mut self) -> Result<usize, LoadError> {
        self.count("bytes of text", 1, u64::MAX)
    }

    pub(crate) fn bytes(&mut self, len: usize) -> Result<Vec<u8>, LoadError> {
        let mut bytes = vec![0; len];
        self.fill(&mut bytes).map(|()| bytes)
    }

    /// The name of a key or a tensor.
    pub(crate) fn name(&mut self) -> Result<String, LoadError> {
        let len = self.count("bytes for its name", 1, u16::MAX.into())?;
        let name = String::from_utf8(self.bytes(len)?).ok();
        let name = name.filter(|name| !name.is_empty() && !name.contains(char::is_control));
        name.ok_or_else(|| self.damaged("has a name that is empty or not text"))
    }
}

fn unreadable(shown: &str, error: std::io::Error) -> LoadError {
    LoadError::new(format!("cannot read {shown}: {error}"), "Check that it is a file that this user may read.")
}
