// Hopper's operands in shared memory, which `ptx_hopper.cuh` describes, and their matmuls in either 16-bit type.
#pragma once
#include "fragments.cuh"
#include "ptx_hopper.cuh"

#ifdef HAS_WARPGROUPS

constexpr int PANEL_CHUNKS = PANEL_BYTES / 16, PANEL_STEPS = PANEL_BYTES / STEP_BYTES;

// ROWS rows of any length, with a panel for each 128 bytes of them.
template <int ROWS>
struct Panels {
    static constexpr unsigned APART = ROWS * PANEL_BYTES;

    static DEVICE unsigned at(unsigned row, unsigned chunk) {
        return chunk / PANEL_CHUNKS * APART + row * PANEL_BYTES + (chunk % PANEL_CHUNKS ^ row % 8) * 16;
    }

    static DEVICE u64 operand(const char* start) { return describe(start, APART); }

    // What to add to an operand to move it along its rows by so many steps, or down by so many rows.
    static constexpr DEVICE unsigned along(int steps) {
        return (steps / PANEL_STEPS * APART + steps % PANEL_STEPS * STEP_BYTES) / 16;
    }
    static constexpr DEVICE unsigned down(unsigned rows) { return rows * PANEL_CHUNKS; }
};

// The first of the 64 rows of this thread's warpgroup.
DEVICE unsigned warpgroup_row() { return threadIdx.x / 128 * 64; }

template <Type KIND, int TILES>
DEVICE void start_product(float (&sums)[TILES][4], u64 left, u64 right, bool adds) {
    if constexpr (KIND == Type::Bf16) wgmma_bf16(sums, left, right, adds);
    else wgmma_f16(sums, left, right, adds);
}

template <Type KIND, int TILES>
DEVICE void start_upright_product(float (&sums)[TILES][4], const unsigned (&left)[4], u64 right, bool adds) {
    if constexpr (KIND == Type::Bf16) wgmma_upright_bf16(sums, left, right, adds);
    else wgmma_upright_f16(sums, left, right, adds);
}

template <class T, int TILES>
DEVICE void pin_all(T (&values)[TILES][4]) {
#pragma unroll
    for (int i = 0; i < 4 * TILES; i++) pin(values[i / 4][i % 4]);
}

#endif
