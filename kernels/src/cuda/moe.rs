//! A mixture of experts (MoE) as two grouped GEMMs. A *place* is one of a row's top-k experts.

use std::ptr::null;
use std::sync::Arc;

use super::launch::Grid;
use super::matmul::Grouping;
use super::module::MOST_SHARED_BYTES;
use super::operands::word;
use super::params::{Activate, Group, MixExperts, REDUCTION_BYTES, Route, Rows, Sort};
use super::row_adapters::Places;
use super::workspace::MoeWorkspace;
use super::{Adapted, Buffer, Context, Vector};
use crate::{Epilogue, Error, Experts, Result, Scoring, SharedExpert};

impl Context {
    pub(super) fn experts(
        &self,
        input: &Buffer,
        logits: &Buffer,
        moe: Experts<Adapted, Vector>,
        output: &mut Buffer,
    ) -> Result<()> {
        let (rows, count, routing, top_k) = (input.rows, moe.weights.len(), moe.routing, moe.routing.top_k);
        assert!(logits.rows == rows && moe.fit(logits.width), "experts: the logits do not fit");
        let for_each_expert = |vector: Option<&Vector>, len: usize| vector.map_or(null(), |it| it.values(count * len));
        let [up, down] = check(moe.weights)?;
        let (MoeWorkspace { experts, shares, order, inner, parts, groups }, device) = (&self.moe, &self.device);
        let places = rows * top_k;
        let usual_rows = places.div_ceil(count);
        let group_rows = self.group_rows(moe.weights.iter().flatten().map(|it| &***it), usual_rows);
        // Each expert that is chosen at all may leave one group unfilled.
        let most_groups = places.min(count + places / group_rows);
        // This reserves `places` and not `most_groups`, which can be larger in a smaller step.
        let groups = groups.reserve::<Group>(device, places)?;
        // One row's experts all differ.
        let sorts = rows > 1;

        let chosen = experts.reserve(device, places)?;
        let sort = Sort {
            experts: chosen,
            order: order.reserve(device, places)?,
            groups,
            places: word(places),
            count: word(count),
            group_rows: word(group_rows),
            most_groups: word(most_groups),
        };
        let arrivals = self.queue().stage(&[0_u32])?.cast_mut();
        let route = Route {
            logits: logits.view(&mut self.queue()),
            experts: chosen,
            shares: shares.reserve(device, places)?,
            sort,
            arrivals,
            rows: word(rows),
            warp_words: warp_bytes(count) / 4,
            choice_bias: for_each_expert(routing.choice_bias.as_ref(), 1),
            expert_scales: for_each_expert(routing.expert_scales.as_ref(), 1),
            count: word(count),
            top_k: word(top_k),
            groups: routing.groups.map_or(0, |groups| word(groups.count)),
            kept_groups: routing.groups.map_or(0, |groups| word(groups.kept)),
            epsilon: routing.normalize.unwrap_or(0.0),
            scale: routing.scale,
            sigmoid: routing.scoring == Scoring::Sigmoid,
            chooses_by_logits: routing.chooses_by_logits(),
            normalize: routing.normalize.is_some(),
        };
        let order = if sorts { sort.order.cast_const() } else { null() };
        let grouping = Grouping { groups, count: most_groups, order, repeats: 1, usual_rows, most_rows: rows };
        let matrices = |index: usize| moe.weights.iter().map(move |expert| &*expert[index]);
        let sums = self.sums_for(up, places, moe.biases[0].is_some())?;
        let inner = inner.rows(device, places, up.outputs, down.kind)?;
        let parts = parts.rows(device, places, down.outputs, down.sums_kind(moe.biases[1].is_some()))?;
        // The up projection is linear, so a weight on its input can be applied to its sums.
        let shares = route.shares.cast_const();
        let (factors, shares) = if routing.weights_inputs { (shares, null()) } else { (null(), shares) };
        let activate = Activate {
            bias: for_each_expert(moe.biases[0], up.biases()),
            experts: route.experts,
            factors,
            ..Activate::new(sums, up, &Epilogue { bias: None, activation: moe.activation }, inner)
        };
        let adds = moe.shared != SharedExpert::None;
        assert!(!adds || (output.rows, output.width) == (rows, down.outputs), "experts: no shared output");
        let mix = MixExperts {
            parts,
            output: if adds { output.view_wide(&mut self.queue()) } else { output.reshape(rows, down.outputs) },
            gate: if moe.shared == SharedExpert::Gated { route.logits.skip(count) } else { Rows::NONE },
            experts: route.experts,
            shares,
            biases: for_each_expert(moe.biases[1], down.outputs),
            top_k: route.top_k,
            width: word(down.outputs),
            adds,
        };
        output.note_product(down.kind);
        let input = self.input_for(up, input)?;
        let by_row = Places { count: places, rows, row_of: &|place| place / top_k };
        // SAFETY: routing names only experts that exist, these all have one shape, and the rest is sized by places.
        unsafe {
            self.launch(self.kernels.route.on(self.routing_grid(rows, top_k, count), route));
            let repeating = Grouping { repeats: top_k, ..grouping };
            if let Some(tiling) = self.fusion_of(matrices(0), usual_rows) {
                self.multiply_grouped_fused((tiling, repeating), matrices(0), input, places, activate)?;
            } else {
                self.multiply_grouped_adapted(matrices(0), repeating, input, places, sums)?;
                self.add_by_row_grouped(matrices(0), repeating, input, by_row, sums)?;
                self.launch(self.activate(places, activate));
            }
            self.multiply_grouped_adapted(matrices(1), grouping, inner, places, parts)?;
            self.add_by_row_grouped(matrices(1), grouping, inner, by_row, parts)?;
            self.launch(self.kernels.mix_experts.on(Grid::across(rows, down.outputs.div_ceil(4)), mix));
        }
        Ok(())
    }

    /// Few warps to a thread block spread the rows over the card, but one block has to sort all the places.
    fn routing_grid(&self, rows: usize, top_k: usize, experts: usize) -> Grid {
        let fitting = ((MOST_SHARED_BYTES - REDUCTION_BYTES) / warp_bytes(experts)) as usize;
        let warps = (rows * top_k / self.tuning.get().sorted_places).clamp(4, 32).min(rows).min(fitting).max(1);
        Grid::new([rows.div_ceil(warps), 1, 1], 32 * word(warps))
            .sharing(REDUCTION_BYTES + word(warps) * warp_bytes(experts))
    }
}

/// A warp's shared memory: up to three words for each expert, and one for each group, which has two experts or more.
fn warp_bytes(experts: usize) -> u32 {
    word((3 * experts + experts / 2) * size_of::<u32>())
}

/// The first expert, once the others are known to be like it.
fn check(experts: &[[Arc<Adapted>; 2]]) -> Result<[&Adapted; 2]> {
    let first @ [up, down] = &experts[0];
    let shapes = |expert: &[Arc<Adapted>; 2]| expert.each_ref().map(|it| (it.inputs, it.outputs, it.fusion));
    let kinds = |expert: &[Arc<Adapted>; 2]| expert.each_ref().map(|it| it.kind);
    assert!(experts.iter().all(|it| shapes(it) == shapes(first)), "experts: they differ in shape");
    assert!(experts.iter().flatten().all(|it| it.fp8_scales.is_none()), "experts: a matrix is for plain matmuls");
    assert!(up.outputs == down.inputs && down.sums() == down.outputs, "experts: their matrices do not fit together");
    if experts.iter().any(|expert| kinds(expert) != kinds(first)) {
        return Err(Error::Gpu("a layer's experts were saved in different types, so they need a --dtype".into()));
    }
    if REDUCTION_BYTES + warp_bytes(experts.len()) > MOST_SHARED_BYTES {
        return Err(Error::Gpu(format!("{} experts in a layer are too many for the GPU's kernels", experts.len())));
    }
    Ok([up, down])
}
