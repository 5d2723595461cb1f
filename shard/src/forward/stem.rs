//! The convolutions in front of an encoder that reads audio. The host unfolds their inputs, and each is then a matmul.

use penstock_kernels::{Activation, Backend, Result};
use penstock_model::spec::{STEM_KERNEL, Stem};
use penstock_protocol::{Audio, Source};

use super::buffers::Buffers;
use super::linear::project_and_activate;
use crate::load::Matrix;

/// Leaves a row in `delta` for each position of the `sources`. One without audio, as in a warm-up, is all zeros.
pub(super) fn convolve<B: Backend>(
    backend: &B,
    stem: &Stem<Matrix<B>, B::Vector>,
    sources: &[Source],
    Buffers { wide, delta, values: unfolded, .. }: &mut Buffers<B>,
) -> Result<()> {
    let mut convolved = Vec::new();
    for source in sources {
        let (positions, bins) = (source.positions(), stem.mel_bins);
        let zeros = vec![0.0; source.tokens.len() * Audio::STRIDE * bins];
        unfolded.clear();
        unfold(source.audio.as_ref().map_or(&zeros, |audio| &audio.features), bins, 1, unfolded);
        let mut frames = Vec::new();
        // The buffers have a row for each position, and there are more frames than that.
        for rows in unfolded.chunks(positions * bins * STEM_KERNEL) {
            backend.write(rows, bins * STEM_KERNEL, wide)?;
            project_and_activate(backend, wide, &stem.first, Activation::Gelu, delta)?;
            frames.append(&mut backend.read(delta)?);
        }
        convolved.push((frames.len() / positions / Audio::STRIDE, frames));
    }
    unfolded.clear();
    convolved.iter().for_each(|(width, frames)| unfold(frames, *width, Audio::STRIDE, unfolded));
    backend.write(unfolded, convolved[0].0 * STEM_KERNEL, wide)?;
    project_and_activate(backend, wide, &stem.second, Activation::Gelu, delta)
}

/// Appends a row for every `stride`th frame, with each channel's value before that frame, in it and after it.
fn unfold(frames: &[f32], channels: usize, stride: usize, rows: &mut Vec<f32>) {
    let (padding, start) = (vec![0.0; channels], rows.len());
    let frame = |index: Option<usize>| index.and_then(|it| frames.chunks_exact(channels).nth(it)).unwrap_or(&padding);
    rows.resize(start + frames.len() / stride * STEM_KERNEL, 0.0);
    for (row, middle) in rows[start..].chunks_exact_mut(channels * STEM_KERNEL).zip((0_usize..).step_by(stride)) {
        let [before, own, after] = [middle.checked_sub(1), Some(middle), Some(middle + 1)].map(frame);
        for (taps, ((before, own), after)) in row.as_chunks_mut().0.iter_mut().zip(before.iter().zip(own).zip(after)) {
            *taps = [*before, *own, *after];
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_beyond_either_end_are_zeros() {
        let unfolded = |stride| {
            let mut rows = Vec::new();
            unfold(&[1.0, 5.0, 2.0, 6.0, 3.0, 7.0, 4.0, 8.0], 2, stride, &mut rows);
            rows.iter().map(f32::to_string).collect::<String>()
        };
        assert_eq!(unfolded(1), ["012056", "123567", "234678", "340780"].concat());
        assert_eq!(unfolded(2), ["012056", "234678"].concat());
    }
}
