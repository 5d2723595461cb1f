//! The images of a decoder that reads them: the tower, the encoder cache, and which rows of a step they fill.

use std::collections::HashMap;
use std::ops::Range;

use penstock_kernels::{Backend, Batch, Input, Result};
use penstock_model::Model;
use penstock_model::spec::{Axis, ImageAttention, ImageTokens, Rotary};
use penstock_protocol::{Encode, ImageKey, PatchGrid, PlacedImage, VisionSetup};

use super::rows::Rows;
use super::tower::{Encoded, Tower};

pub(super) struct Images<B: Backend> {
    pub(super) tower: Tower<B>,
    grid: PatchGrid,
    pub(super) tokens: ImageTokens,
    /// The width of an encoded row.
    pub(super) width: usize,
    /// How many of the decoder's first layers have rows added to their output (DeepStack).
    pub(super) levels: usize,
    /// The encoder cache. The router decides what it keeps.
    encoded: HashMap<ImageKey, Encoded>,
    /// The step's rows that images fill, in order.
    pub(super) runs: Vec<Run>,
    /// Under M-RoPE, how far down and across its image each of the step's rows is. It may end before the rows do.
    offsets: Vec<[u32; 2]>,
    pub(super) bidirectional: Option<Bidirectional<B>>,
}

/// Neighbouring rows of a step, which take an image's rows from its `first` on.
pub(super) struct Run {
    pub(super) rows: Range<usize>,
    key: ImageKey,
    first: usize,
}

/// What a second attention needs, in which only the runs' rows ask.
pub(super) struct Bidirectional<B: Backend> {
    /// For each cache group. A run's keys reach to the end of its image.
    pub(super) batches: Vec<Batch>,
    pub(super) buffers: [B::Buffer; 2],
}

impl<B: Backend> Images<B> {
    /// A step has up to so many `rows`.
    pub(super) fn new(backend: &B, model: &Model, setup: VisionSetup, rows: usize) -> Result<Self> {
        let tower = model.tower().and_then(std::result::Result::ok).expect("the launcher has found the tower");
        let projected = model.spec.network.main.attentions().map(|attention| attention.input.weights.outputs());
        let widest = projected.max().unwrap_or(1);
        let bidirectional = match tower.in_decoder.attention {
            ImageAttention::Causal => None,
            ImageAttention::Bidirectional | ImageAttention::BidirectionalInWindows => Some(Bidirectional {
                batches: vec![Batch::default(); model.cache_groups.groups.len()],
                buffers: [backend.buffer(rows, widest)?, backend.buffer(rows, widest)?],
            }),
        };
        Ok(Self {
            tower: Tower::new(backend, model, tower, setup)?,
            grid: tower.grid,
            tokens: tower.in_decoder.clone(),
            width: model.spec.hidden_size(),
            levels: tower.deepstack.len(),
            encoded: HashMap::new(),
            runs: Vec::new(),
            offsets: Vec::new(),
            bidirectional,
        })
    }

    pub(super) fn encode(&mut self, backend: &B, evicted: &[ImageKey], encodes: &[Encode]) -> Result<()> {
        evicted.iter().for_each(|key| _ = self.encoded.remove(key));
        for encode in encodes {
            self.encoded.extend(self.tower.run(backend, encode)?.map(|encoded| (encode.key, encoded)));
        }
        Ok(())
    }

    /// Finds the images' rows among the step's `rows`, and gives all of those their positions. `sequences` has the
    /// images of each sequence in them.
    pub(super) fn place<'a>(&mut self, rows: &mut Rows, sequences: impl Iterator<Item = &'a [PlacedImage]>) {
        self.runs.clear();
        self.offsets.clear();
        self.bidirectional.iter_mut().flat_map(|it| &mut it.batches).for_each(Batch::clear);
        for (index, images) in sequences.enumerate().filter(|(_, images)| !images.is_empty()) {
            let span = rows.own[0].spans()[index].clone();
            let own = span.position..span.position + span.rows.len();
            let row_of = |position: usize| span.rows.start + position - own.start;
            for image in &images[PlacedImage::within(images, own.clone())] {
                let mut before = 0;
                for positions in &image.rows {
                    let (start, end) = (positions.start.max(own.start), positions.end.min(own.end));
                    if start < end {
                        let (filled, first) = (row_of(start)..row_of(end), before + start - positions.start);
                        rows.tokens[filled.clone()].fill(Input::Token(self.tokens.filler));
                        self.runs.push(Run { rows: filled, key: image.key, first });
                        for (batch, all) in self.bidirectional.iter_mut().flat_map(|it| &mut it.batches).zip(&rows.own)
                        {
                            assert_eq!(end, positions.end, "a chunk does not end within a bidirectional image");
                            batch.push(end - start, start, end, all.table(&all.spans()[index]));
                        }
                    }
                    before += positions.len();
                }
            }
            if !self.tokens.axes.is_empty() {
                self.offsets.resize(span.rows.start, [0; 2]);
                self.apply_mrope(images, &mut rows.positions[span.rows]);
            }
        }
    }

    /// Under M-RoPE all rows of an image have one position in time, and the text after it goes on from its longer side.
    /// So each image moves all later tokens back.
    fn apply_mrope(&mut self, images: &[PlacedImage], positions: &mut [u32]) {
        let sides = |image: &PlacedImage| self.grid.patches(image.width, image.height).map(|it| it / self.grid.merge);
        let (mut images, mut moved) = (images.iter().peekable(), 0);
        for position in positions {
            let at = *position as usize;
            while let Some(passed) = images.next_if(|image| image.span().end <= at) {
                let [down, across] = sides(passed);
                moved += down * across - down.max(across);
            }
            let (time, offsets) = match images.peek().filter(|image| image.span().start <= at) {
                Some(image) => {
                    let (start, [_, across]) = (image.span().start, sides(image));
                    (start, [(at - start) / across, (at - start) % across])
                }
                None => (at, [0; 2]),
            };
            *position = (time - moved) as u32;
            self.offsets.push(offsets.map(|offset| offset as u32));
        }
    }

    /// Corrects the `angles` of the `rows` that M-RoPE turns by their height and width too.
    pub(super) fn turn_by_offsets(&self, rotary: &Rotary, rows: &Rows, angles: &mut [f32]) {
        let (pairs, mut turned) = (rotary.inv_freq.len(), Vec::new());
        for (row, offsets) in self.offsets.iter().enumerate().filter(|(_, offsets)| **offsets != [0; 2]) {
            for (axis, offset) in [Axis::Height, Axis::Width].into_iter().zip(offsets) {
                turned.clear();
                rotary.append_angles(rows.positions[row] + offset, rows.lengths[row], &mut turned);
                let own = (0..pairs).filter(|&pair| self.tokens.axes[pair] == axis);
                own.for_each(|pair| angles[row * pairs + pair] = turned[pair]);
            }
        }
    }

    /// Appends the runs' rows of one `level`: zero for their embeddings, and then those of DeepStack.
    pub(super) fn gather(&self, level: usize, values: &mut Vec<f32>) {
        for Run { rows, key, first } in &self.runs {
            let encoded = self.encoded.get(key).expect("an image is encoded before its rows are read");
            values.extend_from_slice(&encoded[level][first * self.width..][..rows.len() * self.width]);
        }
    }

    /// For each of these `rows` of the step, its place among the rows of all runs. The range is empty for a token, so
    /// that [`Backend::sum_rows`] gives it zeros.
    pub(super) fn places(&self, rows: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
        let mut places = vec![0..0; self.runs.last().map_or(0, |run| run.rows.end)];
        for (place, row) in self.runs.iter().flat_map(|run| run.rows.clone()).enumerate() {
            places[row] = place..place + 1;
        }
        rows.map(|row| places.get(row).cloned().unwrap_or(0..0)).collect()
    }
}
