//! The encoder cache: which images the shards hold the vision tower's output for, and the encoding of those that they
//! lack. An image is encoded a few parts at a time, within each step's token budget.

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

/// An image that the tower is part of the way through.
struct Unfinished {
    key: ImageKey,
    /// Its pixels, until they have been sent.
    image: Option<Arc<Image>>,
    patches: usize,
    next_part: usize,
}

pub(crate) struct EncoderCache {
    pub(crate) limits: ImageLimits,
    /// It has the unfinished images too.
    cached: HashMap<ImageKey, Cached>,
    /// The image in each of the tower's lanes.
    unfinished: [Option<Unfinished>; 2],
    /// The evictions that the next step tells the shards of.
    pub(crate) evicted: Vec<ImageKey>,
    uses: u64,
}

impl EncoderCache {
    pub(crate) fn new(limits: ImageLimits) -> Self {
        Self { limits, cached: HashMap::new(), unfinished: [None, None], evicted: Vec::new(), uses: 0 }
    }

    pub(crate) fn clear(&mut self) {
        *self = Self::new(self.limits);
    }

    /// Evicts the least recently used of the images that no job has pinned, until the others fit. Call it before a step
    /// is planned, since the shards evict before they run one.
    pub(crate) fn evict(&mut self) {
        for lane in &mut self.unfinished {
            if let Some(abandoned) = lane.take_if(|image| !self.cached[&image.key].pin.is_held()) {
                self.cached.remove(&abandoned.key);
            }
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
        self.cached.contains_key(&key) && self.unfinished.iter().flatten().all(|image| image.key != key)
    }

    /// Spends the `budget` on encoding the `image`, which has so many `rows`, after any that its lane has begun.
    /// Returns a pin once the image has had its turn.
    pub(crate) fn encode(
        &mut self,
        key: ImageKey,
        image: &Arc<Image>,
        rows: usize,
        budget: &mut usize,
        step: &mut Step,
    ) -> Option<Pin> {
        let patches = rows * self.limits.grid.merge.pow(2);
        let lane = self.limits.size.lane(patches);
        if !self.cached.contains_key(&key) {
            self.go_on(lane, budget, step);
            if self.unfinished[lane].is_some() || *budget == 0 {
                return None;
            }
            self.cached.insert(key, Cached { rows, pin: Pin::default(), last_used: 0 });
            self.unfinished[lane] = Some(Unfinished { key, image: Some(image.clone()), patches, next_part: 0 });
        }
        if !self.has(key) {
            self.go_on(lane, budget, step);
        }
        self.uses += 1;
        let cached = self.cached.get_mut(&key)?;
        cached.last_used = self.uses;
        Some(cached.pin.clone())
    }

    /// Spends the `budget` on the image in a `lane`. A part cannot be split, so the last may overrun the budget.
    fn go_on(&mut self, lane: usize, budget: &mut usize, step: &mut Step) {
        let lane = &mut self.unfinished[lane];
        if let Some(Unfinished { key, image, patches, next_part }) = lane.as_mut().filter(|_| *budget > 0) {
            let (first, mut cost) = (*next_part, 0.0);
            while cost < *budget as f64 && *next_part < self.limits.parts(*patches) {
                cost += self.limits.cost(*patches, *next_part);
                *next_part += 1;
            }
            step.encodes.push(Encode { key: *key, image: image.take(), parts: first..*next_part });
            *budget = budget.saturating_sub(cost.ceil() as usize);
        }
        lane.take_if(|image| image.next_part == self.limits.parts(image.patches));
    }
}
