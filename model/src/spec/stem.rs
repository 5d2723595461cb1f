//! The start of an encoder that reads audio.

use super::slots::Linear;

/// How many neighbouring frames each convolution of a [`Stem`] reads.
pub const STEM_KERNEL: usize = 3;

/// Two convolutions over a spectrogram's frames, each followed by GELU. The second has a stride of two. A weight's row
/// has each input channel's taps side by side, so a convolution is a matmul of the unfolded frames (im2col).
///
/// The result is added to the stack's embeddings, whose ids are then the positions.
pub struct Stem<M, V> {
    pub mel_bins: usize,
    pub first: Linear<M, V>,
    pub second: Linear<M, V>,
}
