//! The device that a command runs on.

use std::num::NonZeroUsize;

use clap::Args;
use penstock_kernels::cpu::{Cpu, Isa};
use penstock_kernels::cuda::{Unavailable, survey};
use penstock_protocol::LoadError;

use super::unflagged;
use crate::device::fall_back;
use crate::{cores, flags};

#[derive(Args)]
pub struct DeviceFlags {
    /// Where to compute. `auto` takes the first GPU if there is one.
    #[arg(long, env, default_value = "auto")]
    device: flags::Device,
    /// Compute threads on the CPU [default: the physical cores that the process may use].
    #[arg(long, env = "PENSTOCK_THREADS")]
    threads: Option<NonZeroUsize>,
}

#[derive(Clone, Copy)]
pub enum Device {
    Cpu { threads: usize },
    Cuda,
}

impl DeviceFlags {
    pub fn device(&self) -> Result<Device, LoadError> {
        let threads = self.threads.map_or_else(|| cores::divide(&unflagged(), 1)[0].threads, usize::from);
        let cpu = Device::Cpu { threads };
        if self.device == flags::Device::Cpu {
            return Ok(cpu);
        }
        match survey(1) {
            Ok(_) => Ok(Device::Cuda),
            Err(unavailable) if self.device == flags::Device::Auto => fall_back(unavailable, "running").map(|()| cpu),
            Err(Unavailable { cause, remedy, .. }) => Err(LoadError::new(cause, remedy)),
        }
    }
}

pub fn cpu(threads: usize) -> penstock_kernels::Result<Cpu> {
    Cpu::new(Isa::best(), threads)
}

pub fn describe_cpu(threads: usize) -> String {
    format!("CPU, {} kernels on {threads} threads", Isa::best().name())
}
