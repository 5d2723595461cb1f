//! What the process may use of the machine: its devices, cores and memory.

pub mod cgroup;
pub mod cores;
pub mod device;
