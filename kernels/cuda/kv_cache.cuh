// RoPE, and writes and block copies in the paged KV cache.
#pragma once
#include "rowwise.cuh"

// One head's keys or values in a block, with a row for each position.
DEVICE Rows page_of(const Pages& pages, const Rows& rows, unsigned block, unsigned head, Type kind) {
    const u64 start = (u64)block * pages.block_len + head * BLOCK * rows.stride;
    return {rows.data + start * bytes_of(kind), rows.stride, kind};
}

// A thread has two values of one head: a pair that RoPE rotates together, or else two neighbours. The heads of a row
// are numbered through the queries, the keys and the values.
KERNEL(rope_store, RopeStore, 256) {
    const Pages& pages = p.pages;
    const unsigned row = blockIdx.x, pairs = max(pages.keys.stride, pages.values.stride) / 2;
    const unsigned head = place_in_row() / pairs, pair = place_in_row() % pairs,
                   first_value = p.query_heads + pages.heads;
    const bool is_query = head < p.query_heads, is_value = head >= first_value;
    const bool rotates = !is_value && 2 * pair < p.rotary_dim, apart = rotates && !p.adjacent;
    const Rows cached = is_value ? pages.values : pages.keys;
    if (head >= first_value + p.value_heads || 2 * pair >= cached.stride || (is_query && !rotates)) return;

    // A head's values are counted from where RoPE starts, and round to its beginning.
    const unsigned counted = p.rope_start + (apart ? pair : 2 * pair), next = counted + (apart ? p.rotary_dim / 2 : 1);
    const unsigned first = counted % cached.stride, second = next % cached.stride;
    const unsigned size = is_value ? pages.value_size : pages.key_size;
    const unsigned start = is_value ? first_value * pages.key_size + (head - first_value) * size : head * size;
    float x = first < size ? load(p.projected, row, start + first) : 0.0f;
    float y = second < size ? load(p.projected, row, start + second) : 0.0f;
    if (rotates) {
        const float cosine = load(p.angles, row, pair), sine = load(p.angles, row, p.rotary_dim / 2 + pair);
        const float rotated = x * cosine - y * sine;
        y = x * sine + y * cosine;
        x = rotated;
    }
    if (is_query) {
        store(p.projected, row, start + first, x);
        store(p.projected, row, start + second, y);
    } else {
        const unsigned slot = p.slots[row], own = head - (is_value ? first_value : p.query_heads);
        const Rows page = page_of(pages, cached, slot / BLOCK, own, cached.kind);
        store(page, slot % BLOCK, first, x);
        store(page, slot % BLOCK, second, y);
    }
}

KERNEL(copy_blocks, CopyBlocks, 256) {
    const uint4* from = (const uint4*)(p.cache + p.blocks[2 * blockIdx.x] * p.block_bytes);
    uint4* to = (uint4*)(p.cache + p.blocks[2 * blockIdx.x + 1] * p.block_bytes);
    for (u64 i = place_in_row(); i < p.block_bytes / sizeof(uint4); i += gridDim.y * blockDim.x) to[i] = from[i];
}
