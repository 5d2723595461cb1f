//! The device that a command runs on.

use penstock_kernels::cpu::{Cpu, Isa};

#[derive(Clone, Copy)]
pub enum Device {
    Cpu { threads: usize },
    Cuda,
}

pub fn cpu(threads: usize) -> penstock_kernels::Result<Cpu> {
    Cpu::new(Isa::best(), threads)
}

pub fn describe_cpu(threads: usize) -> String {
    format!("CPU, {} kernels on {threads} threads", Isa::best().name())
}
