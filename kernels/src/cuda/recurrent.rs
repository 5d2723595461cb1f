//! The operations of a recurrent layer, and the cache of its states.

use std::ptr::null;
use std::rc::Rc;

use super::context::Context;
use super::device::{Allocation, Device};
use super::kernels::KEY_DIMS;
use super::launch::Grid;
use super::operands::{Buffer, Vector, word};
use super::params::{
    ActivationKind, CONVOLVED_ROWS, Convolve, NO_SLOT, NormGate, REDUCTION_BYTES, Recur, Rows, SCAN_COLUMNS,
    SCAN_LANES, StateRun, StateSlots,
};
use super::workspace::StagedStates;
use crate::{
    Convolution, GatedNorm, MAX_HISTORY, MAX_KEY_DIM, Result, Scan, ScanRule, StateBatch, StateCacheShape, StateSpan,
    States,
};

const _: () = assert!(MAX_HISTORY <= CONVOLVED_ROWS as usize && MAX_KEY_DIM <= KEY_DIMS[KEY_DIMS.len() - 1]);

pub struct StateCache {
    memory: Allocation,
    shape: StateCacheShape,
}

impl StateCache {
    pub(super) fn new(device: &Rc<Device>, shape: StateCacheShape) -> Result<Self> {
        Ok(Self { memory: device.allocate(shape.slots.saturating_mul(shape.slot_len * size_of::<f32>()))?, shape })
    }
}

impl Context {
    /// For an operation on these `rows`, whose state has `len` values. Also returns the number of runs.
    fn state_slots(&self, states: &States<StateCache>, rows: usize, len: usize) -> Result<(StateSlots, usize)> {
        states.check(rows, states.cache.shape, len);
        let StagedStates { runs, run_count, stores, .. } = self.stage_states(states.batch)?;
        let data = states.cache.memory.pointer::<f32>().wrapping_add(states.offset);
        Ok((StateSlots { data, stride: states.cache.shape.slot_len as u64, runs, stores }, run_count))
    }

    fn stage_states(&self, batch: &StateBatch) -> Result<StagedStates> {
        let mut queue = self.queue();
        let key = (queue.submission(), queue.is_in_section(), batch.revision());
        if let Some(staged) = self.recurrent.0.get().filter(|staged| staged.key == key) {
            return Ok(staged);
        }
        let run = |StateSpan { rows, from }: &StateSpan| StateRun {
            first: word(rows.start),
            rows: word(rows.len()),
            from: from.unwrap_or(NO_SLOT),
            returns_at: rows.clone().find(|&row| from.is_some() && batch.stores()[row] == *from).map_or(NO_SLOT, word),
        };
        let mut runs = Vec::from_iter(batch.spans().iter().map(run));
        if queue.is_in_section() {
            runs.resize(batch.rows(), StateRun { first: 0, rows: 0, from: NO_SLOT, returns_at: NO_SLOT });
        }
        let stores = Vec::from_iter(batch.stores().iter().map(|slot| slot.unwrap_or(NO_SLOT)));
        let staged =
            StagedStates { key, runs: queue.stage(&runs)?, run_count: runs.len(), stores: queue.stage(&stores)? };
        self.recurrent.0.set(Some(staged));
        Ok(staged)
    }

    pub(super) fn convolve(
        &self,
        input: &Buffer,
        convolution: &Convolution<Vector>,
        states: States<StateCache>,
        output: &mut Buffer,
    ) -> Result<()> {
        let Convolution { channels, taps, dilation, ref weights, ref bias, activation, gated } = *convolution;
        let fits = convolution.inputs() <= input.width && convolution.history() <= MAX_HISTORY;
        assert!(fits, "convolve: the operands do not fit");
        let (slots, runs) = self.state_slots(&states, input.rows, convolution.state_len())?;
        let (activation, cap, alpha) = ActivationKind::of(activation);
        let params = Convolve {
            input: input.view(&mut self.queue()),
            output: output.reshape(input.rows, channels),
            states: slots,
            weights: weights.values(taps * channels),
            bias: bias.as_ref().map_or(null(), |bias| bias.values(channels)),
            channels: word(channels),
            taps: word(taps),
            dilation: word(dilation),
            activation,
            cap,
            alpha,
            gated,
        };
        let longest = states.batch.spans().iter().map(|span| span.rows.len()).fold(0, usize::max);
        let block = Grid::across(runs, channels);
        let grid = block.times([runs, block.blocks[1], longest.div_ceil(CONVOLVED_ROWS as usize)]);
        // SAFETY: the runs cover the rows, and name only slots that the cache has, with room for this state.
        output.leave_open(unsafe { self.launch(self.kernels.convolve.on(grid, params)) });
        Ok(())
    }

    pub(super) fn scan(
        &self,
        input: &Buffer,
        steps: &Buffer,
        scan: &Scan<Vector>,
        states: States<StateCache>,
        output: &mut Buffer,
    ) -> Result<()> {
        let (rows, heads) = (input.rows, scan.heads);
        let fits = input.width == heads.width() && (steps.rows, steps.width) == (rows, scan.steps());
        assert!(fits && heads.value_heads.is_multiple_of(heads.key_heads), "scan: the operands do not fit");
        let (slots, runs) = self.state_slots(&states, rows, heads.state_len())?;
        let (skip, [least_dt, most_dt]) = match &scan.rule {
            ScanRule::Delta => (null(), [0.0, f32::INFINITY]),
            ScanRule::Mamba { skip, dt_limits } => (skip.values(heads.value_heads), *dt_limits),
        };
        let [input, steps] = [input, steps].map(|buffer| buffer.view_wide(&mut self.queue()));
        let params = Recur {
            input,
            steps,
            output: output.reshape(rows, heads.values()),
            states: slots,
            a_log: scan.a_log.values(heads.value_heads),
            dt_bias: scan.dt_bias.values(heads.value_heads),
            skip,
            least_dt,
            most_dt,
            l2_eps: Scan::<Vector>::L2_EPS,
            key_heads: word(heads.key_heads),
            value_heads: word(heads.value_heads),
            key_dim: word(heads.key_dim),
            value_dim: word(heads.value_dim),
        };
        let variant = KEY_DIMS.partition_point(|&most| most < heads.key_dim);
        // Each token in shared memory has a query, a key, its values, and four factors.
        let token_bytes = (2 * word(KEY_DIMS[variant]) + SCAN_COLUMNS + 4) * word(size_of::<f32>());
        let blocks = [runs, heads.value_heads, heads.value_dim.div_ceil(SCAN_COLUMNS as usize)];
        let grid = Grid::new(blocks, SCAN_COLUMNS * SCAN_LANES).sharing(SCAN_COLUMNS * token_bytes);
        // SAFETY: as for the convolution, and the kernel holds so many keys.
        unsafe { self.launch(self.kernels.scan[variant].on(grid, params)) };
        Ok(())
    }

    pub(super) fn group_squares(&self, input: &Buffer, gates: &Buffer, norm: &GatedNorm<Vector>, output: &mut Buffer) {
        let split = norm.split.expect("only a split group needs its squares summed");
        let (grid, params) = self.norm_and_gate(input, gates, norm);
        let params = NormGate { squares: output.reshape(input.rows, split.of), ..params };
        // SAFETY: the inputs are checked, and the output has a column for each group.
        unsafe { self.launch(self.kernels.gated_norm.on(grid, params)) };
    }

    pub(super) fn gated_norm(
        &self,
        input: &Buffer,
        gates: &Buffer,
        norm: &GatedNorm<Vector>,
        squares: Option<&Buffer>,
        output: &mut Buffer,
    ) {
        let shape = squares.map(|squares| (squares.rows, squares.width));
        assert!(shape == norm.split.map(|split| (input.rows, split.of)), "gated_norm: the squares do not fit");
        let squares = squares.map_or(Rows::NONE, |squares| squares.view(&mut self.queue()));
        let (grid, params) = self.norm_and_gate(input, gates, norm);
        let params = NormGate { squares, output: output.reshape(input.rows, input.width), ..params };
        // SAFETY: the inputs are checked, and the output has their shape.
        output.leave_open(unsafe { self.launch(self.kernels.gated_norm.on(grid, params)) });
    }

    /// Checks a gated norm's inputs, and returns a launch that still lacks its output.
    fn norm_and_gate(&self, input: &Buffer, gates: &Buffer, norm: &GatedNorm<Vector>) -> (Grid, NormGate) {
        let (rows, all, width) = (input.rows, input.width, norm.group_size.min(input.width));
        let fits = gates.rows == rows && norm.first_gate + all <= gates.width && all.is_multiple_of(width);
        assert!(
            fits && norm.split.is_none_or(|it| it.index < it.of && width == all),
            "a gated norm does not fit its rows"
        );
        let [input, gates] = [input, gates].map(|buffer| buffer.view(&mut self.queue()));
        let (activation, cap, alpha) = ActivationKind::of(norm.activation);
        let params = NormGate {
            input,
            gates: gates.skip(norm.first_gate),
            output: Rows::NONE,
            squares: Rows::NONE,
            weight: norm.weight.values(all),
            group: word(norm.split.map_or(0, |split| split.index)),
            groups: word(norm.split.map_or(0, |split| split.of)),
            width: word(width),
            group_size: word(norm.group_size),
            eps: norm.eps,
            activation,
            cap,
            alpha,
            gates_first: norm.gates_first,
        };
        (Grid::within(rows, width, 4).times([rows, all / width, 1]).sharing(REDUCTION_BYTES), params)
    }
}
