//! Ids for requests, replies and their items.

/// An id that no other reply or item has.
pub(crate) fn fresh_id(prefix: &str) -> String {
    format!("{prefix}_{:032x}", rand::random::<u128>())
}
