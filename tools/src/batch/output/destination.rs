//! Where the output goes, and the checks before it is opened.

use std::fs::{File, TryLockError};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use penstock_protocol::LoadError;
use tracing::info;

use super::file::{is_file, unwritable};
use super::journal::{self, Found, Journal};
use super::resume::{Kept, check_reading, examine};
use super::rows::RowFormat;
use super::tamper::TamperCheck;
use super::writer::Output;
use crate::batch::fingerprint::Fingerprint;
use crate::batch::flags::{JobFlags, OutputFormat, extension};
use crate::batch::input::{Input, MAX_COLUMNS};
use crate::batch::progress::counted;
use crate::batch::prompt::PromptBuilder;

pub struct Destination {
    path: PathBuf,
    name: String,
    pub format: OutputFormat,
}

impl Destination {
    pub fn new(JobFlags { output, output_format, .. }: &JobFlags) -> Result<Self, LoadError> {
        let unfit = |why: String| LoadError::new(why, "Give --output a file whose name ends in .jsonl, .csv or .tsv.");
        let format = match (*output_format, extension(output).as_str()) {
            _ if output.is_dir() => return Err(unfit(format!("{} is a folder", output.display()))),
            (Some(format), _) => format,
            (None, "csv") => OutputFormat::Csv,
            (None, "tsv" | "tab") => OutputFormat::Tsv,
            (None, other @ ("gz" | "zip" | "zst" | "bz2" | "xz" | "xls" | "xlsx" | "parquet")) => {
                return Err(unfit(format!("the output cannot be a .{other} file")));
            }
            (None, _) => OutputFormat::Jsonl,
        };
        let name = if output == Path::new("-") { "standard output".into() } else { output.display().to_string() };
        Ok(Self { path: output.clone(), name, format })
    }

    /// The fingerprint of the run that began the output, if there is anything to resume.
    pub fn begun(&self) -> Option<Fingerprint> {
        let has_rows = is_file(&self.path) && self.path.metadata().is_ok_and(|it| it.len() > 0);
        match journal::read(&journal::path_for(&self.path)) {
            Ok(Found::Run(fingerprint, _)) if has_rows => Some(fingerprint),
            _ => None,
        }
    }

    pub fn check_for(&self, input: &Input, prompts: &PromptBuilder) -> Result<(), LoadError> {
        let own = if self.is_stdout() { stdout().and_then(|it| it.metadata()) } else { self.path.metadata() };
        if own.is_ok_and(|own| (own.dev(), own.ino()) == (input.source.metadata.dev(), input.source.metadata.ino())) {
            return Err(LoadError::new(format!("{} is also the input", self.name), "Choose another --output."));
        }
        let cause = match self.format {
            OutputFormat::Jsonl => return Ok(()),
            _ if prompts.is_openai_batch => "the responses to OpenAI's requests do not fit a table".into(),
            _ if input.names.len() > MAX_COLUMNS => format!("the records have more than {MAX_COLUMNS} different keys"),
            _ => return Ok(()),
        };
        Err(LoadError::new(cause, "Give --output a .jsonl file."))
    }

    /// Finds what [`Destination::open`] would refuse, as far as that is known without the model. It leaves no file.
    pub fn check_resuming(&self, fingerprint: &Fingerprint) -> Result<(), LoadError> {
        if !is_file(&self.path) {
            return Ok(());
        }
        let existing = self.path.exists().then(|| self.locked()).transpose()?;
        if examine(existing.as_ref(), &self.path, self.format, fingerprint, None)?.is_none() {
            let folder = self.path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
            tempfile::tempfile_in(folder).map_err(|error| unwritable(&self.name, &io::Error::from(error.kind())))?;
        }
        Ok(())
    }

    /// Only a file needs the `fingerprint`.
    pub fn open(
        self,
        fingerprint: impl FnOnce() -> Result<Fingerprint, LoadError>,
        input: &Input,
        row_format: &RowFormat,
    ) -> Result<Output, LoadError> {
        let (header, failed) = (row_format.header(), |error| unwritable(&self.name, &error));
        let (file, journal, kept) = if is_file(&self.path) {
            let (fingerprint, file, journal) = (fingerprint()?, self.locked()?, journal::path_for(&self.path));
            match examine(Some(&file), &self.path, self.format, &fingerprint, header.as_ref().map(|it| &*it.bytes))? {
                Some(kept) => {
                    if fingerprint.is_format_1() {
                        check_reading(&self.path, &kept, input, row_format)?;
                    }
                    info!("{} already has {} of this run", self.name, counted(kept.counts.records));
                    // The output first, so that it is never ahead of its journal.
                    if file.metadata().map_err(failed)?.len() > kept.output_bytes {
                        file.set_len(kept.output_bytes).map_err(failed)?;
                    }
                    (file, Some(Journal::resume(&journal, kept.journal_bytes).map_err(failed)?), kept)
                }
                None => (file, Some(Journal::create(&journal, &fingerprint).map_err(failed)?), Kept::default()),
            }
        } else {
            let stream = if self.is_stdout() { stdout() } else { File::options().append(true).open(&self.path) };
            (stream.map_err(failed)?, None, Kept::default())
        };
        let Kept { counts, output_bytes, .. } = kept;
        let tamper_check =
            if journal.is_some() { TamperCheck::of_file(self.path) } else { TamperCheck::of_stream(&file) };
        let tamper_check = tamper_check.map_err(failed)?;
        let mut output = Output { name: self.name, file, journal, tamper_check, counts };
        output.append(header.filter(|_| output_bytes == 0).as_slice())?;
        Ok(output)
    }

    fn is_stdout(&self) -> bool {
        self.path == Path::new("-") || self.path == Path::new("/dev/stdout")
    }

    /// Creates it if need be. The lock lasts until the file is dropped, or the process ends.
    fn locked(&self) -> Result<File, LoadError> {
        let file = File::options().read(true).append(true).create(true).open(&self.path);
        let file = file.map_err(|error| unwritable(&self.name, &error))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => Err(LoadError::new(
                format!("another run is writing {}", self.name),
                "Wait for it to end, or choose another --output.",
            )),
            // Some network file systems have no locks.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
        }
    }
}

fn stdout() -> io::Result<File> {
    io::stdout().as_fd().try_clone_to_owned().map(File::from)
}
