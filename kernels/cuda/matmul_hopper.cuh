// The grouped GEMM of many rows on Hopper, with its epilogue. Each of two warpgroups has 64 rows. Two thread
// blocks share a multiprocessor, so that one multiplies while the other starts, waits or stores.
#pragma once
#include "activation.cuh"
#include "matmul.cuh"
#include "panels.cuh"

#ifdef HAS_WARPGROUPS

// The grid goes through a group's outputs before the next group of rows, so that the blocks which run together share
// their inputs and their matrix. With a gate, the second half of a block's outputs are the other part's.
template <Type KIND>
DEVICE void multiply_on_hopper(const FusedMatmul& fused) {
    constexpr int ROWS = HOPPER_ROWS, OUTPUTS = HOPPER_OUTPUTS, DEPTH = HOPPER_STAGES, AHEAD = DEPTH - 1;
    constexpr int APART = HOPPER_THREADS / PANEL_CHUNKS;
    using Stage = Panels<ROWS + OUTPUTS>;
    const auto& p = fused.matmul;
    const auto& finish = fused.finish;
    const unsigned width = finish.gated_at ? OUTPUTS / 2 : OUTPUTS, across = ceil_div(finish.width, width);
    const Share share(p, ROWS, blockIdx.x / across);
    const unsigned count = share.group.count, first = blockIdx.x % across * width;
    if (count == 0) return;

    // Rows and outputs past the end are not brought, since their sums are not stored.
    const unsigned own = threadIdx.x / PANEL_CHUNKS, chunk = threadIdx.x % PANEL_CHUNKS;
    const char* sources[(ROWS + OUTPUTS) / APART];
    const Rows weights = share.weights(KIND);
#pragma unroll
    for (int i = 0; i < ROWS / APART; i++)
        sources[i] = own + i * APART < count ? share.input(own + i * APART) : nullptr;
#pragma unroll
    for (unsigned i = 0; i < OUTPUTS / APART; i++) {
        const unsigned output = first + own + (i * APART & (width - 1)), part = i * APART < width ? 0 : finish.gated_at;
        sources[ROWS / APART + i] = output < finish.width ? address(weights, part + output, 0) : nullptr;
    }
    const int row_bytes = p.inputs * BYTES<KIND>, stages = ceil_div(row_bytes, PANEL_BYTES);
    const auto start = [&](int stage) {
        const int from = stage * PANEL_BYTES + chunk * 16, bytes = max(0, min(16, row_bytes - from));
        char* to = shared_memory() + stage % DEPTH * Stage::APART + Stage::at(own, chunk);
#pragma unroll
        for (int i = 0; i < (ROWS + OUTPUTS) / APART; i++) {
            if (stage < stages && sources[i]) copy_async(to + i * APART * PANEL_BYTES, sources[i] + from, bytes);
        }
        commit_copies();
    };
    for (int stage = 0; stage < AHEAD; stage++) start(stage);
    const unsigned own_output_row = share.output_row(min(16 * warp() + lane() % 16, count - 1));

    float sums[OUTPUTS / 8][4] = {};
#pragma unroll 1
    for (int stage = 0; stage < stages; stage++) {
        wait_copies<AHEAD - 1>();
        publish_shared();
        // All threads have this stage, and are done with the one that the next copies overwrite.
        __syncthreads();
        const u64 tile = Stage::operand(shared_memory() + stage % DEPTH * Stage::APART);
        const u64 left = tile + Stage::down(warpgroup_row()), right = tile + Stage::down(ROWS);
        pin_all(sums);
        begin_products();
#pragma unroll
        for (int step = 0; step < PANEL_STEPS; step++)
            start_product<KIND>(sums, left + Stage::along(step), right + Stage::along(step), true);
        commit_products();
        start(stage + AHEAD);
        wait_products<0>();
        pin_all(sums);
    }

    // The sums go through shared memory, so that a warp stores whole rows, and the epilogue's code is there only once.
    constexpr int PITCH = OUTPUTS + 8;
    float* const staged = (float*)shared_memory() + 16 * warp() * PITCH;
    __syncthreads();
    if (16 * warp() >= count) return;
#pragma unroll
    for (int i = 0; i < OUTPUTS / 4; i++) {
        const float* pair = sums[i / 2] + i % 2 * 2;
        *(float2*)(staged + (own_row() + i % 2 * 8) * PITCH + i / 2 * 8 + own_column()) = float2{pair[0], pair[1]};
    }
    __syncwarp();
#pragma unroll 2
    for (unsigned quad = lane(); quad < 16 * width / 4; quad += 32) {
        const unsigned index = finish.gated_at ? quad / (OUTPUTS / 8) : quad / (OUTPUTS / 4),
                       in_row = 4 * quad & (width - 1);
        const unsigned row = __shfl_sync(WHOLE_WARP, own_output_row, index), column = first + in_row;
        if (16 * warp() + index >= count || column >= finish.width) continue;
        const float* at = staged + index * PITCH + in_row;
        const Quad others = finish.gated_at ? load_quad(at + width) : Quad{};
        store_within(finish.output, row, column, finish.width, finished(finish, row, column, load_quad(at), others));
    }
}

KERNEL(matmul_hopper_bf16, FusedMatmul, HOPPER_THREADS AT_ONCE(2)) { multiply_on_hopper<Type::Bf16>(p); }
KERNEL(matmul_hopper_f16, FusedMatmul, HOPPER_THREADS AT_ONCE(2)) { multiply_on_hopper<Type::F16>(p); }

#endif
