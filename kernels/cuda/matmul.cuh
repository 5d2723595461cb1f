// The GEMMs that cuBLASLt cannot do: an MoE's grouped ones, whose rows only the device knows, and batch-invariant ones.
//
// Every sum is one chain of steps in the order of the inputs, in either tiling, so it does not depend on other rows.
#pragma once
#include "fragments.cuh"

// A thread block's share of a matmul: a group of at most so many rows, and its matrix.
struct Share {
    const Matmul& p;
    Group group;

    DEVICE Share(const Matmul& p, unsigned rows, unsigned index = blockIdx.x)
        : p(p), group(p.groups ? p.groups[index] : Group{0, index * rows, min(rows, p.rows - index * rows)}) {
        if (p.groups && !p.matrices[group.matrix]) group.count = 0;
    }

    DEVICE unsigned output_row(unsigned row) const { return p.order ? p.order[group.first + row] : group.first + row; }
    DEVICE const char* input(unsigned row) const { return address(p.input, output_row(row) / p.repeats, 0); }
    DEVICE Rows weights(Type kind) const {
        return {p.groups ? (unsigned char*)p.matrices[group.matrix] : p.weights.data, p.weights.stride, kind};
    }
};

// One thread's part in bringing ROWS rows into shared memory, DEPTH bytes of each at a time.
template <class Stage, int ROWS, int DEPTH, int THREADS>
struct Feed {
    static constexpr int CHUNKS = DEPTH / 16, APART = THREADS / CHUNKS;
    const char* sources[ROWS / APART];

    // Rows past `count` repeat the last one. Their sums are not stored.
    template <class Source>
    DEVICE Feed(unsigned count, Source source) {
#pragma unroll
        for (int i = 0; i < ROWS / APART; i++) sources[i] = source(min(threadIdx.x / CHUNKS + i * APART, count - 1));
    }

    DEVICE void start(char* tile, int done, int row_bytes) const {
        const int offset = threadIdx.x % CHUNKS * 16, bytes = max(0, min(16, row_bytes - done - offset));
#pragma unroll
        for (int i = 0; i < ROWS / APART; i++) {
            char* to = tile + Stage::at(threadIdx.x / CHUNKS) + Stage::at(i * APART) + offset;
            copy_async(to, sources[i] + (bytes ? done + offset : 0), bytes);
        }
    }
};

// The grid's x is the group of rows, and its y the outputs. A warp has WARP_ROWS by WARP_OUTPUTS of the sums.
template <Type KIND, int ROWS, int OUTPUTS, int DEPTH, int THREADS, int WARP_ROWS>
DEVICE void multiply(const Matmul& p) {
    constexpr int WARPS_ACROSS = THREADS / 32 / (ROWS / WARP_ROWS), WARP_OUTPUTS = OUTPUTS / WARPS_ACROSS;
    using Stage = Layout<ROWS + OUTPUTS, DEPTH>;
    const Share share(p, ROWS);
    const unsigned rows_held = share.group.count, first_output = blockIdx.y * OUTPUTS;
    if (rows_held == 0) return;

    const Rows weights = share.weights(KIND);
    const Feed<Stage, ROWS, DEPTH, THREADS> left(rows_held, [&](unsigned row) { return share.input(row); });
    const Feed<Stage, OUTPUTS, DEPTH, THREADS> right(
        p.outputs - first_output, [&](unsigned row) { return address(weights, first_output + row, 0); });
    const int row_bytes = p.inputs * BYTES<KIND>, stages = ceil_div(row_bytes, DEPTH);
    const auto start = [&](int stage) {
        if (stage < stages) {
            char* tile = shared_memory() + stage % STAGES * Stage::SIZE;
            left.start(tile, stage * DEPTH, row_bytes);
            right.start(tile + Stage::at(ROWS), stage * DEPTH, row_bytes);
        }
        commit_copies();
    };

    const unsigned warp_row = warp() / WARPS_ACROSS * WARP_ROWS, warp_output = warp() % WARPS_ACROSS * WARP_OUTPUTS;
    const bool has_sums = warp_row < rows_held && first_output + warp_output < p.outputs;
    float sums[WARP_ROWS / 16][WARP_OUTPUTS / 8][4] = {};
    for (int stage = 0; stage < (int)STAGES - 1; stage++) start(stage);
    for (int stage = 0; stage < stages; stage++) {
        wait_copies<STAGES - 2>();
        // All threads have this stage and are done with the previous one, which the next copies overwrite.
        __syncthreads();
        start(stage + STAGES - 1);
        if (!has_sums) continue;
        const char* tile = shared_memory() + stage % STAGES * Stage::SIZE;
#pragma unroll
        for (int step = 0; step < DEPTH; step += STEP_BYTES) {
            unsigned rows[4], columns[WARP_OUTPUTS / 16][4];
#pragma unroll
            for (int j = 0; j < WARP_OUTPUTS / 16; j++) {
                load_right<Stage>(columns[j], tile + Stage::at(warp_output) + Stage::at(ROWS + 16 * j) + step);
            }
#pragma unroll
            for (int i = 0; i < WARP_ROWS / 16; i++) {
                load_left<Stage>(rows, tile + Stage::at(warp_row) + Stage::at(16 * i) + step);
#pragma unroll
                for (int j = 0; j < WARP_OUTPUTS / 8; j++) {
                    multiply_add<KIND>(sums[i][j], rows, columns[j / 2][j % 2 * 2], columns[j / 2][j % 2 * 2 + 1]);
                }
            }
        }
    }

#pragma unroll
    for (int i = 0; i < WARP_ROWS / 8; i++) {
        const unsigned row = warp_row + 8 * i + own_row();
        if (row >= rows_held) continue;
        const unsigned to = share.output_row(row);
#pragma unroll
        for (int j = 0; j < WARP_OUTPUTS / 8; j++) {
            const unsigned column = p.first_output + first_output + warp_output + 8 * j + own_column();
            const float* pair = sums[i / 2][j] + i % 2 * 2;
            store_pair(p.output, to, column, p.first_output + p.outputs, pair[0], pair[1]);
        }
    }
}

#define MATMUL(name, KIND)                                                                \
    KERNEL(matmul_thin_##name, Matmul, THIN_THREADS) {                                    \
        multiply<KIND, THIN_ROWS, THIN_OUTPUTS, THIN_DEPTH, THIN_THREADS, 16>(p);         \
    }                                                                                     \
    KERNEL(matmul_tall_##name, Matmul, TALL_THREADS AT_ONCE(KIND == Type::F32 ? 1 : 2)) { \
        multiply<KIND, TALL_ROWS, TALL_OUTPUTS, TALL_DEPTH, TALL_THREADS, 64>(p);         \
    }
MATMUL(f32, Type::F32)
MATMUL(bf16, Type::Bf16)
MATMUL(f16, Type::F16)

// The grid is rows, by the values of all heads.
KERNEL(copy_heads, CopyHeads, 256) {
    const unsigned place = blockIdx.y * blockDim.x + threadIdx.x, head = place / p.width, column = place % p.width;
    if (head >= p.heads) return;
    // A step spans all of a head's rows, so the last head can lie beyond 32 bits.
    const auto of_head = [&](const Rows& rows, unsigned step) {
        return Rows{rows.data + (u64)head * step * bytes_of(rows.kind), rows.stride, rows.kind};
    };
    store(of_head(p.to, p.to_step), blockIdx.x, column, load(of_head(p.from, p.from_step), blockIdx.x, column));
}
