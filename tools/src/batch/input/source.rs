//! Opens the input as text that can be read more than once: it copies a pipe, decompresses gzip and decodes.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use penstock_protocol::LoadError;
use penstock_records::{Charset, Options, Text, detect_charset};
use tracing::{info, warn};

use crate::batch::flags::InputFlags;

const GZIP: &[u8] = b"\x1f\x8b";
const NOT_TEXT: [(&[u8], &str); 8] = [
    (b"\xff\xfe\0\0", "in UTF-32"),
    (b"PK\x03\x04", "a zip file, such as an Excel workbook"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook"),
    (b"PAR1\x15", "a Parquet file"),
    (b"ARROW1\0", "an Arrow file"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"\xfd7zXZ\0", "compressed with xz"),
    (b"BZh91AY", "compressed with bzip2"),
];

pub struct Source {
    pub name: String,
    /// The file's metadata when it was opened. For a pipe, it is the temporary copy's.
    pub metadata: Metadata,
    pub hash: String,
    file: Arc<File>,
    pub encoding: &'static Encoding,
    pub text: Text,
    /// Enough of the text to tell its format by.
    pub start: String,
}

impl Source {
    /// It reads the input to its end.
    pub fn open(flags: &InputFlags, resumes_format_1: bool) -> Result<Self, LoadError> {
        let name =
            if flags.input == Path::new("-") { "standard input".into() } else { flags.input.display().to_string() };
        let file = Arc::new(rereadable(&flags.input, &name)?);
        let read = || {
            let (metadata, mut start) = (file.metadata()?, Vec::new());
            inflated(&file)?.take(1024).read_to_end(&mut start)?;
            Ok((metadata, start, blake3::Hasher::new().update_reader(inflated(&file)?)?.finalize().to_string()))
        };
        let (metadata, start, hash) = read().map_err(|error| unreadable(&name, &error))?;
        if let Some((_, kind)) = NOT_TEXT.iter().find(|(magic, _)| start.starts_with(magic)) {
            let remedy = "Give --input JSON Lines, JSON, CSV, TSV or plain lines, gzipped or not.";
            return Err(LoadError::new(format!("{name} is {kind}"), remedy));
        }
        let marked = Encoding::for_bom(&start).map(|(encoding, _)| encoding);
        let encoding = match marked.or(flags.input_encoding) {
            Some(encoding) => encoding,
            None => {
                let found = inflated(&file).and_then(|bytes| detect_charset(BufReader::new(bytes)));
                let found = found.map_err(|error| unreadable(&name, &error))?;
                let earlier = resumes_format_1.then(|| as_in_format_1(&found, &start, &name)).flatten();
                earlier.map_or_else(|| accepted(found, &name), Ok)?
            }
        };
        let (shared, failed) = (Arc::clone(&file), |error| unreadable(&name, &error));
        let options =
            Options { max_record_bytes: flags.max_record_bytes, max_cells: usize::MAX, keeps_quoted_blanks: false };
        let text = Text::new(move || decoded(&shared, encoding).map(BufReader::new), options);
        let mut start = Vec::new();
        decoded(&file, encoding).and_then(|text| text.take(1 << 16).read_to_end(&mut start)).map_err(failed)?;
        Ok(Self { name, metadata, hash, file, encoding, text, start: String::from_utf8_lossy(&start).into() })
    }

    pub fn has_changed(&self) -> bool {
        let stamp = |it: &Metadata| (it.len(), it.mtime(), it.mtime_nsec());
        self.file.metadata().is_ok_and(|now| stamp(&now) != stamp(&self.metadata))
    }
}

pub fn unreadable(name: &str, error: &io::Error) -> LoadError {
    match error.raw_os_error() {
        Some(_) => LoadError::new(format!("cannot read {name}: {error}"), "Give --input a file that can be read."),
        None => LoadError::new(format!("{name} is a gzip file that is cut or damaged: {error}"), "Copy it again."),
    }
}

fn rereadable(path: &Path, name: &str) -> Result<File, LoadError> {
    let is_stdin = path == Path::new("-");
    let file = if is_stdin { io::stdin().as_fd().try_clone_to_owned().map(File::from) } else { File::open(path) };
    let mut file = file.map_err(|error| unreadable(name, &error))?;
    if is_stdin && file.is_terminal() {
        return Err(LoadError::new("no input is named", "Give --input a file, or pipe the records in."));
    }
    // A folder is let through, so that reading it gives the right error.
    if file.metadata().is_ok_and(|it| it.is_file() || it.is_dir()) && file.stream_position().is_ok_and(|at| at == 0) {
        return Ok(file);
    }
    let copy = tempfile::tempfile().and_then(|mut copy| io::copy(&mut file, &mut copy).map(|_| copy));
    copy.map_err(|error| {
        let cause = format!("cannot keep a copy of {name} in {}: {error}", std::env::temp_dir().display());
        LoadError::new(cause, "Set TMPDIR to a folder with room for it, or give --input a file.")
    })
}

fn inflated(file: &File) -> io::Result<Box<dyn Read + Send>> {
    let mut file = BufReader::new(file.try_clone()?);
    file.rewind()?;
    Ok(if file.fill_buf()?.starts_with(GZIP) { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) })
}

/// The file from its start, as UTF-8. Damage in a UTF-8 file is passed through, so that its record gets an error.
fn decoded(file: &File, encoding: &'static Encoding) -> io::Result<impl Read + Send + use<>> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    decoder.encoding(Some(encoding).filter(|&it| it != UTF_8)).utf8_passthru(true).strip_bom(true);
    Ok(decoder.build(inflated(file)?))
}

/// An output of format 1 does not note its input's encoding. Where that is in doubt, it is the one that was assumed then.
fn as_in_format_1(found: &Charset, start: &[u8], name: &str) -> Option<&'static Encoding> {
    let encoding = match found {
        Charset::Clear(_) => return None,
        Charset::Binary if start.starts_with(&[0]) => UTF_16BE,
        Charset::Binary => UTF_16LE,
        Charset::Mixed { is_mostly_utf8: true, .. } => UTF_8,
        Charset::Mixed { .. } | Charset::Either(_) | Charset::Unknown => WINDOWS_1252,
    };
    warn!("the encoding of {name} is not clear; it is read as {}, as when the output was begun", encoding.name());
    Some(encoding)
}

fn accepted(found: Charset, name: &str) -> Result<&'static Encoding, LoadError> {
    let (cause, remedy) = match found {
        Charset::Clear(encoding) => {
            if encoding != UTF_8 {
                info!("{name} is not UTF-8, and is read as {}; --input-encoding names another", encoding.name());
            }
            return Ok(encoding);
        }
        Charset::Mixed { line, other, .. } => (
            format!("a part of {name} is UTF-8, and line {line} is not"),
            format!(
                "With --input-encoding utf-8, each record that is not gets an error. If the whole file is in another \
                 encoding, such as {}, name that one.",
                other.name()
            ),
        ),
        Charset::Either([first, second]) => (
            format!("{name} is not UTF-8, and could be {} or {}", first.name(), second.name()),
            "Name its encoding with --input-encoding, or save it as UTF-8.".into(),
        ),
        Charset::Unknown => (
            format!("{name} is not UTF-8, and has control characters in the encoding that fits it best"),
            "Name its encoding with --input-encoding, such as macintosh, or save it as UTF-8.".into(),
        ),
        Charset::Binary => (
            format!("{name} is not a text, or is UTF-16 without a byte-order mark"),
            "For UTF-16, give --input-encoding utf-16le or utf-16be.".into(),
        ),
    };
    Err(LoadError::new(cause, remedy))
}
