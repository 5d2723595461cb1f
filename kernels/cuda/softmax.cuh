// What the attention kernels share: a tile's queries and keys, the changes to their scores, and where results go.
#pragma once
#include "fragments.cuh"

DEVICE float exponential(float x) { return exp2f(x * LOG2_E); }
DEVICE float to_bfloat16(float x) { return widen(Type::Bf16, pack_bf16(x, 0)); }

struct Query {
    unsigned row, head;
    int position;
    // The keys that it sees.
    int begin, end;

    DEVICE Query(const Attend& p, const Tile& tile, unsigned index) {
        const unsigned counted = tile.first + min(index, tile.count - 1), later = counted / p.group;
        row = tile.row + later;
        head = blockIdx.y * p.group + counted % p.group;
        position = tile.position + later;
        end = min(tile.keys, position + 1 + p.after);
        begin = p.chunk ? position / p.chunk * p.chunk : max(0, position - (int)p.before);
    }
};

struct KeyRange {
    int from, to;
};

// This split's part of the keys from `begin` to `end`, in whole runs of `step`. It may be empty.
DEVICE KeyRange own_keys(const Tile& tile, int begin, int end, int step) {
    const int first = begin / step, each = ceil_div(ceil_div(end, step) - first, tile.splits);
    const int from = (first + tile.split * each) * step;
    return {from, min(end, from + each * step)};
}

// Eight of a query's values from `column` on, rounded to 16 bits, with zeros past the head's end.
template <Type KIND>
DEVICE uint4 load_query(const Attend& p, const Query& query, unsigned column) {
    const unsigned size = p.pages.key_size;
    const float* at = (const float*)address(p.queries, query.row, query.head * size + column);
    Quad low = {}, high = {};
    if (size % 8 != 0) {
#pragma unroll
        for (unsigned i = 0; i < 4; i++) {
            if (column + i < size) low.at[i] = at[i];
            if (column + i + 4 < size) high.at[i] = at[i + 4];
        }
    } else if (column < size) {
        low = load_quad(at), high = load_quad(at + 4);
    }
    return {pack(KIND, low.at[0], low.at[1]), pack(KIND, low.at[2], low.at[3]), pack(KIND, high.at[0], high.at[1]),
            pack(KIND, high.at[2], high.at[3])};
}

DEVICE bool adjusts_scores(const Attend& p) { return p.soft_cap != 0 || p.bias || p.slopes; }

// Applies any soft cap, relative bias and ALiBi. `each` visits a query's scaled scores, with their keys.
template <class Each>
DEVICE void adjust_scores(const Attend& p, const Tile& tile, const Query& query, Each each) {
    if (p.soft_cap != 0) each([&](float& score, int) { score = p.soft_cap * tanhf(score / p.soft_cap); });
    if (p.bias) {
        const int max_distance = p.max_distance;
        const float* biases = p.bias + query.head * (2 * max_distance + 1) + max_distance;
        const int origin = p.bias_block == 1 ? query.position : min(query.position / p.bias_block, tile.keys - 1);
        each([&](float& score, int key) { score += biases[max(-max_distance, min(max_distance, key - origin))]; });
    }
    if (p.slopes && p.rounds_to_bfloat16) {
        const float slope = to_bfloat16(p.slopes[query.head]);
        each([&](float& score, int key) { score += p.slope_scale * to_bfloat16(slope * to_bfloat16(key)); });
    } else if (p.slopes) {
        const float slope = p.slope_scale * p.slopes[query.head];
        each([&](float& score, int key) { score += slope * (key - query.position); });
    }
}

// Hides the keys that the query does not see, among the `count` from `start` on.
template <class Each>
DEVICE void mask_scores(const Query& query, int start, int count, Each each) {
    if (start < query.begin || start + count > query.end) {
        each([&](float& score, int key) { score = key < query.begin || key >= query.end ? minus_infinity() : score; });
    }
}

// Where the results of a tile's `index`th query go: to the output, or to the partials if the tile is split.
struct Outlet {
    Rows rows;
    u64 row;
    unsigned first, end;
    // For the softmax's largest score and its sum. It may be null.
    float2* state;
    bool is_partial;

    // A slot of the partials has so many `queries`, of so many `columns`.
    DEVICE Outlet(const Attend& p, const Tile& tile, const Query& query, unsigned index, unsigned queries,
                  unsigned columns)
        : is_partial(tile.splits > 1) {
        if (is_partial) {
            rows = Rows{(unsigned char*)p.partials.values, columns, Type::F32};
            row = (tile.slot * queries + index) * gridDim.y + blockIdx.y;
            first = 0, end = ceil_div(p.pages.value_size, 4) * 4;
            state = (float2*)p.partials.weights + row;
        } else {
            rows = p.output;
            row = query.row;
            first = query.head * p.pages.value_size, end = first + p.pages.value_size;
            state = p.weights ? (float2*)p.weights + row * gridDim.y * p.group + query.head : nullptr;
        }
    }

    DEVICE float scale(float total) const { return is_partial ? 1.0f : 1 / total; }

    DEVICE void store_state(float2 largest_and_total) const {
        if (state) *state = largest_and_total;
    }

    // The first or second row of a lane's fragments, from `column` on.
    template <int TILES>
    DEVICE void store_sums(unsigned column, const float (&sums)[TILES][4], int half, float total) const {
        const float factor = scale(total);
#pragma unroll
        for (int i = 0; i < TILES; i++) {
            const float* pair = sums[i] + 2 * half;
            store_pair(rows, row, first + column + 8 * i + own_column(), end, pair[0] * factor, pair[1] * factor);
        }
    }
};
