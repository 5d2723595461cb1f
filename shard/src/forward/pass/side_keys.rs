//! Self-attention that has more keys in its softmax: T5Gemma 2's source, or LongT5's global tokens.

use penstock_kernels::{Backend, Keys, Residual, Result};
use penstock_model::spec::{SelfAttention, SideKeys, SideOrigin};

use super::{Pass, project};
use crate::forward::buffers::Buffers;
use crate::load::Matrix;

impl<B: Backend> Pass<'_, B> {
    /// Leaves the heads' outputs in `attended`. The rows' own keys are in the cache already, and so are a source's.
    pub(super) fn attend_with_side_keys(
        &mut self,
        attention: &SelfAttention<Matrix<B>, B::Vector>,
        side: &SideKeys<Matrix<B>, B::Vector>,
        index: usize,
    ) -> Result<()> {
        let (own, slot) = (self.slot(index), self.cache.groups.cross[index].expect("side keys have a slot"));
        let (backend, rows, Buffers { normed, delta, wide, attended, adapters, .. }) =
            (self.backend, self.rows, &mut *self.buffers);
        let batch = match &side.origin {
            SideOrigin::Source(_) => &rows.cross[slot.group - rows.own.len()],
            SideOrigin::Globals { .. } if rows.globals.runs.is_empty() => &rows.globals.read,
            SideOrigin::Globals { norm, .. } => {
                backend.sum_rows(normed, &rows.globals.runs, attended)?;
                backend.add_norm(attended, None, Some(norm), Residual::Sum, delta)?;
                adapters.assign(rows.globals.runs.iter().map(|run| &rows.adapters[run.start]));
                project(backend, delta, &attention.input, attended)?;
                adapters.assign(&rows.adapters);
                backend.rope_store(attended, None, &rows.globals.stored, &mut self.cache.data, slot)?;
                &rows.globals.read
            }
        };
        let parts = [
            Keys { attention: &attention.scores, batch: &rows.own[own.group], slot: own },
            Keys { attention: &side.scores, batch, slot },
        ];
        backend.merged_attention(wide, parts, &self.cache.data, attended)
    }
}
