//! Where a GPU's time goes, kernel by kernel.

use penstock_kernels::cuda::KernelTime;
use serde::{Deserialize, Serialize};

#[derive(Deserialize, Serialize)]
pub struct Profile {
    /// Both lists begin with the slowest kernel.
    prefill: Vec<Kernel>,
    decode: Vec<Kernel>,
}

#[derive(Deserialize, Serialize)]
struct Kernel {
    name: String,
    launches: usize,
    seconds: f64,
}

impl Profile {
    pub fn new(phases: [Vec<KernelTime>; 2]) -> Self {
        let kernel = |KernelTime { name, launches, seconds }| Kernel { name, launches, seconds };
        let [prefill, decode] = phases.map(|times| times.into_iter().map(kernel).collect());
        Self { prefill, decode }
    }

    fn phases(&self) -> [(&str, &[Kernel], f64); 2] {
        let total = |kernels: &[Kernel]| kernels.iter().map(|kernel| kernel.seconds).sum();
        [("prefill", &self.prefill, total(&self.prefill)), ("decode", &self.decode, total(&self.decode))]
    }

    /// A line for each kernel.
    pub fn table(&self) -> Vec<String> {
        let lines = self.phases().into_iter().flat_map(|(phase, kernels, total)| {
            kernels.iter().map(move |Kernel { name, launches, seconds }| {
                let (share, each) = (100.0 * seconds / total, 1e6 * seconds / *launches as f64);
                format!("{:15}{phase:9}{share:5.1}%  {launches:7} launches of {each:9.1} µs  {name}", "")
            })
        });
        lines.collect()
    }

    /// A line for each phase, with the `most` kernels that take longest.
    pub fn digest(&self, most: usize) -> [String; 2] {
        self.phases().map(|(phase, kernels, total)| {
            let share = |kernel: &Kernel| format!("{} {:.0}%", kernel.name, 100.0 * kernel.seconds / total);
            format!("{phase}: {}", kernels.iter().take(most).map(share).collect::<Vec<_>>().join(", "))
        })
    }
}
