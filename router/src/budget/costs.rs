//! Upper bounds on the memory that work takes.

/// The memory that tokenizing takes for each byte of a text.
const TOKENIZING_COST: usize = 256;

/// The memory for rendering and tokenizing texts of these `lengths`, one after another.
pub(crate) fn tokenizing(lengths: impl IntoIterator<Item = usize>) -> usize {
    let (longest, all) = lengths.into_iter().fold((0, 0), |(longest, all), length| (length.max(longest), all + length));
    TOKENIZING_COST * (longest + (all - longest) / 8)
}
