/// A failure of the machine or of a library. Operands that do not fit together are a bug in the caller, and panic.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot reserve {bytes} bytes of memory: {source}")]
    Memory { bytes: usize, source: std::io::Error },
    #[error("cannot start the compute threads: {0}")]
    Threads(#[source] std::io::Error),
    #[error("cannot reserve {bytes} bytes on the GPU, which has {free} free")]
    GpuMemory { bytes: usize, free: usize },
    /// NVIDIA's driver or one of its libraries refused a call.
    #[error("{0}")]
    Gpu(String),
    #[error("cannot read the weights: {0}")]
    Read(std::io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
