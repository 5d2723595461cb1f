//! What a model's vision tower costs.

use penstock_ops::{Dtype, Heads};
use penstock_protocol::{ImageLimits, LoadError, Sides, TowerSize};

use super::Model;
use crate::gguf::ImageSettings;
use crate::spec::{Editor, ImageAttention, Part};
use crate::vision::{TileBound, TowerSpec};

/// A processor's bound of up to this many patches is kept, however little memory is spare. Only Qwen's is larger.
const FIXED_PATCHES: usize = 12_288;
/// A larger bound is lowered to what the memory allows, but not below this.
const FEWEST_PATCHES: usize = 4096;
/// The most patches that go through a layer together, on the CPU and on a GPU. More would be no faster.
const SLICE_PATCHES: [usize; 2] = [1024, 8192];
/// The most that a shard's encoder cache holds of images that no request is waiting for.
const ENCODER_CACHE_BYTES: usize = 512 << 20;

impl Model {
    /// Its vision tower, or the reason why that cannot be used. It is `None` for a model that never had one.
    pub fn tower(&self) -> Option<Result<&TowerSpec, &LoadError>> {
        self.vision.as_ref().map(|vision| vision.as_ref().map(|it| &it.tower))
    }

    /// The settings that stand in for `config.json` and for the processor's files, if the tower is an `mmproj` file's.
    pub fn converted_image_settings(&self) -> Option<&ImageSettings> {
        self.vision.as_ref()?.as_ref().ok()?.converted.as_ref()
    }

    /// Makes the memory plan count the tower, if there is a `bound`, and returns the bound before.
    pub fn plan_for_images(&mut self, bound: Option<TileBound>) -> Option<TileBound> {
        std::mem::replace(&mut self.tile_bound, bound)
    }

    /// As [`Model::tower_bytes`], if the tower is to be loaded.
    pub(crate) fn planned_tower_bytes(&self, shards: usize) -> Vec<usize> {
        self.tile_bound.map_or(vec![0; shards], |_| self.tower_bytes(shards))
    }

    /// What the tower's weights take on each of so many `shards`. They are no part of [`Model::weight_bytes`].
    pub fn tower_bytes(&self, shards: usize) -> Vec<usize> {
        let of_shard = |tower: &TowerSpec, rank| {
            let Ok(mut own) = tower.fill(&mut Editor(|_: &mut Part| {}));
            own.split(rank, shards);
            self.bytes_of_all(&own.slots())
        };
        (0..shards).map(|rank| self.tower().and_then(Result::ok).map_or(0, |tower| of_shard(tower, rank))).collect()
    }

    /// The type of the tower's keys and values, by the rules of [`Model::cache_dtype`].
    pub fn tower_cache_dtype(&self, tower: &TowerSpec) -> Dtype {
        match self.format_of(&tower.layers[0].attention.body.input.weights).dtype() {
            dtype if self.on_gpu => dtype,
            Dtype::F32 if self.cache_dtype() == Dtype::F32 => Dtype::F32,
            _ => Dtype::F16,
        }
    }

    /// The limits on images, if the tower is to be loaded, and the bytes of a shard's buffers for the largest. Those may
    /// take `buffer_bytes` of its device, and the encoder cache `cache_bytes` of the host.
    pub(crate) fn image_limits(&self, buffer_bytes: usize, cache_bytes: usize) -> Option<(ImageLimits, usize)> {
        let (tower, bound) = self.tower()?.ok().zip(self.tile_bound)?;
        let (heads @ Heads { num_heads, head_dim, .. }, [narrow, wide]) = (tower.heads(), tower.widths());
        let wide_buffers = if tower.layers[0].clipping.is_some() { 3 } else { 1 };
        let slice_bytes = (2 * narrow + wide_buffers * wide) * size_of::<f32>();
        // Between layers a patch keeps its residual stream, its projections and its angles, and is in the KV cache.
        let projected = tower.layers[0].attention.body.input.weights.outputs();
        let kept_bytes = (tower.width() + projected + 2 * tower.inv_freq.len() + heads.kv_width()) * size_of::<f32>();
        // Small images get a lane that is a quarter as large, unless all tiles have one size.
        let quarters = usize::from(matches!(tower.grid.sides, Sides::Any | Sides::AtMost(_)));
        let (patch_bytes, slice_patches) = (kept_bytes * (4 + quarters) / 4, SLICE_PATCHES[usize::from(self.on_gpu)]);
        let row_bytes = (1 + tower.deepstack.len()) * self.spec.hidden_size() * size_of::<f32>();

        let wanted = bound.pixels / tower.grid.patch.pow(2);
        let fitting = buffer_bytes.saturating_sub(slice_patches * slice_bytes) / patch_bytes;
        let most_patches = wanted.min(match bound.is_asked || wanted <= FIXED_PATCHES {
            true => fitting.max(FIXED_PATCHES),
            // On a GPU the buffers come out of the KV cache, even if no image is ever sent.
            false => (if self.on_gpu { fitting / 3 } else { fitting }).max(FEWEST_PATCHES),
        });

        let token = (self.prefill_operations(2) - self.prefill_operations(1)) / 2.0;
        let weights: usize = tower.layers[0].matrices().map(|slot| slot.outputs() * slot.inputs()).sum();
        let windowed = tower.layers.iter().rev().fold(0, |bits, layer| bits << 1 | u128::from(layer.is_windowed));
        let limits = ImageLimits {
            grid: tower.grid,
            size: TowerSize { most_patches, small_patches: most_patches * quarters / 4, slice_patches },
            layers: tower.layers.len(),
            windowed,
            patch_cost: weights as f64 / token,
            key_cost: (2 * num_heads * head_dim) as f64 / token,
            is_bidirectional: tower.in_decoder.attention != ImageAttention::Causal,
            cached_rows: cache_bytes.min(ENCODER_CACHE_BYTES) / row_bytes,
        };
        Some((limits, most_patches * patch_bytes + most_patches.min(slice_patches) * slice_bytes))
    }
}
