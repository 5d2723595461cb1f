//! Writes to an 8-bit KV cache, and the rotation of the queries that read one.

use std::ptr::{null, null_mut};

use half::{bf16, f16};

use super::launch::Grid;
use super::operands::word;
use super::params::{CodeHeads, CodePairs, PageCodes, Pages, Rows, Type};
use super::{Buffer, Context};
use crate::{Heads, KvCodes, MAX_LATENT_SIZE, Result};

impl PageCodes {
    pub(super) const NONE: Self = Self {
        scales: null_mut(),
        key_scale_start: 0,
        shift: 0,
        mask: 0,
        flip: 0,
        factor: 0.0,
        offset: 0.0,
        largest: 0.0,
        least_scale: KvCodes::LEAST_SCALE,
        mantissa: 0,
        least_normal: 0.0,
    };

    pub(super) fn new(codes: KvCodes, heads: Heads, scales: *mut u8) -> Self {
        let any =
            Self { scales, key_scale_start: word(heads.key_scale_start()), largest: codes.largest(), ..Self::NONE };
        let Some((mantissa, least_normal)) = codes.float() else {
            // The code plus 128 becomes the lowest bits of a power of two, which is cheaper than a conversion.
            let power = 8_388_608.0_f32;
            return Self {
                shift: 24,
                mask: 0xff,
                flip: power.to_bits() | 0x80,
                factor: 1.0,
                offset: -power - 128.0,
                ..any
            };
        };
        // The code's exponent and mantissa go where a float32 has them, and the factor makes up for the other bias.
        let (mask, factor) = (1 << 31 | 0x7f << (23 - mantissa), least_normal / f32::MIN_POSITIVE);
        Self { shift: 1 + mantissa, mask, factor, mantissa, least_normal, ..any }
    }

    pub(super) fn are_used(&self) -> bool {
        !self.scales.is_null()
    }

    /// How they become numbers of a 16-bit `kind`.
    pub(super) fn pairs(&self, kind: Type) -> CodePairs {
        let both = |half: u16| u32::from(half) * 0x1_0001;
        let (mantissa, least_normal, bits): (_, f32, fn(f32) -> u16) = match kind {
            Type::F16 => (10, f16::MIN_POSITIVE.into(), |value| f16::from_f32(value).to_bits()),
            _ => (7, f32::MIN_POSITIVE, |value| bf16::from_f32(value).to_bits()),
        };
        if self.mantissa == 0 {
            // The lower seven bits join a number whose last place is one. That is subtracted again, with the sign's 128.
            let base = (1_u32 << mantissa) as f32;
            let [mask, flip, factor, offset_mask, offset_flip] =
                [0x7f, bits(base), bits(1.0), 0x80, bits(-base)].map(both);
            return CodePairs { raise: 1, mask, flip, factor, offset_mask, offset_flip };
        }
        let (shift, factor) = (mantissa - self.mantissa, both(bits(self.least_normal / least_normal)));
        CodePairs { raise: 1 << shift, mask: both(0x8000 | 0x7f << shift), factor, ..CodePairs::default() }
    }
}

/// A warp for each head of each row, with room for the head in shared memory.
fn grid(rows: usize, heads: usize) -> Grid {
    Grid::new([rows, heads, 1], 32).sharing(word(MAX_LATENT_SIZE * size_of::<f32>()))
}

impl Context {
    /// # Safety
    /// Each row has these `heads`, and `slots` gives it a place in `pages`.
    pub(super) unsafe fn store_codes(&self, projected: &Buffer, heads: Heads, pages: Pages, slots: *const u32) {
        let keys = projected.view(&mut self.queue()).skip(heads.num_heads * heads.head_dim);
        let params = CodeHeads { heads: keys, rotated: Rows::NONE, pages, slots };
        // SAFETY: the caller's.
        unsafe { self.launch(self.kernels.store_codes.on(grid(projected.rows, 2 * heads.num_kv_heads), params)) };
    }

    /// The queries as the keys of `pages` are multiplied by them, in float32.
    pub(super) fn queries_for(&self, pages: Pages, queries: &Buffer, num_heads: usize) -> Result<Rows> {
        let (heads, width) = (queries.view_wide(&mut self.queue()), num_heads * pages.key_size as usize);
        if !pages.codes.are_used() {
            return Ok(heads);
        }
        assert!(width <= queries.width, "attention: the rows have fewer heads");
        let rotated = self.attention.rotated.rows(&self.device, queries.rows, width, Type::F32)?;
        let params = CodeHeads { heads, rotated, pages, slots: null() };
        // SAFETY: both have these heads in each row.
        unsafe { self.launch(self.kernels.rotate_queries.on(grid(queries.rows, num_heads), params)) };
        Ok(rotated)
    }
}
