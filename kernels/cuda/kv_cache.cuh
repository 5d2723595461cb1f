// RoPE, and writes and block copies in the paged KV cache.
#pragma once
#include "rowwise.cuh"

// The row of a block's first position. The heads of values are numbered on from those of keys.
DEVICE u64 first_row(const Pages& pages, unsigned block, unsigned head) {
    return (u64)block * pages.block_rows + head * BLOCK;
}

// A thread has two values of one head: a pair that RoPE rotates together, or else two neighbours.
KERNEL(rope_store, RopeStore, 256) {
    const unsigned row = blockIdx.x, size = p.pages.head_size, pairs = p.pages.rows.stride / 2;
    const unsigned head = place_in_row() / pairs, pair = place_in_row() % pairs;
    const bool is_query = head < p.query_heads,
               rotates = head < p.query_heads + p.pages.heads && 2 * pair < p.rotary_dim;
    if (head >= p.query_heads + 2 * p.pages.heads || (is_query && !rotates)) return;

    const bool apart = rotates && !p.adjacent;
    const unsigned first = apart ? pair : 2 * pair, second = first + (apart ? p.rotary_dim / 2 : 1);
    float x = first < size ? load(p.projected, row, head * size + first) : 0.0f;
    float y = second < size ? load(p.projected, row, head * size + second) : 0.0f;
    if (rotates) {
        const float cosine = load(p.angles, row, pair), sine = load(p.angles, row, p.rotary_dim / 2 + pair);
        const float rotated = x * cosine - y * sine;
        y = x * sine + y * cosine;
        x = rotated;
    }
    if (is_query) {
        store(p.projected, row, head * size + first, x);
        store(p.projected, row, head * size + second, y);
    } else {
        const unsigned slot = p.slots[row];
        const u64 cached = first_row(p.pages, slot / BLOCK, head - p.query_heads) + slot % BLOCK;
        store(p.pages.rows, cached, first, x);
        store(p.pages.rows, cached, second, y);
    }
}

KERNEL(copy_blocks, CopyBlocks, 256) {
    const uint4* from = (const uint4*)(p.cache + p.blocks[2 * blockIdx.x] * p.block_bytes);
    uint4* to = (uint4*)(p.cache + p.blocks[2 * blockIdx.x + 1] * p.block_bytes);
    for (u64 i = place_in_row(); i < p.block_bytes / sizeof(uint4); i += gridDim.y * blockDim.x) to[i] = from[i];
}
