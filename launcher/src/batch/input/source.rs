//! The input as text that can be read more than once, however it came, was compressed and is encoded.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, IsTerminal, Read, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
use penstock_protocol::LoadError;
use tracing::info;

use crate::batch::flags::InputFlags;

const GZIP: &[u8] = b"\x1f\x8b";
const NOT_TEXT: [(&[u8], &str); 7] = [
    (b"PK\x03\x04", "a zip file, such as an Excel workbook"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook"),
    (b"PAR1\x15", "a Parquet file"),
    (b"ARROW1\0", "an Arrow file"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"\xfd7zXZ\0", "compressed with xz"),
    (b"BZh91AY", "compressed with bzip2"),
];

pub type Text = Box<dyn BufRead + Send>;

pub struct Source {
    pub name: String,
    /// Of the file as it was found. It is that of a copy if the input was a pipe.
    pub metadata: Metadata,
    pub hash: blake3::Hash,
    file: File,
    encoding: &'static Encoding,
}

/// The characters beyond ASCII that a text has if it is UTF-8, and the places where it is not.
#[derive(Default)]
struct Census {
    valid: usize,
    invalid: usize,
}

impl Source {
    /// It reads the input to its end.
    pub fn open(flags: &InputFlags) -> Result<Self, LoadError> {
        let name =
            if flags.input == Path::new("-") { "standard input".into() } else { flags.input.display().to_string() };
        let file = rereadable(&flags.input, &name)?;
        let read = || {
            let (metadata, mut start) = (file.metadata()?, Vec::new());
            inflated(&file)?.take(1024).read_to_end(&mut start)?;
            Ok((metadata, start, survey(inflated(&file)?)?))
        };
        let (metadata, start, (hash, census)) = read().map_err(|error| unreadable(&name, &error))?;
        if let Some((_, kind)) = NOT_TEXT.iter().find(|(magic, _)| start.starts_with(magic)) {
            let remedy = "Give --input JSON Lines, JSON, CSV, TSV or plain lines, gzipped or not.";
            return Err(LoadError::new(format!("{name} is {kind}"), remedy));
        }
        let marked = Encoding::for_bom(&start).map(|(encoding, _)| encoding);
        let encoding = marked.or(flags.input_encoding).unwrap_or_else(|| guess(&start, &census));
        if encoding == WINDOWS_1252 && flags.input_encoding.is_none() {
            info!("{name} is not UTF-8, so it is read as Windows-1252; --input-encoding names another encoding");
        }
        Ok(Self { name, metadata, hash, file, encoding })
    }

    /// From its start, as UTF-8, except where a UTF-8 file is damaged. The last one must not be read any further.
    pub fn text(&self) -> io::Result<Text> {
        let mut decoder = DecodeReaderBytesBuilder::new();
        decoder.encoding(Some(self.encoding).filter(|&it| it != UTF_8)).utf8_passthru(true).strip_bom(true);
        Ok(Box::new(BufReader::new(decoder.build(inflated(&self.file)?))))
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
    // Reading a folder gives the error for it.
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

fn survey(mut bytes: impl Read) -> io::Result<(blake3::Hash, Census)> {
    let (mut hasher, mut census, mut block) = (blake3::Hasher::new(), Census::default(), Vec::new());
    loop {
        let fresh = bytes.by_ref().take(1 << 16).read_to_end(&mut block)?;
        hasher.update(&block[block.len() - fresh..]);
        // A character that the block's end may have cut is counted with the next.
        let cut = block.iter().rev().take(3).position(|&byte| byte >= 0xc0).filter(|_| fresh > 0);
        let whole = block.len() - cut.map_or(0, |after| after + 1);
        for chunk in block[..whole].utf8_chunks() {
            if !chunk.valid().is_ascii() {
                census.valid += chunk.valid().bytes().filter(|&byte| byte >= 0xc0).count();
            }
            census.invalid += usize::from(!chunk.invalid().is_empty());
        }
        block.drain(..whole);
        if fresh == 0 {
            return Ok((hasher.finalize(), census));
        }
    }
}

/// One damaged record must not garble a whole UTF-8 file, and Windows-1252 is now and then valid UTF-8 by chance.
fn guess(start: &[u8], census: &Census) -> &'static Encoding {
    let is_zero = |half: usize| 4 * start.iter().skip(half).step_by(2).filter(|&&byte| byte == 0).count() > start.len();
    match (is_zero(0), is_zero(1)) {
        (true, false) => UTF_16BE,
        (false, true) => UTF_16LE,
        _ if census.invalid > census.valid => WINDOWS_1252,
        _ => UTF_8,
    }
}
