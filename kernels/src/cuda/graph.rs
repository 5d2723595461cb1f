//! CUDA graphs and events.

use std::rc::Rc;

use cudarc::driver::sys::{CUevent, CUevent_flags, CUgraphExec, CUstreamCaptureMode};

use super::device::Device;
use super::library::{ask, call};
use crate::Result;

pub(super) struct Graph {
    device: Rc<Device>,
    handle: CUgraphExec,
}

impl Graph {
    /// Captures what `work` puts on the stream, without running it. It must not allocate, copy or wait.
    pub(super) fn capture(device: &Rc<Device>, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let Device { driver, stream, .. } = **device;
        // NCCL's own threads may go on calling the driver.
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        let mut graph = std::ptr::null_mut();
        // SAFETY: the capture is ended whatever `work` returns, and an instance does not need its graph.
        unsafe {
            call!(driver, cuStreamBeginCapture_v2(stream, mode))?;
            let worked = work();
            worked.and(call!(driver, cuStreamEndCapture(stream, &mut graph)))?;
            let handle = ask!(driver, cuGraphInstantiateWithFlags(graph, 0));
            (driver.cuGraphDestroy)(graph);
            Ok(Self { device: device.clone(), handle: handle? })
        }
    }

    /// # Safety
    /// The memory that the work named is live.
    pub(super) unsafe fn launch(&self) -> Result<()> {
        // SAFETY: the caller's.
        unsafe { call!(self.device.driver, cuGraphLaunch(self.handle, self.device.stream)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the driver lets a launch that is under way finish.
        unsafe { (self.device.driver.cuGraphExecDestroy)(self.handle) };
    }
}

pub(super) struct Event {
    device: Rc<Device>,
    handle: CUevent,
}

impl Event {
    pub(super) fn new(device: &Rc<Device>, flags: CUevent_flags) -> Result<Self> {
        // SAFETY: it writes one handle.
        let handle = unsafe { ask!(device.driver, cuEventCreate(flags as u32)) }?;
        Ok(Self { device: device.clone(), handle })
    }

    /// Neither has its timing disabled, and the stream has passed both.
    pub(super) fn seconds_since(&self, earlier: &Event) -> Result<f64> {
        // SAFETY: both handles are live, and it writes one number.
        let milliseconds = unsafe { ask!(self.device.driver, cuEventElapsedTime(earlier.handle, self.handle)) }?;
        Ok(f64::from(milliseconds) / 1e3)
    }

    pub(super) fn record(&self) -> Result<()> {
        // SAFETY: both handles live as long as `self`.
        unsafe { call!(self.device.driver, cuEventRecord(self.handle, self.device.stream)) }
    }

    /// Waits for what the stream held when it was last recorded, if it ever was.
    pub(super) fn wait(&self) -> Result<()> {
        // SAFETY: the handle lives as long as `self`.
        unsafe { call!(self.device.driver, cuEventSynchronize(self.handle)) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the driver lets one that is pending finish.
        unsafe { (self.device.driver.cuEventDestroy_v2)(self.handle) };
    }
}
