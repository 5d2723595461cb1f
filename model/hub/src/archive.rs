//! Unpacks a tar archive, gzipped or not. It makes only folders and plain files, so no entry can lead outside.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Component, Path, PathBuf};

use flate2::bufread::MultiGzDecoder;
use penstock_model::manifest::is_model_file;
use penstock_protocol::LoadError;
use tar::{Archive, EntryType};

use crate::disk::check_room;

const MOST_ENTRIES: usize = 100_000;
/// The limit on the headers between two entries. The tar reader holds long names in memory, whatever their length.
const HEADER_BYTES: u64 = 1 << 20;

/// Unpacks into the empty folder `to`, and refuses an archive whose files take more than `limit` bytes.
pub fn unpack(path: &Path, to: &Path, limit: u64) -> Result<(), LoadError> {
    let shown = path.display().to_string();
    tracing::info!("unpacking {shown}");
    let unreadable = |error: io::Error| damaged(&shown, &error);
    let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
    let start = file.fill_buf().map_err(unreadable)?;
    let (is_gzip, is_tar) = (start.starts_with(&[0x1f, 0x8b]), start.get(257..262) == Some(b"ustar"));
    if !is_gzip && !is_tar {
        let cause = format!("{shown} is a file, and no tar archive");
        return Err(LoadError::new(
            cause,
            "Give --model-id the folder that holds config.json, a .tar.gz of that folder, or a GGUF file.",
        ));
    }
    let bytes: Box<dyn Read> = if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    Unpacking { shown: &shown, to, limit }.run(bytes)
}

fn damaged(shown: &str, error: &io::Error) -> LoadError {
    let cause = format!("cannot unpack {shown}: {:.200}", error.to_string().escape_debug().to_string());
    LoadError::new(cause, "If it is cut short or damaged, copy it or pack it again: `tar czf model.tar.gz -C FOLDER .`")
}

/// A reader that fails once it has given what it was last allowed.
struct LimitedReader<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.set(self.1.get().checked_sub(count as u64).ok_or_else(|| io::Error::other("a header is too long"))?);
        Ok(count)
    }
}

struct Unpacking<'a> {
    shown: &'a str,
    to: &'a Path,
    limit: u64,
}

impl Unpacking<'_> {
    fn run(&self, bytes: impl Read) -> Result<(), LoadError> {
        let Self { shown, to, limit } = *self;
        let (failed, allowance) = (|error: io::Error| damaged(shown, &error), Cell::new(HEADER_BYTES));
        let (mut archive, mut total, mut links) = (Archive::new(LimitedReader(bytes, &allowance)), 0_u64, Vec::new());
        for (index, entry) in archive.entries().map_err(failed)?.enumerate() {
            let mut entry = entry.map_err(failed)?;
            total = total.saturating_add(entry.size());
            if total > limit || index >= MOST_ENTRIES {
                let cause = format!("{shown} unpacks to more than {limit} bytes, or to more than {MOST_ENTRIES} files");
                return Err(LoadError::new(cause, "Pack only the model's own files, or raise --max-archive-bytes."));
            }
            allowance.set(entry.size().saturating_add(HEADER_BYTES));
            let name = entry.path().map_err(failed)?.into_owned();
            let path = inside(&name).ok_or_else(|| {
                let cause = format!("{shown} has the entry {:.200}, which lies outside it", format!("{name:?}"));
                LoadError::new(cause, "Pack it again from inside the folder: `tar czf model.tar.gz -C FOLDER .`")
            })?;
            let target = entry.link_name().map_err(failed)?.map(|target| target.into_owned()).unwrap_or_default();
            match entry.header().entry_type() {
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                    check_room(
                        to,
                        entry.size(),
                        &format!("unpacking {shown}"),
                        "Set TMPDIR to a folder with more room.",
                    )?;
                    write(&to.join(path), entry.size(), &mut entry).map_err(failed)?;
                }
                EntryType::Link => links.push((path, target)),
                EntryType::Symlink => links.push((path.clone(), path.with_file_name(target))),
                _ => {}
            }
        }
        // Gzip's checksum comes after the last entry.
        io::copy(&mut archive.into_inner().0.take(HEADER_BYTES), &mut io::sink()).map_err(failed)?;
        links.iter().try_for_each(|(path, target)| self.link(path, target))
    }

    /// A link to one of the archive's files becomes another name for that file. Any other is never followed.
    fn link(&self, path: &Path, target: &Path) -> Result<(), LoadError> {
        let (name, file) = (self.to.join(path), inside(target).map(|target| self.to.join(target)));
        let file_name = path.file_name().unwrap_or_default().to_string_lossy();
        match file.filter(|file| file.is_file()) {
            Some(file) => fs::create_dir_all(name.parent().unwrap_or(self.to))
                .and_then(|()| if name.exists() { Ok(()) } else { fs::hard_link(file, &name) })
                .map_err(|error| damaged(self.shown, &error)),
            // Any other link, such as one to a run's logs, may dangle.
            None if is_model_file(&file_name) => Err(LoadError::new(
                format!(
                    "in {}, {:.200} is a link to a file that is not in the archive",
                    self.shown,
                    format!("{path:?}")
                ),
                "Pack it again with its links followed: `tar czhf model.tar.gz -C FOLDER .`",
            )),
            None => Ok(()),
        }
    }
}

/// The path from the archive's root, unless it is absolute or climbs out.
fn inside(path: &Path) -> Option<PathBuf> {
    path.components().try_fold(PathBuf::new(), |mut inside, component| match component {
        Component::Normal(name) => Some(inside.join(name)),
        Component::CurDir => Some(inside),
        Component::ParentDir => inside.pop().then_some(inside),
        Component::RootDir | Component::Prefix(_) => None,
    })
}

fn write(path: &Path, size: u64, content: &mut impl Read) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let written = io::copy(content, &mut io::BufWriter::with_capacity(1 << 20, File::create(path)?))?;
    match written == size && path.metadata()?.len() == size {
        true => Ok(()),
        false => Err(io::Error::other(format!(
            "{:?} ends after {written} of its {size} bytes",
            path.file_name().unwrap_or_default()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// Written field by field, since the tar writer refuses a path that climbs.
    fn entry(kind: EntryType, name: &str, target: &str, content: &[u8]) -> Vec<u8> {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
        header.set_entry_type(kind);
        header.set_size(content.len() as u64);
        header.set_cksum();
        [header.as_bytes(), content, &vec![0; content.len().next_multiple_of(512) - content.len()]].concat()
    }

    fn files_under(folder: &Path) -> Vec<PathBuf> {
        let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        paths
            .flat_map(|path| if path.is_symlink() || path.is_file() { vec![path] } else { files_under(&path) })
            .collect()
    }

    #[test]
    fn no_archive_writes_outside_its_folder_makes_a_link_or_passes_its_limit() {
        let kinds =
            [EntryType::Regular, EntryType::Symlink, EntryType::Link, EntryType::Directory, EntryType::GNULongName];
        let path = || "((a|b|\\.|\\.\\.)/){0,3}(a|b|secret|\\.\\.)";
        let entries = prop::collection::vec((prop::sample::select(kinds.to_vec()), path(), path(), 0..400_usize), 1..6);
        let config = Config { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() };
        proptest!(config, |(entries in entries, damage in prop::option::of((any::<prop::sample::Index>(), any::<u8>())))| {
            let root = tempfile::tempdir().unwrap();
            let (to, secret) = (root.path().join("a/b/c/to"), root.path().join("a/b/c/secret"));
            fs::create_dir_all(&to).unwrap();
            fs::write(&secret, "secret").unwrap();
            let mut bytes: Vec<u8> = entries.iter().flat_map(|(kind, name, target, size)| entry(*kind, name, target, &vec![b'x'; *size])).collect();
            if let Some((at, byte)) = damage {
                *at.get_mut(&mut bytes) = byte;
            }
            let _ = Unpacking { shown: "archive", to: &to, limit: 700 }.run(&bytes[..]);

            let made: Vec<PathBuf> = files_under(root.path()).into_iter().filter(|file| *file != secret).collect();
            prop_assert!(made.iter().all(|file| file.starts_with(&to) && !file.is_symlink()));
            let contents: std::collections::HashSet<Vec<u8>> = made.iter().map(|file| fs::read(file).unwrap()).collect();
            prop_assert!(!contents.contains(&b"secret"[..]) && contents.iter().map(Vec::len).sum::<usize>() <= 700);
            prop_assert_eq!(fs::read(&secret).unwrap(), b"secret");
        });
    }

    #[test]
    fn an_endless_name_is_refused_without_being_read() {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(EntryType::GNULongName);
        header.set_size(1 << 40);
        header.set_cksum();
        let to = tempfile::tempdir().unwrap();
        let error =
            Unpacking { shown: "archive", to: to.path(), limit: 1 }.run(header.as_bytes().chain(io::repeat(b'a')));
        assert!(error.unwrap_err().cause.contains("too long"));
    }
}
