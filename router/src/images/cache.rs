//! The tiles of recent images. A chat sends its images again with every turn, and need not have them decoded again.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use penstock_protocol::Image;

/// It bounds the search, however small the images are.
const MOST_ENTRIES: usize = 1024;

pub(super) type Tiles = Vec<Arc<Image>>;

/// The least recently used entry is the first, and leaves first.
pub(super) struct TileCache {
    entries: Mutex<VecDeque<(blake3::Hash, Tiles)>>,
    most_bytes: usize,
}

fn bytes_of(tiles: &Tiles) -> usize {
    tiles.iter().map(|tile| tile.rgb.len()).sum()
}

impl TileCache {
    pub(super) fn new(most_bytes: usize) -> Self {
        Self { entries: Mutex::default(), most_bytes }
    }

    /// The prefix cache's `salt` keeps clients apart here too, so that none can time what another has sent.
    pub(super) fn key(file: blake3::Hash, salt: Option<&str>) -> blake3::Hash {
        let salt = blake3::hash(salt.unwrap_or_default().as_bytes());
        blake3::keyed_hash(salt.as_bytes(), file.as_bytes())
    }

    pub(super) fn get(&self, key: blake3::Hash) -> Option<Tiles> {
        let mut entries = self.entries.lock();
        let index = entries.iter().position(|(own, _)| *own == key)?;
        let (_, tiles) = entries.remove(index)?;
        entries.push_back((key, tiles.clone()));
        Some(tiles)
    }

    pub(super) fn insert(&self, key: blake3::Hash, tiles: &Tiles) {
        let Some(room) = self.most_bytes.checked_sub(bytes_of(tiles)) else { return };
        let mut entries = self.entries.lock();
        entries.retain(|(own, _)| *own != key);
        let mut held: usize = entries.iter().map(|(_, tiles)| bytes_of(tiles)).sum();
        while (held > room || entries.len() >= MOST_ENTRIES)
            && let Some((_, oldest)) = entries.pop_front()
        {
            held -= bytes_of(&oldest);
        }
        entries.push_back((key, tiles.clone()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_tiles_leave_and_a_salt_keeps_clients_apart() {
        let (cache, key) = (TileCache::new(9), |name: &str| TileCache::key(blake3::hash(name.as_bytes()), None));
        let tiles = |width| vec![Arc::new(Image { hash: [0; 32], width, height: 1, rgb: vec![0; 3 * width] })];
        ["a", "b", "c"].into_iter().for_each(|name| cache.insert(key(name), &tiles(1)));
        assert_eq!(cache.get(key("a")), Some(tiles(1)));
        cache.insert(key("d"), &tiles(2));
        cache.insert(key("too large"), &tiles(4));
        let kept = ["a", "b", "c", "d", "too large"].map(|name| cache.get(key(name)).is_some());
        assert_eq!(kept, [true, false, false, true, false]);
        assert_eq!(cache.get(TileCache::key(blake3::hash(b"a"), Some("another client"))), None);
    }
}
