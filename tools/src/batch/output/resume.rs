//! Finds how much of an existing output a run can keep, or why it must leave the file alone.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use penstock_protocol::LoadError;
use serde::de::IgnoredAny;

use super::journal::{self, Entries, Entry, Found};
use super::rows::{Kind, RowFormat, separator};
use super::writer::Counts;
use crate::batch::fingerprint::{Fingerprint, VERSION};
use crate::batch::flags::OutputFormat;
use crate::batch::input::Input;
use crate::batch::progress::counted;

/// How much longer than the row that was noted a torn one may be.
const SLACK: u64 = 1024;

/// The rows that are whole, and as they were written.
#[derive(Default)]
pub struct Kept {
    pub counts: Counts,
    pub output_bytes: u64,
    pub journal_bytes: u64,
    /// The row that was to follow.
    next: Option<Entry>,
}

/// There is nothing to keep of an `output` that is absent or empty. A table's `header` is None until the model has
/// loaded.
pub fn examine(
    output: Option<&File>,
    path: &Path,
    format: OutputFormat,
    fingerprint: &Fingerprint,
    header: Option<&[u8]>,
) -> Result<Option<Kept>, LoadError> {
    let journal_path = journal::path_for(path);
    let (name, journal) = (path.display(), journal_path.display());
    let unreadable = |error| LoadError::new(format!("cannot read {name} or {journal}: {error}"), "Check both files.");
    let anew = format!("To begin again, remove {name} or choose another --output.");
    let refusal = |cause: String, remedy: &str| Err(LoadError::new(cause, format!("{remedy}{anew}")));
    let output = output.filter(|file| !file.metadata().is_ok_and(|it| it.len() == 0));
    let (output, earlier, entries) = match (output, journal::read(&journal_path).map_err(unreadable)?) {
        (_, Found::Foreign) => {
            let cause = format!("{journal} is not Penstock's, and that is where it would note its progress");
            return Err(LoadError::new(cause, "Move that file, or choose another --output."));
        }
        (None, _) => return Ok(None),
        (_, Found::Nothing) => {
            return refusal(
                format!("{name} already exists, and there is no {journal} to show that it is this run's"),
                "",
            );
        }
        (_, Found::Damaged) => return refusal(format!("{name} cannot be resumed, since {journal} is damaged"), ""),
        (_, Found::OtherVersion(found)) => {
            let cause =
                format!("{journal} has format version {found}, and this Penstock reads versions 1 to {VERSION}");
            return refusal(cause, "To resume, use the Penstock that wrote it. ");
        }
        (Some(output), Found::Run(earlier, entries)) => (output, earlier, entries),
    };
    if let Some(how) = fingerprint.difference(&earlier) {
        return refusal(format!("{name} was begun {how}"), "To resume, run it as it was begun. ");
    }
    let kept = compare(output, entries).map_err(unreadable)?;
    if !is_torn(output, &kept, format, header).map_err(unreadable)? {
        let (records, bytes) = (counted(kept.counts.records), kept.output_bytes);
        let cause = format!("{name} has been edited or replaced: after {records} it is not as it was written");
        return refusal(cause, &format!("To resume from there, cut it to its first {bytes} bytes. "));
    }
    Ok(Some(kept))
}

/// Refuses to go on with rows that are not those of the `input`'s records, as this release reads them. The journal of
/// version 1 does not say how they were read.
pub fn check_reading(path: &Path, kept: &Kept, input: &Input, row_format: &RowFormat) -> Result<(), LoadError> {
    let (name, mut records) = (path.display(), input.records_from(0)?);
    let unreadable = |error| LoadError::new(format!("cannot read {name} or its journal: {error}"), "Check both files.");
    let Found::Run(_, mut entries) = journal::read(&journal::path_for(path)).map_err(unreadable)? else {
        return Ok(());
    };
    let mut output = BufReader::new(File::open(path).map_err(unreadable)?);
    while let Some(entry) = entries.next().map_err(unreadable)?.filter(|_| entries.end <= kept.journal_bytes) {
        let mut row = vec![0; entry.length as usize];
        output.read_exact(&mut row).map_err(unreadable)?;
        let differing = match entry.kind {
            Kind::Header => row_format.header().is_none_or(|header| header.bytes != row).then(|| "the columns".into()),
            Kind::Answer | Kind::Error => match records.next().transpose()? {
                Some(record) => (!row_format.is_row_of(&row, &record)).then(|| format!("line {}", record.line)),
                None => Some("the end".into()),
            },
        };
        if let Some(what) = differing {
            return Err(LoadError::new(
                format!("{name} was begun by an earlier release, which read {what} of the input in another way"),
                "Its rows may be misread, so choose another --output. To resume all the same, have the input read as \
                 it was then with --input-encoding or --header-line, or use that release.",
            ));
        }
    }
    Ok(())
}

fn compare(output: &File, mut entries: Entries) -> io::Result<Kept> {
    let (mut kept, mut row) = (Kept { journal_bytes: entries.end, ..Kept::default() }, Vec::new());
    let mut output = BufReader::new(output);
    while let Some(entry) = entries.next()? {
        row.clear();
        output.by_ref().take(entry.length).read_to_end(&mut row)?;
        if !entry.is_of(&row) {
            kept.next = Some(entry);
            break;
        }
        kept.counts.add(entry.kind);
        (kept.output_bytes, kept.journal_bytes) = (kept.output_bytes + entry.length, entries.end);
    }
    Ok(kept)
}

/// Whether what follows the rows that are `kept` is less than a row.
fn is_torn(mut output: &File, kept: &Kept, format: OutputFormat, header: Option<&[u8]>) -> io::Result<bool> {
    output.seek(SeekFrom::Start(kept.output_bytes))?;
    let (mut line, mut is_quoted, mut has_zeros) = (Vec::new(), false, false);
    let next_bytes = kept.next.as_ref().map_or(0, |next| next.length);
    for byte in BufReader::new(output).bytes() {
        match byte? {
            // A loss of power can leave zeros for what was not yet on the disk.
            0 => has_zeros = true,
            b'\n' if !is_quoted => return Ok(false),
            // One quote that an edit took out would make all later rows look like one.
            _ if line.len() as u64 > next_bytes.saturating_add(SLACK) => return Ok(false),
            byte => {
                is_quoted ^= byte == b'"' && format != OutputFormat::Jsonl;
                line.push(byte);
            }
        }
    }
    // An editor may leave out the last line's end. A row of a table ends with its `error`, which may be empty and
    // quoted.
    let lacks_only = |end: &str| kept.next.as_ref().is_some_and(|next| next.is_of(&[&line, end.as_bytes()].concat()));
    if lacks_only("\n") || lacks_only("\"\"\n") {
        return Ok(true);
    }
    let is_whole = match format {
        OutputFormat::Jsonl => serde_json::from_slice::<IgnoredAny>(&line).is_ok(),
        OutputFormat::Csv | OutputFormat::Tsv => {
            let may_end_early = |next: &Entry| next.kind != Kind::Answer && line.len() as u64 + 1 < next.length;
            let has_all_cells = header.is_some_and(|header| width(&line, format) >= width(header, format));
            has_all_cells && !is_quoted && !kept.next.as_ref().is_some_and(may_end_early)
        }
    };
    if kept.output_bytes > 0 {
        return Ok(!is_whole || has_zeros);
    }
    // With no row to vouch for it, it may be another's file of one line, so it must also begin as the first row would.
    Ok(match format {
        OutputFormat::Jsonl => line.starts_with(b"{") && !is_whole,
        OutputFormat::Csv | OutputFormat::Tsv => header.is_none_or(|header| header.starts_with(&line)),
    })
}

fn width(row: &[u8], format: OutputFormat) -> usize {
    let unquoted = row.split(|&byte| byte == b'"').step_by(2).flatten();
    1 + unquoted.filter(|&&byte| byte == separator(format)).count()
}
