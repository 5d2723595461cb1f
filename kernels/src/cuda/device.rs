//! One card's context, its one stream, and its memory.

use std::cell::{Cell, RefCell};
use std::ptr::null_mut;
use std::rc::Rc;

use cudarc::driver::sys::{CUdevice, CUdevice_attribute as Attribute, CUdeviceptr, CUstream, CUstream_flags};

use super::driver::{Card, Driver, EarlyLaunches, OUT_OF_MEMORY};
use super::library::{ask, call};
use crate::{Error, Result};

/// This fill byte is NaN in every float type, so a read of unwritten memory cannot pass for a result.
const UNWRITTEN: u8 = 0xff;
const PAGE_BYTES: usize = 2 << 20;

/// The context is current on the thread that made it, so a thread drives one card.
pub(super) struct Device {
    pub(super) driver: &'static Driver,
    pub(super) early_launches: Option<EarlyLaunches>,
    pub(super) stream: CUstream,
    pub(super) card: Card,
    pub(super) multiprocessors: usize,
    handle: CUdevice,
    /// Whether the driver has a memory pool. Without one, each of an MoE's many matrices is rounded up to 2 MiB.
    has_pool: bool,
    /// Allocations that were dropped, but that an operation which has not been submitted may still use.
    retired: RefCell<Vec<CUdeviceptr>>,
    /// The bytes of all live allocations.
    held: Cell<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub free: usize,
    pub total: usize,
    /// What this back end has allocated. Other processes change what is free, but not this.
    pub held: usize,
    /// Whether the host lives in the same memory, as on a Jetson or a DGX Spark.
    pub is_integrated: bool,
}

impl Device {
    pub(super) fn open(index: usize, is_sanitized: bool) -> Result<Rc<Self>> {
        let driver = Driver::get()?;
        driver.start()?;
        let (handle, card) = (driver.handle(index)?, driver.card(index)?);
        let multiprocessors = driver.attribute(handle, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        // A pool would hide overruns from a sanitizer.
        let has_pool =
            driver.attribute(handle, Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0 && !is_sanitized;
        // SAFETY: each call takes a handle that the one before gave.
        let stream = unsafe {
            let context = ask!(driver, cuDevicePrimaryCtxRetain(handle))?;
            call!(driver, cuCtxSetCurrent(context))?;
            ask!(driver, cuStreamCreate(CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?
        };
        let (early_launches, retired) =
            (EarlyLaunches::find(driver, &card)?.filter(|_| !is_sanitized), RefCell::default());
        Ok(Rc::new(Self {
            driver,
            early_launches,
            stream,
            card,
            multiprocessors,
            handle,
            has_pool,
            retired,
            held: Cell::new(0),
        }))
    }

    pub(super) fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { call!(self.driver, cuStreamSynchronize(self.stream)) }
    }

    pub(super) fn memory(&self) -> Result<Memory> {
        let mut total = 0;
        // SAFETY: it writes two numbers.
        let mut free = unsafe { ask!(self.driver, cuMemGetInfo_v2(&mut total)) }?;
        let is_integrated = self.driver.attribute(self.handle, Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
        if is_integrated {
            // The driver counts the page cache as used, though the kernel gives it up. Reading a model fills it.
            let mut host = sysinfo::System::new();
            host.refresh_memory();
            free = total.min(host.available_memory() as usize);
        }
        Ok(Memory { free, total, held: self.held.get(), is_integrated })
    }

    pub(super) fn allocate(self: &Rc<Self>, bytes: usize) -> Result<Allocation> {
        self.allocate_filled(bytes, UNWRITTEN)
    }

    pub(super) fn allocate_filled(self: &Rc<Self>, bytes: usize, fill: u8) -> Result<Allocation> {
        let allocation = self.allocate_unwritten(bytes)?;
        // SAFETY: it has that many bytes.
        unsafe { call!(self.driver, cuMemsetD8Async(allocation.address, fill, allocation.bytes, self.stream)) }?;
        Ok(allocation)
    }

    /// The memory that an allocation of so many `bytes` uses up. Without a pool, only small ones share a page.
    fn taken_by(&self, bytes: usize) -> usize {
        if self.has_pool || bytes <= PAGE_BYTES / 2 { bytes } else { bytes.next_multiple_of(PAGE_BYTES) }
    }

    fn allocate_unwritten(self: &Rc<Self>, bytes: usize) -> Result<Allocation> {
        let (driver, bytes, mut address) = (self.driver, bytes.max(1), 0);
        // SAFETY: either writes one address.
        let status = unsafe {
            match self.has_pool {
                true => (driver.cuMemAllocAsync)(&mut address, bytes, self.stream),
                false => (driver.cuMemAlloc_v2)(&mut address, bytes),
            }
        };
        match status {
            0 => {
                self.held.set(self.held.get() + self.taken_by(bytes));
                Ok(Allocation { device: self.clone(), address, bytes })
            }
            OUT_OF_MEMORY => Err(Error::GpuMemory { bytes, free: self.memory()?.free }),
            _ => Err(Error::Gpu(format!("cannot allocate on the GPU: {}", driver.explain(status)))),
        }
    }

    /// # Safety
    /// Every operation so far has been submitted.
    pub(super) unsafe fn free_retired(&self) -> Result<()> {
        for address in self.retired.take() {
            // SAFETY: either way it is freed after all that the stream holds.
            unsafe {
                match self.has_pool {
                    true => call!(self.driver, cuMemFreeAsync(address, self.stream))?,
                    false => self.synchronize().and_then(|()| call!(self.driver, cuMemFree_v2(address)))?,
                }
            }
        }
        Ok(())
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: whatever could submit to the stream or use the context holds the device.
        unsafe {
            _ = self.free_retired().and_then(|()| self.synchronize());
            (self.driver.cuStreamDestroy_v2)(self.stream);
            (self.driver.cuDevicePrimaryCtxRelease_v2)(self.handle);
        }
    }
}

/// Bytes on the device, aligned to 256.
pub(super) struct Allocation {
    device: Rc<Device>,
    pub(super) address: CUdeviceptr,
    pub(super) bytes: usize,
}

impl Allocation {
    pub(super) fn pointer<T>(&self) -> *mut T {
        self.address as *mut T
    }

    /// It waits for the copy, but not for operations that have not been submitted.
    pub(super) fn upload(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        assert!(offset + bytes.len() <= self.bytes, "upload: the bytes do not fit");
        let (Device { driver, stream, .. }, to) = (&*self.device, self.address + offset as u64);
        // SAFETY: they fit, and are borrowed until the copy is done.
        unsafe { call!(driver, cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), *stream)) }?;
        self.device.synchronize()
    }

    /// The first `count` words, after all that has been submitted.
    pub(super) fn download(&self, count: usize) -> Result<Vec<u32>> {
        let (Device { driver, stream, .. }, mut words) = (&*self.device, vec![0; count]);
        let bytes = size_of_val(&*words);
        assert!(bytes <= self.bytes, "download: there are not so many bytes");
        // SAFETY: both have that many bytes, and `words` outlives the copy.
        unsafe { call!(driver, cuMemcpyDtoHAsync_v2(words.as_mut_ptr().cast(), self.address, bytes, *stream)) }?;
        self.device.synchronize().map(|()| words)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.device.held.set(self.device.held.get() - self.device.taken_by(self.bytes));
        self.device.retired.borrow_mut().push(self.address);
    }
}

/// Memory for what one operation leaves to the next. It grows when it must, and then forgets what it held.
#[derive(Default)]
pub(super) struct Scratch(RefCell<Option<Allocation>>);

impl Scratch {
    pub(super) fn reserve<T>(&self, device: &Rc<Device>, count: usize) -> Result<*mut T> {
        let (mut held, bytes) = (self.0.borrow_mut(), count * size_of::<T>());
        match &*held {
            Some(memory) if memory.bytes >= bytes => Ok(memory.pointer()),
            _ => Ok(held.insert(device.allocate(bytes)?).pointer()),
        }
    }
}

/// Pinned host memory, for asynchronous copies.
pub(super) struct Pinned {
    device: Rc<Device>,
    pub(super) start: *mut u8,
}

impl Pinned {
    pub(super) fn new(device: &Rc<Device>, bytes: usize) -> Result<Self> {
        let mut start = null_mut();
        // SAFETY: it writes one address.
        unsafe { call!(device.driver, cuMemHostAlloc(&mut start, bytes, 0)) }?;
        Ok(Self { device: device.clone(), start: start.cast() })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        _ = self.device.synchronize();
        // SAFETY: no copy is under way any more.
        unsafe { (self.device.driver.cuMemFreeHost)(self.start.cast()) };
    }
}
