// Matmuls of tiles in shared memory, on tensor cores. A step along the inputs is 32 bytes in any type.
#pragma once
#include "reduce.cuh"

constexpr int STEP_BYTES = 32;

template <Type KIND>
constexpr int BYTES = KIND == Type::F32 ? bytes_of_f32 : bytes_of_half;

// Which sums of a 16 by 8 tile a lane has: this column and the next, of this row and of the eighth after it.
DEVICE unsigned own_row() { return lane() / 4; }
DEVICE unsigned own_column() { return lane() % 4 * 2; }

// Where ROWS rows lie in shared memory. `ldmatrix` reads eight neighbours at once, which must be in different banks. So
// the rows are dealt out over eight lines, and it is enough to pad each line. An address is still a sum of one part for
// the lane and one that is constant, which a swizzle would not give.
template <int ROWS, int ROW_BYTES>
struct Layout {
    static constexpr int SIZE = ROWS * ROW_BYTES + TILE_PADDING, LINE = SIZE / 8;
    static_assert(ROWS % 8 == 0 && LINE % 32 == 16, "the lines start in different banks");

    static constexpr DEVICE unsigned at(unsigned row) { return row % 8 * LINE + row / 8 * ROW_BYTES; }
};

// One step of 16 rows, as the left operand. Here and below, eight divides the number of the first row.
template <class Layout>
DEVICE void load_left(unsigned (&to)[4], const char* tile) {
    load_matrices(to, tile + Layout::at(lane() % 16) + lane() / 16 * 16);
}

// One step of 16 rows, as two right operands that have those rows for columns.
template <class Layout>
DEVICE void load_right(unsigned (&to)[4], const char* tile) {
    load_matrices(to, tile + Layout::at(lane() % 8 + lane() / 16 * 8) + lane() / 8 % 2 * 16);
}

// 16 rows of 16 halves, as two right operands that have the same columns.
template <class Layout>
DEVICE void load_right_upright(unsigned (&to)[4], const char* tile) {
    load_matrices_transposed(to, tile + Layout::at(lane() % 16) + lane() / 16 * 16);
}

// A float32 as the sum of two tf32.
DEVICE void split(unsigned bits, unsigned& high, unsigned& low) {
    high = round_tf32(__uint_as_float(bits));
    low = round_tf32(__uint_as_float(bits) - __uint_as_float(high));
}

template <Type KIND>
DEVICE void multiply_add(float (&sums)[4], const unsigned (&left)[4], unsigned right0, unsigned right1) {
    if constexpr (KIND == Type::Bf16) {
        mma_bf16(sums, left, right0, right1);
    } else if constexpr (KIND == Type::F16) {
        mma_f16(sums, left, right0, right1);
    } else {
        // 3xTF32 keeps float32's precision. The result is added outside the tensor core, which would truncate the sum.
        unsigned high[4], low[4], high0, low0, high1, low1;
#pragma unroll
        for (int i = 0; i < 4; i++) split(left[i], high[i], low[i]);
        split(right0, high0, low0);
        split(right1, high1, low1);
        float part[4] = {};
        mma_tf32(part, low, high0, high1);
        mma_tf32(part, high, low0, low1);
        mma_tf32(part, high, high0, high1);
#pragma unroll
        for (int i = 0; i < 4; i++) sums[i] += part[i];
    }
}

// Adds one step of 16 rows of `left` times 8 * TILES rows of `right`.
template <Type KIND, class Layout, int TILES>
DEVICE void multiply_step(float (&sums)[TILES][4], const char* left, const char* right) {
    unsigned rows[4], columns[4];
    load_left<Layout>(rows, left);
#pragma unroll
    for (int tile = 0; tile < TILES; tile += 2) {
        load_right<Layout>(columns, right + Layout::at(8 * tile));
        multiply_add<KIND>(sums[tile], rows, columns[0], columns[1]);
        multiply_add<KIND>(sums[tile + 1], rows, columns[2], columns[3]);
    }
}
