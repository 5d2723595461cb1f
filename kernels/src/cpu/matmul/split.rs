//! Cuts a matrix's panels into *runs*, one for each task of a block of rows.

use std::ops::Range;

use super::kernel::Kernel;
use super::task::most_panels;
use crate::cpu::matrix::Shape;
use crate::cpu::thread_pool::share;

/// With fewer tiles than this for each run, one more or less would leave threads waiting.
const PLENTY_OF_TILES: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Split {
    panels: usize,
    /// A run is a whole number of these many panels.
    unit: usize,
    pub(super) runs: usize,
}

impl Split {
    /// For blocks of so many `rows`, read as so many `streams`, each of which so many threads share.
    pub(super) fn among<R: Kernel>(shape: Shape, rows: usize, streams: usize, sharers: usize) -> Self {
        let tile = streams * shape.panels_per_vector();
        let runs = shape.panels().div_ceil(most_panels(shape, rows).max(tile)).next_multiple_of(sharers);
        Self::into_runs::<R>(shape, streams, runs, sharers)
    }

    /// Into at most so many `runs`, which so many threads share.
    pub(super) fn into_runs<R: Kernel>(shape: Shape, streams: usize, runs: usize, sharers: usize) -> Self {
        // A run never separates a gate's panel from the one that it multiplies.
        let [tile, least] = [streams, R::LEAST_STREAMS].map(|streams| streams * shape.panels_per_vector());
        let (panels, tiles) = (shape.panels(), shape.panels().div_ceil(tile));
        // Whole tiles are the fastest, unless they are too few to share evenly.
        let unit = if tiles.is_multiple_of(sharers) || tiles >= PLENTY_OF_TILES * sharers { tile } else { least };
        Self { panels, unit, runs: runs.min(panels.div_ceil(unit)) }
    }

    pub(super) fn panels_of(self, run: usize) -> Range<usize> {
        let units = share(self.panels.div_ceil(self.unit), self.runs, run);
        units.start * self.unit..self.panels.min(units.end * self.unit)
    }
}

#[cfg(test)]
mod tests {
    use super::super::floats::Floats;
    use super::super::reading::WIDE;
    use super::*;
    use crate::Fusion;
    use crate::cpu::matrix::Format;
    use crate::cpu::simd::Portable;
    use crate::cpu::thread_pool::part_of;

    /// The panels that each thread starts with in one stream's decode, with AVX-512's sixteen outputs to a panel.
    fn panels_of_threads(outputs: usize, inputs: usize, fusion: Fusion, threads: usize) -> Vec<usize> {
        let shape = Shape { outputs, inputs, fusion, lanes: 16, format: Format::Compact };
        let split = Split::among::<Floats<Portable, f32>>(shape, 1, WIDE, threads);
        let runs = Vec::from_iter((0..split.runs).map(|run| split.panels_of(run)));
        assert!(runs.iter().flat_map(Range::clone).eq(0..shape.panels()));
        Vec::from_iter(
            (0..threads).map(|thread| runs[part_of(split.runs, threads, thread)].iter().map(Range::len).sum()),
        )
    }

    #[test]
    fn each_of_64_threads_has_an_equal_part_of_every_matrix_of_a_1b_model() {
        assert_eq!(panels_of_threads(3072, 2048, Fusion::Stacked, 64), [3; 64]);
        assert_eq!(panels_of_threads(2048, 2048, Fusion::Stacked, 64), [2; 64]);
        assert_eq!(panels_of_threads(8192, 2048, Fusion::Gated, 64), [16; 64]);
        assert_eq!(panels_of_threads(2048, 8192, Fusion::Stacked, 64), [2; 64]);
    }

    #[test]
    fn no_thread_has_much_more_than_its_share() {
        for (outputs, threads) in
            [576, 960, 1600, 4096, 128_256].into_iter().flat_map(|it| (1..70).map(move |n| (it, n)))
        {
            let most = panels_of_threads(outputs, 960, Fusion::Stacked, threads).into_iter().max().unwrap();
            assert!(most <= (outputs / 16 * 9 / 8).div_ceil(threads), "{outputs} outputs on {threads} threads: {most}");
        }
    }
}
