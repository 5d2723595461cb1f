//! A matrix with its bias, as every pass applies it.

use penstock_kernels::{Activation, Backend, Epilogue, Result};
use penstock_model::spec;

use crate::load::Matrix;

type Linear<B> = spec::Linear<Matrix<B>, <B as Backend>::Vector>;

pub(super) fn project<B: Backend>(
    backend: &B,
    input: &B::Buffer,
    by: &Linear<B>,
    output: &mut B::Buffer,
) -> Result<()> {
    project_and_activate(backend, input, by, Activation::Identity, output)
}

pub(super) fn project_and_activate<B: Backend>(
    backend: &B,
    input: &B::Buffer,
    by: &Linear<B>,
    activation: Activation,
    output: &mut B::Buffer,
) -> Result<()> {
    backend.matmul(input, &by.weights, Epilogue { bias: by.bias.as_ref(), activation }, output)
}
