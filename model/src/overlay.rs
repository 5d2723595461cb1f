//! An adapter that requests choose. It is never merged: each row's back end computes it beside the shared base.

use std::collections::HashSet;
use std::convert::Infallible;
use std::io;
use std::path::Path;

use penstock_ops::{Dtype, LoraWeights, WeightFormat};
use penstock_protocol::LoadError;

use crate::model::Model;
use crate::resolver::adapter::{Adapter, Differences};
use crate::spec::{Fill, MatrixSlot, Part, Role, VectorSlot, View};

pub struct Overlay<'a> {
    base: &'a Model,
    differences: Differences,
    /// Whether it also has tensors for a vision tower. Those are not applied, so it is right only for text.
    pub adapts_tower: bool,
}

/// A matrix that an adapter may change, with the bias that is added to its sums. Its number is its place in the walk
/// that fills the spec.
struct Site {
    matrix: MatrixSlot,
    bias: Option<VectorSlot>,
}

impl Model {
    /// Matches the adapter in `folder` to this model, which must not be a shard's part. It reads headers, and those
    /// tensors that are whole copies of the base's.
    pub fn overlay(&self, folder: &Path) -> Result<Overlay<'_>, LoadError> {
        let (adapter, resolved) = (Adapter::open(folder)?, self.resolved.as_ref().expect("the base has been saved"));
        let differences = Differences::of(&self.spec, resolved, &adapter)?;
        let overlay = Overlay { base: self, differences, adapts_tower: adapter.of_tower.is_some() };
        let refusal = |(name, fault): (String, &str)| Differences::refusal(adapter.file, &name, fault);
        LoadError::all(overlay.faults().into_iter().map(refusal)).map(|()| overlay)
    }
}

impl Overlay<'_> {
    fn sites(&self, rank: usize, ranks: usize) -> Vec<Site> {
        let (mut sites, network) = (Sites(Vec::new()), &self.base.spec.network);
        let Ok(_) = if ranks > 1 { network.of_shard(rank, ranks).fill(&mut sites) } else { network.fill(&mut sites) };
        sites.0
    }

    /// The tensors whose changes no row can have by itself.
    fn faults(&self) -> Vec<(String, &'static str)> {
        let (sites, mut faults) = (self.sites(0, 1), Vec::new());
        let biases =
            HashSet::<&String>::from_iter(sites.iter().flat_map(|it| &it.bias).flat_map(|it| &it.0).map(|it| &it.name));
        let fault = "differs from the base's, and adapters that share a base can change only matrices and their biases";
        faults
            .extend(self.differences.changed_vectors().filter(|it| !biases.contains(it)).map(|it| (it.clone(), fault)));
        faults.sort();
        for Site { matrix, .. } in &sites {
            for part in matrix.parts.iter().filter(|part| self.differences.rank(part) > 0) {
                let is_linear = |view: &View| match view {
                    View::Affine { plus, .. } => *plus == 0.0,
                    other => *other != View::Reciprocal,
                };
                let fault = match self.differences.dora_scales_columns(part) {
                    _ if !part.views.iter().all(is_linear) => {
                        "is adapted, and the model does not multiply by it as it is"
                    }
                    Some(columns) if columns != self.base.is_table(matrix) => "has DoRA, which would scale its inputs",
                    Some(_) if self.base.on_gpu && matrix.role == Role::Grouped => {
                        "has DoRA, which a GPU does not compute by request for experts or latent attention"
                    }
                    _ => continue,
                };
                faults.push((part.name.clone(), fault));
            }
        }
        faults
    }

    /// The memory that it takes on each of so many `shards`.
    pub fn bytes(&self, shards: usize) -> Vec<usize> {
        let of_site = |site: &Site| {
            let (matrix, shifted) = (&site.matrix, self.shifts(site).is_some());
            let ranks = matrix.parts.iter().map(|part| (self.differences.rank(part), part.viewed_shape()[0]));
            let rank = ranks.clone().map(|(rank, _)| rank).sum::<usize>().max(shifted.into()).next_multiple_of(4);
            // The CPU leaves out the zeros of other parts' ranks, and scales that are all one.
            let expand: usize = ranks.map(|(own, outputs)| if self.base.on_gpu { rank } else { own } * outputs).sum();
            let is_scaled = matrix.parts.iter().any(|part| self.differences.dora_scales_columns(part).is_some());
            let each_output = if self.base.on_gpu || shifted || is_scaled { 3 * size_of::<f32>() } else { 1 };
            let bytes = (rank * matrix.inputs() + expand) * self.dtype(matrix).bytes() + each_output * matrix.outputs();
            if rank > 0 { bytes } else { 0 }
        };
        (0..shards).map(|rank| self.sites(rank, shards).iter().map(of_site).sum()).collect()
    }

    /// Reads the LoRAs for shard `rank` of `ranks` one at a time, each with the number of its site.
    pub fn read(&self, rank: usize, ranks: usize) -> impl Iterator<Item = io::Result<(usize, LoraWeights)>> {
        let sites = self.sites(rank, ranks).into_iter().enumerate();
        sites.filter_map(|(number, site)| self.read_site(&site).map(|it| Some((number, it?))).transpose())
    }

    fn read_site(&self, site @ Site { matrix, .. }: &Site) -> io::Result<Option<LoraWeights>> {
        let (mut parts, mut first, shifts) = (Vec::new(), 0, self.shifts(site));
        for part in &matrix.parts {
            parts.extend(self.differences.factors(part)?.into_iter().map(|factors| (first, factors)));
            first += part.viewed_shape()[0];
        }
        if parts.is_empty() && shifts.is_none() {
            return Ok(None);
        }
        let (joined, dtype) = (self.base.join_factors(matrix, parts)?, self.dtype(matrix));
        let lora = LoraWeights { a: joined.a.to_dtype(dtype), b: joined.b.to_dtype(dtype), shifts, dtype, ..joined };
        let all = [lora.a.values().to_f32(), lora.b.values().to_f32()];
        let is_finite = all.iter().chain([&lora.scales]).chain(&lora.shifts).flatten().all(|value| value.is_finite());
        match is_finite {
            true => Ok(Some(lora)),
            false => Err(io::Error::other(format!("its values for `{}` are not all finite", matrix.parts[0].name))),
        }
    }

    fn shifts(&self, site: &Site) -> Option<Vec<f32>> {
        let parts = Vec::from_iter(site.bias.as_ref()?.0.iter().map(|part| (self.differences.shift(part), part)));
        parts.iter().any(|(shift, _)| shift.is_some()).then(|| {
            let values = parts.into_iter().map(|(shift, part)| shift.unwrap_or_else(|| vec![0.0; len(part)]));
            values.flatten().collect()
        })
    }

    fn dtype(&self, matrix: &MatrixSlot) -> Dtype {
        match self.base.format_of(matrix) {
            // Beside integers, float32 factors of a few adapters would be the larger part of what a step reads.
            WeightFormat::Quantized(_, Dtype::F32) if !self.base.on_gpu => Dtype::Bf16,
            format => format.dtype(),
        }
    }
}

fn len(part: &Part) -> usize {
    part.viewed_shape().iter().product()
}

struct Sites(Vec<Site>);

impl Fill for Sites {
    type Matrix = ();
    type Vector = ();
    type Error = Infallible;

    fn matrix(&mut self, slot: &MatrixSlot) -> Result<(), Infallible> {
        self.0.push(Site { matrix: slot.clone(), bias: None });
        Ok(())
    }

    /// The walk comes to a linear layer's bias right after its matrix.
    fn vector(&mut self, slot: &VectorSlot) -> Result<(), Infallible> {
        let Some(Site { matrix, bias: bias @ None }) = self.0.last_mut() else { return Ok(()) };
        let is_own = |module: &str| matrix.parts.iter().any(|part| part.name.strip_suffix(".weight") == Some(module));
        if slot.0.iter().filter_map(|part| part.name.strip_suffix(".bias")).any(is_own)
            && slot.0.iter().map(len).sum::<usize>() == matrix.outputs()
            && matrix.role != Role::Grouped
        {
            *bias = Some(slot.clone());
        }
        Ok(())
    }

    fn scalar(&mut self, _: &VectorSlot) -> Result<f32, Infallible> {
        Ok(1.0)
    }
}
