//! The instructions of *matrix units*, which multiply several rows at once: Intel's AMX and Arm's `i8mm`.

use super::traits::Dots;
#[cfg(any(test, target_arch = "aarch64"))]
use super::traits::Vector;

/// The most rows of an AMX tile. A row has at most as many words.
pub(crate) const TILE_SIDE: usize = 16;

/// AMX's tile registers, as [`TileConfig`] shapes them. Those below [`ACTIVATIONS`] hold a vector of 32-bit sums for each
/// row. The two from there on hold sixteen quads of each row, and the two from [`WEIGHTS`] on a vector for each quad.
pub(crate) const ACTIVATIONS: usize = 4;
pub(crate) const WEIGHTS: usize = 6;

/// The operand of `ldtilecfg`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(crate) struct TileConfig {
    pub(super) palette: u8,
    reserved: [u8; 15],
    pub(super) row_bytes: [u16; 16],
    pub(super) rows: [u8; 16],
}

impl TileConfig {
    pub(crate) fn new(rows: usize, lanes: usize) -> Self {
        assert!((1..=TILE_SIDE).contains(&rows) && (1..=TILE_SIDE).contains(&lanes), "no tile has this shape");
        let mut config = Self { palette: 1, ..Self::default() };
        for tile in 0..WEIGHTS + 2 {
            let words = if (ACTIVATIONS..WEIGHTS).contains(&tile) { TILE_SIDE } else { lanes };
            config.row_bytes[tile] = (words * size_of::<f32>()) as u16;
            config.rows[tile] = if tile < WEIGHTS { rows } else { TILE_SIDE } as u8;
        }
        config
    }
}

/// AMX. A value proves that this process may use the instructions.
pub(crate) trait Tiles: Copy + Sync {
    type D: Dots;

    fn dots(self) -> Self::D;

    /// Calls `work` with this thread's tiles configured.
    fn with_tiles(self, config: TileConfig, work: impl FnOnce());

    /// # Safety
    /// The tiles are configured.
    unsafe fn zero<const TILE: usize>(self);
    /// # Safety
    /// The tiles are configured, and each of this one's rows is readable, `stride` words after the last.
    unsafe fn load<const TILE: usize>(self, from: *const f32, stride: usize);
    /// # Safety
    /// The tiles are configured, and each of this one's rows is writable, `stride` words after the last.
    unsafe fn store<const TILE: usize>(self, to: *mut f32, stride: usize);
    /// Adds the products of the bytes of tiles `A` and `W` to `SUMS`, which wrap around. `signed` is for each of the two.
    ///
    /// # Safety
    /// The tiles are configured, and these three hold sums, activations and weights.
    unsafe fn dot<const SUMS: usize, const A: usize, const W: usize>(self, signed: [bool; 2]);
}

/// `i8mm`, on vectors of four lanes. A value proves that the processor has the instructions.
#[cfg(any(test, target_arch = "aarch64"))]
pub(crate) trait Mmla: Copy + Sync {
    type D: Dots;

    /// As [`Simd::enter`](super::Simd::enter).
    fn enter(self, work: impl FnOnce());
    /// `[a0, b0, a1, b1]` and `[a2, b2, a3, b3]`.
    fn zip_lanes(self, a: Vector<Self::D>, b: Vector<Self::D>) -> [Vector<Self::D>; 2];
    /// `[a0, a1, b0, b1]` and `[a2, a3, b2, b3]`.
    fn zip_halves(self, a: Vector<Self::D>, b: Vector<Self::D>) -> [Vector<Self::D>; 2];
    /// Adds to lane `2i + j` the products of the signed bytes in half `i` of `rows` and in half `j` of `columns`.
    fn mmla(self, sums: Vector<Self::D>, rows: Vector<Self::D>, columns: Vector<Self::D>) -> Vector<Self::D>;
}
