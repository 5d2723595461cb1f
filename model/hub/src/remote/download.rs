//! Files of one commit, into the cache, with the locks and the partial files that Python's `huggingface_hub` uses.

use std::fs::{self, File, OpenOptions};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use penstock_gguf::header_bytes;
use penstock_model::WeightFiles;
use penstock_protocol::LoadError;
use reqwest::Url;

use super::client::Metadata;
use super::failure::Failure;
use super::hashes::{blob_name, has_hash, is_hash};
use super::repo::{Hub, Sibling, is_in};
use super::retry::retrying;
use crate::disk::check_room;

const FILES_AT_ONCE: usize = 4;
/// How much of a GGUF file is fetched first. The later parts of a split model have shorter headers than this.
const FIRST_PIECE: u64 = 64 << 10;

pub(super) struct Commit {
    pub(super) hub: Hub,
    pub(super) sha: String,
    /// Its snapshot in the cache.
    pub(super) folder: PathBuf,
    /// Its files, if the hub lists them.
    pub(super) listed: Option<Vec<Sibling>>,
}

/// Calls `work` for each of `items`, a few at a time, and fails with all their faults.
pub(super) fn in_parallel<T: Send, R: Send>(
    items: impl IntoIterator<Item = T, IntoIter: Send>,
    work: impl Fn(T) -> Result<R, LoadError> + Sync,
) -> Result<Vec<R>, LoadError> {
    let items = Mutex::new(items.into_iter());
    let next = || items.lock().ok()?.next();
    let results: Vec<_> = std::thread::scope(|scope| {
        let workers =
            [(); FILES_AT_ONCE].map(|()| scope.spawn(|| std::iter::from_fn(next).map(&work).collect::<Vec<_>>()));
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    LoadError::all(results.iter().filter_map(|result| result.as_ref().err().cloned()))?;
    results.into_iter().collect()
}

impl Commit {
    fn url(&self, file: &str) -> Url {
        self.hub.file_url(&self.sha, file)
    }

    pub(super) fn metadata(&self, file: &str) -> Result<Metadata, Failure> {
        retrying(file, |failures| self.hub.client.metadata(self.url(file), self.hub.timeout_after(*failures)))
    }

    fn blobs(&self) -> PathBuf {
        self.hub.folder().join("blobs")
    }

    /// Makes sure that the snapshot has each of `files`.
    pub(super) fn fetch(&self, files: &[&str]) -> Result<(), LoadError> {
        let missing = files.iter().copied().filter(|file| !is_in(&self.folder, file));
        let wanted = in_parallel(missing, |file| Ok((file, self.metadata(file).map_err(self.hub.explain(file))?)))?;
        let Some((first, _)) = wanted.first() else { return Ok(()) };
        fs::create_dir_all(self.blobs()).map_err(Failure::Disk).map_err(self.hub.explain(first))?;
        let lacking = |(file, Metadata { etag, size, .. }): &(&str, Metadata)| {
            let blob = self.blobs().join(blob_name(file, etag));
            let sizes = [blob.with_extension("incomplete"), blob].map(|path| path.metadata().map_or(0, |it| it.len()));
            size.saturating_sub(sizes[0].max(sizes[1]))
        };
        let bytes = wanted.iter().map(lacking).fold(0, u64::saturating_add);
        let remedy = "Free some space, or point --huggingface-hub-cache at a larger disk.";
        check_room(&self.blobs(), bytes, &format!("downloading {}", self.hub.id), remedy)?;
        tracing::info!("downloading {} files of {}, {:.1} MB in all", wanted.len(), self.hub.id, bytes as f64 / 1e6);
        let bars = MultiProgress::new();
        if !self.hub.client.options.shows_progress {
            bars.set_draw_target(ProgressDrawTarget::hidden());
        }
        in_parallel(wanted, |(file, metadata)| self.download(file, &metadata, &bars).map_err(self.hub.explain(file)))
            .map(drop)
    }

    fn download(&self, file: &str, metadata: &Metadata, bars: &MultiProgress) -> Result<(), Failure> {
        let name = blob_name(file, &metadata.etag);
        let (blob, pointer) = (self.blobs().join(&name), self.folder.join(file));
        let _lock = self.lock(file, &name)?;
        if pointer.exists() {
            return Ok(());
        }
        let is_new = !blob.metadata().is_ok_and(|blob| blob.len() == metadata.size);
        if is_new {
            let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
            let bar =
                ProgressBar::new(metadata.size).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
            let (bar, partial) = (bars.add(bar.with_message(file.to_owned())), blob.with_extension("incomplete"));
            let attempt = || {
                retrying(file, |failures| self.resume(file, metadata.size, &partial, &bar, failures))?;
                self.verify(file, &metadata.etag, &partial)
            };
            // The damage may be in what an earlier start left, or may have been done on the way.
            match attempt() {
                Err(failure @ Failure::Damaged { .. }) => {
                    tracing::warn!("{file}: {failure}; downloading it again");
                    attempt()?;
                }
                other => other?,
            }
            bar.finish_and_clear();
            fs::rename(partial, &blob)?;
        }
        let relative = Path::new(&"../".repeat(1 + file.split('/').count())).join("blobs").join(name);
        Ok(place(self.hub.client.options.makes_links.then_some(&relative), &blob, is_new, &pointer)?)
    }

    /// Removes a `download` of `file` that is damaged. It is read back from the disk, so a resumed one is checked
    /// whole.
    fn verify(&self, file: &str, etag: &str, download: &Path) -> Result<(), Failure> {
        let listed = self.listed.iter().flatten().find(|it| it.rfilename == file);
        // A mirror's ETag may be that of its own copy, or of its storage, so the listing counts for more.
        let mut hashes = match listed.and_then(|it| it.lfs.as_ref()?.sha256.as_deref()) {
            Some(sha256) if is_hash(sha256) => vec![sha256],
            _ => [etag].into_iter().chain(listed.and_then(|it| it.blob_id.as_deref())).collect(),
        };
        hashes.retain(|hash| is_hash(hash));
        let Some(&first) = hashes.first() else {
            tracing::warn!("the hub gives no hash of {file}, so only its length is checked");
            return Ok(());
        };
        for hash in hashes {
            if has_hash(download, hash)? {
                return Ok(());
            }
        }
        fs::remove_file(download)?;
        Err(Failure::Damaged { hash: first.to_owned() })
    }

    /// The lock is held until the file is dropped or the process ends.
    fn lock(&self, file: &str, blob: &str) -> std::io::Result<File> {
        let folder = self.hub.cache.path().join(".locks").join(self.hub.repo.folder_name());
        fs::create_dir_all(&folder)?;
        let lock = File::create(folder.join(format!("{blob}.lock")))?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            tracing::info!("waiting for another process that is downloading {file}");
            lock.lock()?;
        }
        Ok(lock)
    }

    /// Appends to `partial` until it has `size` bytes. An attempt that gets further resets the count of `failures`.
    fn resume(
        &self,
        file: &str,
        size: u64,
        partial: &Path,
        bar: &ProgressBar,
        failures: &mut u32,
    ) -> Result<(), Failure> {
        let mut to = OpenOptions::new().create(true).append(true).open(partial)?;
        let mut have = to.metadata()?.len();
        if have > size {
            to.set_len(0)?;
            have = 0;
        }
        if have < size {
            let (mut from, mut buffer) =
                (self.hub.client.get_from(self.url(file), have, None)?.take(size - have), vec![0; 1 << 18]);
            while let count @ 1.. = from.read(&mut buffer).map_err(|error| Failure::transfer(&error))? {
                to.write_all(&buffer[..count])?;
                (have, *failures) = (have + count as u64, 0);
                bar.set_position(have);
            }
        }
        if have < size {
            return Err(Failure::Transfer(format!("it ended after {have} of {size} bytes")));
        }
        Ok(to.sync_all()?)
    }

    fn fetch_range(&self, file: &str, start: u64, end: u64) -> Result<Vec<u8>, Failure> {
        retrying(file, |_| {
            let (count, mut bytes) = (end - start, Vec::new());
            if count > 0 {
                let from = self.hub.client.get_from(self.url(file), start, Some(end))?;
                from.take(count).read_to_end(&mut bytes).map_err(|error| Failure::transfer(&error))?;
            }
            if bytes.len() as u64 == count { Ok(bytes) } else { Err(Failure::Transfer("it ended early".into())) }
        })
    }

    /// Makes `to` a file with the size and the header of the safetensors `file`, and a hole for its values.
    pub(super) fn fetch_header(&self, file: &str, to: &Path) -> Result<(), Failure> {
        let size = self.metadata(file)?.size;
        let first = |count: u64| self.fetch_range(file, 0, count.min(size));
        let start = first(32)?;
        let header = WeightFiles::header_end(&start).map_or(Ok(start), first)?;
        Ok(hole(to, size)?.write_all(&header)?)
    }

    /// The same for a GGUF file. Only reading its header tells how long that is, so it comes in ever larger pieces.
    pub(super) fn fetch_gguf_header(&self, file: &str, to: &Path) -> Result<(), Failure> {
        let size = self.metadata(file)?.size;
        let (mut copy, mut have, mut needed) = (hole(to, size)?, 0, FIRST_PIECE);
        while have < needed.min(size) {
            let end = needed.max(2 * have).min(size);
            copy.write_all(&self.fetch_range(file, have, end)?)?;
            (have, needed) = (end, header_bytes(to).map_err(|error| std::io::Error::other(error.cause))?);
        }
        Ok(())
    }
}

/// Creates a file of `size` zeros, which take no room.
fn hole(path: &Path, size: u64) -> std::io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file = File::create(path)?;
    file.set_len(size).map(|()| file)
}

/// Makes a snapshot's file a `link` to its blob. Without links it is the blob itself, or a copy of one that other
/// snapshots may point to.
fn place(link: Option<&PathBuf>, blob: &Path, is_new: bool, pointer: &Path) -> std::io::Result<()> {
    pointer.parent().map_or(Ok(()), fs::create_dir_all)?;
    _ = fs::remove_file(pointer);
    if link.is_some_and(|link| std::os::unix::fs::symlink(link, pointer).is_ok()) {
        return Ok(());
    }
    if is_new {
        return fs::rename(blob, pointer);
    }
    let copy = blob.with_extension("incomplete");
    fs::copy(blob, &copy).and_then(|_| fs::rename(&copy, pointer))
}
