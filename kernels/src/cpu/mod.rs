//! The CPU back end: packed weights, float32 or integer products, and an instruction set chosen at run time.

#![cfg_attr(not(target_arch = "x86_64"), allow(unused_imports, dead_code, reason = "only x86 has fixed point"))]

mod attention;
mod cache;
mod ceiling;
mod choose;
mod exchange;
mod experts;
mod math;
mod matmul;
mod matrix;
mod memory;
mod norm;
mod rounding;
mod simd;
mod team;

use std::cell::RefCell;
use std::ops::Range;

use candle_core::Tensor;

use self::attention::{Attend, Run};
pub use self::cache::Cache;
use self::cache::{Store, with_pages};
pub use self::exchange::Exchange;
pub use self::matrix::Matrix;
pub use self::memory::Buffer;
use self::memory::{Arena, Scratch};
pub(crate) use self::rounding::GROUP;
pub use self::simd::Isa;
use self::simd::with_simd;
use self::team::Team;
use crate::{
    Attention, Backend, Batch, Bits, CacheShape, Choice, ChoiceError, Chosen, Dtype, Epilogue, Experts, Fusion, Input,
    Norm, Residual, Result, Rope,
};

pub struct Cpu {
    isa: Isa,
    team: Team,
    exchange: Option<Exchange>,
    weights: RefCell<Arena>,
    packed_activations: RefCell<Scratch>,
    attention_runs: RefCell<Vec<Run>>,
    block_owners: RefCell<Vec<(usize, usize)>>,
    embedded_ids: RefCell<Vec<u32>>,
    experts: RefCell<Option<experts::Workspace>>,
}

impl Cpu {
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        Ok(Self {
            isa,
            team: Team::new(threads)?,
            exchange: None,
            weights: RefCell::default(),
            packed_activations: RefCell::default(),
            attention_runs: RefCell::default(),
            block_owners: RefCell::default(),
            embedded_ids: RefCell::default(),
            experts: RefCell::default(),
        })
    }

    /// As one of several shards.
    pub fn among(self, exchange: Exchange) -> Self {
        Self { exchange: Some(exchange), ..self }
    }
}

impl Backend for Cpu {
    type Buffer = Buffer;
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Cache = Cache;

    fn buffer(&self, rows: usize, width: usize) -> Result<Buffer> {
        Buffer::new(rows, width)
    }

    fn matrix(&self, parts: &[Tensor], fusion: Fusion, dtype: Dtype) -> Result<Matrix> {
        Matrix::of_floats(self, parts, fusion, dtype)
    }

    fn layer_matrix(&self, parts: &[Tensor], fusion: Fusion, dtype: Dtype) -> Result<Matrix> {
        // Padding the inputs to whole blocks must not eat up the gain.
        let inputs = parts[0].dim(1)?;
        let pays = 7 * inputs.next_multiple_of(matrix::crossed::BLOCK) <= 8 * inputs;
        match dtype {
            Dtype::F32 if pays && self.isa.has_spare_adders => Matrix::crossed(self, parts, fusion),
            _ => self.matrix(parts, fusion, dtype),
        }
    }

    fn quantized(&self, parts: &[Tensor], fusion: Fusion, _: Dtype, bits: Bits) -> Result<Matrix> {
        Matrix::of_integers(self, parts, fusion, bits, None)
    }

    fn quantized_head(&self, parts: &[Tensor], _: Dtype, gain: &Tensor) -> Result<Matrix> {
        Matrix::of_integers(self, parts, Fusion::Stacked, Bits::Eight, Some(self.vector(gain)?))
    }

    fn vector(&self, values: &Tensor) -> Result<Vec<f32>> {
        Ok(values.to_dtype(candle_core::DType::F32)?.flatten_all()?.to_vec1()?)
    }

    fn cache(&self, shape: CacheShape) -> Result<Cache> {
        Cache::new(shape)
    }

    fn step<R>(&self, work: impl FnOnce() -> R) -> R {
        self.team.assemble(work)
    }

    fn write(&self, values: &[f32], width: usize, output: &mut Buffer) -> Result<()> {
        output.reshape(values.len().div_ceil(width), width);
        values.chunks(width).enumerate().for_each(|(row, values)| output.row_mut(row).copy_from_slice(values));
        Ok(())
    }

    fn read(&self, input: &Buffer) -> Result<Vec<f32>> {
        Ok((0..input.rows()).map(|row| input.row(row)).collect::<Vec<_>>().concat())
    }

    fn embed(&self, table: &Matrix, ids: &[u32], scale: f32, output: &mut Buffer) -> Result<()> {
        table.embed(self, ids, scale, output);
        Ok(())
    }

    fn embed_tokens(
        &self,
        table: &Matrix,
        tokens: &[Input],
        held: Range<u32>,
        scale: f32,
        output: &mut Buffer,
    ) -> Result<()> {
        let ids = &mut self.embedded_ids.borrow_mut();
        ids.clear();
        ids.extend(tokens.iter().map(|token| token.row_in(&held)));
        self.embed(table, ids, scale, output)
    }

    fn add_norm(
        &self,
        hidden: &mut Buffer,
        delta: Option<&Buffer>,
        norm: Option<&Norm<Vec<f32>>>,
        residual: Residual,
        output: &mut Buffer,
    ) -> Result<()> {
        with_simd!(self.isa, |s| norm::add_norm(s, &self.team, hidden, delta, norm, residual, output));
        Ok(())
    }

    fn matmul(
        &self,
        input: &Buffer,
        weights: &Matrix,
        epilogue: Epilogue<Vec<f32>>,
        output: &mut Buffer,
    ) -> Result<()> {
        matmul::multiply(self, input, weights, epilogue, output);
        Ok(())
    }

    fn experts(&self, input: &Buffer, scores: &Buffer, experts: Experts<Matrix>, output: &mut Buffer) -> Result<()> {
        experts::mix(self, input, scores, experts, output)
    }

    fn norm_heads(&self, projected: &mut Buffer, heads: Range<usize>, norm: &Norm<Vec<f32>>) -> Result<()> {
        with_simd!(self.isa, |s| norm::norm_heads(s, &self.team, projected, heads, norm));
        Ok(())
    }

    fn rope_store(
        &self,
        projected: &mut Buffer,
        rope: Option<Rope<Buffer>>,
        batch: &Batch,
        cache: &mut Cache,
        layer: usize,
    ) -> Result<()> {
        let store = Store { rope, batch, layout: cache.layout, layer };
        let owners = &mut self.block_owners.borrow_mut();
        with_pages!(&mut cache.pages, |pages| with_simd!(self.isa, |s| store
            .run(s, &self.team, owners, projected, pages)));
        Ok(())
    }

    fn attention(
        &self,
        queries: &Buffer,
        attention: &Attention<Vec<f32>>,
        batch: &Batch,
        cache: &Cache,
        layer: usize,
        output: &mut Buffer,
    ) -> Result<()> {
        let runs = &mut self.attention_runs.borrow_mut();
        with_pages!(&cache.pages, |pages| {
            let attend = Attend { queries, attention, batch, pages, layout: cache.layout, layer };
            with_simd!(self.isa, |s| attend.run(s, &self.team, runs, output));
        });
        Ok(())
    }

    fn select_rows(&self, input: &Buffer, rows: &[u32], output: &mut Buffer) -> Result<()> {
        output.reshape(rows.len(), input.width());
        rows.iter().enumerate().for_each(|(to, &from)| output.row_mut(to).copy_from_slice(input.row(from as usize)));
        Ok(())
    }

    fn choose(&self, logits: &mut Buffer, choices: &[Choice]) -> Result<Vec<std::result::Result<Chosen, ChoiceError>>> {
        Ok(with_simd!(self.isa, |s| choose::choose(s, &self.team, logits, choices)))
    }

    fn all_reduce(&self, buffer: &mut Buffer) -> Result<()> {
        self.exchange.iter().for_each(|exchange| exchange.all_reduce(buffer));
        Ok(())
    }

    fn all_gather(&self, input: &Buffer, widths: &[usize], output: &mut Buffer) -> Result<()> {
        match &self.exchange {
            Some(exchange) => exchange.all_gather(input, widths, output),
            None => self.select_rows(input, &Vec::from_iter(0..input.rows() as u32), output)?,
        }
        Ok(())
    }

    fn copy_block(&self, cache: &mut Cache, from: u32, to: u32) -> Result<()> {
        cache.copy_block(&self.team, from as usize, to as usize);
        Ok(())
    }
}
