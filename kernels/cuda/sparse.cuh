// The indexer of sparse attention. The grid's x is the row.
#pragma once
#include "rowwise.cuh"

DEVICE unsigned finished_groups(const IndexPages& index, const SparseRow& row) {
    return (row.position + 1) / index.ratio;
}

// A group's index key, as one row. It lies in the block of the group's last position.
DEVICE Rows index_key(const IndexPages& index, const SparseRow& row, unsigned group) {
    const unsigned last = (group + 1) * index.ratio - 1;
    const u64 start = (u64)row.table[last / BLOCK] * index.block_len + last % BLOCK / index.ratio * index.keys.stride;
    return {index.keys.data + start * bytes_of(index.keys.kind), 0, index.keys.kind};
}

KERNEL(store_index_keys, StoreIndexKeys, 256) {
    const SparseRow row = p.rows[blockIdx.x];
    const unsigned column = place_in_row();
    if (column >= p.index.keys.stride || (row.position + 1) % p.index.ratio != 0) return;
    const float value = column < p.index.dim ? load(p.keys, blockIdx.x, column) : 0.0f;
    store(index_key(p.index, row, row.position / p.index.ratio), 0, column, value);
}

// A thread scores whole keys, so no score depends on the grid. The row's heads are in shared memory.
KERNEL(score_groups, SelectGroups, INDEX_THREADS) {
    const SparseRow row = p.rows[blockIdx.x];
    const unsigned groups = finished_groups(p.index, row), stride = p.index.keys.stride;
    if (groups <= p.index.top_k || blockIdx.y * blockDim.x >= groups) return;
    float* heads = (float*)shared_memory();
    for (unsigned i = threadIdx.x; i < ceil_div(p.heads, INDEX_HEADS) * INDEX_HEADS * stride; i += blockDim.x) {
        const unsigned head = i / stride, column = i % stride;
        const bool exists = head < p.heads && column < p.index.dim;
        heads[i] = exists ? load(p.queries, blockIdx.x, head * p.index.dim + column) : 0.0f;
    }
    __syncthreads();
    for (unsigned group = place_in_row(); group < groups; group += gridDim.y * blockDim.x) {
        const Rows key = index_key(p.index, row, group);
        float score = 0;
        for (unsigned first = 0; first < p.heads; first += INDEX_HEADS) {
            float dots[INDEX_HEADS] = {};
#pragma unroll 4
            for (unsigned column = 0; column < stride; column += 4) {
                const Quad values = load_quad(key, 0, column);
#pragma unroll
                for (unsigned head = 0; head < INDEX_HEADS; head++) {
                    const Quad query = load_quad(heads + (first + head) * stride + column);
                    for (int i = 0; i < 4; i++) dots[head] += query.at[i] * values.at[i];
                }
            }
            for (unsigned head = 0; head < INDEX_HEADS; head++) score += dots[head] > 0 ? dots[head] : 0.0f;
        }
        store(p.scores, blockIdx.x, group, score);
    }
}

// No score is negative, so their bits are in their order. The lowest that is kept is found a byte at a time, from a
// histogram of the scores that agree with the bytes so far.
KERNEL(keep_groups, SelectGroups, 1024) {
    const unsigned groups = finished_groups(p.index, p.rows[blockIdx.x]), top_k = p.index.top_k;
    float* kept = (float*)address(p.output, blockIdx.x, 0);
    if (groups <= top_k) {
        for (unsigned i = threadIdx.x; i < top_k; i += blockDim.x) kept[i] = i < groups ? (float)i : -1.0f;
        return;
    }
    const unsigned* scores = (const unsigned*)address(p.scores, blockIdx.x, 0);
    unsigned *found = (unsigned*)(shared_memory() + REDUCTION_BYTES), *bins = found + 2;
    // `better` counts the kept groups, besides the last, whose scores agree with the `known` bits of the cut.
    unsigned cut = 0, known = 0, better = top_k - 1;
    for (int shift = 24; shift >= 0; shift -= 8) {
        for (unsigned i = threadIdx.x; i < GROUP_BINS; i += blockDim.x) bins[i] = 0;
        __syncthreads();
        for (unsigned i = threadIdx.x; i < groups; i += blockDim.x) {
            if ((scores[i] & known) == cut) atomicAdd(&bins[(~scores[i] >> shift) % GROUP_BINS], 1);
        }
        __syncthreads();
        const Run run(GROUP_BINS, [&](unsigned bin) { return (u64)bins[bin]; });
        if (u64 goal = better; run.holds(goal)) {
            found[0] = GROUP_BINS - 1 - run.find(goal);
            found[1] = (unsigned)goal;
        }
        __syncthreads();
        cut |= found[0] << shift;
        better = found[1];
        known = ~0u << shift;
    }
    // The upper half of a weight counts the scores above the cut, and the lower half those at it.
    const auto weight = [&](unsigned group) { return scores[group] > cut ? 1ull << 32 : (u64)(scores[group] == cut); };
    const Run run(groups, weight);
    unsigned ties = (unsigned)run.before, place = (unsigned)(run.before >> 32) + min(ties, better + 1);
    for (unsigned group = run.begin; group < run.end; group++) {
        if (scores[group] > cut || (scores[group] == cut && ties++ <= better)) kept[place++] = (float)group;
    }
}
