//! GPTQ, as AutoGPTQ, GPTQModel and AutoRound save it.
//!
//! `qweight` is `[words, outputs]`, `scales` is `[groups, outputs]`, and `qzeros` has a stream of zero points for each
//! group. Under act-order, `g_idx` has each input's group.

use std::io;

use penstock_ops::{PackedCodes, Packing, Scheme};
use safetensors::Dtype;

use super::members::{Fault, Member, Members};
use super::rows::{FormatReader, Rows, Shape, integers, read_groups, unpacked};
use super::settings::{Settings, ZeroPoints};
use crate::checkpoint::in_file::transpose;

pub(super) const ROLES: &[&str] = &["scales", "qzeros", "g_idx"];

pub(super) fn reader(
    members: &Members,
    settings: &Settings,
    shape: Shape,
    saved_as: ZeroPoints,
) -> Result<FormatReader, Fault> {
    let Shape { rows: outputs, columns, .. } = shape;
    let words = |count: usize, bits: usize| (count * bits).div_ceil(32);
    let widths = settings.bits.iter().map(|&bits| (bits, shape.of_each([words(columns, bits), outputs])));
    let (bits, codes) = members.codes.of_type(&[Dtype::I32])?.shaped_as_any(widths)?;
    let (group, scales) = scales(members, settings, shape)?;
    let scheme = integers(bits, group, scales.scales(), settings.is_symmetric);
    let zeros_shape = [scheme.groups(columns), words(outputs, bits)];
    let zeros = members.require("qzeros")?.of_type(&[Dtype::I32])?.shaped(&zeros_shape)?;
    let indices = if settings.has_act_order { Some(members.require("g_idx")?) } else { members.get("g_idx") };
    let indices = indices.map(|it| it.of_type(&[Dtype::I32])?.shaped(&[columns])).transpose()?;

    let is_symmetric = settings.is_symmetric;
    let read = move |_, rows: std::ops::Range<usize>| {
        let bytes = codes.tensor.window([0..words(columns, bits), rows.clone()]).read_bytes()?;
        let codes = PackedCodes { packing: Packing::TransposedWords { rows: rows.len() }, bits, columns, bytes };
        let by_output = transpose(&read_zero_points(&zeros, bits, outputs, saved_as, is_symmetric)?, outputs);
        let groups = scheme.groups(columns);
        let read = Rows {
            zero_points: by_output[rows.start * groups..rows.end * groups].to_vec(),
            groups: indices.as_ref().map(|it| read_groups(it, scheme)).transpose()?.flatten(),
            ..Rows::new(codes, scales.with(scales.tensor.transposed().rows(rows.clone())).read_scales()?)
        };
        check_version(&read, scheme, rows.len(), saved_as).map_err(|fault| zeros.invalid(fault))?;
        Ok(read)
    };
    Ok(FormatReader { name: format!("gptq-int{bits}"), scheme, shape, read: Box::new(read) })
}

/// The group size and the scales, which AWQ saves in the same way.
pub(super) fn scales(members: &Members, settings: &Settings, shape: Shape) -> Result<(usize, Member), Fault> {
    if shape.stacked.is_some() {
        return Err(members.codes.misfit("stacks the experts, which this format saves apart".into()));
    }
    let sizes = settings.blocks(shape).map(|[_, group]| (group, vec![shape.columns.div_ceil(group), shape.rows]));
    members.require("scales")?.of_floats()?.shaped_as_any(sizes)
}

/// Returns them as `[groups, outputs]`.
fn read_zero_points(
    zeros: &Member,
    bits: usize,
    outputs: usize,
    saved_as: ZeroPoints,
    is_symmetric: bool,
) -> io::Result<Vec<u8>> {
    let (mut words, mask, middle) = (zeros.tensor.read_as::<u32>()?, u8::MAX >> (8 - bits), 1 << (bits - 1));
    let fields = |words: &[u32]| {
        let (packing, bytes) =
            (Packing::Streams { stride: 4 * zeros.tensor.shape[1] }, bytemuck::cast_slice(words).into());
        unpacked(&PackedCodes { packing, bits, columns: outputs, bytes }, zeros.tensor.shape[0])
    };
    let saved = fields(&words);
    // A symmetric zero point is the middle code, whichever version the config claims.
    if is_symmetric && [middle - 1, middle].iter().any(|zero| saved.iter().all(|it| it == zero)) {
        return Ok(vec![middle; saved.len()]);
    }
    Ok(match saved_as {
        ZeroPoints::Plain => saved,
        ZeroPoints::LessOneByWord if bits != 3 => {
            words.iter_mut().for_each(|word| *word = word.wrapping_add(u32::MAX / u32::from(mask)));
            fields(&words)
        }
        ZeroPoints::LessOne | ZeroPoints::LessOneByWord => saved.iter().map(|it| it.wrapping_add(1) & mask).collect(),
    })
}

/// Refuses asymmetric weights whose config names the wrong version, which would move every weight by one step.
///
/// A group of trained weights has a mean near zero. With five bits or more, a step is too small to tell from that.
fn check_version(read: &Rows, scheme: Scheme, rows: usize, saved_as: ZeroPoints) -> Result<(), String> {
    const SAMPLE: usize = 1 << 14;
    let (columns, groups) = (read.codes.columns, scheme.groups(read.codes.columns));
    let rows = rows.min(SAMPLE.div_ceil(columns));
    let is_symmetric = read.zero_points.iter().all(|&zero| usize::from(zero) == 1 << (read.codes.bits - 1));
    if is_symmetric || read.codes.bits > 4 || rows * columns < SAMPLE / 4 {
        return Ok(());
    }
    let (step, version) = if saved_as == ZeroPoints::Plain { (1.0, "gptq") } else { (-1.0, "gptq_v2") };
    let mut sums = vec![(0.0, 0.0); rows * groups];
    for (index, code) in unpacked(&read.codes, rows).into_iter().enumerate() {
        let (row, column) = (index / columns, index % columns);
        let at = row * groups + read.groups.as_ref().map_or(column / scheme.group, |groups| groups[column] as usize);
        sums[at] = (sums[at].0 + f64::from(code) - f64::from(read.zero_points[at]) - step, sums[at].1 + 1.0);
    }
    let mean = |of: fn(f64, f64) -> f64| sums.iter().map(|it| of(it.0, it.1)).sum::<f64>() / (rows * columns) as f64;
    if mean(|sum, _| sum).abs() < 0.2 && mean(|sum, count| sum * sum / count.max(1.0)) < 1.0 {
        return Err(format!(
            "has zero points that are all off by one, so the config names the wrong version of GPTQ; set \
             `checkpoint_format` to \"{version}\" in its `quantization_config`"
        ));
    }
    Ok(())
}
