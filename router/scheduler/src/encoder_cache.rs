//! The encoder cache: which images the shards hold the vision tower's output for, and the encoding of those that they
//! lack. An image is encoded a few layers at a time, within each step's token budget.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use penstock_protocol::{Encode, Image, ImageKey, ImageLimits, Step};

/// While a job has one, the image is not evicted.
#[derive(Clone, Default)]
pub(crate) struct Pin(Rc<()>);

impl Pin {
    fn is_held(&self) -> bool {
        Rc::strong_count(&self.0) > 1
    }
}

struct Cached {
    rows: usize,
    pin: Pin,
    last_used: u64,
}

/// The image that the tower is part of the way through.
struct Unfinished {
    key: ImageKey,
    /// Its pixels, until they have been sent.
    image: Option<Arc<Image>>,
    next_layer: usize,
}

pub(crate) struct EncoderCache {
    pub(crate) limits: ImageLimits,
    /// It has the unfinished image too.
    cached: HashMap<ImageKey, Cached>,
    unfinished: Option<Unfinished>,
    /// The evictions that the next step tells the shards of.
    pub(crate) evicted: Vec<ImageKey>,
    uses: u64,
}

impl EncoderCache {
    pub(crate) fn new(limits: ImageLimits) -> Self {
        Self { limits, cached: HashMap::new(), unfinished: None, evicted: Vec::new(), uses: 0 }
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::new(self.limits);
    }

    /// Evicts the least recently used of the images that no job has pinned, until the others fit. Call it before a step
    /// is planned, since the shards evict before they run one.
    pub(crate) fn evict(&mut self) {
        if let Some(abandoned) = self.unfinished.take_if(|image| !self.cached[&image.key].pin.is_held()) {
            self.cached.remove(&abandoned.key);
        }
        let idle = || self.cached.iter().filter(|(_, image)| !image.pin.is_held());
        let mut rows: usize = idle().map(|(_, image)| image.rows).sum();
        if rows > self.limits.cached_rows {
            let mut idle = Vec::from_iter(idle().map(|(&key, image)| (image.last_used, key)));
            idle.sort_unstable();
            let mut oldest = idle.into_iter();
            while let Some((_, key)) = oldest.next().filter(|_| rows > self.limits.cached_rows) {
                rows -= self.cached.remove(&key).map_or(0, |image| image.rows);
                self.evicted.push(key);
            }
        }
    }

    /// Whether the entries of the step that is being planned can read the image's rows.
    pub(crate) fn has(&self, key: ImageKey) -> bool {
        self.cached.contains_key(&key) && self.unfinished.as_ref().is_none_or(|image| image.key != key)
    }

    /// Spends the `budget` on encoding the `image`, which has so many `rows`, after any that the tower has begun.
    /// Returns a pin once the image has had its turn.
    pub(crate) fn encode(
        &mut self,
        key: ImageKey,
        image: &Arc<Image>,
        rows: usize,
        budget: &mut usize,
        step: &mut Step,
    ) -> Option<Pin> {
        if !self.cached.contains_key(&key) {
            self.go_on(budget, step);
            if self.unfinished.is_some() || *budget == 0 {
                return None;
            }
            self.cached.insert(key, Cached { rows, pin: Pin::default(), last_used: 0 });
            self.unfinished = Some(Unfinished { key, image: Some(image.clone()), next_layer: 0 });
        }
        if !self.has(key) {
            self.go_on(budget, step);
        }
        self.uses += 1;
        let cached = self.cached.get_mut(&key)?;
        cached.last_used = self.uses;
        Some(cached.pin.clone())
    }

    /// Spends the `budget` on the unfinished image. A layer cannot be split, so the last may overrun the budget.
    fn go_on(&mut self, budget: &mut usize, step: &mut Step) {
        if let Some(Unfinished { key, image, next_layer }) = self.unfinished.as_mut().filter(|_| *budget > 0) {
            let cost = self.limits.layer_cost(self.cached[key].rows);
            let count = ((*budget as f64 / cost).ceil() as usize).clamp(1, self.limits.layers - *next_layer);
            step.encodes.push(Encode { key: *key, image: image.take(), layers: *next_layer..*next_layer + count });
            *next_layer += count;
            *budget = budget.saturating_sub((count as f64 * cost).ceil() as usize);
        }
        self.unfinished.take_if(|image| image.next_layer == self.limits.layers);
    }
}
