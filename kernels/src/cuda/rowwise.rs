//! Operations that treat each row by itself: copies, embeddings, norms and gates.

use std::borrow::Borrow;
use std::ops::Range;
use std::ptr::null;

use super::launch::{Grid, Launch, Params};
use super::operands::word;
use super::params::{
    ActivationKind, AddNorm, ApplyGate, GRAIN, Gather, MIX_NORM_THREADS, MixAddNorm, NormGroups, NormParams,
    REDUCTION_BYTES, Rows, SAMPLED_ID, SumRows, SumSquares, Type, WARP_NORMED,
};
use super::queue::Ticket;
use super::{Adapted, Buffer, Context, Matrix, Vector, sample};
use crate::{Fusion, Gate, Groups, Input, NO_ROW, Norm, NormKind, Residual, Result};

impl NormParams {
    fn of(norm: Option<&Norm<Vector>>, width: usize) -> Self {
        let values = |vector: Option<&Vector>| vector.map_or(null(), |vector| vector.values(width));
        Self {
            weight: values(norm.map(|norm| &norm.weight)),
            bias: values(norm.and_then(|norm| norm.bias.as_ref())),
            width: word(width),
            eps: norm.map_or(0.0, |norm| norm.eps),
            centers: norm.is_some_and(|norm| norm.kind == NormKind::Layer),
        }
    }
}

/// The ids for a lookup in `table`, which has the rows of the `held` tokens.
fn checked_ids(table: &Matrix, tokens: impl Iterator<Item = Input>, held: &Range<u32>) -> Vec<u32> {
    assert!(table.fusion == Fusion::Stacked && table.fp8_scales.is_none(), "embed: the matrix is no table");
    let end = word(held.start as usize + table.outputs.min(held.len()));
    let id = |input: Input| match input {
        Input::Token(token) if !held.contains(&token) => end,
        Input::Token(token) if token < end => token,
        Input::Sampled(place) if place < sample::MOST_KEPT => SAMPLED_ID | word(place),
        _ => panic!("embed: there is no {input:?}"),
    };
    tokens.map(id).collect()
}

impl Context {
    /// Copies rows of any type and alignment.
    pub(super) fn copy(&self, from: Rows, to: Rows, rows: usize, width: usize) -> Launch {
        self.kernels.gather.on(Grid::across(rows, width), Gather::copy(from, to, rows, width))
    }

    pub(super) fn write(&self, values: &[f32], width: usize, output: &mut Buffer) -> Result<()> {
        let (rows, from) = (values.len() / width, Rows::dense(self.queue().stage(values)?, width));
        // SAFETY: so many rows were staged, and `reshape` has found room for them.
        unsafe { self.launch(self.copy(from, output.reshape(rows, width), rows, width)) };
        Ok(())
    }

    pub(super) fn read(&self, input: &Buffer) -> Result<Vec<f32>> {
        let (from, count) = (input.view(&mut self.queue()), input.rows * input.width);
        let dense = self.device.allocate(count * size_of::<f32>())?;
        // SAFETY: both sides have the buffer's shape.
        unsafe { self.launch(self.copy(from, Rows::dense(dense.pointer(), input.width), input.rows, input.width)) };
        self.queue().submit()?;
        dense.download(count).map(bytemuck::cast_vec)
    }

    pub(super) fn embed(
        &self,
        table: &Adapted,
        tokens: impl Iterator<Item = Input>,
        held: Range<u32>,
        scale: f32,
        output: &mut Buffer,
    ) -> Result<()> {
        let ids = checked_ids(table, tokens, &held);
        let to = output.reshape(ids.len(), table.inputs);
        // SAFETY: the output has a row for each id.
        if let Some(writer) = unsafe { self.look_up_adapted(table, &ids, held, scale, to) }? {
            output.leave_open(writer);
        }
        Ok(())
    }

    pub(super) fn embed_concat(&self, tables: &[impl Borrow<Adapted>], ids: &[u32], output: &mut Buffer) -> Result<()> {
        let (rows, width) = (ids.len() / tables.len(), tables[0].borrow().inputs);
        let to = output.reshape(rows, tables.len() * width);
        for (index, (table, ids)) in tables.iter().map(Borrow::borrow).zip(ids.chunks(rows)).enumerate() {
            assert_eq!(table.inputs, width, "embed_concat: the tables differ in width");
            let ids = checked_ids(table, ids.iter().map(|&id| Input::Token(id)), &(0..NO_ROW));
            // SAFETY: the output has a row for each id, and these columns.
            unsafe { self.look_up_adapted(table, &ids, 0..NO_ROW, 1.0, to.skip(index * width)) }?;
        }
        Ok(())
    }

    /// Returns the launches that fill `to`, if they could write another type.
    ///
    /// # Safety
    /// As for [`Context::look_up`].
    unsafe fn look_up_adapted(
        &self,
        table: &Adapted,
        ids: &[u32],
        held: Range<u32>,
        scale: f32,
        to: Rows,
    ) -> Result<Option<Ticket>> {
        // SAFETY: the caller's, and the LoRA has a row for each of the table's.
        unsafe {
            let writer = self.look_up(table, ids, held.clone(), scale, to)?;
            let chosen = self.chosen(table, ids.len());
            let by_row = chosen.iter().flat_map(|chosen| {
                chosen.loras().enumerate().filter_map(|(adapter, lora)| Some((lora?, Some(chosen.rows_of(adapter)))))
            });
            for (lora, rows) in table.fixed().map(|lora| (lora, None)).into_iter().chain(by_row) {
                assert!(lora.is_table, "embed: the LoRA is not a table's");
                let shrunk = self.shrunk_for(lora, ids.len())?;
                self.look_up(&lora.shrink, ids, held.clone(), scale, shrunk)?;
                self.expand(lora, shrunk, ids.len(), to, rows.as_deref())?;
            }
            Ok((!table.has_lora()).then_some(writer))
        }
    }

    /// # Safety
    /// The `ids` are from [`checked_ids`], and `to` has a row of the table's width for each.
    unsafe fn look_up(&self, table: &Matrix, ids: &[u32], held: Range<u32>, scale: f32, to: Rows) -> Result<Ticket> {
        let (rows, ids, sampled) = (ids.len(), self.queue().stage(ids)?, self.kept.pointer());
        // Where no one launch writes every value, they all start as zeros.
        let keeps_others = table.segments.len() > 1 || table.segments[0].form.map_at != 0;
        let zeros = || self.kernels.gather.on(Grid::across(rows, table.inputs), Gather::copy(to, to, 0, table.inputs));
        let gathers = table.segments.iter().map(|segment| {
            let count = segment.outputs.min(held.len().saturating_sub(segment.first));
            let (first, form) = (held.start + word(segment.first), segment.form);
            let copy = Gather::copy(segment.weights, to, count, segment.columns);
            let gather = Gather { ids, sampled, first, scale, keeps_others, form, ..copy };
            if !segment.is_quantized() {
                return self.kernels.gather.on(Grid::across(rows, segment.columns), gather);
            }
            let (from, grains) = (Rows { kind: table.lookup_kind, ..gather.from }, copy.width.div_ceil(GRAIN));
            self.kernels.gather_quantized.on(Grid::across(rows, grains as usize), Gather { from, ..gather })
        });
        // SAFETY: the caller's, and the kernels read only rows that are held.
        let tickets = keeps_others.then(zeros).into_iter().chain(gathers).map(|launch| unsafe { self.launch(launch) });
        Ok(tickets.reduce(Ticket::and).expect("a matrix has a segment"))
    }

    pub(super) fn select_rows(&self, input: &Buffer, rows: &[u32], output: &mut Buffer) -> Result<()> {
        assert!(rows.iter().all(|&row| (row as usize) < input.rows), "select_rows: there is no such row");
        let (from, to) = (input.view(&mut self.queue()), output.reshape(rows.len(), input.width));
        let gather = Gather { ids: self.queue().stage(rows)?, ..Gather::copy(from, to, input.rows, input.width) };
        // SAFETY: the input has these rows, and the output has room for each.
        output
            .leave_open(unsafe { self.launch(self.kernels.gather.on(Grid::across(rows.len(), input.width), gather)) });
        Ok(())
    }

    pub(super) fn sum_rows(&self, input: &Buffer, runs: &[Range<usize>], output: &mut Buffer) -> Result<()> {
        assert!(runs.iter().all(|run| run.end <= input.rows), "sum_rows: there is no such row");
        let bounds = Vec::from_iter(runs.iter().flat_map(|run| [word(run.start), word(run.end)]));
        let (from, to) = (input.view(&mut self.queue()), output.reshape(runs.len(), input.width));
        let params = SumRows { from, to, bounds: self.queue().stage(&bounds)?, width: word(input.width) };
        // SAFETY: the runs are within the input, and the output has a row for each.
        unsafe { self.launch(self.kernels.sum_rows.on(Grid::across(runs.len(), input.width), params)) };
        Ok(())
    }

    pub(super) fn add_norm(
        &self,
        hidden: &mut Buffer,
        delta: Option<&Buffer>,
        norm: Option<&Norm<Vector>>,
        residual: Residual,
        output: &mut Buffer,
    ) {
        let shape @ (rows, width) = (hidden.rows, hidden.width);
        assert!(delta.is_none_or(|delta| (delta.rows, delta.width) == shape), "add_norm: the shapes differ");
        let delta = delta.map_or(Rows::NONE, |delta| delta.view(&mut self.queue()));
        // A sublayer's output may have been all-reduced in 16 bits. The residual stream never is.
        let view =
            if hidden.reduced_kind == Type::F32 || self.place().is_none() { Buffer::view_wide } else { Buffer::view };
        let params = AddNorm {
            hidden: view(hidden, &mut self.queue()),
            delta,
            output: output.reshape(rows, width),
            norm: NormParams::of(norm, width),
            factor: if let Residual::Scaled(factor) = residual { factor } else { 1.0 },
            keeps_normed: residual == Residual::Normed,
        };
        let grid = Grid::within(rows, width, 8).sharing(REDUCTION_BYTES);
        // The two kernels add up a row's squares in different orders.
        let may_mix = rows <= self.tuning.get().mixed_rows && !self.options.batch_invariant;
        let mix = self.queue().take_launch(|newest| match newest.params {
            Params::MixExperts(mix) if may_mix && mix.output == delta && mix.gate.data != params.output.data => {
                Some(mix)
            }
            _ => None,
        });
        let launch = match mix {
            Some(mix) => {
                let threads = Grid::within(rows, width, 4).threads.min(MIX_NORM_THREADS);
                self.kernels.mix_add_norm.on(Grid { threads, ..grid }, MixAddNorm { mix, add: params })
            }
            None => self.kernels.add_norm.on(grid, params),
        };
        // SAFETY: all three have one shape, and the vectors are as wide. All are padded to whole quads.
        output.leave_open(unsafe { self.launch(launch) });
    }

    pub(super) fn norm_groups(&self, values: &mut Buffer, groups: Groups<Buffer>, norm: &Norm<Vector>) {
        let weight_step = word(groups.weight_step(values.width, norm.weight.len));
        let mean_squares = groups.mean_square.map_or(Rows::NONE, |(all, column)| {
            assert!(all.rows == values.rows && column < all.width, "norm_groups: the mean squares do not fit");
            all.view(&mut self.queue()).skip(column)
        });
        let count = groups.columns.len() / groups.size;
        let params = NormGroups {
            values: values.view(&mut self.queue()).skip(groups.columns.start),
            mean_squares,
            norm: NormParams { width: word(groups.size), ..NormParams::of(Some(norm), norm.weight.len) },
            weight_step,
            groups: word(count),
        };
        let launch = if params.norm.width <= WARP_NORMED {
            self.kernels.norm_heads.on(Grid::across(values.rows, 32 * count), params)
        } else {
            let grid = Grid::within(values.rows, groups.size, 8).sharing(REDUCTION_BYTES);
            self.kernels.norm_groups.on(grid.times([values.rows, count, 1]), params)
        };
        // SAFETY: `weight_step` has found the groups within the rows, and a weight for each value.
        unsafe { self.launch(launch) };
    }

    pub(super) fn sum_squares(&self, input: &Buffer, parts: &[(Range<usize>, f32)], output: &mut Buffer) {
        let (from, to) = (input.view(&mut self.queue()), output.reshape(input.rows, parts.len()));
        for (index, &(ref columns, factor)) in parts.iter().enumerate() {
            assert!(columns.end <= input.width, "sum_squares: the rows lack these columns");
            let (input_part, width) = (from.skip(columns.start), word(columns.len()));
            let params = SumSquares { input: input_part, output: to.skip(index), width, factor };
            let grid = Grid::within(input.rows, columns.len(), 8).sharing(REDUCTION_BYTES);
            // SAFETY: the columns are within the rows, and the output has a column for each part.
            unsafe { self.launch(self.kernels.sum_squares.on(grid, params)) };
        }
    }

    pub(super) fn gate(&self, values: &mut Buffer, Gate { by, columns, span, activation }: Gate<Buffer>) {
        let width = columns.len() * span;
        assert!(by.rows == values.rows && columns.end <= by.width && width <= values.width, "gate: the shapes differ");
        let (gates, (activation, cap, alpha)) =
            (by.view(&mut self.queue()).skip(columns.start), ActivationKind::of(activation));
        let rows = values.view(&mut self.queue());
        let params = ApplyGate { values: rows, gates, width: word(width), span: word(span), activation, cap, alpha };
        // SAFETY: both have the rows and the columns, as asserted above.
        unsafe { self.launch(self.kernels.gate.on(Grid::across(values.rows, width), params)) };
    }

    /// With an `alpha` of zero, gpt-oss's activation is half of `min(x, cap)`. So gating rows of -2 gives `-min(x, most)`,
    /// and doing that again with a cap of `-least` gives the clamped value. Few models need it, and no more kernels.
    pub(super) fn clamp(&self, values: &mut Buffer, columns: Range<usize>, [least, most]: [f32; 2]) -> Result<()> {
        assert!(columns.end <= values.width, "clamp: the rows lack these columns");
        let (rows, width) = (values.rows, columns.len());
        let own = values.view(&mut self.queue()).skip(columns.start);
        let negated = self.copied.rows(&self.device, rows, width, Type::F32)?;
        let factors = Rows { stride: 0, ..Rows::dense(self.queue().stage(&vec![-2.0_f32; width])?, width) };
        for (gates, values, cap) in [(own, negated, most), (negated, own, -least)] {
            let activation = ActivationKind::ClampedSwiglu;
            let params = ApplyGate { values, gates, width: word(width), span: 1, activation, cap, alpha: 0.0 };
            // SAFETY: both have the rows and the columns, and every row of `factors` is the one that was staged.
            unsafe {
                self.launch(self.copy(factors, values, rows, width));
                self.launch(self.kernels.gate.on(Grid::across(rows, width), params));
            }
        }
        Ok(())
    }
}
