//! The steps on the CPU.

use penstock_kernels::checks::{Operation, Plan, Subject};
use penstock_kernels::cpu::Isa;
use penstock_kernels::reference::Reference;

use super::logits::{compare, logprobs};
use super::suite::{Step, combine, tiny_models};
use crate::harness::cpu;

pub fn steps(threads: usize, quick: bool) -> Vec<Step> {
    let plan = Plan { small: quick, on_gpu: false, fixed_point: Isa::best().has_fixed_point() };
    let operations = Operation::ALL.map(|operation| {
        Step::new(operation.name(), move || {
            let subject = Subject { backend: &cpu(threads)?, again: &cpu(1)?, invariant: true };
            combine(operation.check(&[subject], plan), &[""])
        })
    });
    let models = tiny_models(quick).into_iter().map(|(name, shape, precision)| {
        Step::new(name, move || {
            let model = shape.model(Some(precision))?;
            compare(&logprobs(cpu(threads)?, &model)?, &logprobs(Reference, &model)?, precision)
        })
    });
    operations.into_iter().chain(models).collect()
}
