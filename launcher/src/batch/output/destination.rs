//! Where the output goes, and whether it may.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use penstock_protocol::LoadError;
use tracing::info;

use super::journal::{self, Found, Journal};
use super::resume::{check_reading, examine};
use super::witness::Witness;
use super::{Output, Shape, Tally, is_file, name};
use crate::batch::flags::{JobFlags, OutputFormat, extension};
use crate::batch::identity::Identity;
use crate::batch::input::{Input, MOST_NAMES};
use crate::batch::prompt::Prompter;
use crate::batch::record::counted;

pub struct Destination {
    path: PathBuf,
    pub format: OutputFormat,
}

impl Destination {
    pub fn new(JobFlags { output, output_format, .. }: &JobFlags) -> Result<Self, LoadError> {
        let unfit = |why: String| LoadError::new(why, "Give --output a file whose name ends in .jsonl, .csv or .tsv.");
        let format = match (*output_format, extension(output).as_str()) {
            _ if output.is_dir() => return Err(unfit(format!("{} is a folder", name(output)))),
            (Some(format), _) => format,
            (None, "csv") => OutputFormat::Csv,
            (None, "tsv" | "tab") => OutputFormat::Tsv,
            (None, other @ ("gz" | "zip" | "zst" | "bz2" | "xz" | "xls" | "xlsx" | "parquet")) => {
                return Err(unfit(format!("the output cannot be a .{other} file")));
            }
            (None, _) => OutputFormat::Jsonl,
        };
        Ok(Self { path: output.clone(), format })
    }

    /// The identity of the run that began the output, if there is anything to resume.
    pub fn begun(&self) -> Option<Identity> {
        let has_rows = is_file(&self.path) && self.path.metadata().is_ok_and(|it| it.len() > 0);
        match journal::read(&journal::path_for(&self.path)) {
            Ok(Found::Run(identity, _)) if has_rows => Some(identity),
            _ => None,
        }
    }

    pub fn check_for(&self, input: &Input, prompter: &Prompter) -> Result<(), LoadError> {
        let own = if self.is_stdout() { stdout().and_then(|it| it.metadata()) } else { self.path.metadata() };
        if own.is_ok_and(|own| (own.dev(), own.ino()) == (input.metadata().dev(), input.metadata().ino())) {
            return Err(LoadError::new(format!("{} is also the input", name(&self.path)), "Choose another --output."));
        }
        let cause = match self.format {
            OutputFormat::Jsonl => return Ok(()),
            _ if prompter.reads_requests => "the responses to OpenAI's requests do not fit a table".into(),
            _ if input.names.len() > MOST_NAMES => format!("the records have more than {MOST_NAMES} different keys"),
            _ => return Ok(()),
        };
        Err(LoadError::new(cause, "Give --output a .jsonl file."))
    }

    /// Finds what [`Destination::open`] would refuse, as far as that is known without the model. It leaves no file.
    pub fn check_resuming(&self, identity: &Identity) -> Result<(), LoadError> {
        if !is_file(&self.path) {
            return Ok(());
        }
        let existing = self.path.exists().then(|| self.locked()).transpose()?;
        if examine(existing.as_ref(), &self.path, self.format, identity, None)?.is_none() {
            let folder = self.path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
            tempfile::tempfile_in(folder).map_err(|error| self.unwritable(&io::Error::from(error.kind())))?;
        }
        Ok(())
    }

    /// Only a file needs the `identity`.
    pub fn open(
        self,
        identity: impl FnOnce() -> Result<Identity, LoadError>,
        input: &Input,
        shape: &Shape,
    ) -> Result<Output, LoadError> {
        let (header, failed) = (shape.header(), |error| self.unwritable(&error));
        let (file, journal, kept) = if is_file(&self.path) {
            let (identity, file, journal) = (identity()?, self.locked()?, journal::path_for(&self.path));
            match examine(Some(&file), &self.path, self.format, &identity, header.as_ref().map(|it| &*it.bytes))? {
                Some(kept) => {
                    if identity.is_format_1() {
                        check_reading(&self.path, &kept, input, shape)?;
                    }
                    info!("{} already has {} of this run", name(&self.path), counted(kept.tally.records));
                    // The output first, so that it is never ahead of its journal.
                    if file.metadata().map_err(failed)?.len() > kept.output_bytes {
                        file.set_len(kept.output_bytes).map_err(failed)?;
                    }
                    (file, Some(Journal::resume(&journal, kept.journal_bytes).map_err(failed)?), Some(kept))
                }
                None => (file, Some(Journal::create(&journal, &identity).map_err(failed)?), None),
            }
        } else {
            let stream = if self.is_stdout() { stdout() } else { File::options().append(true).open(&self.path) };
            (stream.map_err(failed)?, None, None)
        };
        let (tally, is_empty) = kept.map_or((Tally::default(), true), |kept| (kept.tally, kept.output_bytes == 0));
        let witness = if journal.is_some() { Witness::of_file(self.path.clone()) } else { Witness::of_stream(&file) };
        let mut output = Output { name: name(&self.path), file, journal, witness: witness.map_err(failed)?, tally };
        output.append(header.filter(|_| is_empty).as_slice())?;
        Ok(output)
    }

    fn is_stdout(&self) -> bool {
        self.path == Path::new("-") || self.path == Path::new("/dev/stdout")
    }

    /// Creates it if need be. The lock lasts until the file is dropped, or the process ends.
    fn locked(&self) -> Result<File, LoadError> {
        let file = File::options().read(true).append(true).create(true).open(&self.path);
        let file = file.map_err(|error| self.unwritable(&error))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => Err(LoadError::new(
                format!("another run is writing {}", name(&self.path)),
                "Wait for it to end, or choose another --output.",
            )),
            // Some network file systems have no locks.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
        }
    }

    fn unwritable(&self, error: &io::Error) -> LoadError {
        match error.kind() {
            ErrorKind::NotFound => {
                LoadError::new(format!("the folder of {} does not exist", name(&self.path)), "Create it first.")
            }
            _ => super::unwritable(&name(&self.path), error),
        }
    }
}

fn stdout() -> io::Result<File> {
    io::stdout().as_fd().try_clone_to_owned().map(File::from)
}
