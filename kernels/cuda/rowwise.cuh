// Kernels that treat each row by itself. The grid's x is the row.
#pragma once
#include "reduce.cuh"

DEVICE unsigned place_in_row() { return blockIdx.y * blockDim.x + threadIdx.x; }

// The row of `from` that this thread block takes. It may not be held.
DEVICE unsigned gathered_row(const Gather& p) {
    const unsigned id = p.ids ? p.ids[blockIdx.x] : blockIdx.x;
    return (id & SAMPLED_ID ? p.sampled[id - SAMPLED_ID] : id) - p.first;
}

KERNEL(gather, Gather, 256) {
    const unsigned row = blockIdx.x, column = place_in_row(), id = gathered_row(p);
    if (column >= p.width || (id >= p.held && p.keeps_others)) return;
    store(p.to, row, column, id < p.held ? load(p.from, id, column) * p.scale : 0.0f);
}

KERNEL(sum_rows, SumRows, 256) {
    const unsigned row = blockIdx.x, column = place_in_row();
    if (column >= p.width) return;
    float sum = 0;
    for (unsigned from = p.bounds[2 * row]; from < p.bounds[2 * row + 1]; from++) sum += load(p.from, from, column);
    store(p.to, row, column, sum);
}

// Calls `visit` with the column of each of this thread's quads.
template <class Visit>
DEVICE void for_own_quads(unsigned width, Visit visit) {
    for (unsigned column = 4 * threadIdx.x; column < width; column += 4 * blockDim.x) visit(column);
}

// A thread reads back only what it has written itself, so the sums are the only barriers.
KERNEL(add_norm, AddNorm, 1024) {
    const unsigned row = blockIdx.x, width = p.norm.width;
    float sum = 0, squares = 0;
    for_own_quads(width, [&](unsigned column) {
        Quad values = load_quad(p.hidden, row, column);
        if (p.delta.data || p.factor != 1) {
            const Quad delta = p.delta.data ? load_quad(p.delta, row, column) : Quad{};
            for (int i = 0; i < 4; i++) values.at[i] = (values.at[i] + delta.at[i]) * p.factor;
            store_quad(p.hidden, row, column, values);
        }
        if (!p.norm.weight) store_quad(p.output, row, column, values);
        for (int i = 0; i < 4; i++) {
            const float value = column + i < width ? values.at[i] : 0.0f;
            sum += value;
            squares += value * value;
        }
    });
    if (!p.norm.weight) return;

    float mean = 0;
    if (p.norm.centers) {
        mean = across_block(sum, Sum()) / width;
        squares = 0;
        for_own_quads(width, [&](unsigned column) {
            const Quad values = load_quad(p.hidden, row, column);
            for (int i = 0; i < 4; i++) {
                const float value = column + i < width ? values.at[i] - mean : 0.0f;
                squares += value * value;
            }
        });
    }
    const float scale = 1 / sqrtf(across_block(squares, Sum()) / width + p.norm.eps);
    for_own_quads(width, [&](unsigned column) {
        Quad values = load_quad(p.hidden, row, column);
        const Quad weight = load_quad(p.norm.weight + column),
                   bias = p.norm.bias ? load_quad(p.norm.bias + column) : Quad{};
        for (int i = 0; i < 4; i++) values.at[i] = (values.at[i] - mean) * scale * weight.at[i] + bias.at[i];
        store_quad(p.output, row, column, values);
        if (p.keeps_normed) store_quad(p.hidden, row, column, values);
    });
}

// The sum of a `term` of each of `width` values from the column `start` on, across the thread block.
template <class Term>
DEVICE float sum_in_row(const Rows& rows, unsigned start, unsigned width, Term term) {
    float sum = 0;
    for (unsigned i = threadIdx.x; i < width; i += blockDim.x) sum += term(load(rows, blockIdx.x, start + i));
    return blockDim.x == 32 ? across_warp(sum, Sum()) : across_block(sum, Sum());
}

// One thread block for each row and group. A head of up to 256 values takes one warp.
KERNEL(norm_groups, NormGroups, 1024) {
    const unsigned row = blockIdx.x, size = p.norm.width, start = blockIdx.y * size, first = blockIdx.y * p.weight_step;
    const auto mean_of = [&](auto term) { return sum_in_row(p.values, start, size, term) / size; };
    const float mean = p.norm.centers ? mean_of([](float value) { return value; }) : 0.0f;
    const auto square = [&](float value) { return (value - mean) * (value - mean); };
    const float scale = 1 / sqrtf((p.mean_squares.data ? load(p.mean_squares, row, 0) : mean_of(square)) + p.norm.eps);
    for (unsigned i = threadIdx.x; i < size; i += blockDim.x) {
        const float normed = (load(p.values, row, start + i) - mean) * scale * p.norm.weight[first + i];
        store(p.values, row, start + i, p.norm.bias ? normed + p.norm.bias[first + i] : normed);
    }
}

KERNEL(sum_squares, SumSquares, 1024) {
    const float sum = sum_in_row(p.input, 0, p.width, [](float value) { return value * value; });
    if (threadIdx.x == 0) store(p.output, blockIdx.x, 0, sum * p.factor);
}

DEVICE float sigmoid(float x) { return 1 / (1 + expf(-x)); }

DEVICE float apply_activation(ActivationKind activation, float cap, float alpha, float x) {
    switch (activation) {
        case ActivationKind::Relu: return x < 0 ? 0.0f : x;  // Unlike fmaxf, it hands a NaN on.
        case ActivationKind::Silu: return x / (1 + expf(-x));
        case ActivationKind::Gelu: return 0.5f * x * (1 + erff(x * 0.70710678f));
        case ActivationKind::GeluTanh: return 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
        case ActivationKind::SoftCap: return cap * tanhf(x / cap);
        case ActivationKind::Relu2: return x < 0 ? 0.0f : x * x;
        case ActivationKind::Sigmoid: return sigmoid(x);
        case ActivationKind::ClampedSwiglu: x = x > cap ? cap : x; return x * sigmoid(alpha * x);
        default: return x;
    }
}

// What an activated gate is multiplied by, given the other part's sum.
DEVICE float gate_factor(ActivationKind activation, float cap, float x) {
    return activation == ActivationKind::ClampedSwiglu ? (x > cap ? cap : x < -cap ? -cap : x) + 1 : x;
}

KERNEL(activate, Activate, 256) {
    const unsigned row = blockIdx.x, column = 4 * place_in_row();
    if (column >= p.width) return;
    const float factor = p.factors ? p.factors[row] : 1.0f;
    const u64 first_bias = p.experts ? (u64)p.experts[row] * (p.gated_at ? 2 : 1) * p.width : 0;
    const auto biased = [&](unsigned sums_at, u64 bias_at) {
        Quad sums = load_quad(p.sums, row, sums_at + column);
        for (int i = 0; i < 4; i++) {
            sums.at[i] = sums.at[i] * factor + (p.bias && column + i < p.width ? p.bias[bias_at + column + i] : 0.0f);
        }
        return sums;
    };
    Quad values = biased(0, first_bias);
    const Quad others = p.gated_at ? biased(p.gated_at, first_bias + p.width) : Quad{};
    for (int i = 0; i < 4; i++) {
        values.at[i] = apply_activation(p.activation, p.cap, p.alpha, values.at[i]);
        if (p.gated_at) values.at[i] *= gate_factor(p.activation, p.cap, others.at[i]);
    }
    store_quad(p.output, row, column, values);
}

KERNEL(gate, ApplyGate, 256) {
    const unsigned row = blockIdx.x, column = place_in_row();
    if (column >= p.width) return;
    const float factor = apply_activation(p.activation, p.cap, p.alpha, load(p.gates, row, column / p.span));
    store(p.values, row, column, load(p.values, row, column) * factor);
}

KERNEL(mix, Mix, 256) {
    const unsigned row = blockIdx.x, column = 4 * place_in_row();
    if (column >= p.width) return;
    Quad sums = {};
    for (unsigned index = 0; index < p.count; index++) {
        const Quad values = load_quad(p.parts, row + (u64)index * p.part_step, column);
        for (int i = 0; i < 4; i++) sums.at[i] += values.at[i];
    }
    store_quad(p.output, row, column, sums);
}
