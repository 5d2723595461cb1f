// Top-k routing for a mixture of experts (MoE). It stays on the device, so that the host need not wait for the scores.
#pragma once
#include "reduce.cuh"

// One warp for each row. Even scores that are not numbers give experts that exist.
KERNEL(route, Route, 32) {
    const unsigned row = blockIdx.x;
    unsigned* experts = p.experts + (u64)row * p.top_k;
    float* shares = p.shares + (u64)row * p.top_k;
    u64 limit = ~0ull;
    float largest = 0, total = 0;
    for (unsigned place = 0; place < p.top_k; place++) {
        u64 best = 0;
        for (unsigned expert = lane(); expert < p.count; expert += 32) {
            const u64 rank = ranked(load(p.scores, row, expert), expert);
            if (rank <= limit) best = Largest()(best, rank);
        }
        best = across_warp(best, Largest());
        limit = best - 1;
        if (place == 0) largest = score_of(best);
        const float weight = expf(score_of(best) - largest);
        total += weight;
        if (lane() == 0) {
            experts[place] = index_of(best);
            shares[place] = weight;
        }
    }
    if (!p.normalize) {
        total = 0;
        for (unsigned expert = lane(); expert < p.count; expert += 32) {
            total += expf(load(p.scores, row, expert) - largest);
        }
        total = across_warp(total, Sum());
    }
    for (unsigned place = 0; place < p.top_k && lane() == 0; place++) shares[place] /= total;
}

// It runs as one thread block. The order of an expert's rows is arbitrary, since a row's matmul does not depend on it.
KERNEL(sort, Sort, 1024) {
    unsigned* counts = (unsigned*)(shared_memory() + REDUCTION_BYTES);
    for (unsigned i = threadIdx.x; i < p.count; i += blockDim.x) counts[i] = 0;
    for (unsigned i = threadIdx.x; i < p.most_groups; i += blockDim.x) p.groups[i] = Group{0, 0, 0};
    __syncthreads();
    for (unsigned i = threadIdx.x; i < p.places; i += blockDim.x) atomicAdd(&counts[p.experts[i]], 1u);
    __syncthreads();

    // One sum counts both the groups, in its high half, and the places before each expert.
    const Run run(p.count,
                  [&](unsigned expert) { return (u64)ceil_div(counts[expert], p.group_rows) << 32 | counts[expert]; });
    unsigned group = (unsigned)(run.before >> 32), place = (unsigned)run.before;
    for (unsigned expert = run.begin; expert < run.end; expert++) {
        const unsigned count = counts[expert];
        for (unsigned done = 0; done < count; done += p.group_rows) {
            p.groups[group++] = Group{expert, place + done, min(p.group_rows, count - done)};
        }
        counts[expert] = place;
        place += count;
    }
    __syncthreads();
    for (unsigned i = threadIdx.x; i < p.places; i += blockDim.x) p.order[atomicAdd(&counts[p.experts[i]], 1u)] = i;
}
