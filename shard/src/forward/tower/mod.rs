//! The pass of an image through a vision tower. Its patches go through each layer in slices. The pass can stop after any
//! slice and go on in a later step, so that a large image does not hold up the running streams.

mod buffers;
mod clipping;
mod lane;
mod layer;
mod patches;
mod projector;

use std::ops::Range;
use std::sync::Arc;

use penstock_kernels::{Activation, Backend, Gate, Residual, Result};
use penstock_model::Model;
use penstock_model::spec::{self, MatrixSlot, VectorSlot};
use penstock_protocol::{Encode, Image, ImageKey, Normalization, Sides, TowerSize, VisionSetup};

use self::buffers::Buffers;
pub(super) use self::lane::Encoded;
use self::lane::{Lane, Slice, Unfinished};
use self::layer::Layer;
use self::patches::Patches;
use super::linear::project;
use crate::load::{Matrix, load_tower};

pub(super) struct Tower<B: Backend> {
    weights: spec::Tower<Matrix<B>, B::Vector>,
    normalization: Normalization,
    size: TowerSize,
    /// The width of the residual stream.
    width: usize,
    buffers: Buffers<B>,
    lanes: [Lane<B>; 2],
}

impl<B: Backend> Tower<B> {
    pub(super) fn new(
        backend: &B,
        model: &Model,
        spec: &spec::Tower<MatrixSlot, VectorSlot>,
        VisionSetup { normalization, size }: VisionSetup,
    ) -> Result<Self> {
        let [small, large] = size.lanes().map(|patches| Lane::new(backend, model, spec, size, patches));
        Ok(Self {
            weights: load_tower(backend, model, spec)?,
            normalization,
            size,
            width: spec.width(),
            buffers: Buffers::new(backend, spec, size.slice_patches)?,
            lanes: [small?, large?],
        })
    }

    /// Runs some parts, and returns the image's rows if the last was among them.
    pub(super) fn run(&mut self, backend: &B, Encode { key, image, parts }: &Encode) -> Result<Option<Encoded>> {
        if let Some(image) = image {
            let image = self.begin(*key, image.clone());
            let lane = self.size.lane(image.patches.count());
            self.lanes[lane].unfinished = Some(image);
        }
        let is_next = |image: &mut Unfinished| image.key == *key && image.next_part == parts.start;
        let image = self.lanes.iter_mut().find_map(|lane| lane.unfinished.take_if(is_next));
        let mut image = image.expect("an image goes on where it was");
        let patches = image.patches.count();
        for part in parts.clone() {
            let (pass, slice) = self.size.locate(patches, part);
            self.run_part(backend, &mut image, pass, slice)?;
        }
        if self.size.locate(patches, parts.end).0 > self.weights.layers.len() {
            return Ok(Some(image.encoded));
        }
        self.lanes[self.size.lane(patches)].unfinished = Some(Unfinished { next_part: parts.end, ..image });
        Ok(None)
    }

    fn begin(&self, key: ImageKey, image: Arc<Image>) -> Unfinished {
        let patches = Patches::new(self.weights.grid, self.weights.window, &image);
        Unfinished { key, image, patches, next_part: 0, encoded: vec![Vec::new(); 1 + self.weights.deepstack.len()] }
    }

    /// A slice can attend only once all slices have their keys. So each pass ends with the next layer's projections, and
    /// the next pass begins by caching those of all slices.
    fn run_part(&mut self, backend: &B, image: &mut Unfinished, pass: usize, index: usize) -> Result<()> {
        let (count, Unfinished { image, patches, encoded, .. }) = (image.patches.count(), image);
        let (lane, own) = (self.size.lane(count), self.size.slice(count, index));
        if pass == 0 {
            self.embed(backend, image, patches, own.clone(), [lane, index])?;
        }
        let Self { weights: tower, size, width, buffers, lanes, .. } = self;
        let (Lane { slices, cache, .. }, layer) = (&mut lanes[lane], |index| Layer { tower, index, width: *width });
        if let Some(done) = pass.checked_sub(1) {
            if index == 0 {
                for (index, slice) in slices[..size.slices(count)].iter_mut().enumerate() {
                    layer(done).cache_keys(backend, slice, patches, size.slice(count, index), cache)?;
                }
            }
            layer(done).finish(backend, buffers, &mut slices[index], patches, own.clone(), cache)?;
            let levels = tower.deepstack.iter().zip(1..).filter(|((after, _), _)| *after == done);
            let last = (pass == tower.layers.len()).then_some((&tower.projector, 0));
            for (stages, level) in levels.map(|((_, stages), level)| (stages, level)).chain(last) {
                buffers.add_and_norm(backend, &mut slices[index].hidden, None)?;
                let rows = buffers.run_projector(backend, stages, own.len(), tower.grid.merge.pow(2), *width)?;
                patches.place_rows(own.clone(), &rows, &mut encoded[level]);
            }
        }
        match pass < tower.layers.len() {
            true => layer(pass).begin(backend, buffers, &mut slices[index]),
            false => Ok(()),
        }
    }

    /// Takes a slice of the largest square image through a layer and the projector, so that the back end takes the
    /// scratch memory that those need.
    pub(super) fn warm_up(&mut self, backend: &B) -> Result<()> {
        let grid = self.weights.grid;
        let side = match (grid.sides, self.size.most_patches.isqrt()) {
            (Sides::Exactly(most) | Sides::AtMost(most), side) => side.min(most),
            (Sides::Any | Sides::Equal, side) => side,
        };
        let pixels = side / grid.merge * grid.merge * grid.patch;
        if grid.rows(pixels, pixels).is_none() {
            return Ok(());
        }
        let image = Image { hash: [0; 32], width: pixels, height: pixels, rgb: vec![0; 3 * pixels * pixels] };
        let mut image = self.begin([0; 32], Arc::new(image));
        for slice in 0..self.size.slices(image.patches.count()) {
            self.run_part(backend, &mut image, 0, slice)?;
        }
        let whole = self.weights.layers.iter().position(|it| !it.is_windowed).unwrap_or(0);
        [whole + 1, self.weights.layers.len()]
            .into_iter()
            .try_for_each(|pass| self.run_part(backend, &mut image, pass, 0))
    }

    /// Starts the residual stream of a slice, which has the `own` patches, with their embeddings and their positions'.
    fn embed(
        &mut self,
        backend: &B,
        image: &Image,
        patches: &Patches,
        own: Range<usize>,
        [lane, index]: [usize; 2],
    ) -> Result<()> {
        let (tower, Buffers { normed, delta, wide, .. }) = (&self.weights, &mut self.buffers);
        let Slice { hidden, angles, .. } = &mut self.lanes[lane].slices[index];
        let pixels = patches.pixels(own.clone(), image, tower.pixels, self.normalization);
        backend.write(&pixels, pixels.len() / own.len(), wide)?;
        project(backend, wide, &tower.patches, hidden)?;
        if let Some((table, positions)) = &tower.positions {
            for (ids, weights) in patches.lookups(own.clone(), *positions) {
                backend.embed(table, &ids, 1.0, delta)?;
                if let Some(weights) = weights {
                    backend.write(&weights, 1, normed)?;
                    let activation = Activation::Identity;
                    backend.gate(delta, Gate { by: normed, columns: 0..1, span: self.width, activation })?;
                }
                backend.add_norm(hidden, Some(delta), None, Residual::Sum, normed)?;
            }
        }
        if let Some(norm) = &tower.norm {
            backend.add_norm(hidden, None, Some(norm), Residual::Normed, normed)?;
        }
        if !tower.inv_freq.is_empty() {
            backend.write_cos_sin(&mut patches.angles(own, &tower.inv_freq), tower.inv_freq.len(), 1.0, angles)?;
        }
        Ok(())
    }
}
