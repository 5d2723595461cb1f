//! Notices when another program removes or changes the output while a run writes it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

pub enum TamperCheck {
    /// A file that the run has opened by its path.
    Named { path: PathBuf, contents: Box<blake3::Hasher> },
    /// A file that is standard output. The log may be going there too, so it may be longer than its rows.
    Redirected { is_linked: bool, min_bytes: u64 },
    /// A pipe or a device, whose writes fail by themselves if nothing reads them.
    Stream,
}

impl TamperCheck {
    pub fn of_file(path: PathBuf) -> io::Result<Self> {
        let mut contents = Box::new(blake3::Hasher::new());
        contents.update_reader(File::open(&path)?)?;
        Ok(Self::Named { path, contents })
    }

    pub fn of_stream(stream: &File) -> io::Result<Self> {
        let found = stream.metadata()?;
        Ok(if found.is_file() { Self::Redirected { is_linked: found.nlink() > 0, min_bytes: 0 } } else { Self::Stream })
    }

    pub fn add(&mut self, bytes: &[u8]) {
        match self {
            Self::Named { contents, .. } => _ = contents.update(bytes),
            Self::Redirected { min_bytes, .. } => *min_bytes += bytes.len() as u64,
            Self::Stream => {}
        }
    }

    /// What has happened to the run's `file`, as far as that shows without reading it.
    pub fn change(&self, file: &File) -> io::Result<Option<&'static str>> {
        let own = file.metadata()?;
        Ok(match self {
            Self::Named { path, contents } => match path.metadata() {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                    Some("removed or moved")
                }
                Err(error) => return Err(error),
                Ok(found) if (found.dev(), found.ino()) != (own.dev(), own.ino()) => Some("replaced"),
                Ok(_) if own.len() < contents.count() => Some("cut short"),
                Ok(_) => (own.len() > contents.count()).then_some("added to"),
            },
            Self::Redirected { is_linked: true, .. } if own.nlink() == 0 => Some("removed or replaced"),
            Self::Redirected { min_bytes, .. } => (own.len() < *min_bytes).then_some("cut short"),
            Self::Stream => None,
        })
    }

    /// As [`TamperCheck::change`], but it reads a named file back.
    pub fn any_change(&self, file: &File) -> io::Result<Option<&'static str>> {
        match (self.change(file)?, self) {
            (None, Self::Named { path, contents }) => {
                let found = blake3::Hasher::new().update_reader(File::open(path)?)?.finalize();
                Ok((found != contents.finalize()).then_some("edited"))
            }
            (change, _) => Ok(change),
        }
    }
}
