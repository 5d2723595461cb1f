//! Appends rows to an open output, and counts them.

use std::fs::File;
use std::io::{self, Write};

use penstock_protocol::LoadError;

use super::file::{sync, unwritable};
use super::journal::Journal;
use super::rows::{Kind, Row};
use super::tamper::TamperCheck;

pub struct Output {
    pub name: String,
    pub file: File,
    /// A stream has no journal, since it cannot be resumed.
    pub(super) journal: Option<Journal>,
    pub(super) tamper_check: TamperCheck,
    pub counts: Counts,
}

/// What an output holds, from this run and earlier ones.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub records: u64,
    pub failed: u64,
    /// The number of the first failed record, counted from 1.
    pub first_failed: Option<u64>,
}

impl Counts {
    pub(super) fn add(&mut self, kind: Kind) {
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
        self.require_unchanged(self.tamper_check.change(&self.file))?;
        let noted = self.journal.as_mut().map_or(Ok(()), |journal| journal.note(rows));
        let bytes = rows.iter().map(|row| &*row.bytes).collect::<Vec<_>>().concat();
        noted.and_then(|()| self.file.write_all(&bytes)).map_err(|error| unwritable(&self.name, &error))?;
        self.tamper_check.add(&bytes);
        rows.iter().for_each(|row| self.counts.add(row.kind));
        Ok(())
    }

    /// Succeeds only if the output is on the disk as it was written. A network file system may report a full
    /// disk only at this point.
    pub fn finish(&self) -> Result<(), LoadError> {
        sync(&self.file).map_err(|error| unwritable(&self.name, &error))?;
        self.require_unchanged(self.tamper_check.any_change(&self.file))
    }

    fn require_unchanged(&self, change: io::Result<Option<&str>>) -> Result<(), LoadError> {
        let Some(change) = change.map_err(|error| unwritable(&self.name, &error))? else { return Ok(()) };
        Err(LoadError::new(
            format!("{} was {change} while the run wrote it, so it is not whole", self.name),
            "Keep other programs from changing it, such as a cleaner or a log rotation, and run the command again.",
        ))
    }
}
