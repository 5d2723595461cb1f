//! The form that each matrix is held in, and the memory that this takes.

use penstock_ops::{Bits, Dtype, Fusion, Scheme, WeightFormat};
use penstock_protocol::{Precision, Quantization};
use safetensors::Dtype::{BF16, F16};

use crate::model::Model;
use crate::resolver::packed::Form;
use crate::spec::{MatrixSlot, Role};

impl Model {
    /// For parts that stay as they were quantized, it is only the type that they are multiplied in.
    pub fn format_of(&self, slot: &MatrixSlot) -> WeightFormat {
        let bits = self.quantization().and_then(|quantization| match slot.role {
            role if role.stays_floats() || quantization == Quantization::Fp8 => None,
            // Nothing averages out the errors of the head, nor those of the embedding in a model without one.
            Role::LmHead => Some(Bits::Eight),
            // A tower is small beside its decoder, and is bound by arithmetic, which four bits do not speed up.
            Role::Tower => Some(Bits::Eight),
            Role::TokenEmbedding if self.head().is_none() => Some(Bits::Eight),
            _ => Some(if quantization == Quantization::Int8 { Bits::Eight } else { Bits::Four }),
        });
        let forms = self.forms(slot);
        match (bits, slot.role) {
            (None, role)
                if role.is_in_layers()
                    && (!self.has_outliers || self.multiplies_windows(slot))
                    && !forms.iter().any(is_packed)
                    && !self.rounds_to_fp8(slot) =>
            {
                WeightFormat::FloatWithoutOutliers(self.dtype_of(slot, &forms))
            }
            _ => WeightFormat::new(self.dtype_of(slot, &forms), bits),
        }
    }

    /// Whether `--quantize fp8` applies to it. Embeddings and the head stay floats, as in published FP8 checkpoints.
    pub(crate) fn rounds_to_fp8(&self, slot: &MatrixSlot) -> bool {
        self.quantization() == Some(Quantization::Fp8) && slot.role.is_in_layers()
    }

    /// As in [`Weights`](penstock_ops::Weights). A checkpoint that was made for 16-bit inputs keeps those.
    pub fn takes_fp8_inputs(&self, slot: &MatrixSlot) -> bool {
        let is_meant = self.saved_quantization.as_ref().is_none_or(|saved| saved.rounds_inputs);
        is_meant && matches!(slot.role, Role::Projection | Role::DownProjection)
    }

    /// The form of each part that was saved.
    pub(crate) fn forms(&self, slot: &MatrixSlot) -> Vec<Option<Form>> {
        let form = |part| match self.resolved.as_ref()?.form(part)? {
            Form::Packed(_) if slot.role.stays_floats() => Some(Form::Dequantized),
            // Trained rows would be parts of their own, and a gated matrix has just two.
            Form::Packed(_) if slot.fusion == Fusion::Gated && self.resolved.as_ref()?.has_trained_rows(part) => {
                Some(Form::Dequantized)
            }
            form => Some(form),
        };
        slot.parts.iter().map(form).collect()
    }

    fn dtype_of(&self, slot: &MatrixSlot, forms: &[Option<Form>]) -> Dtype {
        // Codes go with any type. Only float32 holds dequantized weights exactly, but a GPU rounds all that it multiplies.
        let allows = |dtype| {
            forms.iter().all(|form| match form {
                Some(Form::Floats(saved)) => *saved == dtype,
                Some(Form::Packed(_)) => true,
                Some(Form::Dequantized) => self.on_gpu,
                None => false,
            })
        };
        let prefers_float16 = self.saved_quantization.as_ref().is_some_and(|saved| saved.prefers_float16);
        let dtype = match self.precision {
            _ if matches!(slot.role, Role::Pooler | Role::Float32Router | Role::Factors) => Dtype::F32,
            Some(Precision::Bfloat16) => Dtype::Bf16,
            Some(Precision::Float16) => Dtype::F16,
            None if allows(F16) && (prefers_float16 || !allows(BF16)) => Dtype::F16,
            None if allows(BF16) => Dtype::Bf16,
            Some(Precision::Float32) | None => Dtype::F32,
        };
        // The inputs of T5's down projections overflow float16, so transformers keeps those in float32 too.
        let overflows = self.on_gpu && self.spec.overflows_float16 && slot.role == Role::DownProjection;
        if overflows && dtype == Dtype::F16 { Dtype::F32 } else { dtype }
    }

    /// A remedy for weights that do not fit.
    pub fn how_to_shrink(&self) -> &'static str {
        match self.saved_quantization {
            Some(_) => "A checkpoint that was quantized to fewer bits takes less.",
            None => "A 16-bit --dtype halves float32 weights, and --quantize shrinks any.",
        }
    }

    pub(crate) fn bytes_of(&self, slot: &MatrixSlot) -> usize {
        let (format, forms, inputs) = (self.format_of(slot), self.forms(slot), slot.inputs());
        // The CPU does not widen floats that were saved in 16 bits. Beside codes they may be the larger part of a model.
        let is_narrow = self.saved_quantization.is_some()
            && !self.on_gpu
            && format == WeightFormat::Float(Dtype::F32)
            && [BF16, F16].iter().any(|&saved| forms.iter().all(|form| *form == Some(Form::Floats(saved))));
        let is_float = !matches!(format, WeightFormat::Quantized(..)) && !forms.iter().any(is_packed);
        let row_bytes = |form: &Option<Form>| match *form {
            Some(Form::Packed(scheme)) => packed_row_bytes(scheme, inputs),
            _ if self.rounds_to_fp8(slot) => packed_row_bytes(Scheme::FP8_ROWS, inputs),
            _ if is_narrow => inputs * size_of::<u16>(),
            _ if self.compact && format.dtype() == Dtype::Bf16 && is_float => {
                inputs * 3 / 2 + inputs.div_ceil(256) * size_of::<f32>()
            }
            _ => format.row_bytes(inputs, self.on_gpu),
        };
        let lora_bytes = |part, form| if is_packed(form) { self.lora_values(part) * format.dtype().bytes() } else { 0 };
        slot.parts
            .iter()
            .zip(&forms)
            .map(|(part, form)| part.viewed_shape()[0] * row_bytes(form) + lora_bytes(part, form))
            .sum()
    }
}

pub(crate) fn is_packed(form: &Option<Form>) -> bool {
    matches!(form, Some(Form::Packed(_)))
}

/// A back end pads each group of an odd size.
fn packed_row_bytes(scheme: Scheme, inputs: usize) -> usize {
    let group = scheme.group.min(inputs);
    let padded = group.next_multiple_of(Scheme::GRAIN);
    Scheme { group: padded, ..scheme }.row_bytes(inputs / group * padded + inputs % group)
}
