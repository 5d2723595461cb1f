// Paged attention with grouped-query attention (GQA), in one FlashAttention-style kernel for any type, head and number
// of queries. `attention_few.cuh` and `attention_hopper.cuh` are faster in the cases that they serve.
//
// A thread block has a tile of queries that share a KV head, so keys and values are read once for a whole GQA group and
// for all the beams of a source. A warp has 16 of the queries. Keys come in tiles fixed by position, under an online
// softmax: the values arrive while the scores are computed, and the next keys while the values are added.
//
// The sums of a *wide* head would not fit a warp's registers. A thread block then has only 16 queries, and each warp
// has a quarter of the terms of their scores and a quarter of the columns of their values.
//
// The codes of an 8-bit KV cache arrive where their numbers belong, and the thread that copied them expands them there.
#pragma once
#include "kv_cache.cuh"
#include "kv_codes.cuh"
#include "softmax.cuh"

constexpr int ATTENTION_WARPS = TILE_QUERIES / 16, ATTENTION_THREADS = ATTENTION_WARPS * 32;

// SIZE is the widest head that it serves. If it is SPARSE, a tile has one row, whose keys are numbered through its
// selected groups and then its unfinished one.
template <Type KIND, int SIZE, bool SPARSE = false>
struct Attention {
    static constexpr bool WIDE = SIZE > (int)WIDEST_NARROW_HEAD;
    static constexpr int FITTING = WIDE ? BLOCK : TILE_KEY_BYTES / (SIZE * BYTES<KIND>);
    static constexpr int KEYS = FITTING < (int)TILE_KEYS ? FITTING : (int)TILE_KEYS;
    static_assert(KEYS % BLOCK == 0, "a tile has whole blocks");
    static constexpr int QUERIES = WIDE ? WIDE_TILE_QUERIES : TILE_QUERIES, STAGED_QUERIES = WIDE ? 0 : QUERIES;
    // The columns of the values, and those of them that one warp has.
    static constexpr int COLUMNS = WIDE ? WIDEST_VALUE : SIZE, OWN_COLUMNS = WIDE ? COLUMNS / ATTENTION_WARPS : SIZE;
    static constexpr int OWN_STEPS = WIDE ? SIZE * BYTES<KIND> / STEP_BYTES / ATTENTION_WARPS : 1;
    // The queries of a wide head stay in registers. In float32 they do not fit, and are read again for each tile.
    static constexpr bool HOLDS_QUERIES = WIDE && KIND != Type::F32;
    // The queries, the keys and the values. After them, a wide head has each warp's part of the scores.
    using Staged = Layout<STAGED_QUERIES + 2 * KEYS, SIZE * BYTES<KIND>>;

    const Attend& p;
    const Tile tile;
    // The keys that any of the tile's queries sees. Others may be stale or lie in another sequence's blocks.
    const int begin, end;
    // The KV cache blocks of the tile of keys that is being fetched.
    unsigned blocks[KEYS / BLOCK] = {};
    // In the wide tiling a thread copies from one key. If it is sparse, that is this one of the block.
    unsigned in_block = 0;
    static_assert(WIDE || !SPARSE, "a thread of a narrow tiling copies from several keys");
    // For this lane's two queries: the largest score so far, its part of the weights' sum, and the values' sums.
    float largest[2] = {minus_infinity(), minus_infinity()}, total[2] = {}, sums[OWN_COLUMNS / 8][4] = {};
    unsigned held[HOLDS_QUERIES ? OWN_STEPS : 1][4];

    DEVICE Attention(const Attend& p, const Tile& tile)
        : p(p), tile(tile), begin(Query(p, tile, 0).begin), end(Query(p, tile, tile.count - 1).end) {}

    DEVICE static char* queries() { return shared_memory(); }
    DEVICE static char* keys() { return queries() + Staged::at(STAGED_QUERIES); }
    DEVICE static char* values() { return keys() + Staged::at(KEYS); }
    DEVICE static float4* parts(unsigned warp) { return (float4*)(shared_memory() + Staged::SIZE) + warp * KEYS * 4; }
    DEVICE static unsigned first_query() { return WIDE ? 0 : 16 * warp(); }
    DEVICE static unsigned first_column() { return WIDE ? OWN_COLUMNS * warp() : 0; }
    DEVICE static unsigned own_query(int half) { return first_query() + 8 * half + own_row(); }

    DEVICE unsigned position_of(unsigned key) const {
        if (key / p.ratio == tile.keys / p.ratio) return tile.position + 1 - (tile.keys - key);
        return min((unsigned)load(p.selected, tile.row, key / p.ratio) * p.ratio + key % p.ratio, tile.position);
    }

    DEVICE void find_blocks(int start) {
        if constexpr (SPARSE) {
            const unsigned position = position_of(min(start + threadIdx.x / (ATTENTION_THREADS / KEYS), tile.keys - 1));
            blocks[0] = tile.table[position / BLOCK];
            in_block = position % BLOCK;
        } else {
#pragma unroll
            for (int i = 0; i < KEYS / (int)BLOCK; i++) {
                const int first = start + i * BLOCK;
                blocks[i] = first < end && first + (int)BLOCK > begin ? tile.table[first / BLOCK] : 0;
            }
        }
    }

    // Calls `visit` for each run of codes that this thread copies, with its place in shared memory, its key and its
    // first column.
    template <class Visit>
    DEVICE static void each_run_of_codes(char* staged, const Rows& rows, Visit visit) {
        constexpr int CHUNKS = WIDE ? ATTENTION_THREADS / KEYS : SIZE / CODES, APART = ATTENTION_THREADS / CHUNKS;
#pragma unroll 1
        for (unsigned key = threadIdx.x / CHUNKS; key < KEYS; key += APART) {
#pragma unroll 1
            for (unsigned column = threadIdx.x % CHUNKS * CODES; column < rows.stride; column += CHUNKS * CODES)
                visit(staged + Staged::at(key) + column * BYTES<KIND>, (int)key, column);
        }
    }

    // `sparse_position` is what `in_block` was at the fetch.
    DEVICE void expand(char* staged, const Rows& rows, unsigned sparse_position) const {
        if (!p.pages.codes.scales) return;
        each_run_of_codes(staged, rows, [&](char* at, int key, unsigned) {
            expand_codes<KIND>(p.pages.codes, at, SPARSE ? sparse_position : key % BLOCK);
        });
    }

    // Keys that no query sees become zeros, since a weight of zero would not cancel a NaN.
    DEVICE void fetch(char* to, int start, const Rows& rows) const {
        if (p.pages.codes.scales) {
            each_run_of_codes(to, rows, [&](char* at, int key, unsigned column) {
                const bool seen = begin <= start + key && start + key < end;
                // An index into `blocks` that is not constant would move this whole object out of its registers.
                const unsigned block = SPARSE ? blocks[0] : seen ? tile.table[(start + key) / BLOCK] : 0;
                const unsigned position = SPARSE ? in_block : key % BLOCK;
                const bool of_values = to == values() || column < p.pages.codes.key_scale_start;
                fetch_codes(at, codes_of(p.pages, rows, block, blockIdx.y, position) + column,
                            scales_of(p.pages, of_values, block, blockIdx.y), position, seen);
            });
            return commit_copies();
        }
        // So many threads copy one key's row.
        constexpr int ROW_CHUNKS = SIZE * BYTES<KIND> / 16, CHUNKS = WIDE ? ATTENTION_THREADS / KEYS : ROW_CHUNKS;
        constexpr int APART = ATTENTION_THREADS / CHUNKS;
        const int row_bytes = rows.stride * BYTES<KIND>;
        to += Staged::at(threadIdx.x / CHUNKS);
#pragma unroll
        for (int chunk = 0; chunk < ROW_CHUNKS; chunk += CHUNKS) {
            const int offset = (chunk + threadIdx.x % CHUNKS) * 16;
            if (offset >= row_bytes) continue;
#pragma unroll
            for (int i = 0; i < KEYS / APART; i++) {
                const int key = i * APART + threadIdx.x / CHUNKS;
                const unsigned char* page = page_of(p.pages, rows, blocks[i * APART / BLOCK], blockIdx.y, KIND).data;
                const bool seen = begin <= start + key && start + key < end;
                const unsigned row = SPARSE ? in_block : key % BLOCK;
                copy_async(to + Staged::at(i * APART) + offset, page + row * row_bytes + offset, seen ? 16 : 0);
            }
        }
        commit_copies();
    }

    // This warp's `index`th step of a wide head's queries, as a left operand. The warps take the steps in turn.
    DEVICE void load_step(unsigned (&to)[4], const Query (&own)[2], int index) const {
        const unsigned size = p.pages.key_size;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float* head = (const float*)address(p.queries, own[i % 2].row, own[i % 2].head * size);
            const unsigned word = (index * ATTENTION_WARPS + warp()) * 8 + i / 2 * 4 + lane() % 4;
            const auto value = [&](unsigned column) { return column < size ? head[column] : 0.0f; };
            to[i] = KIND == Type::F32 ? __float_as_uint(value(word)) : pack(KIND, value(2 * word), value(2 * word + 1));
        }
    }

    DEVICE void hold_queries(const Query (&own)[2]) {
        if constexpr (HOLDS_QUERIES) {
#pragma unroll
            for (int i = 0; i < OWN_STEPS; i++) load_step(held[i], own, i);
        }
    }

    // All of a thread's loads come before its first store, so that they wait for memory together.
    DEVICE void stage_queries() const {
        constexpr int WARPS = ATTENTION_WARPS, TOGETHER = 4;
        const unsigned size = p.pages.key_size;
        for (unsigned first = 0; first < tile.count; first += WARPS * TOGETHER) {
            float loaded[TOGETHER][SIZE / 32];
#pragma unroll
            for (int i = 0; i < TOGETHER; i++) {
                const Query query(p, tile, first + WARPS * i + warp());
                const float* head = (const float*)address(p.queries, query.row, query.head * size);
#pragma unroll
                for (int j = 0; j < SIZE / 32; j++)
                    loaded[i][j] = 32 * j + lane() < size ? head[32 * j + lane()] : 0.0f;
            }
#pragma unroll
            for (int i = 0; i < TOGETHER; i++) {
                const Rows staged = {(unsigned char*)queries() + Staged::at(first + WARPS * i + warp()), 0, KIND};
#pragma unroll
                for (int j = 0; j < SIZE / 32; j++) store(staged, 0, 32 * j + lane(), loaded[i][j]);
            }
        }
    }

    DEVICE void score(float (&scores)[KEYS / 8][4]) const {
#pragma unroll
        for (int step = 0; step < SIZE * BYTES<KIND>; step += STEP_BYTES) {
            if (step >= (int)p.pages.keys.stride * BYTES<KIND>) break;
            multiply_step<KIND, Staged>(scores, queries() + Staged::at(16) * warp() + step, keys() + step);
        }
    }

    DEVICE void share_part_of_scores(const Query (&own)[2]) {
        float scores[2][4] = {};
#pragma unroll(HOLDS_QUERIES ? OWN_STEPS : 2)
        for (int i = 0; i < OWN_STEPS; i++) {
            const unsigned step = (i * ATTENTION_WARPS + warp()) * STEP_BYTES;
            if (step >= p.pages.keys.stride * BYTES<KIND>) break;
            unsigned right[4], (&left)[4] = held[HOLDS_QUERIES ? i : 0];
            if constexpr (!HOLDS_QUERIES) load_step(left, own, i);
            load_right<Staged>(right, keys() + step);
            multiply_add<KIND>(scores[0], left, right[0], right[1]);
            multiply_add<KIND>(scores[1], left, right[2], right[3]);
        }
#pragma unroll
        for (int i = 0; i < 2; i++)
            parts(warp())[32 * i + lane()] = float4{scores[i][0], scores[i][1], scores[i][2], scores[i][3]};
    }

    DEVICE static void add_parts(float (&scores)[KEYS / 8][4]) {
#pragma unroll
        for (int i = 0; i < ATTENTION_WARPS * KEYS / 8; i++) {
            const Quad part = load_quad((const float*)(parts(i / 2) + 32 * (i % 2) + lane()));
#pragma unroll
            for (int j = 0; j < 4; j++) scores[i % 2][j] += part.at[j];
        }
    }

    // Turns one query's scores into weights, and scales its sums so far to the same largest score.
    DEVICE void online_softmax(float (&scores)[KEYS / 8][4], int half, const Query& query, int start) {
        const auto each = [&](auto visit) { each_in_row(scores, half, start, visit); };
        each([&](float& score, int) { score *= p.scale; });
        adjust_scores(p, tile, query, each);
        mask_scores(query, start, KEYS, each);
        float highest = largest[half];
        each([&](float& score, int) { highest = fmaxf(highest, score); });
        highest = across_warp<4>(highest, Largest());

        const float shift = shift_for(highest), fading = exponential(largest[half] - shift);
        largest[half] = highest;
        total[half] *= fading;
        each([&](float& score, int) { total[half] += score = exponential(score - shift); });
#pragma unroll
        for (int i = 0; i < OWN_COLUMNS / 4; i++) sums[i / 2][2 * half + i % 2] *= fading;
    }

    DEVICE void add_values(const float (&weights)[KEYS / 8][4]) {
#pragma unroll
        for (int column = 0; column < OWN_COLUMNS; column += 16) {
            if (first_column() + column >= p.pages.value_size) break;
            const char* columns = values() + (first_column() + column) * BYTES<KIND>;
#pragma unroll
            for (int i = 0; i < KEYS / 8; i += STEP_BYTES / BYTES<KIND> / 8) {
                const float (&w)[4] = weights[i];
                unsigned right[4];
                if constexpr (KIND == Type::F32) {
                    // A lane has the weights of keys 2t and 2t + 1, so they stand in for inputs t and t + 4.
                    const char* own = columns + Staged::at(8 * i) + Staged::at(own_column()) + own_row() * bytes_of_f32;
#pragma unroll
                    for (int j = 0; j < 4; j++)
                        right[j] = *(const unsigned*)(own + Staged::at(j % 2) + j / 2 * STEP_BYTES);
                    add(column,
                        {__float_as_uint(w[0]), __float_as_uint(w[2]), __float_as_uint(w[1]), __float_as_uint(w[3])},
                        right);
                } else {
                    const float (&next)[4] = weights[i + 1];
                    load_right_upright<Staged>(right, columns + Staged::at(8 * i));
                    add(column,
                        {pack(KIND, w[0], w[1]), pack(KIND, w[2], w[3]), pack(KIND, next[0], next[1]),
                         pack(KIND, next[2], next[3])},
                        right);
                }
            }
        }
    }

    DEVICE void add(int column, const unsigned (&left)[4], const unsigned (&right)[4]) {
        multiply_add<KIND>(sums[column / 8], left, right[0], right[1]);
        multiply_add<KIND>(sums[column / 8 + 1], left, right[2], right[3]);
    }

    DEVICE void finish(int half, const Query& query) const {
        const float2 state = {largest[half], across_warp<4>(total[half], Sum())};
        if (own_query(half) >= tile.count) return;
        const Outlet outlet(p, tile, query, own_query(half), QUERIES, COLUMNS);
        if (first_column() + own_column() == 0) outlet.store_state(state);
        outlet.store_sums(first_column(), sums, half, state.y);
    }

    // The grid is tiles by KV heads.
    DEVICE void run() {
        const auto [from, to] = own_keys(tile, begin, end, KEYS);
        const bool has_queries = first_query() < tile.count;
        const Query own[2] = {Query(p, tile, own_query(0)), Query(p, tile, own_query(1))};
        if (p.sinks && tile.split == 0) start_at_sinks(p, own, own_column() == 0, largest, total);
        if (from < to) {
            find_blocks(from);
            fetch(keys(), from, p.pages.keys);
            if constexpr (WIDE) hold_queries(own);
            else stage_queries();
        }
        for (int start = from; start < to; start += KEYS) {
            const unsigned fetched = in_block;
            wait_copies<0>();
            expand(keys(), p.pages.keys, fetched);
            __syncthreads();  // The keys have come, and all are done with the last values.
            fetch(values(), start, p.pages.values);
            find_blocks(start + KEYS);
            float scores[KEYS / 8][4] = {};
            const auto weigh = [&] {
                online_softmax(scores, 0, own[0], start);
                online_softmax(scores, 1, own[1], start);
            };
            if constexpr (WIDE) {
                share_part_of_scores(own);
            } else if (has_queries) {
                score(scores);
                weigh();
            }
            wait_copies<0>();
            expand(values(), p.pages.values, fetched);
            __syncthreads();  // The values have come, and all are done with the keys.
            if (start + KEYS < to) fetch(keys(), start + KEYS, p.pages.keys);
            if constexpr (WIDE) {
                add_parts(scores);
                weigh();
            }
            if (has_queries) add_values(scores);
        }
        if (!has_queries) return;
        finish(0, own[0]);
        finish(1, own[1]);
    }
};

// On sm_120 shared memory lets only two blocks fit, and holding the registers down for three would spill them.
#if __CUDA_ARCH__ >= 1200
#define NARROW_AT_ONCE 2
#else
#define NARROW_AT_ONCE 3
#endif
#define ATTEND(name, KIND, SIZE)                                                              \
    KERNEL(attend_##name##_##SIZE, Attend,                                                    \
           ATTENTION_THREADS AT_ONCE(KIND == Type::F32 || SIZE > 128 ? 1 : NARROW_AT_ONCE)) { \
        const Tile tile = p.tiles[blockIdx.x];                                                \
        if (tile.count > 0) Attention<KIND, SIZE>(p, tile).run();                             \
    }
#define ATTEND_AT_EACH_SIZE(name, KIND) \
    ATTEND(name, KIND, 64) ATTEND(name, KIND, 128) ATTEND(name, KIND, 256) ATTEND(name, KIND, 576)
ATTEND_AT_EACH_SIZE(f32, Type::F32)
ATTEND_AT_EACH_SIZE(bf16, Type::Bf16)
ATTEND_AT_EACH_SIZE(f16, Type::F16)

#define ATTEND_SPARSE(name, KIND)                                      \
    KERNEL(attend_sparse_##name, Attend, ATTENTION_THREADS) {          \
        const Tile tile = p.tiles[blockIdx.x];                         \
        if (tile.count > 0) Attention<KIND, 576, true>(p, tile).run(); \
    }
ATTEND_SPARSE(f32, Type::F32)
ATTEND_SPARSE(bf16, Type::Bf16)
ATTEND_SPARSE(f16, Type::F16)
