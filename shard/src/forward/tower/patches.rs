//! An image's patches, in the order in which the tower has them: window by window, and square by square within each.

use penstock_kernels::{BLOCK_TOKENS, Batch};
use penstock_model::spec::{PatchPositions, PixelOrder};
use penstock_protocol::{Image, Normalization, PatchGrid};

pub(super) struct Patches {
    grid: PatchGrid,
    /// How many the image has, down and across.
    sides: [usize; 2],
    /// The row and the column of each.
    places: Vec<[usize; 2]>,
    /// The batches for attention over the whole image, and within each window.
    pub(super) whole: Batch,
    pub(super) windows: Batch,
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
        let (mut places, mut windows, mut whole, mut blocks) = (Vec::new(), Batch::default(), Batch::default(), 0..);
        for corner in corners([0, 0], down.max(across), window) {
            places.extend(corners(corner, window, merge).flat_map(|square| corners(square, merge, 1)));
            let count = places.len() - windows.rows();
            windows.push(count, 0, count, &Vec::from_iter(blocks.by_ref().take(count.div_ceil(BLOCK_TOKENS))));
        }
        whole.push(places.len(), 0, places.len(), &Vec::from_iter(0..places.len().div_ceil(BLOCK_TOKENS) as u32));
        Self { grid, sides, places, whole, windows }
    }

    pub(super) fn count(&self) -> usize {
        self.places.len()
    }

    /// How many rows the tower gives for them: one for each square.
    pub(super) fn rows(&self) -> usize {
        self.count() / self.grid.merge.pow(2)
    }

    /// The indices of the squares, from the image's top left.
    pub(super) fn reading_order(&self) -> Vec<u32> {
        let mut order = Vec::from_iter(0..self.rows() as u32);
        order.sort_by_key(|&square| self.places[square as usize * self.grid.merge.pow(2)]);
        order
    }

    /// A row of normalized values for each patch.
    pub(super) fn pixels(&self, image: &Image, order: PixelOrder, normalization: Normalization) -> Vec<f32> {
        let Normalization { rescale, mean, std } = normalization;
        let levels: [[f32; 256]; 3] = std::array::from_fn(|channel| {
            std::array::from_fn(|byte| {
                let value = (byte as f32 * rescale - mean[channel]) / std[channel];
                if order == PixelOrder::Interleaved { 2.0 * (value - 0.5) } else { value }
            })
        });
        let (side, mut values) = (self.grid.patch, Vec::with_capacity(image.rgb.len()));
        for &[row, column] in &self.places {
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

    /// Each patch's angles under axial RoPE.
    pub(super) fn angles(&self, inv_freq: &[f32]) -> Vec<f32> {
        let by_axis = |place: &[usize; 2]| inv_freq.chunks(inv_freq.len() / 2).zip(*place);
        let turned = self.places.iter().flat_map(by_axis);
        turned.flat_map(|(frequencies, at)| frequencies.iter().map(move |frequency| at as f32 * frequency)).collect()
    }

    /// The lookups that add up to the patches' position embeddings.
    pub(super) fn lookups(&self, positions: PatchPositions) -> Vec<Lookup> {
        let ids = |id: &dyn Fn([usize; 2]) -> usize| Vec::from_iter(self.places.iter().map(|&at| id(at) as u32));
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
                    let weights =
                        self.places.iter().map(|&[row, column]| tap(0, row, down).1 * tap(1, column, right).1);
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
