//! The embedded kernels, as the driver has loaded them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::CString;
use std::marker::PhantomData;
use std::rc::Rc;

use cudarc::driver::sys::{CUfunction, CUfunction_attribute, CUmodule};

use super::device::Device;
use super::launch::{Grid, Launch, Params};
use super::library::{ask, call};
use crate::{Error, Result};

/// Empty in a build without nvcc.
static FATBIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin"));
pub(super) const TOOLKIT: Option<Toolkit> = include!(concat!(env!("OUT_DIR"), "/toolkit.rs"));
/// Every kernel's symbol starts with it.
pub const KERNEL_PREFIX: &str = "penstock_";

/// The CUDA toolkit that compiled the kernels.
#[derive(Clone, Copy)]
pub(super) struct Toolkit {
    pub(super) version: (u32, u32),
    /// The compute capabilities that there is machine code for.
    pub(super) capabilities: &'static [(u32, u32)],
}

/// The shared memory that a thread block may have on every card from sm_80 on.
pub(super) const MOST_SHARED_BYTES: u32 = 99 * 1024;

/// A kernel that takes a `P`.
pub(super) struct Kernel<P> {
    function: CUfunction,
    /// For each size of shared memory that has been asked about.
    resident_blocks: RefCell<Vec<(u32, usize)>>,
    params: PhantomData<P>,
}

impl<P: Into<Params>> Kernel<P> {
    pub(super) fn on(&self, grid: Grid, params: P) -> Launch {
        Launch { function: self.function, grid, params: params.into() }
    }

    /// How many of its thread blocks the whole card runs at once, by the driver's count of their registers, threads and
    /// shared memory. A kernel that is asked this always has the same number of threads.
    pub(super) fn resident_blocks(&self, device: &Device, block: Grid) -> Result<usize> {
        if let Some(&(_, known)) = self.resident_blocks.borrow().iter().find(|it| it.0 == block.shared_bytes) {
            return Ok(known);
        }
        let (threads, bytes) = (block.threads as i32, block.shared_bytes as usize);
        // SAFETY: the function is loaded, and it writes one number.
        let each =
            unsafe { ask!(device.driver, cuOccupancyMaxActiveBlocksPerMultiprocessor(self.function, threads, bytes)) }?;
        if each < 1 {
            return Err(Error::Gpu(format!("{threads} threads with {bytes} bytes do not fit on a multiprocessor")));
        }
        let blocks = each as usize * device.multiprocessors;
        self.resident_blocks.borrow_mut().push((block.shared_bytes, blocks));
        Ok(blocks)
    }
}

pub(super) struct Module {
    device: Rc<Device>,
    handle: CUmodule,
    /// The names of the kernels that have been looked up, without their prefix.
    names: RefCell<HashMap<CUfunction, String>>,
}

impl Module {
    pub(super) fn load(device: &Rc<Device>) -> Result<Self> {
        if FATBIN.is_empty() {
            return Err(Error::Gpu("this build has no GPU kernels".into()));
        }
        // The driver reads its headers as words.
        let aligned: Vec<u64> = bytemuck::pod_collect_to_vec(FATBIN);
        // SAFETY: it is the whole of what nvcc wrote.
        let handle = unsafe { ask!(device.driver, cuModuleLoadData(aligned.as_ptr().cast())) }?;
        Ok(Self { device: device.clone(), handle, names: RefCell::default() })
    }

    pub(super) fn name_of(&self, function: CUfunction) -> String {
        self.names.borrow()[&function].clone()
    }

    pub(super) fn find<P>(&self, name: &str) -> Result<Kernel<P>> {
        self.find_sharing(name, MOST_SHARED_BYTES)
    }

    /// A kernel that may have so many bytes of shared memory.
    pub(super) fn find_sharing<P>(&self, name: &str, bytes: u32) -> Result<Kernel<P>> {
        let symbol = CString::new(format!("{KERNEL_PREFIX}{name}")).expect("a kernel's name has no zero");
        let driver = self.device.driver;
        let attribute = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: the module is loaded, and the name ends with a zero.
        unsafe {
            let function = ask!(driver, cuModuleGetFunction(self.handle, symbol.as_ptr()))?;
            call!(driver, cuFuncSetAttribute(function, attribute, bytes as i32))?;
            self.names.borrow_mut().insert(function, name.into());
            Ok(Kernel { function, resident_blocks: RefCell::default(), params: PhantomData })
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        _ = self.device.synchronize();
        // SAFETY: none of its kernels is running, and the queue that names them is dropped first.
        unsafe { (self.device.driver.cuModuleUnload)(self.handle) };
    }
}
