//! Lays out quantized weights so that a lane's 16-byte loads hold just what it gives to a tensor core.
//!
//! A *strip* is 16 outputs, as one *slab* after another of 64 inputs each. Lane `4g + t` has four *runs* of a slab: the
//! eight weights from `8t` on, of the first group of the outputs `2g` and `2g + 1`, and then of their second group.
//!
//! A lane's levels are raised so that none is negative, and fill its words from the last bit up: even inputs the low
//! halves and odd ones the high halves, so one shift and one mask give a pair. A slab has the first four words of each
//! lane, for eight bits their other four, and then the four runs' scales for each `g`.

use std::array::from_fn;

use rayon::prelude::*;

use super::params::{SLAB_INPUTS, SLAB_OUTPUTS, SLAB_SCALE_BYTES};
use crate::Bits;
use crate::quantize::Group;

const RUN: usize = 8;
const LANES: usize = 32;

pub(super) fn bit_count(bits: Bits) -> u32 {
    if bits == Bits::Eight { 8 } else { 4 }
}

pub(super) fn slab_bytes(bits: Bits) -> u32 {
    SLAB_OUTPUTS * SLAB_INPUTS * bit_count(bits) / 8 + SLAB_SCALE_BYTES
}

/// `rows` has the groups of each output. They are padded with zeros to whole strips of this many `slabs`.
pub(super) fn arrange(rows: &[Vec<Group>], slabs: usize, bits: Bits) -> Vec<u32> {
    let (slab_words, outputs) = (slab_bytes(bits) as usize / size_of::<u32>(), SLAB_OUTPUTS as usize);
    let mut words = vec![0; rows.len().div_ceil(outputs) * slabs * slab_words];
    let fill = if bits == Bits::Eight { fill::<8> } else { fill::<4> };
    words.par_chunks_mut(slabs * slab_words).zip(rows.par_chunks(outputs)).for_each(|(strip, rows)| {
        strip.chunks_mut(slab_words).enumerate().for_each(|(index, slab)| fill(slab, rows, 2 * index));
    });
    words
}

fn fill<const BITS: usize>(slab: &mut [u32], rows: &[Vec<Group>], first_group: usize) {
    let (levels, scales) = slab.split_at_mut(BITS * LANES);
    for (g, scales) in scales.chunks_mut(2).enumerate() {
        let group = |run: usize| rows.get(2 * g + run % 2)?.get(first_group + run / 2).copied();
        let groups: [Group; 4] = from_fn(|run| group(run).unwrap_or_default());
        scales.copy_from_slice(&bytemuck::cast::<_, [u32; 2]>(groups.map(|group| group.scale)));
        for t in 0..4 {
            let mut own = [0; BITS];
            for (run, group) in groups.iter().enumerate() {
                for (input, &level) in group.levels[RUN * t..][..RUN].iter().enumerate() {
                    let (raised, at) = (i32::from(level) + (1 << (BITS - 1)), (run * RUN + input) / 2 * BITS);
                    own[at / 16] |= (raised as u32) << (at % 16 + input % 2 * 16);
                }
            }
            for (index, four) in own.chunks(4).enumerate() {
                levels[(index * LANES + 4 * g + t) * 4..][..4].copy_from_slice(four);
            }
        }
    }
}
