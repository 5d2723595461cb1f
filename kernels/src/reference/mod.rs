//! Each operation in a few lines of candle. It is slow and plain, and shares no arithmetic with the other back ends,
//! except that it quantizes weights as the GPU's does.

mod sample;

use std::collections::HashMap;
use std::ops::Range;

use candle_core::{D, DType, Device, Tensor};
use candle_nn::{ops, rotary_emb};

use crate::quantize::Quantizer;
use crate::{
    Activation, Attention, BLOCK_TOKENS, Backend, Batch, Bits, Dtype, Epilogue, Experts, Fusion, KvCacheShape, NO_ROW,
    Norm, NormKind, Residual, Result, Rope, RopeStyle, SampleError, SampleOutput, SampleRequest, Span,
};

const HOST: &Device = &Device::Cpu;

pub struct Reference;

pub struct Matrix {
    weights: Tensor,
    fusion: Fusion,
}

pub struct KvCache {
    shape: KvCacheShape,
    /// By block, layer and offset: a `[2, heads, head_size]` key and value.
    slots: HashMap<(usize, usize, usize), Tensor>,
}

/// Rounds the values to `dtype`, and returns them as float32.
fn rounded(values: &Tensor, dtype: Dtype) -> Result<Tensor> {
    Ok(values.to_dtype(dtype.into())?.to_dtype(DType::F32)?)
}

/// Applies RoPE to `[rows, heads, head_size]`.
fn rotate(heads: &Tensor, rope: &Rope<Tensor>) -> Result<Tensor> {
    let (rotary_dim, size) = (rope.angles.dim(1)?, heads.dim(2)?);
    let angles = rope.angles.chunk(2, 1)?;
    let (cos, sin) = (angles[0].contiguous()?, angles[1].contiguous()?);
    let front = heads.narrow(2, 0, rotary_dim)?.transpose(0, 1)?.unsqueeze(0)?.contiguous()?;
    let front = match rope.style {
        RopeStyle::Neox => rotary_emb::rope(&front, &cos, &sin)?,
        RopeStyle::GptJ => rotary_emb::rope_i(&front, &cos, &sin)?,
    };
    let front = front.squeeze(0)?.transpose(0, 1)?;
    Ok(if rotary_dim == size {
        front
    } else {
        Tensor::cat(&[front, heads.narrow(2, rotary_dim, size - rotary_dim)?], 2)?
    })
}

/// The position bias and the mask, as `[heads, rows, keys]` to add to a span's scores.
fn score_offsets(attention: &Attention<Tensor>, span: &Span) -> Result<Tensor> {
    let table = attention.bias.as_ref().map(|bias| bias.table.to_vec1::<f32>()).transpose()?.unwrap_or_default();
    let mut offsets = Vec::new();
    for head in 0..attention.heads {
        for position in span.position..span.position + span.rows.len() {
            offsets.extend((0..span.keys).map(|key| match &attention.bias {
                _ if !attention.mask.visible(position, span.keys).contains(&key) => f32::NEG_INFINITY,
                None => 0.0,
                Some(bias) => {
                    let index = (key + bias.max_distance).saturating_sub(position).min(2 * bias.max_distance);
                    table[head * (2 * bias.max_distance + 1) + index]
                }
            }));
        }
    }
    Ok(Tensor::from_vec(offsets, (attention.heads, span.rows.len(), span.keys), HOST)?)
}

impl Backend for Reference {
    type Buffer = Tensor;
    type Matrix = Matrix;
    type Vector = Tensor;
    type KvCache = KvCache;

    fn buffer(&self, _rows: usize, width: usize) -> Result<Tensor> {
        Ok(Tensor::zeros((0, width), DType::F32, HOST)?)
    }

    fn matrix(&self, parts: &[Tensor], fusion: Fusion, dtype: Dtype) -> Result<Matrix> {
        Ok(Matrix { weights: rounded(&Tensor::cat(parts, 0)?, dtype)?.contiguous()?, fusion })
    }

    fn quantized(&self, parts: &[Tensor], fusion: Fusion, dtype: Dtype, bits: Bits) -> Result<Matrix> {
        let (quantizer, whole) = (Quantizer { bits, dtype }, Tensor::cat(parts, 0)?);
        let ((outputs, inputs), rows) = (whole.dims2()?, quantizer.rows(&whole)?);
        let dequantized =
            rows.iter().flat_map(|row| row.iter().flat_map(|group| quantizer.dequantize(group)).take(inputs));
        self.matrix(&[Tensor::from_iter(dequantized, HOST)?.reshape((outputs, inputs))?], fusion, dtype)
    }

    fn vector(&self, values: &Tensor) -> Result<Tensor> {
        rounded(&values.flatten_all()?, Dtype::F32)
    }

    fn kv_cache(&self, shape: KvCacheShape) -> Result<KvCache> {
        Ok(KvCache { shape, slots: HashMap::new() })
    }

    fn step<R>(&self, work: impl FnOnce() -> R) -> R {
        work()
    }

    fn write(&self, values: &[f32], width: usize, output: &mut Tensor) -> Result<()> {
        *output = Tensor::from_slice(values, (values.len() / width, width), HOST)?;
        Ok(())
    }

    fn read(&self, input: &Tensor) -> Result<Vec<f32>> {
        Ok(input.flatten_all()?.to_vec1()?)
    }

    fn embed(&self, table: &Matrix, ids: &[u32], scale: f32, output: &mut Tensor) -> Result<()> {
        let row =
            |&id: &u32| if id == NO_ROW { table.weights.get(0)?.zeros_like() } else { table.weights.get(id as usize) };
        *output =
            (Tensor::stack(&ids.iter().map(row).collect::<candle_core::Result<Vec<_>>>()?, 0)? * f64::from(scale))?;
        Ok(())
    }

    fn add_norm(
        &self,
        hidden: &mut Tensor,
        delta: Option<&Tensor>,
        norm: Option<&Norm<Tensor>>,
        residual: Residual,
        output: &mut Tensor,
    ) -> Result<()> {
        if let Some(delta) = delta {
            *hidden = hidden.add(delta)?;
        }
        *output = hidden.clone();
        if let Some(norm) = norm {
            if norm.kind == NormKind::Layer {
                *output = output.broadcast_sub(&output.mean_keepdim(1)?)?;
            }
            *output = ops::rms_norm_slow(output, &norm.weight, norm.eps)?;
            if let Some(bias) = &norm.bias {
                *output = output.broadcast_add(bias)?;
            }
        }
        if residual == Residual::Normed {
            *hidden = output.clone();
        }
        Ok(())
    }

    fn matmul(&self, input: &Tensor, weights: &Matrix, epilogue: Epilogue<Tensor>, output: &mut Tensor) -> Result<()> {
        let mut sums = input.contiguous()?.matmul(&weights.weights.t()?)?;
        if let Some(bias) = epilogue.bias {
            sums = sums.broadcast_add(bias)?;
        }
        let activate = |x: &Tensor| match epilogue.activation {
            Activation::Identity => Ok(x.clone()),
            Activation::Relu => x.relu(),
            Activation::Silu => x.silu(),
            Activation::Gelu => x.gelu_erf(),
            Activation::GeluTanh => x.gelu(),
            Activation::SoftCap(cap) => (x / f64::from(cap))?.tanh()? * f64::from(cap),
        };
        *output = match weights.fusion {
            Fusion::Stacked => activate(&sums)?,
            Fusion::Gated => sums.chunk(2, 1).and_then(|parts| activate(&parts[0])? * &parts[1])?,
        };
        Ok(())
    }

    fn experts(&self, input: &Tensor, scores: &Tensor, experts: Experts<Matrix>, output: &mut Tensor) -> Result<()> {
        let (scores, mut rows) = (scores.contiguous()?, Vec::new());
        let best = scores.arg_sort_last_dim(false)?.narrow(1, 0, experts.routing.top_k)?.contiguous()?;
        let mut shares = ops::softmax(&scores, 1)?.gather(&best, 1)?;
        if experts.routing.normalize {
            shares = shares.broadcast_div(&shares.sum_keepdim(1)?)?;
        }
        for (index, (best, shares)) in best.to_vec2::<u32>()?.into_iter().zip(shares.to_vec2::<f32>()?).enumerate() {
            let row = input.narrow(0, index, 1)?;
            let [mut inner, mut result, mut sum] = [row.clone(), row.clone(), row.zeros_like()?];
            for (expert, share) in best.into_iter().zip(shares) {
                let [up, down] = experts.weights[expert as usize];
                self.matmul(&row, up, Epilogue { bias: None, activation: experts.activation }, &mut inner)?;
                self.matmul(&inner, down, Epilogue { bias: None, activation: Activation::Identity }, &mut result)?;
                sum = (sum + (&result * f64::from(share))?)?;
            }
            rows.push(sum);
        }
        *output = Tensor::cat(&rows, 0)?;
        Ok(())
    }

    fn norm_heads(&self, projected: &mut Tensor, heads: Range<usize>, norm: &Norm<Tensor>) -> Result<()> {
        let (rows, size) = (projected.dim(0)?, norm.weight.dim(0)?);
        let mut some = projected.narrow(1, heads.start * size, heads.len() * size)?.reshape(((), size))?;
        self.add_norm(&mut some.clone(), None, Some(norm), Residual::Sum, &mut some)?;
        *projected =
            projected.slice_assign(&[0..rows, heads.start * size..heads.end * size], &some.reshape((rows, ()))?)?;
        Ok(())
    }

    fn rope_store(
        &self,
        projected: &mut Tensor,
        rope: Option<Rope<Tensor>>,
        batch: &Batch,
        cache: &mut KvCache,
        layer: usize,
    ) -> Result<()> {
        let KvCacheShape { num_kv_heads: heads, head_size, dtype, .. } = cache.shape;
        let mut all = projected.reshape((batch.rows(), (), head_size))?;
        let count = all.dim(1)?;
        if let Some(rope) = rope {
            let rotated = rotate(&all.narrow(1, 0, count - heads)?, &rope)?;
            all = Tensor::cat(&[rotated, all.narrow(1, count - heads, heads)?], 1)?;
        }
        let stored = rounded(&all.narrow(1, count - 2 * heads, 2 * heads)?, dtype)?;
        for (row, (block, offset)) in batch.slots().enumerate() {
            cache.slots.insert((block, layer, offset), stored.get(row)?.reshape((2, heads, head_size))?);
        }
        *projected = all.flatten_from(1)?;
        Ok(())
    }

    fn attention(
        &self,
        queries: &Tensor,
        attention: &Attention<Tensor>,
        batch: &Batch,
        cache: &KvCache,
        layer: usize,
        output: &mut Tensor,
    ) -> Result<()> {
        let (heads, size) = (attention.heads, cache.shape.head_size);
        let kv_heads =
            Tensor::from_iter((0..heads).map(|head| (head * cache.shape.num_kv_heads / heads) as u32), HOST)?;
        let mut outputs = Vec::new();
        for span in batch.spans() {
            let slot = |key| &cache.slots[&(batch.table(span)[key / BLOCK_TOKENS] as usize, layer, key % BLOCK_TOKENS)];
            let cached = Tensor::stack(&(0..span.keys).map(slot).collect::<Vec<_>>(), 2)?;
            let cached = cached.contiguous()?.index_select(&kv_heads, 1)?;
            let queries = queries.narrow(0, span.rows.start, span.rows.len())?.narrow(1, 0, heads * size)?;
            let queries = queries.reshape(((), heads, size))?.transpose(0, 1)?.contiguous()?;
            let mut scores = (queries.matmul(&cached.get(0)?.t()?)? * f64::from(attention.scale))?;
            if let Some(cap) = attention.soft_cap.map(f64::from) {
                scores = ((scores / cap)?.tanh()? * cap)?;
            }
            let weights = ops::softmax(&(scores + score_offsets(attention, span)?)?, D::Minus1)?;
            outputs.push(weights.matmul(&cached.get(1)?)?.transpose(0, 1)?.flatten_from(1)?);
        }
        *output = Tensor::cat(&outputs, 0)?;
        Ok(())
    }

    fn select_rows(&self, input: &Tensor, rows: &[u32], output: &mut Tensor) -> Result<()> {
        *output = input.contiguous()?.index_select(&Tensor::new(rows, HOST)?, 0)?;
        Ok(())
    }

    fn sample(
        &self,
        logits: &mut Tensor,
        requests: &[SampleRequest],
    ) -> Result<Vec<std::result::Result<SampleOutput, SampleError>>> {
        Ok(logits.to_vec2()?.iter().zip(requests).map(|(row, request)| sample::sample(row, request)).collect())
    }

    fn all_reduce(&self, _: &mut Tensor) -> Result<()> {
        Ok(())
    }

    fn all_gather(&self, input: &Tensor, widths: &[usize], output: &mut Tensor) -> Result<()> {
        assert_eq!(widths, [input.dim(1)?], "the reference runs alone");
        *output = input.clone();
        Ok(())
    }

    fn copy_block(&self, cache: &mut KvCache, from: u32, to: u32) -> Result<()> {
        for layer in 0..cache.shape.layers {
            for offset in 0..BLOCK_TOKENS {
                if let Some(slot) = cache.slots.get(&(from as usize, layer, offset)).cloned() {
                    cache.slots.insert((to as usize, layer, offset), slot);
                }
            }
        }
        Ok(())
    }
}
