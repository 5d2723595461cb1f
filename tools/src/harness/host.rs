//! What the launcher tells a tool about the process that it runs in.

use std::ffi::OsString;
use std::path::Path;

use penstock_kernels::cuda::nccl_settings;
use tokio::process::Command;

#[derive(Clone, Copy)]
pub struct Host {
    /// The bytes that this process could still allocate.
    pub available_memory: fn() -> usize,
    /// The environment variables that the server reads as flags, such as `MODEL_ID` and `DTYPE`.
    pub flag_variables: fn() -> Vec<OsString>,
}

impl Host {
    /// A command that does not inherit those variables, so that only its arguments set its flags.
    pub(crate) fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        for variable in (self.flag_variables)() {
            command.env_remove(variable);
        }
        command.envs(nccl_settings());
        command
    }
}
