//! Joins the LoRAs of a slot's unmerged parts into one, which a back end computes beside the matrix.

use std::io;

use penstock_ops::{LoraWeights, Tensor};

use crate::formats::is_packed;
use crate::model::Model;
use crate::resolver::Factors;
use crate::spec::{MatrixSlot, Part, Role};

impl Model {
    /// What an adapter adds to [`Model::read_matrix`], which has it merged only into parts that are floats.
    pub fn read_lora(&self, slot: &MatrixSlot) -> io::Result<Option<LoraWeights>> {
        let Some(resolved) = &self.resolved else { return Ok(None) };
        let (mut parts, mut first) = (Vec::<(usize, Factors)>::new(), 0);
        for (part, form) in slot.parts.iter().zip(self.forms(slot)) {
            if is_packed(&form) {
                parts.extend(resolved.factors(part)?.map(|factors| (first, factors)));
            }
            first += part.viewed_shape()[0];
        }
        (!parts.is_empty()).then(|| self.join_factors(slot, parts)).transpose()
    }

    /// Each of the `parts` comes with its first output. Without any, the LoRA adds zeros.
    pub(crate) fn join_factors(&self, slot: &MatrixSlot, parts: Vec<(usize, Factors)>) -> io::Result<LoraWeights> {
        let is_table = self.is_table(slot);
        if parts.iter().any(|(_, own)| own.scales.is_some() && own.scales_columns != is_table) {
            return Err(io::Error::other(format!(
                "the adapter's DoRA for `{}` is not that of this kind of layer. Check that it was trained on this base",
                slot.parts[0].name
            )));
        }

        // Parts of one tensor have the same `A`, and share its ranks.
        let (mut a, mut first_ranks) = (Vec::new(), Vec::new());
        for (index, (_, own)) in parts.iter().enumerate() {
            let same = parts[..index].iter().position(|(_, other)| other.a.bytes() == own.a.bytes());
            first_ranks.push(same.map_or(a.len() / slot.inputs(), |other| first_ranks[other]));
            a.extend(same.map_or_else(|| own.a.values().to_f32(), |_| Vec::new()));
        }
        a.resize(a.len().max(slot.inputs()), 0.0);
        let a = Tensor::new(a, slot.inputs());
        let rank = a.rows();
        let mut b = vec![0.0; slot.outputs() * rank];
        let mut scales = vec![1.0; if is_table { slot.inputs() } else { slot.outputs() }];
        for ((first, own), first_rank) in parts.into_iter().zip(first_ranks) {
            for (to, from) in b[first * rank..].chunks_mut(rank).zip(own.b.values().to_f32().chunks(own.b.columns())) {
                to[first_rank..].iter_mut().zip(from).for_each(|(to, from)| *to += from);
            }
            if let Some(own) = own.scales {
                scales[if is_table { 0 } else { first }..][..own.len()].copy_from_slice(&own);
            }
        }
        Ok(LoraWeights {
            a,
            b: Tensor::new(b, rank),
            scales,
            shifts: None,
            is_table,
            dtype: self.format_of(slot).dtype(),
        })
    }

    /// Whether the slot is looked up. An embedding that is tied to the head has the head's role.
    pub(crate) fn is_table(&self, slot: &MatrixSlot) -> bool {
        let is_head = self.head().is_some_and(|head| head.parts[0].name == slot.parts[0].name);
        matches!(slot.role, Role::TokenEmbedding | Role::PositionEmbedding) || slot.role == Role::LmHead && !is_head
    }

    /// The number of values in the LoRA that is computed beside a part that stays quantized.
    pub(crate) fn lora_values(&self, part: &Part) -> usize {
        let rank = self.resolved.as_ref().map_or(0, |resolved| resolved.lora_rank(part));
        rank * part.viewed_shape().iter().sum::<usize>()
    }
}
