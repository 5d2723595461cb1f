// Kernels that treat each row by itself. The grid's x is the row.
#pragma once
#include "slabs.cuh"

DEVICE unsigned place_in_row() { return blockIdx.y * blockDim.x + threadIdx.x; }

KERNEL(gather, Gather, 256) {
    const unsigned row = blockIdx.x, column = place_in_row();
    if (column >= p.width) return;
    unsigned id = p.ids ? p.ids[row] : row;
    if (id & SAMPLED_ID) id = p.sampled[id - SAMPLED_ID];
    id -= p.first;
    const auto value = [&] { return p.bits ? load_quantized(p.from, p.bits, id, column) : load(p.from, id, column); };
    store(p.to, row, column, id < p.held ? value() * p.scale : 0.0f);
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
        if (p.delta.data) {
            const Quad delta = load_quad(p.delta, row, column);
            for (int i = 0; i < 4; i++) values.at[i] += delta.at[i];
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

// One warp for each row and head.
KERNEL(norm_heads, NormHeads, 32) {
    const unsigned row = blockIdx.x, size = p.norm.width, start = (p.first_head + blockIdx.y) * size;
    const auto sum_of = [&](auto term) {
        float sum = 0;
        for (unsigned i = lane(); i < size; i += 32) sum += term(load(p.projected, row, start + i));
        return across_warp(sum, Sum());
    };
    const float mean = p.norm.centers ? sum_of([](float value) { return value; }) / size : 0.0f;
    const float squares = sum_of([&](float value) { return (value - mean) * (value - mean); });
    const float scale = 1 / sqrtf(squares / size + p.norm.eps);
    for (unsigned i = lane(); i < size; i += 32) {
        const float normed = (load(p.projected, row, start + i) - mean) * scale * p.norm.weight[i];
        store(p.projected, row, start + i, p.norm.bias ? normed + p.norm.bias[i] : normed);
    }
}

DEVICE float apply_activation(ActivationKind activation, float cap, float x) {
    switch (activation) {
        case ActivationKind::Relu: return x < 0 ? 0.0f : x;  // Unlike fmaxf, it hands a NaN on.
        case ActivationKind::Silu: return x / (1 + expf(-x));
        case ActivationKind::Gelu: return 0.5f * x * (1 + erff(x * 0.70710678f));
        case ActivationKind::GeluTanh: return 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
        case ActivationKind::SoftCap: return cap * tanhf(x / cap);
        default: return x;
    }
}

KERNEL(activate, Activate, 256) {
    const unsigned row = blockIdx.x, column = 4 * place_in_row();
    if (column >= p.width) return;
    const auto biased = [&](unsigned sums_at, unsigned bias_at) {
        Quad sums = load_quad(p.sums, row, sums_at + column);
        for (int i = 0; i < 4; i++) sums.at[i] += p.bias && column + i < p.width ? p.bias[bias_at + column + i] : 0.0f;
        return sums;
    };
    Quad values = biased(0, 0);
    const Quad factors = p.gated_at ? biased(p.gated_at, p.width) : Quad{{1, 1, 1, 1}};
    for (int i = 0; i < 4; i++) values.at[i] = apply_activation(p.activation, p.cap, values.at[i]) * factors.at[i];
    store_quad(p.output, row, column, values);
}

KERNEL(mix, Mix, 256) {
    const unsigned row = blockIdx.x, column = 4 * place_in_row();
    if (column >= p.width) return;
    Quad sums = {};
    for (unsigned index = 0; index < p.count; index++) {
        const u64 part = (u64)row * p.row_step + (u64)index * p.part_step;
        const Quad values = load_quad(p.parts, part, column);
        for (int i = 0; i < 4; i++) sums.at[i] += (p.shares ? p.shares[part] : 1.0f) * values.at[i];
    }
    store_quad(p.output, row, column, sums);
}
