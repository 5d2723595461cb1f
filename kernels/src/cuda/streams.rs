//! The operations on the several residual streams of hyper-connections.

use super::launch::Grid;
use super::operands::word;
use super::params::{AddNormStreams, PairStreams, REDUCTION_BYTES, Rows};
use super::{Buffer, Context, Vector};
use crate::{Norm, NormKind, Spread};

/// A thread block for each stream of each row.
fn by_stream(rows: usize, count: usize, width: usize) -> Grid {
    Grid::within(rows, width, 4).sharing(REDUCTION_BYTES).times([rows, count, 1])
}

impl Context {
    pub(super) fn add_norm_streams(
        &self,
        streams: &mut Buffer,
        spread: Spread<Buffer>,
        norm: &Norm<Vector>,
        output: &mut Buffer,
    ) {
        let Spread { values, gates, scale, replaces } = spread;
        let (rows, width, count) = (values.rows, values.width, norm.weight.len / values.width);
        if replaces {
            streams.reshape(rows, count * width);
        }
        let fits = gates.is_none_or(|gates| (gates.rows, gates.width) == (rows, count));
        assert!(fits && (streams.rows, streams.width) == (rows, count * width), "add_norm_streams: the shapes differ");
        assert!(norm.kind == NormKind::Rms && norm.bias.is_none(), "add_norm_streams: it takes a plain RMSNorm");
        let all = streams.view_wide(&mut self.queue());
        let view = |buffer: &Buffer| buffer.view(&mut self.queue());
        let params = AddNormStreams {
            streams: all,
            values: view(values),
            gates: gates.map_or(Rows::NONE, view),
            output: output.reshape(rows, count * width),
            weight: norm.weight.values(count * width),
            width: word(width),
            scale,
            eps: norm.eps,
            replaces,
        };
        // SAFETY: every operand has these rows, and its part of each stream.
        output.leave_open(unsafe {
            self.launch(self.kernels.add_norm_streams.on(by_stream(rows, count, width), params))
        });
    }

    pub(super) fn mix_streams(&self, streams: &Buffer, weights: &Buffer, count: usize, output: &mut Buffer) {
        let (rows, width) = (streams.rows, streams.width / count);
        let params = self.pair(streams, weights, count, output.reshape(rows, width));
        // SAFETY: `pair` has checked the inputs, and the output is as wide as a stream.
        output.leave_open(unsafe { self.launch(self.kernels.mix_streams.on(Grid::across(rows, width), params)) });
    }

    pub(super) fn stream_gates(&self, queries: &Buffer, keys: &Buffer, count: usize, output: &mut Buffer) {
        let params = self.pair(queries, keys, count, output.reshape(keys.rows, count));
        // SAFETY: `pair` has checked the inputs, and the output has a column for each stream.
        unsafe { self.launch(self.kernels.stream_gates.on(by_stream(keys.rows, count, keys.width / count), params)) };
    }

    fn pair(&self, first: &Buffer, second: &Buffer, count: usize, output: Rows) -> PairStreams {
        let are_alike = (first.rows, first.width) == (second.rows, second.width);
        assert!(are_alike && first.width.is_multiple_of(count), "the streams differ in shape");
        let (width, [first, second]) =
            (word(first.width / count), [first, second].map(|it| it.view(&mut self.queue())));
        PairStreams { first, second, output, width, count: word(count) }
    }
}
