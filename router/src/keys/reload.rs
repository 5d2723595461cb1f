//! Follows the file of API keys. It is read again and again rather than watched for events, which a Kubernetes secret, a
//! bind mount and a network file system do not all send.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use penstock_protocol::LoadError;
use tracing::{error, info, warn};

use super::file;
use super::table::KeyTable;

const INTERVAL: Duration = Duration::from_millis(500);

pub(super) fn load_and_watch(table: &Arc<KeyTable>, path: PathBuf) -> Result<(), LoadError> {
    let text = file::read(&path)?;
    apply(table, &path, &text)?;
    let table = Arc::downgrade(table);
    let watch = move || {
        let (mut handled, mut last) = (Ok(text.clone()), Ok(text));
        loop {
            std::thread::sleep(INTERVAL);
            let Some(table) = table.upgrade() else { return };
            let now = file::read(&path).map_err(|error| error.cause);
            // A file that is half written could lack a key, or a key's limits, so it must read the same twice.
            if now == last && now != handled {
                let result = now.clone().and_then(|text| apply(&table, &path, &text).map_err(|error| error.cause));
                if let Err(cause) = &result {
                    error!("{cause}; the API keys stay as they were");
                }
                metrics::gauge!("penstock_keys_file_broken").set(u8::from(result.is_err()));
                handled = now.clone();
            }
            last = now;
        }
    };
    let spawned = std::thread::Builder::new().name("keys".into()).spawn(watch);
    spawned
        .map(drop)
        .map_err(|error| LoadError::new(format!("cannot start a thread: {error}"), "Check the limit on those."))
}

fn apply(table: &KeyTable, path: &Path, text: &str) -> Result<(), LoadError> {
    let entries = file::parse(path, text)?;
    let count = entries.len();
    table.replace(entries)?;
    match table.count() {
        0 => warn!("{} has no API keys, so every request is refused until it has one", path.display()),
        _ => info!("API keys in {}: {count}", path.display()),
    }
    Ok(())
}
