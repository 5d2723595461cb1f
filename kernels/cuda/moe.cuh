// Top-k routing for a mixture of experts (MoE). It stays on the device, so that the host need not wait for the scores.
#pragma once
#include "rowwise.cuh"

// Lowers the keys of all groups but the best to minus infinity. `worth` has a place for each group.
DEVICE void close_groups(const Route& p, float* keys, float* worth) {
    const unsigned size = p.count / p.groups;
    for (unsigned group = lane(); group < p.groups; group += 32) {
        float first = minus_infinity(), second = minus_infinity();
        for (unsigned i = 0; i < size; i++) {
            const float key = keys[group * size + i];
            second = key > first ? first : fmaxf(second, key);
            first = fmaxf(first, key);
        }
        worth[group] = first + second;
    }
    __syncthreads();
    for (unsigned expert = lane(); expert < p.count; expert += 32) {
        const u64 own = ranked(worth[expert / size], expert / size);
        unsigned better = 0;
        for (unsigned other = 0; other < p.groups; other++) better += ranked(worth[other], other) > own;
        if (better >= p.kept_groups) keys[expert] = minus_infinity();
    }
}

// One warp for each row, with a float of shared memory for each expert and each group. Even logits that are not numbers
// give experts that exist.
KERNEL(route, Route, 32) {
    const unsigned row = blockIdx.x;
    float largest = minus_infinity(), total = 0;
    if (!p.sigmoid) {
        for (unsigned i = lane(); i < p.count; i += 32) largest = fmaxf(largest, load(p.logits, row, i));
        largest = across_warp(largest, Largest());
        for (unsigned i = lane(); i < p.count; i += 32) total += expf(load(p.logits, row, i) - largest);
        total = across_warp(total, Sum());
    }
    const auto score = [&](unsigned expert) {
        const float logit = load(p.logits, row, expert);
        return p.sigmoid ? sigmoid(logit) : expf(logit - largest) / total;
    };

    float* keys = (float*)shared_memory();
    for (unsigned i = lane(); i < p.count; i += 32) {
        keys[i] = p.chooses_by_logits ? load(p.logits, row, i) : score(i) + (p.choice_bias ? p.choice_bias[i] : 0.0f);
    }
    if (p.groups) {
        __syncthreads();
        close_groups(p, keys, keys + p.count);
    }

    // The lanes take turns to keep a place, so that the scores are worked out side by side.
    unsigned* experts = p.experts + (u64)row * p.top_k;
    u64 limit = ~0ull;
    for (unsigned place = 0; place < p.top_k; place++) {
        u64 best = 0;
        for (unsigned expert = lane(); expert < p.count; expert += 32) {
            const u64 rank = ranked(keys[expert], expert);
            if (rank <= limit) best = Largest()(best, rank);
        }
        best = across_warp(best, Largest());
        limit = best - 1;
        if (place % 32 == lane()) experts[place] = index_of(best);
    }
    float sum = 0;
    for (unsigned place = lane(); place < p.top_k; place += 32) sum += score(experts[place]);
    const float divisor = p.normalize ? across_warp(sum, Sum()) + p.epsilon : 1.0f;
    for (unsigned place = lane(); place < p.top_k; place += 32) {
        const float own_scale = p.expert_scales ? p.expert_scales[experts[place]] : 1.0f;
        p.shares[(u64)row * p.top_k + place] = score(experts[place]) / divisor * p.scale * own_scale;
    }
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

KERNEL(mix_experts, MixExperts, 256) {
    const unsigned row = blockIdx.x, column = 4 * place_in_row();
    if (column >= p.width) return;
    Quad sums = p.adds ? load_quad(p.output, row, column) : Quad{};
    const float gate = p.gate.data ? sigmoid(load(p.gate, row, 0)) : 1.0f;
    for (int i = 0; i < 4; i++) sums.at[i] *= gate;
    for (u64 place = (u64)row * p.top_k; place < (u64)(row + 1) * p.top_k; place++) {
        const Quad values = load_quad(p.parts, place, column);
        const float share = p.shares ? p.shares[place] : 1.0f;
        for (int i = 0; i < 4; i++) {
            const bool has_bias = p.biases && column + i < p.width;
            const float bias = has_bias ? p.biases[(u64)p.experts[place] * p.width + column + i] : 0.0f;
            sums.at[i] += share * (values.at[i] + bias);
        }
    }
    store_quad(p.output, row, column, sums);
}
