//! A mixture of experts (MoE) as two grouped GEMMs. A *place* is one of a row's top-k experts.

use super::kernels::{Grid, MOST_SHARED_BYTES};
use super::operands::word;
use super::params::{Group, Matmul, Mix, REDUCTION_BYTES, Route, Rows, Sort, Type};
use super::workspace::MoeWorkspace;
use super::{Buffer, Context, Matrix};
use crate::{Epilogue, Error, Experts, Result};

impl Context {
    pub(super) fn experts(
        &self,
        input: &Buffer,
        scores: &Buffer,
        moe: Experts<Matrix>,
        output: &mut Buffer,
    ) -> Result<()> {
        let (rows, count, top_k) = (input.rows, moe.weights.len(), moe.routing.top_k);
        assert!(
            (scores.rows, scores.width) == (rows, count) && (1..=count).contains(&top_k),
            "experts: the scores do not fit"
        );
        let [up, down] = check(moe.weights)?;
        let (MoeWorkspace { experts, shares, order, inner, parts, groups }, device) = (&self.moe, &self.device);
        let places = rows * top_k;
        let group_rows = self.group_rows(up, places.div_ceil(count)).min(self.group_rows(down, places.div_ceil(count)));
        // Each expert that is chosen at all may leave one group unfilled.
        let most_groups = places.min(count + places / group_rows);

        let route = Route {
            scores: scores.view(&mut self.queue()),
            experts: experts.reserve(device, places)?,
            shares: shares.reserve(device, places)?,
            count: word(count),
            top_k: word(top_k),
            normalize: moe.routing.normalize,
        };
        let sort = Sort {
            experts: route.experts,
            order: order.reserve(device, places)?,
            // This reserves `places` and not `most_groups`, which can be larger in a smaller step.
            groups: groups.reserve::<Group>(device, places)?,
            places: word(places),
            count: route.count,
            group_rows: word(group_rows),
            most_groups: word(most_groups),
        };
        let grouped = |index: usize, input: Rows, repeats: usize, output: Rows| -> Result<Matmul> {
            let matrices: Vec<_> = moe.weights.iter().map(|expert| expert[index].weights.data.cast_const()).collect();
            let (matrices, plain) =
                (self.queue().stage(&matrices)?, Matmul::new(input, places, [up, down][index], output));
            Ok(Matmul { groups: sort.groups, matrices, order: sort.order, repeats: word(repeats), ..plain })
        };
        let (sums, inner) = (self.sums_for(up, places)?, inner.rows(device, places, up.outputs, down.weights.kind)?);
        let parts = parts.rows(device, places, down.outputs, Type::F32)?;
        let (output, width) = (output.reshape(rows, down.outputs), word(down.outputs));
        let mix =
            Mix { parts, output, shares: route.shares, count: route.top_k, row_step: route.top_k, part_step: 1, width };
        let (up_matmul, down_matmul) =
            (grouped(0, self.input_for(up, input)?, top_k, sums)?, grouped(1, inner, 1, parts)?);
        let epilogue = Epilogue { bias: None, activation: moe.activation };
        // SAFETY: routing names only experts that exist, these all have one shape, and the rest is sized by places.
        unsafe {
            self.launch(self.kernels.route.on(Grid::new([rows, 1, 1], 32), route));
            self.launch(self.kernels.sort.on(Grid::within(1, places.max(count), 4).sharing(sort_bytes(count)), sort));
            self.multiply(up, group_rows, most_groups, up_matmul)?;
            self.launch(self.activate(sums, places, up, epilogue, inner));
            self.multiply(down, group_rows, most_groups, down_matmul)?;
            self.launch(self.kernels.mix.on(Grid::across(rows, down.outputs.div_ceil(4)), mix));
        }
        Ok(())
    }
}

fn sort_bytes(experts: usize) -> u32 {
    REDUCTION_BYTES + word(experts * size_of::<u32>())
}

/// The first expert, once the others are known to be like it.
fn check<'a>(experts: &[[&'a Matrix; 2]]) -> Result<[&'a Matrix; 2]> {
    let first @ [up, down] = experts[0];
    let shapes = |expert: &[&Matrix; 2]| expert.map(|it| (it.inputs, it.outputs, it.fusion, it.bits));
    assert!(experts.iter().all(|it| shapes(it) == shapes(&first)), "experts: they differ in shape");
    assert!(up.outputs == down.inputs && down.sums() == down.outputs, "experts: their matrices do not fit together");
    assert!(up.bits.is_some() == down.bits.is_some(), "experts: only one of their matrices is quantized");
    if experts.iter().any(|expert| expert.map(|it| it.weights.kind) != first.map(|it| it.weights.kind)) {
        return Err(Error::Gpu("a layer's experts were saved in different types, so they need a --dtype".into()));
    }
    if sort_bytes(experts.len()) > MOST_SHARED_BYTES {
        return Err(Error::Gpu(format!("{} experts in a layer are too many for the GPU's kernels", experts.len())));
    }
    Ok(first)
}
