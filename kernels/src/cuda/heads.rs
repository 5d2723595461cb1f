//! A matmul for each head, as one grouped GEMM over the heads' rows.

use std::ptr::null;
use std::sync::Arc;

use super::launch::{Grid, Launch};
use super::matmul::Grouping;
use super::operands::word;
use super::params::{CopyHeads, Group, Rows, Type};
use super::row_adapters::Places;
use super::{Adapted, Buffer, Context};
use crate::{Fusion, Result};

/// Some rows, and the distance between two heads of one.
type Heads = (Rows, usize);

impl Context {
    pub(super) fn matmul_heads(&self, input: &Buffer, weights: &[Arc<Adapted>], output: &mut Buffer) -> Result<()> {
        let (first, heads, rows) = (&*weights[0], weights.len(), input.rows);
        let shape = |it: &Adapted| (it.inputs, it.outputs, it.fusion, it.kind);
        assert!(weights.iter().all(|it| shape(it) == shape(first)), "matmul_heads: the matrices differ in shape");
        assert!(weights.iter().all(|it| it.fp8_scales.is_none()), "matmul_heads: a matrix is for plain matmuls");
        let size = input.width / heads;
        let fits = first.fusion == Fusion::Stacked && size * heads == input.width && size >= first.inputs;
        assert!(fits, "matmul_heads: the rows do not fit the matrices");
        let (rest, given) = (size - first.inputs, input.view(&mut self.queue()));
        let results = output.reshape(rows, heads * (first.outputs + rest));

        // These have all the rows of one head, and then those of the next.
        let factors = self.copied.rows(&self.device, heads * rows, first.inputs, first.kind)?;
        let sums = self.sums.rows(&self.device, heads * rows, first.outputs, Type::F32)?;
        let by_head = |all: Rows| (all, rows * all.stride as usize);
        let most = self.group_rows(weights.iter().map(|it| &***it), rows);
        let groups = Vec::from_iter((0..heads).flat_map(|head| {
            (0..rows).step_by(most).map(move |row| Group {
                matrix: word(head),
                first: word(head * rows + row),
                count: word(most.min(rows - row)),
            })
        }));
        let (count, groups) = (groups.len(), self.queue().stage(&groups)?);
        let grouping = Grouping { groups, count, order: null(), repeats: 1, usual_rows: rows, most_rows: rows };
        let copy = |from, to, width| self.copy_heads(from, to, [rows, heads, width]);
        // SAFETY: the matrices have one shape, and all four operands were sized for these rows and heads.
        unsafe {
            self.launch(copy((given, size), by_head(factors), first.inputs));
            self.multiply_grouped_adapted(weights.iter().map(Arc::as_ref), grouping, factors, heads * rows, sums)?;
            let places = Places { count: heads * rows, rows, row_of: &|place| place % rows };
            self.add_by_row_grouped(weights.iter().map(Arc::as_ref), grouping, factors, places, sums)?;
            let products = self.launch(copy(by_head(sums), (results, first.outputs + rest), first.outputs));
            match rest {
                0 => output.leave_open(products),
                _ => {
                    let to = (results.skip(first.outputs), first.outputs + rest);
                    self.launch(copy((given.skip(first.inputs), size), to, rest));
                }
            }
        }
        Ok(())
    }

    fn copy_heads(&self, (from, from_step): Heads, (to, to_step): Heads, [rows, heads, width]: [usize; 3]) -> Launch {
        let (from_step, to_step) = (word(from_step), word(to_step));
        let params = CopyHeads { from, to, from_step, to_step, heads: word(heads), width: word(width) };
        self.kernels.copy_heads.on(Grid::across(rows, heads * width), params)
    }
}
