//! The output: rows that are only ever appended, to a stream, or to a file that a later run can resume.

mod destination;
mod journal;
mod resume;
mod shape;
mod witness;

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::path::Path;

use penstock_protocol::LoadError;

pub use self::destination::Destination;
use self::journal::Journal;
use self::shape::Kind;
pub use self::shape::{Row, Shape};
use self::witness::Witness;

pub struct Output {
    name: String,
    file: File,
    /// A stream has none.
    journal: Option<Journal>,
    witness: Witness,
    pub tally: Tally,
}

/// What an output holds, from this run and earlier ones.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub records: u64,
    pub failed: u64,
    /// From 1.
    pub first_failed: Option<u64>,
}

impl Tally {
    fn add(&mut self, kind: Kind) {
        self.records += u64::from(kind != Kind::Header);
        if kind == Kind::Error {
            self.failed += 1;
            self.first_failed.get_or_insert(self.records);
        }
    }
}

impl Output {
    pub fn append(&mut self, rows: &[Row]) -> Result<(), LoadError> {
        if rows.is_empty() {
            return Ok(());
        }
        self.require_unchanged(self.witness.change(&self.file))?;
        let noted = self.journal.as_mut().map_or(Ok(()), |journal| journal.note(rows));
        let bytes = rows.iter().map(|row| &*row.bytes).collect::<Vec<_>>().concat();
        noted.and_then(|()| self.file.write_all(&bytes)).map_err(|error| unwritable(&self.name, &error))?;
        self.witness.add(&bytes);
        rows.iter().for_each(|row| self.tally.add(row.kind));
        Ok(())
    }

    /// Succeeds only if the output is on the disk as it was written. A network's file system may tell only now that it
    /// is full.
    pub fn finish(&self) -> Result<(), LoadError> {
        sync(&self.file).map_err(|error| unwritable(&self.name, &error))?;
        self.require_unchanged(self.witness.any_change(&self.file))
    }

    fn require_unchanged(&self, change: io::Result<Option<&str>>) -> Result<(), LoadError> {
        let Some(change) = change.map_err(|error| unwritable(&self.name, &error))? else { return Ok(()) };
        Err(LoadError::new(
            format!("{} was {change} while the run wrote it, so it is not whole", self.name),
            "Keep other programs from changing it, such as a cleaner or a log rotation, and run the command again.",
        ))
    }

    pub fn is_terminal(&self) -> bool {
        self.file.is_terminal()
    }
}

/// Whether `path` is or will be a file, and not standard output, a pipe or a device.
pub fn is_file(path: &Path) -> bool {
    let is_descriptor = ["-", "/dev/stdout", "/dev/stderr"].iter().any(|it| path == Path::new(it));
    !is_descriptor && !path.starts_with("/dev/fd") && path.metadata().ok().is_none_or(|it| it.is_file())
}

pub fn name(path: &Path) -> String {
    if path == Path::new("-") { "standard output".into() } else { path.display().to_string() }
}

/// Waits for the disk, if there is one.
fn sync(file: &File) -> io::Result<()> {
    match file.sync_data() {
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        result => result,
    }
}

fn unwritable(name: &str, error: &io::Error) -> LoadError {
    let remedy = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            "Make room. The same command then resumes a file."
        }
        ErrorKind::BrokenPipe => "Its reader has ended. Give --output a file to keep all the records.",
        _ => "Give --output a file in a folder that can be written to.",
    };
    LoadError::new(format!("cannot write {name}: {error}"), remedy)
}
