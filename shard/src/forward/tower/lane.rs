//! What the tower keeps of an image from one step to the next.

use std::sync::Arc;

use penstock_kernels::{BLOCK_TOKENS, Backend, KvCacheShape, Result};
use penstock_model::Model;
use penstock_model::spec::{self, MatrixSlot, VectorSlot};
use penstock_protocol::{Image, ImageKey, TowerSize};

use super::patches::Patches;

/// The tower's output for an image, on the host: its rows' embeddings, and then what each level of DeepStack adds.
pub(in crate::forward) type Encoded = Vec<Vec<f32>>;

/// Room for one image at a time.
pub(super) struct Lane<B: Backend> {
    pub(super) slices: Vec<Slice<B>>,
    /// The scratch KV cache, in which layers overwrite one another.
    pub(super) cache: B::KvCache,
    pub(super) unfinished: Option<Unfinished>,
}

pub(super) struct Slice<B: Backend> {
    /// The residual stream.
    pub(super) hidden: B::Buffer,
    /// The queries, keys and values for the next layer.
    pub(super) projected: B::Buffer,
    pub(super) angles: B::Buffer,
}

pub(super) struct Unfinished {
    pub(super) key: ImageKey,
    pub(super) image: Arc<Image>,
    pub(super) patches: Patches,
    pub(super) next_part: usize,
    pub(super) encoded: Encoded,
}

impl<B: Backend> Lane<B> {
    /// It holds an image of up to so many `patches`.
    pub(super) fn new(
        backend: &B,
        model: &Model,
        spec: &spec::Tower<MatrixSlot, VectorSlot>,
        size: TowerSize,
        patches: usize,
    ) -> Result<Self> {
        // Each window starts a block of its own. An image one row high has the most windows.
        let windows = spec.window.map_or(0, |side| patches / spec.grid.merge.pow(2) / side + 2);
        let (blocks, dtype) = (patches.div_ceil(BLOCK_TOKENS) + windows, model.tower_cache_dtype(spec));
        let slice = |index: usize| {
            let buffer = |width: usize| backend.buffer(size.slice(patches, index).len(), width);
            Ok(Slice {
                hidden: buffer(spec.width())?,
                projected: buffer(spec.layers[0].attention.body.input.weights.outputs())?,
                angles: buffer((2 * spec.inv_freq.len()).max(1))?,
            })
        };
        let shape = KvCacheShape { blocks: blocks.max(1), groups: vec![vec![spec.heads()]], dtype, codes: None };
        Ok(Self {
            slices: (0..size.slices(patches)).map(slice).collect::<Result<_>>()?,
            cache: backend.kv_cache(shape)?,
            unfinished: None,
        })
    }
}
