//! One entry of the queue, as plain data.

use super::launch::Launch;
use super::nccl::Collective;
use super::params::Matmul;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operation {
    Launch(Launch),
    Matmul(Matmul),
    Collective(Collective),
}
