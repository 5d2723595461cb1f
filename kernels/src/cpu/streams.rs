//! The operations on the several residual streams of hyper-connections.

use super::memory::Buffer;
use super::norm::squares_about;
use super::simd::{Simd, vectorized};
use super::thread_pool::ThreadPool;
use crate::{Norm, NormKind, Spread};

pub(crate) fn add_norm<S: Simd>(
    s: S,
    pool: &ThreadPool,
    streams: &mut Buffer,
    Spread { values, gates, scale, replaces }: Spread<Buffer>,
    norm: &Norm<Vec<f32>>,
    output: &mut Buffer,
) {
    let (rows, width, count) = (values.rows(), values.width(), norm.weight.len() / values.width());
    if replaces {
        streams.reshape(rows, count * width);
    }
    assert_eq!((streams.rows(), streams.width()), (rows, norm.weight.len()), "add_norm_streams: the shapes differ");
    assert!(norm.kind == NormKind::Rms && norm.bias.is_none(), "add_norm_streams: it takes a plain RMSNorm");
    output.reshape(rows, count * width);
    let (streams, output) = (streams.share(), output.share());
    pool.run_rows(rows * count, width, |items| {
        vectorized!(s, {
            for item in items {
                let (row, index) = (item / count, item % count);
                let columns = index * width..(index + 1) * width;
                // SAFETY: `run_rows` gives each stream of each row to one task.
                let (stream, output) =
                    unsafe { (streams.part(row, columns.clone()), output.part(row, columns.clone())) };
                if replaces {
                    stream.fill(0.0);
                }
                let factor = gates.map_or(scale, |gates| scale * gates.row(row)[index]);
                for (sum, value) in stream.iter_mut().zip(values.row(row)) {
                    *sum += factor * value;
                }
                let inverse = 1.0 / (squares_about(s, stream, 0.0) / width as f32 + norm.eps).sqrt();
                for ((to, sum), weight) in output.iter_mut().zip(&*stream).zip(&norm.weight[columns]) {
                    *to = sum * inverse * weight;
                }
            }
        })
    });
}

/// The rows of two buffers of one shape, and the width of each of their `count` streams.
fn shape_of(first: &Buffer, second: &Buffer, count: usize) -> (usize, usize) {
    let are_alike = (first.rows(), first.width()) == (second.rows(), second.width());
    assert!(are_alike && first.width().is_multiple_of(count), "the streams differ in shape");
    (first.rows(), first.width() / count)
}

pub(crate) fn mix<S: Simd>(
    s: S,
    pool: &ThreadPool,
    streams: &Buffer,
    weights: &Buffer,
    count: usize,
    output: &mut Buffer,
) {
    let (rows, width) = shape_of(streams, weights, count);
    output.reshape(rows, width);
    let output = output.share();
    pool.run_rows(rows, count * width, |rows| {
        vectorized!(s, {
            for row in rows {
                let (streams, weights) = (streams.row(row), weights.row(row));
                // SAFETY: `run_rows` gives each row to one task.
                let output = unsafe { output.part(row, 0..width.next_multiple_of(S::LANES)) };
                // The last vector reads into the next stream, and writes what comes of that to the row's padding.
                for (to, column) in output.chunks_exact_mut(S::LANES).zip((0..).step_by(S::LANES)) {
                    let mut sum = s.splat(0.0);
                    for index in 0..count {
                        let at = index * width + column;
                        sum = s.fma(s.read_padded(&streams[at..]), s.read_padded(&weights[at..]), sum);
                    }
                    s.write(to, sum);
                }
            }
        })
    });
}

pub(crate) fn gates<S: Simd>(
    s: S,
    pool: &ThreadPool,
    queries: &Buffer,
    keys: &Buffer,
    count: usize,
    output: &mut Buffer,
) {
    let (rows, width) = shape_of(queries, keys, count);
    output.reshape(rows, count);
    let output = output.share();
    pool.run_rows(rows, count * width, |rows| {
        vectorized!(s, {
            for row in rows {
                let streams = queries.row(row).chunks(width).zip(keys.row(row).chunks(width));
                // SAFETY: `run_rows` gives each row to one task.
                for (gate, (query, key)) in unsafe { output.part(row, 0..count) }.iter_mut().zip(streams) {
                    let mut sum = s.splat(0.0);
                    for (query, key) in query.chunks(S::LANES).zip(key.chunks(S::LANES)) {
                        sum = s.fma(s.read_padded(query), s.read_padded(key), sum);
                    }
                    let score = s.sum_lanes(sum) / (width as f32).sqrt();
                    let root = if score == 0.0 { 0.0 } else { score.abs().max(1e-6).sqrt() * score.signum() };
                    *gate = 1.0 / (1.0 + (-root).exp());
                }
            }
        })
    });
}
