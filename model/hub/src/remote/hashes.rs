//! The hashes that the hub has of a file: SHA-256 of one in Git LFS, and Git's object id of any other.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

const SHA1_DIGITS: usize = 40;
const SHA256_DIGITS: usize = 64;

/// A mirror's ETag may be anything else.
pub(super) fn is_hash(tag: &str) -> bool {
    [SHA1_DIGITS, SHA256_DIGITS].contains(&tag.len()) && tag.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether `file` has this `hash`. Its length tells the function, but not whether Git's header comes first: mirrors
/// give a plain SHA-1 too, and Git can use SHA-256.
pub(super) fn has_hash(file: &Path, hash: &str) -> io::Result<bool> {
    let header = format!("blob {}\0", file.metadata()?.len());
    let is_it = |found: String| found.eq_ignore_ascii_case(hash);
    Ok(match hash.len() {
        SHA1_DIGITS => is_it(digest::<Sha1>(&header, file)?) || is_it(digest::<Sha1>("", file)?),
        _ => is_it(digest::<Sha256>("", file)?) || is_it(digest::<Sha256>(&header, file)?),
    })
}

/// The name for a file in the cache. An ETag that is no hash, such as a time and a size, may be another file's too.
pub(super) fn blob_name(file: &str, etag: &str) -> String {
    if is_hash(etag) { etag.to_owned() } else { format!("{etag}-{:.16}", hex(&Sha256::digest(file))) }
}

fn digest<D: Digest>(header: &str, file: &Path) -> io::Result<String> {
    let (mut hasher, mut reader) = (D::new_with_prefix(header), BufReader::with_capacity(1 << 18, File::open(file)?));
    while let bytes @ [_, ..] = reader.fill_buf()? {
        let count = bytes.len();
        hasher.update(bytes);
        reader.consume(count);
    }
    Ok(hex(&hasher.finalize()))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
