//! Models of the matrix units' instructions, after Intel's and Arm's pseudocode, so that any processor tests the kernels.
//! They panic where the hardware would fault.

use std::cell::RefCell;

use super::portable::Portable;
use super::traits::Dots;
use super::units::{Mmla, TILE_SIDE, TileConfig, Tiles};

#[derive(Clone, Copy)]
pub(crate) struct TilesModel<D>(pub(crate) D);

#[derive(Default)]
struct State {
    config: TileConfig,
    tiles: [[[u32; TILE_SIDE]; TILE_SIDE]; 8],
}

thread_local! {
    static STATE: RefCell<State> = RefCell::default();
}

impl State {
    /// A tile's rows, and the words of each.
    fn shape(&self, tile: usize) -> (usize, usize) {
        assert!(self.config.palette == 1 && self.config.rows[tile] > 0, "tile {tile} is not configured");
        (self.config.rows[tile].into(), usize::from(self.config.row_bytes[tile]) / 4)
    }
}

impl<D: Dots> Tiles for TilesModel<D> {
    type D = D;

    fn dots(self) -> D {
        self.0
    }

    fn with_tiles(self, config: TileConfig, work: impl FnOnce()) {
        STATE.set(State { config, ..State::default() });
        work();
        STATE.take();
    }

    unsafe fn zero<const TILE: usize>(self) {
        STATE.with_borrow_mut(|state| {
            state.shape(TILE);
            state.tiles[TILE] = Default::default();
        });
    }

    unsafe fn load<const TILE: usize>(self, from: *const f32, stride: usize) {
        STATE.with_borrow_mut(|state| {
            let (rows, words) = state.shape(TILE);
            for (row, to) in state.tiles[TILE][..rows].iter_mut().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { from.add(row * stride).cast::<u32>().copy_to(to.as_mut_ptr(), words) };
            }
        });
    }

    unsafe fn store<const TILE: usize>(self, to: *mut f32, stride: usize) {
        STATE.with_borrow(|state| {
            let (rows, words) = state.shape(TILE);
            for (row, from) in state.tiles[TILE][..rows].iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { to.add(row * stride).cast::<u32>().copy_from(from.as_ptr(), words) };
            }
        });
    }

    unsafe fn dot<const SUMS: usize, const A: usize, const W: usize>(self, signed: [bool; 2]) {
        STATE.with_borrow_mut(|state| {
            let [(rows, columns), left, (depth, right_words)] = [SUMS, A, W].map(|tile| state.shape(tile));
            assert!(SUMS != A && A != W && W != SUMS && left == (rows, depth) && right_words == columns);
            for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
                for quad in 0..depth {
                    let products = products([state.tiles[A][row][quad], state.tiles[W][quad][column]], signed);
                    let sum = &mut state.tiles[SUMS][row][column];
                    *sum = sum.wrapping_add_signed(products);
                }
            }
        });
    }
}

fn products(quads: [u32; 2], signed: [bool; 2]) -> i32 {
    let byte = |operand: usize, at: usize| {
        let byte = quads[operand].to_le_bytes()[at];
        if signed[operand] { i32::from(byte as i8) } else { i32::from(byte) }
    };
    (0..4).map(|at| byte(0, at) * byte(1, at)).sum()
}

#[derive(Clone, Copy)]
pub(crate) struct MmlaModel;

impl Mmla for MmlaModel {
    type D = Portable;

    fn enter(self, work: impl FnOnce()) {
        work();
    }

    fn zip_lanes(self, a: [f32; 4], b: [f32; 4]) -> [[f32; 4]; 2] {
        [[a[0], b[0], a[1], b[1]], [a[2], b[2], a[3], b[3]]]
    }

    fn zip_halves(self, a: [f32; 4], b: [f32; 4]) -> [[f32; 4]; 2] {
        [[a[0], a[1], b[0], b[1]], [a[2], a[3], b[2], b[3]]]
    }

    fn mmla(self, sums: [f32; 4], rows: [f32; 4], columns: [f32; 4]) -> [f32; 4] {
        std::array::from_fn(|lane| {
            let quads = |quad: usize| [rows[lane / 2 * 2 + quad], columns[lane % 2 * 2 + quad]].map(f32::to_bits);
            let added = products(quads(0), [true; 2]) + products(quads(1), [true; 2]);
            f32::from_bits(sums[lane].to_bits().wrapping_add_signed(added))
        })
    }
}
