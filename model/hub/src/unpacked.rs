//! An archive's files while they are needed. A process that is killed would leave them behind, so they are removed once
//! they are loaded, and unpacked again for a restart.

use std::fs::Metadata;
use std::path::{Path, PathBuf};

use penstock_protocol::{Folders, LoadError};
use tempfile::TempDir;

use crate::{archive, disk};

/// Dropping it removes the files.
pub struct Unpacked {
    folder: TempDir,
    pub archive: Archive,
}

/// An archive, and where it was first unpacked to.
#[derive(Clone)]
pub struct Archive {
    pub path: PathBuf,
    /// The archive's metadata from before it was first read.
    pub metadata: Option<Metadata>,
    largest: u64,
    first_folder: PathBuf,
}

impl Unpacked {
    pub(crate) fn new(path: &Path, largest: u64) -> Result<Self, LoadError> {
        let (folder, metadata) = (disk::scratch()?, path.metadata().ok());
        archive::unpack(path, folder.path(), largest)?;
        Ok(Self {
            archive: Archive { path: path.into(), metadata, largest, first_folder: folder.path().into() },
            folder,
        })
    }

    pub(crate) fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Points those of `folders` that were in the archive's first folder to this one.
    pub fn redirect(&self, Folders { config, weights, gguf, mmproj, adapter, .. }: &mut Folders) {
        for folder in [config, weights].into_iter().chain(gguf).chain(mmproj).chain(adapter) {
            if let Ok(within) = folder.strip_prefix(&self.archive.first_folder) {
                *folder = self.path().join(within);
            }
        }
    }
}

impl Archive {
    /// It blocks while it unpacks.
    pub fn unpack_again(&self) -> Result<Unpacked, LoadError> {
        Ok(Unpacked { archive: self.clone(), ..Unpacked::new(&self.path, self.largest)? })
    }

    pub fn held(&self, folder: &Path) -> bool {
        folder.starts_with(&self.first_folder)
    }
}
