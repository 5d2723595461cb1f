//! The driver, and what it knows of the cards without making a context.

use std::ffi::{c_char, c_void};
use std::sync::LazyLock;

use cudarc::driver::sys::{
    self, CUcontext, CUdevice, CUdevice_attribute, CUdeviceptr, CUevent, CUfunction, CUfunction_attribute, CUgraph,
    CUgraphExec, CUhostFn, CUlaunchConfig, CUmodule, CUstream, CUstreamCaptureMode,
};

use super::library::{ask, call, library, string};
use crate::{Error, Result};

const FILE: &str = "libcuda.so.1";
pub(super) const OUT_OF_MEMORY: u32 = sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;

library!(Driver in sys {
    cuInit(u32);
    cuDriverGetVersion(*mut i32);
    cuDeviceGetCount(*mut i32);
    cuDeviceGet(*mut CUdevice, i32);
    cuDeviceGetName(*mut c_char, i32, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDeviceGetAttribute(*mut i32, CUdevice_attribute, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuCtxSetCurrent(CUcontext);
    cuGetErrorName(sys::CUresult, *mut *const c_char);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemAllocAsync(*mut CUdeviceptr, usize, CUstream);
    cuMemFreeAsync(CUdeviceptr, CUstream);
    cuMemHostAlloc(*mut *mut c_void, usize, u32);
    cuMemFreeHost(*mut c_void);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemcpyDtoDAsync_v2(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuStreamCreate(*mut CUstream, u32);
    cuStreamDestroy_v2(CUstream);
    cuStreamSynchronize(CUstream);
    cuEventCreate(*mut CUevent, u32);
    cuEventRecord(CUevent, CUstream);
    cuEventSynchronize(CUevent);
    cuEventElapsedTime(*mut f32, CUevent, CUevent);
    cuEventDestroy_v2(CUevent);
    cuModuleLoadData(*mut CUmodule, *const c_void);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuModuleUnload(CUmodule);
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, i32);
    cuOccupancyMaxActiveBlocksPerMultiprocessor(*mut i32, CUfunction, i32, usize);
    cuLaunchHostFunc(CUstream, CUhostFn, *mut c_void);
    cuLaunchKernel(CUfunction, u32, u32, u32, u32, u32, u32, u32, CUstream, *mut *mut c_void, *mut *mut c_void);
    cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphDestroy(CUgraph);
    cuGraphLaunch(CUgraphExec, CUstream);
    cuGraphExecDestroy(CUgraphExec);
});

// This is a table of its own, so that a driver which is too old for it still loads, and can be named as the cause.
library!(EarlyLaunches in sys {
    cuLaunchKernelEx(*const CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
});

impl EarlyLaunches {
    /// Programmatic dependent launch needs sm_90, and graphs can capture it from CUDA 12.3 on.
    pub(super) fn find(driver: &Driver, card: &Card) -> Result<Option<Self>> {
        let is_supported = card.capability >= (9, 0) && driver.version()? >= (12, 3);
        is_supported.then(|| Self::open(&[FILE]).map_err(Error::Gpu)).transpose()
    }
}

#[derive(Clone, Debug)]
pub struct Card {
    pub name: String,
    pub capability: (u32, u32),
    pub total_bytes: usize,
}

impl Driver {
    /// Fails if it is not installed.
    pub(super) fn get() -> Result<&'static Self> {
        static DRIVER: LazyLock<std::result::Result<Driver, String>> = LazyLock::new(|| Driver::open(&[FILE]));
        DRIVER.as_ref().map_err(|fault| Error::Gpu(format!("NVIDIA's driver cannot be loaded ({fault})")))
    }

    /// Comes before every other call.
    pub(super) fn start(&self) -> Result<()> {
        // SAFETY: it takes no pointer.
        unsafe { call!(self, cuInit(0)) }
    }

    /// Whether `cuInit` fails with an error that it gives only when a card is present.
    pub(super) fn is_at_odds_with_a_card(&self) -> bool {
        use sys::CUresult as Status;
        let statuses = [
            Status::CUDA_ERROR_SYSTEM_NOT_READY,
            Status::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,
            Status::CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE,
        ];
        // SAFETY: it takes no pointer.
        let status = unsafe { (self.cuInit)(0) };
        statuses.iter().any(|&known| known as u32 == status)
    }

    pub(super) fn explain(&self, status: u32) -> String {
        let mut name = std::ptr::null();
        // SAFETY: the enum is passed as the number that it is. The name is null, or one of the driver's constants.
        unsafe {
            let get_name: unsafe extern "C" fn(u32, *mut *const c_char) -> u32 =
                std::mem::transmute(self.cuGetErrorName);
            get_name(status, &mut name);
            format!("{} ({status})", string(name))
        }
    }

    /// The newest CUDA that it runs, as major and minor.
    pub(super) fn version(&self) -> Result<(u32, u32)> {
        // SAFETY: it writes one number.
        let version = unsafe { ask!(self, cuDriverGetVersion()) }? as u32;
        Ok((version / 1000, version % 1000 / 10))
    }

    pub(super) fn count(&self) -> Result<usize> {
        // SAFETY: it writes one number.
        Ok(unsafe { ask!(self, cuDeviceGetCount()) }? as usize)
    }

    pub(super) fn handle(&self, index: usize) -> Result<CUdevice> {
        // SAFETY: it writes one number.
        unsafe { ask!(self, cuDeviceGet(index as i32)) }
    }

    pub(super) fn attribute(&self, card: CUdevice, attribute: CUdevice_attribute) -> Result<u32> {
        // SAFETY: it writes one number.
        Ok(unsafe { ask!(self, cuDeviceGetAttribute(attribute, card)) }? as u32)
    }

    pub(super) fn card(&self, index: usize) -> Result<Card> {
        let (card, mut name) = (self.handle(index)?, [0; 256]);
        let major = self.attribute(card, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = self.attribute(card, CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        // SAFETY: the name's last byte is not offered, so it stays zero.
        unsafe {
            call!(self, cuDeviceGetName(name.as_mut_ptr(), name.len() as i32 - 1, card))?;
            let total_bytes = ask!(self, cuDeviceTotalMem_v2(card))?;
            Ok(Card { name: string(name.as_ptr()), capability: (major, minor), total_bytes })
        }
    }
}
