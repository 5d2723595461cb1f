//! The primitives that an instruction set supplies.

/// The most lanes of any instruction set. Rows are padded to a multiple of it.
pub(crate) const MAX_LANES: usize = 16;

/// Adding this rounds to a whole number, and leaves it in the lowest bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// A value of an implementing type proves that this processor has its instructions.
pub(crate) trait Simd: Copy + Send + Sync {
    type V: Copy;
    const LANES: usize;
    /// A matmul tile's rows, and its vectors a row. They leave a register or two spare beside the operands: without
    /// one, the compiler keeps a sum in memory.
    const TILE_ROWS: usize;
    const TILE_VECTORS: usize;
    /// Inputs in one *slice* of a matmul's depth: as many as keep a tile's weights in the first-level cache.
    const SLICE: usize;
    /// Vectors a row in an attention tile of six rows.
    const ATTENTION_VECTORS: usize;

    /// Calls `work`, which must be `#[inline(always)]`, compiled with this instruction set.
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::V;
    fn add(self, a: Self::V, b: Self::V) -> Self::V;
    fn sub(self, a: Self::V, b: Self::V) -> Self::V;
    fn mul(self, a: Self::V, b: Self::V) -> Self::V;
    fn div(self, a: Self::V, b: Self::V) -> Self::V;
    /// `a * b + c`.
    fn fma(self, a: Self::V, b: Self::V, c: Self::V) -> Self::V;
    /// Gives `b` where either is NaN.
    fn max(self, a: Self::V, b: Self::V) -> Self::V;
    /// Gives `b` where either is NaN.
    fn min(self, a: Self::V, b: Self::V) -> Self::V;
    /// `if a < b { then } else { otherwise }`.
    fn select_less(self, a: Self::V, b: Self::V, then: Self::V, otherwise: Self::V) -> Self::V;
    fn sqrt(self, a: Self::V) -> Self::V;
    fn sum_lanes(self, a: Self::V) -> f32;
    fn max_lanes(self, a: Self::V) -> f32;
    /// Lane `i` gets lane `i ^ distance`. That is a power of two below `LANES`.
    fn swap_lanes(self, a: Self::V, distance: usize) -> Self::V;

    // These work on each lane's 32 bits, whatever they stand for.
    fn and(self, a: Self::V, b: Self::V) -> Self::V;
    fn or(self, a: Self::V, b: Self::V) -> Self::V;
    fn shift_left(self, a: Self::V, bits: u32) -> Self::V;
    /// Shifts in zeros.
    fn shift_right(self, a: Self::V, bits: u32) -> Self::V;
    /// The bits of each whole number as an `i32`.
    fn to_integers(self, a: Self::V) -> Self::V;
    /// The inverse of [`Simd::to_integers`].
    fn to_floats(self, a: Self::V) -> Self::V;

    /// Changes nothing, but keeps the compiler from moving the work on `a` in ways that need more registers.
    #[inline(always)]
    fn in_order(self, a: Self::V) -> Self::V {
        a
    }

    /// As [`Simd::fma`] and then [`Simd::in_order`], and the sum stays in its register.
    #[inline(always)]
    fn fma_in_place(self, a: Self::V, b: Self::V, sum: Self::V) -> Self::V {
        self.in_order(self.fma(a, b, sum))
    }

    /// The value at `from + AT` in every lane, by a load that leaves all the arithmetic units free.
    ///
    /// # Safety
    /// That value is readable.
    #[inline(always)]
    unsafe fn load_splat<const AT: usize>(self, from: *const f32) -> Self::V {
        // SAFETY: the caller's promise.
        self.in_order(self.splat(unsafe { *from.add(AT) }))
    }

    /// # Safety
    /// `from` is readable for `LANES` values.
    unsafe fn load(self, from: *const f32) -> Self::V;
    /// # Safety
    /// `from` is readable for `LANES` values.
    unsafe fn load_f16(self, from: *const half::f16) -> Self::V;
    /// # Safety
    /// `from` is readable for `LANES` values.
    unsafe fn load_bf16(self, from: *const half::bf16) -> Self::V;
    /// # Safety
    /// `to` is writable for `LANES` values.
    unsafe fn store(self, to: *mut f32, value: Self::V);
    /// Rounds each lane, which is within the type's range, to the nearest.
    ///
    /// # Safety
    /// `to` is writable for `LANES` values.
    unsafe fn store_i16(self, to: *mut i16, value: Self::V);

    #[inline(always)]
    fn read(self, from: &[f32]) -> Self::V {
        // SAFETY: the slicing checks that there are `LANES` values.
        unsafe { self.load(from[..Self::LANES].as_ptr()) }
    }

    /// With zeros for the values that `from` lacks.
    #[inline(always)]
    fn read_padded(self, from: &[f32]) -> Self::V {
        #[cold]
        fn padded(from: &[f32]) -> [f32; MAX_LANES] {
            std::array::from_fn(|lane| from.get(lane).copied().unwrap_or(0.0))
        }
        if from.len() >= Self::LANES { self.read(from) } else { self.read(&padded(from)) }
    }

    #[inline(always)]
    fn write(self, to: &mut [f32], value: Self::V) {
        // SAFETY: the slicing checks that there are `LANES` values.
        unsafe { self.store(to[..Self::LANES].as_mut_ptr(), value) }
    }

    /// For copies so short that a call would take longer.
    #[inline(always)]
    fn copy(self, from: &[f32], to: &mut [f32]) {
        if from.len() != to.len() || !from.len().is_multiple_of(Self::LANES) {
            return to.copy_from_slice(from);
        }
        for (from, to) in from.chunks_exact(Self::LANES).zip(to.chunks_exact_mut(Self::LANES)) {
            // Without `in_order`, the compiler would turn this loop back into a call of `memcpy`.
            self.write(to, self.in_order(self.read(from)));
        }
    }

    #[inline(always)]
    fn bits(self, bits: u32) -> Self::V {
        self.splat(f32::from_bits(bits))
    }

    #[inline(always)]
    fn abs(self, a: Self::V) -> Self::V {
        self.and(a, self.bits(u32::MAX >> 1))
    }

    /// The bfloat16 in the lower (`which` 0) or upper half of each lane.
    #[inline(always)]
    fn bf16_of_pairs(self, pairs: Self::V, which: usize) -> Self::V {
        if which == 0 { self.shift_left(pairs, 16) } else { self.and(pairs, self.bits(!0xffff)) }
    }
}

/// Int8 dot products (VNNI, `maddubs` or `sdot`). As with [`Simd`], a value proves that the processor has the
/// instructions.
pub(crate) trait Dots: Copy + Send + Sync {
    type S: Simd;
    /// Whether a lane keeps two sums of 16 bits, one for its first two bytes and one for its last two, in place of one of
    /// 32. They wrap around, and two neighbouring products together saturate.
    const SUMS_HALVES: bool;
    /// 128 if the weights are unsigned bytes, or else 0. The activations are signed.
    const WEIGHT_OFFSET: f32;

    fn simd(self) -> Self::S;
    /// As [`Simd::enter`].
    fn enter<R>(self, work: impl FnOnce() -> R) -> R;
    /// Adds the products of each lane's four bytes to its sum. The activations are the same in every lane.
    fn dot(self, sums: Vector<Self>, weights: Vector<Self>, activations: Vector<Self>) -> Vector<Self>;
    /// Each lane's sum, as a float.
    fn total(self, sums: Vector<Self>) -> Vector<Self>;
}

/// Int16 dot products, on instruction sets where they are faster than floats.
pub(crate) trait PairDots: Dots {
    /// Adds the products of each lane's two signed halves to its 32-bit sum, which wraps around.
    fn dot_pairs(self, sums: Vector<Self>, weights: Vector<Self>, activations: Vector<Self>) -> Vector<Self>;
    /// Adds 32-bit integers, which wrap around.
    fn add_integers(self, a: Vector<Self>, b: Vector<Self>) -> Vector<Self>;
    /// Replaces each byte, which is below 16, by that entry of the table.
    fn look_up_bytes(self, table: &[i8; 16], indices: Vector<Self>) -> Vector<Self>;
    /// Multiplies the bytes, and adds each two neighbouring products up to 16 bits, which saturate.
    fn multiply_bytes(self, unsigned: Vector<Self>, signed: Vector<Self>) -> Vector<Self>;

    /// Each lane gets two signed bytes as its halves.
    ///
    /// # Safety
    /// `from` is readable for twice `LANES` values.
    unsafe fn load_byte_pairs(self, from: *const i8) -> Vector<Self>;
}

pub(crate) type Vector<D> = <<D as Dots>::S as Simd>::V;

/// Compiles `$body`, and the `#[inline(always)]` functions that it calls, with the instructions of `$simd`.
macro_rules! vectorized {
    ($simd:expr, $body:expr) => {
        $crate::cpu::simd::Simd::enter(
            $simd,
            #[inline(always)]
            || $body,
        )
    };
}
pub(crate) use vectorized;

/// Defines [`Simd`] methods whose bodies are intrinsics of the implementing instruction set.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $output {
            // SAFETY: only `detect` makes a `Self`, after finding these instructions. None of them touches memory.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use intrinsics;
