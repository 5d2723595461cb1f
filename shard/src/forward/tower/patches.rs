//! An image's patches, in the order in which the tower has them: window by window, and square by square within each.

use std::ops::Range;

use penstock_kernels::{BLOCK_TOKENS, Batch};
use penstock_model::spec::{PatchPositions, PixelOrder};
use penstock_protocol::{Image, Normalization, PatchGrid};

pub(super) struct Patches {
    grid: PatchGrid,
    /// How many the image has, down and across.
    sides: [usize; 2],
    /// The row and the column of each.
    places: Vec<[usize; 2]>,
    windows: Vec<Window>,
    whole: [Window; 1],
    /// The blocks of the KV cache, in order.
    table: Vec<u32>,
}

/// Patches that attend to each other, and the first of their blocks.
struct Window {
    patches: Range<usize>,
    block: usize,
}

/// A row of a table for each patch, and what those rows are multiplied by.
type Lookup = (Vec<u32>, Option<Vec<f32>>);

impl Patches {
    /// A `window` has so many squares on each side.
    pub(super) fn new(grid: PatchGrid, window: Option<usize>, image: &Image) -> Self {
        assert!(grid.rows(image.width, image.height).is_some(), "the router has checked the image's size");
        let sides @ [down, across] = grid.patches(image.width, image.height);
        let (merge, window) = (grid.merge, window.map_or(down.max(across), |side| side * grid.merge));
        let corners = |[top, left]: [usize; 2], side: usize, step: usize| {
            let columns = (left..across.min(left + side)).step_by(step);
            (top..down.min(top + side)).step_by(step).flat_map(move |row| columns.clone().map(move |at| [row, at]))
        };
        let (mut places, mut windows, mut block) = (Vec::new(), Vec::new(), 0);
        for corner in corners([0, 0], down.max(across), window) {
            let first = places.len();
            places.extend(corners(corner, window, merge).flat_map(|square| corners(square, merge, 1)));
            windows.push(Window { patches: first..places.len(), block });
            block += (places.len() - first).div_ceil(BLOCK_TOKENS);
        }
        let whole = [Window { patches: 0..places.len(), block: 0 }];
        Self { grid, sides, places, windows, whole, table: Vec::from_iter(0..block as u32) }
    }

    pub(super) fn count(&self) -> usize {
        self.places.len()
    }

    /// The batch that writes the keys of the `own` patches, after those of the patches before them.
    pub(super) fn storing(&self, own: Range<usize>, is_windowed: bool) -> Batch {
        let mut batch = Batch::default();
        for (window, within) in self.windows_of(own, is_windowed) {
            batch.push(within.len(), within.start, within.end, &self.table[window.block..]);
        }
        batch
    }

    /// The batch in which they attend to the whole image, or to their windows.
    pub(super) fn attending(&self, own: Range<usize>, is_windowed: bool) -> Batch {
        let mut batch = Batch::default();
        for (window, within) in self.windows_of(own, is_windowed) {
            batch.push(within.len(), 0, window.patches.len(), &self.table[window.block..]);
        }
        batch
    }

    /// Each window that the `own` patches reach into, with their positions in it.
    fn windows_of(&self, own: Range<usize>, is_windowed: bool) -> impl Iterator<Item = (&Window, Range<usize>)> {
        let windows = if is_windowed { &self.windows[..] } else { &self.whole };
        let reached = windows[windows.partition_point(|window| window.patches.end <= own.start)..].iter();
        reached.take_while(move |window| window.patches.start < own.end).map(move |window| {
            let Range { start, end } = window.patches;
            (window, own.start.max(start) - start..own.end.min(end) - start)
        })
    }

    /// Copies the `rows` that the squares of the `own` patches give to their places among the `image`'s rows, which go
    /// from its top left.
    pub(super) fn place_rows(&self, own: Range<usize>, rows: &[f32], image: &mut Vec<f32>) {
        let (merge, square) = (self.grid.merge, self.grid.merge.pow(2));
        let width = rows.len() / (own.len() / square);
        image.resize(self.count() / square * width, 0.0);
        for (&[row, column], values) in self.places[own].iter().step_by(square).zip(rows.chunks(width)) {
            image[(row / merge * (self.sides[1] / merge) + column / merge) * width..][..width].copy_from_slice(values);
        }
    }

    /// A row of normalized values for each of the `own` patches.
    pub(super) fn pixels(
        &self,
        own: Range<usize>,
        image: &Image,
        order: PixelOrder,
        normalization: Normalization,
    ) -> Vec<f32> {
        let Normalization { rescale, mean, std } = normalization;
        let levels: [[f32; 256]; 3] = std::array::from_fn(|channel| {
            std::array::from_fn(|byte| {
                let value = (byte as f32 * rescale - mean[channel]) / std[channel];
                if order == PixelOrder::Interleaved { 2.0 * (value - 0.5) } else { value }
            })
        });
        let (side, mut values) = (self.grid.patch, Vec::with_capacity(3 * own.len() * self.grid.patch.pow(2)));
        for &[row, column] in &self.places[own] {
            let starts = (row * side..(row + 1) * side).map(|line| 3 * (line * image.width + column * side));
            let lines = starts.map(|start| image.rgb[start..][..3 * side].as_chunks::<3>().0);
            let level = |channel: usize, pixel: &[u8; 3]| levels[channel][usize::from(pixel[channel])];
            match order {
                PixelOrder::Planar { frames } => {
                    for channel in (0..3).flat_map(|channel| std::iter::repeat_n(channel, frames)) {
                        lines.clone().for_each(|line| values.extend(line.iter().map(|pixel| level(channel, pixel))));
                    }
                }
                PixelOrder::Interleaved => {
                    values.extend(lines.flatten().flat_map(|pixel| [0, 1, 2].map(|channel| level(channel, pixel))));
                }
            }
        }
        values
    }

    /// Their angles under axial RoPE.
    pub(super) fn angles(&self, own: Range<usize>, inv_freq: &[f32]) -> Vec<f32> {
        let by_axis = |place: &[usize; 2]| inv_freq.chunks(inv_freq.len() / 2).zip(*place);
        let turned = self.places[own].iter().flat_map(by_axis);
        turned.flat_map(|(frequencies, at)| frequencies.iter().map(move |frequency| at as f32 * frequency)).collect()
    }

    /// The lookups that add up to their position embeddings.
    pub(super) fn lookups(&self, own: Range<usize>, positions: PatchPositions) -> Vec<Lookup> {
        let places = &self.places[own];
        let ids = |id: &dyn Fn([usize; 2]) -> usize| Vec::from_iter(places.iter().map(|&at| id(at) as u32));
        match positions {
            PatchPositions::ByAxis(count) => {
                vec![(ids(&|[_, column]| column), None), (ids(&|[row, _]| count + row), None)]
            }
            PatchPositions::Nearest(side) => {
                let cell = |axis: usize, at: usize| at * side / self.sides[axis];
                vec![(ids(&|[row, column]| cell(0, row) * side + cell(1, column)), None)]
            }
            PatchPositions::Bilinear(side) => {
                // The row or column of the table before or after a patch's, with its weight.
                let tap = |axis: usize, at: usize, after: usize| {
                    let exact = (at * (side - 1)) as f32 / (self.sides[axis] - 1).max(1) as f32;
                    ((exact as usize + after).min(side - 1), 1.0 - (exact.fract() - after as f32).abs())
                };
                let corner = |[down, right]: [usize; 2]| {
                    let weights = places.iter().map(|&[row, column]| tap(0, row, down).1 * tap(1, column, right).1);
                    (
                        ids(&|[row, column]| tap(0, row, down).0 * side + tap(1, column, right).0),
                        Some(weights.collect()),
                    )
                };
                [[0, 0], [0, 1], [1, 0], [1, 1]].map(corner).into()
            }
        }
    }
}
