//! The small values that go to the device with each submission, and those that come back.

use std::rc::Rc;

use super::device::{Allocation, Device, Pinned};
use super::library::call;
use crate::Result;

/// The host has separate buffers for this many submissions. The device needs only one, since it runs them in order.
pub(super) const SLOTS: usize = 4;
const ALIGNMENT: usize = 16;

/// Equal requests in equal order get equal addresses in every submission, and an address stays good as it grows.
pub(super) struct Staging {
    device: Rc<Device>,
    chunks: Vec<Chunk>,
}

struct Chunk {
    memory: Allocation,
    slots: Vec<Pinned>,
    used: usize,
}

/// The same place on both sides.
pub(super) struct Place<T> {
    pub(super) host: *mut T,
    pub(super) device: *mut T,
}

impl Chunk {
    fn new(device: &Rc<Device>, bytes: usize) -> Result<Self> {
        let slots = (0..SLOTS).map(|_| Pinned::new(device, bytes)).collect::<Result<_>>()?;
        Ok(Self { memory: device.allocate(bytes)?, slots, used: 0 })
    }
}

impl Staging {
    pub(super) fn new(device: &Rc<Device>, bytes: usize) -> Result<Self> {
        Ok(Self { device: device.clone(), chunks: vec![Chunk::new(device, bytes)?] })
    }

    pub(super) fn reserve<T>(&mut self, slot: usize, count: usize) -> Result<Place<T>> {
        const { assert!(align_of::<T>() <= ALIGNMENT) };
        let bytes = (count * size_of::<T>()).next_multiple_of(ALIGNMENT);
        let index = self.chunks.iter().position(|chunk| chunk.used + bytes <= chunk.memory.bytes);
        let index = index.unwrap_or(self.chunks.len());
        if index == self.chunks.len() {
            let so_far: usize = self.chunks.iter().map(|chunk| chunk.memory.bytes).sum();
            self.chunks.push(Chunk::new(&self.device, bytes.max(so_far))?);
        }
        let chunk = &mut self.chunks[index];
        let at = |start: *mut u8| start.wrapping_add(chunk.used).cast();
        let place = Place { host: at(chunk.slots[slot].start), device: at(chunk.memory.pointer()) };
        chunk.used += bytes;
        Ok(place)
    }

    /// Sends what was reserved, and starts anew.
    pub(super) fn upload(&mut self, slot: usize) -> Result<()> {
        let Device { driver, stream, .. } = *self.device;
        // SAFETY: both sides have that many bytes, and `Pinned` outlives the stream's work.
        self.drain(slot, |host, device, bytes| unsafe {
            call!(driver, cuMemcpyHtoDAsync_v2(device, host.cast(), bytes, stream))
        })
    }

    /// Fetches what was reserved, and starts anew.
    pub(super) fn download(&mut self, slot: usize) -> Result<()> {
        let Device { driver, stream, .. } = *self.device;
        // SAFETY: as above.
        self.drain(slot, |host, device, bytes| unsafe {
            call!(driver, cuMemcpyDtoHAsync_v2(host.cast(), device, bytes, stream))
        })
    }

    fn drain(&mut self, slot: usize, copy: impl Fn(*mut u8, u64, usize) -> Result<()>) -> Result<()> {
        let mut in_use = self.chunks.iter_mut().filter(|chunk| chunk.used > 0);
        in_use
            .try_for_each(|chunk| copy(chunk.slots[slot].start, chunk.memory.address, std::mem::take(&mut chunk.used)))
    }
}
