//! The pass of one image through a vision tower. It can stop after any layer and go on in a later step, so that a large
//! image does not hold up the running streams.

mod clipping;
mod layer;
mod patches;
mod projector;

use std::ops::Range;

use penstock_kernels::{Activation, BLOCK_TOKENS, Backend, Gate, KvCacheShape, Residual, Result};
use penstock_model::Model;
use penstock_model::spec::{self, MatrixSlot, VectorSlot};
use penstock_protocol::{Encode, Image, ImageKey, Normalization, Sides, VisionSetup};

use self::patches::Patches;
use super::linear::project;
use crate::load::{Matrix, load_tower};

/// The tower's output for an image, on the host: its rows' embeddings, and then what each level of DeepStack adds.
pub(super) type Encoded = Vec<Vec<f32>>;

pub(super) struct Tower<B: Backend> {
    weights: spec::Tower<Matrix<B>, B::Vector>,
    normalization: Normalization,
    most_patches: usize,
    /// The width of the residual stream.
    width: usize,
    /// The scratch KV cache, in which layers overwrite one another.
    cache: B::KvCache,
    buffers: Buffers<B>,
    unfinished: Option<Unfinished>,
}

struct Buffers<B: Backend> {
    /// The residual stream.
    hidden: B::Buffer,
    /// Whether `delta` has yet to be added to it. The next norm does that in the same kernel.
    pending: bool,
    normed: B::Buffer,
    delta: B::Buffer,
    wide: B::Buffer,
    angles: B::Buffer,
    /// A tower that clips its projections has two more as wide as `wide`.
    spare: Option<[B::Buffer; 2]>,
}

/// The image whose residual stream is in the buffers.
struct Unfinished {
    key: ImageKey,
    patches: Patches,
    next_layer: usize,
    deepstack: Encoded,
}

impl<B: Backend> Tower<B> {
    pub(super) fn new(
        backend: &B,
        model: &Model,
        spec: &spec::Tower<MatrixSlot, VectorSlot>,
        setup: VisionSetup,
    ) -> Result<Self> {
        let (rows, [narrow, wide]) = (setup.most_patches, spec.widths());
        // Each window starts a block of its own. An image one row high has the most windows.
        let windows = spec.window.map_or(0, |side| rows / spec.grid.merge.pow(2) / side + 2);
        let (blocks, dtype) = (rows.div_ceil(BLOCK_TOKENS) + windows, model.tower_cache_dtype(spec));
        let buffer = |width: usize| backend.buffer(rows, width);
        let buffers = Buffers {
            hidden: buffer(narrow)?,
            pending: false,
            normed: buffer(narrow)?,
            delta: buffer(narrow)?,
            wide: buffer(wide)?,
            angles: buffer((2 * spec.inv_freq.len()).max(1))?,
            spare: if spec.layers[0].clipping.is_some() { Some([buffer(wide)?, buffer(wide)?]) } else { None },
        };
        Ok(Self {
            weights: load_tower(backend, model, spec)?,
            normalization: setup.normalization,
            most_patches: rows,
            width: spec.width(),
            cache: backend.kv_cache(KvCacheShape { blocks, groups: vec![vec![spec.heads()]], dtype, codes: None })?,
            buffers,
            unfinished: None,
        })
    }

    /// Runs some layers, and returns the image's rows if the last was among them.
    pub(super) fn run(&mut self, backend: &B, Encode { key, image, layers }: &Encode) -> Result<Option<Encoded>> {
        if let Some(image) = image {
            let patches = self.embed(backend, image)?;
            self.unfinished = Some(Unfinished { key: *key, patches, next_layer: 0, deepstack: Vec::new() });
        }
        let mut image = self.unfinished.take().filter(|it| it.key == *key && it.next_layer == layers.start);
        let Unfinished { patches, next_layer, deepstack, .. } = image.as_mut().expect("an image goes on where it was");
        self.run_layers(backend, layers.clone(), patches, deepstack)?;
        *next_layer = layers.end;
        if layers.end < self.weights.layers.len() {
            self.unfinished = image;
            return Ok(None);
        }
        let embeddings = self.buffers.run_projector(backend, &self.weights.projector, patches, self.width)?;
        Ok(Some([embeddings].into_iter().chain(deepstack.drain(..)).collect()))
    }

    fn run_layers(&mut self, backend: &B, layers: Range<usize>, patches: &Patches, taken: &mut Encoded) -> Result<()> {
        for index in layers {
            self.run_layer(backend, index, patches)?;
            for (_, stages) in self.weights.deepstack.iter().filter(|(layer, _)| *layer == index) {
                taken.push(self.buffers.run_projector(backend, stages, patches, self.width)?);
            }
        }
        Ok(())
    }

    /// Takes the largest square image through one layer and the projector, so that the back end takes the scratch memory
    /// that those need.
    pub(super) fn warm_up(&mut self, backend: &B) -> Result<()> {
        let grid = self.weights.grid;
        let side = match (grid.sides, self.most_patches.isqrt()) {
            (Sides::Exactly(most) | Sides::AtMost(most), side) => side.min(most),
            (Sides::Any | Sides::Equal, side) => side,
        };
        let pixels = side / grid.merge * grid.merge * grid.patch;
        if grid.rows(pixels, pixels).is_none() {
            return Ok(());
        }
        let image = Image { hash: [0; 32], width: pixels, height: pixels, rgb: vec![0; 3 * pixels * pixels] };
        let patches = self.embed(backend, &image)?;
        self.run_layer(backend, self.weights.layers.iter().position(|it| !it.is_windowed).unwrap_or(0), &patches)?;
        self.buffers.run_projector(backend, &self.weights.projector, &patches, self.width).map(drop)
    }

    /// Starts the residual stream with the embeddings of the patches and of their positions.
    fn embed(&mut self, backend: &B, image: &Image) -> Result<Patches> {
        let (tower, Buffers { hidden, pending, normed, delta, wide, angles, .. }) = (&self.weights, &mut self.buffers);
        *pending = false;
        let patches = Patches::new(tower.grid, tower.window, image);
        let pixels = patches.pixels(image, tower.pixels, self.normalization);
        backend.write(&pixels, pixels.len() / patches.count(), wide)?;
        project(backend, wide, &tower.patches, hidden)?;
        if let Some((table, positions)) = &tower.positions {
            for (ids, weights) in patches.lookups(*positions) {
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
            backend.write_cos_sin(&mut patches.angles(&tower.inv_freq), tower.inv_freq.len(), 1.0, angles)?;
        }
        Ok(patches)
    }
}
