//! Cases for the operations of hyper-connections and of n-gram embeddings.

use rand::Rng;

use super::Case;
use super::generator::Generator;
use super::values::{Operands, Output, buffer};
use crate::{Backend, Dtype, Fusion, NO_ROW, Norm, NormKind, Result, Spread};

/// Each operation reads the last one's output.
#[derive(Debug)]
pub(super) struct Streams {
    rows: usize,
    count: usize,
    width: usize,
    seed: u64,
}

impl Streams {
    const TABLE_ROWS: usize = 19;

    pub(super) fn generate(generator: &mut Generator) -> Self {
        let rows = generator.within(1..generator.sized(4, 40));
        let width = generator.size(&[2..40, 64..65, 260..300], &[2..40, 64..65, 100..300, 2000..3000]);
        Self { rows, count: generator.one_of(&[2, 3, 4, 5]), width, seed: generator.seed() }
    }

    fn in_chunks<B: Backend>(&self, backend: &B, chunk: usize) -> Result<Output> {
        let Self { rows, count, width, seed } = *self;
        let (random, all) = (&mut Operands::new(backend, seed), count * width);
        let table = |_| random.matrix(&[Self::TABLE_ROWS], width, (width as f32).sqrt(), Fusion::Stacked, Dtype::F32);
        let tables = (0..count).map(table).collect::<Result<Vec<_>>>()?;
        let norm = Norm { kind: NormKind::Rms, eps: 1e-2, weight: random.vector(all, 2.0)?, bias: None };
        let id =
            |_| Some(random.rng.random_range(0..=Self::TABLE_ROWS as u32)).filter(|&id| id < Self::TABLE_ROWS as u32);
        let ids = Vec::from_iter((0..rows * count).map(id).map(|id| id.unwrap_or(NO_ROW)));
        let (starts, mut parts) = (random.values(rows * width, 2.0), [const { Vec::new() }; 5]);
        for (ids, starts) in ids.chunks(chunk * count).zip(starts.chunks(chunk * width)) {
            let ids = Vec::from_iter((0..count).flat_map(|table| ids.iter().copied().skip(table).step_by(count)));
            let (starts, new) = (buffer(backend, starts, width)?, || backend.buffer(chunk, all));
            let mut outputs = [new()?, new()?, new()?, new()?, new()?];
            let [keys, streams, normed, gates, mixed] = &mut outputs;
            backend.embed_concat(&tables, &ids, keys)?;
            let copies = Spread { values: &starts, gates: None, scale: 1.0, replaces: true };
            backend.add_norm_streams(streams, copies, &norm, normed)?;
            backend.stream_gates(normed, keys, count, gates)?;
            backend.mix_streams(normed, keys, count, mixed)?;
            let gated = Spread { values: &*mixed, gates: Some(&*gates), scale: 2.0, replaces: false };
            backend.add_norm_streams(streams, gated, &norm, normed)?;
            for (part, output) in parts.iter_mut().zip(&outputs) {
                part.extend(backend.read(output)?);
            }
        }
        Ok(parts.concat().into())
    }
}

impl Case for Streams {
    /// A gate's square root magnifies the error of a score near zero.
    fn tolerance(&self) -> f32 {
        2e-4
    }

    fn run<B: Backend>(&self, backend: &B) -> Result<Output> {
        self.in_chunks(backend, self.rows)
    }

    fn run_rebatched<B: Backend>(&self, backend: &B) -> Option<Result<Output>> {
        Some(self.in_chunks(backend, 1))
    }
}
