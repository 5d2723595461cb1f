// The operations on the several residual streams of hyper-connections. The grid's x is the row.
#pragma once
#include "activation.cuh"

// A thread block has one stream, and a thread reads back only what it has written itself.
KERNEL(add_norm_streams, AddNormStreams, 1024) {
    const unsigned row = blockIdx.x, start = blockIdx.y * p.width;
    const float factor = p.gates.data ? p.scale * load(p.gates, row, blockIdx.y) : p.scale;
    float* stream = (float*)address(p.streams, row, start);
    float squares = 0;
    for (unsigned i = threadIdx.x; i < p.width; i += blockDim.x) {
        const float sum = (p.replaces ? 0.0f : stream[i]) + factor * load(p.values, row, i);
        stream[i] = sum;
        squares += sum * sum;
    }
    const float scale = 1 / sqrtf(across_block(squares, Sum()) / p.width + p.eps);
    for (unsigned i = threadIdx.x; i < p.width; i += blockDim.x) {
        store(p.output, row, start + i, stream[i] * scale * p.weight[start + i]);
    }
}

DEVICE float product(const PairStreams& p, unsigned stream, unsigned column) {
    return load(p.first, blockIdx.x, stream * p.width + column) * load(p.second, blockIdx.x, stream * p.width + column);
}

KERNEL(mix_streams, PairStreams, 256) {
    const unsigned column = place_in_row();
    if (column >= p.width) return;
    float sum = 0;
    for (unsigned stream = 0; stream < p.count; stream++) sum += product(p, stream, column);
    store(p.output, blockIdx.x, column, sum);
}

// A thread block has one stream.
KERNEL(stream_gates, PairStreams, 1024) {
    float sum = 0;
    for (unsigned i = threadIdx.x; i < p.width; i += blockDim.x) sum += product(p, blockIdx.y, i);
    const float score = across_block(sum, Sum()) / sqrtf(p.width), root = sqrtf(fmaxf(fabsf(score), 1e-6f));
    if (threadIdx.x == 0)
        store(p.output, blockIdx.x, blockIdx.y, sigmoid(score > 0 ? root : score < 0 ? -root : score));
}
