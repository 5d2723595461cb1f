//! A mixer that sums up the past in a state of fixed size: a short convolution, a gated delta net or Mamba-2.

use penstock_ops::{Convolution, GatedNorm, Scan};

use super::slots::Linear;

pub struct Recurrent<M, V> {
    /// It gives the convolution's channels, and then the gates: the convolution's own, or those of the scan's norm.
    pub input: Linear<M, V>,
    pub convolution: Convolution<V>,
    /// Without one, the convolution's output is the mixer's, as in LFM2.
    pub scanner: Option<Scanner<M, V>>,
    pub output: Linear<M, V>,
}

/// A scan of the convolution's output, and the norm that follows it.
pub struct Scanner<M, V> {
    /// It gives the scan's [time steps](Scan::steps).
    pub steps: Linear<M, V>,
    pub scan: Scan<V>,
    pub norm: GatedNorm<V>,
}

impl<M, V> Recurrent<M, V> {
    /// The values of its state: the convolution's, and then the scan's.
    pub fn state_len(&self) -> usize {
        self.convolution.state_len() + self.scanner.as_ref().map_or(0, |scanner| scanner.scan.heads.state_len())
    }

    pub fn projections(&self) -> impl Iterator<Item = &Linear<M, V>> {
        [&self.input, &self.output].into_iter().chain(self.scanner.iter().map(|scanner| &scanner.steps))
    }
}
