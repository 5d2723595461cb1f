//! A recurrent mixer: a convolution, and after it a scan and a gated norm if the layer has them.

use penstock_kernels::{Backend, Result, States};
use penstock_model::spec::{self, Scanner};

use super::{Pass, project};
use crate::forward::buffers::Buffers;
use crate::forward::recurrence::Recurrence;
use crate::load::Matrix;

type Recurrent<B> = spec::Recurrent<Matrix<B>, <B as Backend>::Vector>;

impl<B: Backend> Pass<'_, B> {
    /// The first half of a recurrent mixer, which stores its states. It leaves the gates in `wide`.
    pub(super) fn advance_states(&mut self, mixer: &Recurrent<B>) -> Result<()> {
        let (backend, batch, offset) = (self.backend, &self.rows.states, self.state_offset);
        self.state_offset += mixer.state_len();
        let Buffers { normed, wide, attended, recurrence, .. } = &mut *self.buffers;
        let Recurrence { cache, narrow, scanned, .. } = recurrence.as_mut().expect("the stack has this layer");
        project(backend, normed, &mixer.input, wide)?;
        backend.convolve(wide, &mixer.convolution, States { batch, cache, offset }, attended)?;
        let Some(Scanner { steps, scan, .. }) = &mixer.scanner else { return Ok(()) };
        project(backend, normed, steps, narrow)?;
        let offset = offset + mixer.convolution.state_len();
        backend.scan(attended, narrow, scan, States { batch, cache, offset }, scanned)
    }

    pub(super) fn recurrent_output(&mut self, mixer: &Recurrent<B>) -> Result<()> {
        let (backend, Buffers { delta, wide, attended, recurrence, .. }) = (self.backend, &mut *self.buffers);
        if let Some(Scanner { norm, .. }) = &mixer.scanner {
            let Recurrence { narrow, scanned, .. } = recurrence.as_mut().expect("the stack has this layer");
            if norm.split.is_some() {
                backend.group_squares(scanned, wide, norm, narrow)?;
                backend.all_reduce(narrow)?;
            }
            backend.gated_norm(scanned, wide, norm, norm.split.map(|_| &*narrow), attended)?;
        }
        project(backend, attended, &mixer.output, delta)
    }
}
