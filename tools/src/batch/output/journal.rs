//! `OUTPUT.resume`, the write-ahead journal of an output: a line with the run's fingerprint, then a line for each row.
//!
//! A row is noted here before it is written. So after any kill, the output is a beginning of the rows that are noted.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::rows::{Kind, Row};
use crate::batch::fingerprint::{Fingerprint, VERSION};

const BEGINNING: &[u8] = br#"{"penstock_batch":"#;
const KINDS: [(Kind, &str); 3] = [(Kind::Header, "header"), (Kind::Answer, "ok"), (Kind::Error, "error")];

pub enum Found {
    Nothing,
    Foreign,
    Damaged,
    OtherVersion(u64),
    Run(Fingerprint, Entries),
}

pub struct Entries {
    lines: BufReader<File>,
    /// Where the last one that was read ends.
    pub end: u64,
}

pub struct Entry {
    pub kind: Kind,
    pub length: u64,
    hash: String,
}

pub struct Journal(File);

pub fn path_for(output: &Path) -> PathBuf {
    let mut path = output.as_os_str().to_owned();
    path.push(".resume");
    path.into()
}

pub fn read(path: &Path) -> io::Result<Found> {
    let mut lines = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Found::Nothing),
        file => BufReader::new(file?),
    };
    // A kill may have cut it anywhere.
    if !lines.fill_buf()?.iter().zip(BEGINNING).all(|(found, ours)| found == ours) {
        return Ok(Found::Foreign);
    }
    let mut head = Vec::new();
    let end = lines.read_until(b'\n', &mut head)? as u64;
    let head: Value = serde_json::from_slice(&head).unwrap_or_default();
    Ok(match head["penstock_batch"].as_u64() {
        Some(1..=VERSION) => serde_json::from_value(head)
            .map_or(Found::Damaged, |fingerprint| Found::Run(fingerprint, Entries { lines, end })),
        Some(found) => Found::OtherVersion(found),
        None => Found::Damaged,
    })
}

impl Entries {
    /// The entries end at the first torn line.
    pub fn next(&mut self) -> io::Result<Option<Entry>> {
        let mut line = Vec::new();
        self.end += self.lines.by_ref().take(64).read_until(b'\n', &mut line)? as u64;
        let entry = || {
            let mut words = str::from_utf8(&line).ok()?.strip_suffix('\n')?.split(' ');
            let (kind, length, hash) = (words.next()?, words.next()?.parse().ok()?, words.next()?.into());
            Some(Entry { kind: KINDS.iter().find(|(_, name)| *name == kind)?.0, length, hash })
        };
        Ok(entry())
    }
}

impl Entry {
    pub fn is_of(&self, bytes: &[u8]) -> bool {
        hash(bytes) == self.hash
    }
}

impl Journal {
    pub fn create(path: &Path, fingerprint: &Fingerprint) -> io::Result<Self> {
        let mut file = File::create(path)?;
        file.write_all((serde_json::to_string(fingerprint)? + "\n").as_bytes())?;
        Ok(Self(file))
    }

    /// Forgets all that follows its first `length` bytes.
    pub fn resume(path: &Path, length: u64) -> io::Result<Self> {
        let file = File::options().append(true).open(path)?;
        file.set_len(length)?;
        Ok(Self(file))
    }

    /// Waits for the disk, so that the output is not ahead even after a loss of power.
    pub fn note(&mut self, rows: &[Row]) -> io::Result<()> {
        let mut lines = Vec::new();
        for Row { bytes, kind } in rows {
            let name = KINDS.iter().find(|(it, _)| it == kind).map_or("", |(_, name)| name);
            writeln!(lines, "{name} {} {}", bytes.len(), hash(bytes))?;
        }
        self.0.write_all(&lines)?;
        super::file::sync(&self.0)
    }
}

fn hash(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex()[..16].into()
}
