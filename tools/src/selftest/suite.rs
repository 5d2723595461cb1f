//! A suite's settings, and what its steps on the CPU and on a GPU have in common.

use std::path::PathBuf;

use penstock_kernels::checks::{self, Passed};
use penstock_protocol::Precision;

use crate::harness::{Device, Host, Shape, StepResult, Verdict};

/// Which steps there are, and how they run.
#[derive(Clone)]
pub struct Suite {
    pub device: Device,
    pub host: Host,
    pub quick: bool,
    pub sanitized: bool,
    pub golden: Option<PathBuf>,
}

pub struct Step {
    pub name: String,
    pub run: Box<dyn Fn() -> Verdict>,
}

impl Step {
    pub fn new(name: impl Into<String>, run: impl Fn() -> StepResult + 'static) -> Self {
        Self { name: name.into(), run: Box::new(move || run().into()) }
    }
}

/// The tiny models to check, each with the name of its step.
pub fn tiny_models(quick: bool) -> Vec<(String, Shape, Precision)> {
    use Precision::{Bfloat16, Float16, Float32};
    // In 16 bits, rounding may send a token of an MoE model to another expert, and no tolerance covers that.
    let few = [(Shape::TinyLlama, Bfloat16), (Shape::TinyT5, Float16), (Shape::TinyMixtral, Float32)];
    let more =
        [(Shape::TinyLlama, Float16), (Shape::TinyLlama, Float32), (Shape::TinyT5, Bfloat16), (Shape::TinyT5, Float32)];
    let all = few.into_iter().chain(more.into_iter().filter(|_| !quick));
    all.map(|(shape, precision)| (format!("logits of {} in {precision}", shape.name()), shape, precision)).collect()
}

/// Combines several subjects' verdicts into one result. `labels` tell the subjects apart.
pub fn combine(verdicts: Vec<checks::Verdict>, labels: &[&str]) -> StepResult {
    let errors = verdicts.iter().zip(labels).filter_map(|(it, label)| Some(format!("{label}{}", it.as_ref().err()?)));
    let errors: Vec<String> = errors.collect();
    match verdicts.into_iter().flatten().max_by(|a, b| a.worst.total_cmp(&b.worst)) {
        Some(Passed { cases, worst }) if errors.is_empty() => Ok(format!("{cases} cases, {}", off_by(worst))),
        _ => Err(errors.join("; ").into()),
    }
}

pub fn off_by(share: f32) -> String {
    format!("off by at most {:.0}% of the tolerance", 100.0 * share)
}
