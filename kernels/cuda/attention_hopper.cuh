// Attention for many queries on Hopper, as in prefill, where the matmuls take most of the time.
//
// Each of two warpgroups has 64 queries. A round starts two matmuls: the scores of a tile of keys, and the sums of the
// tile before. The softmax of the first then runs while the tensor cores work on the second, as in FlashAttention-3.
#pragma once
#include "kv_cache.cuh"
#include "kv_codes.cuh"
#include "panels.cuh"
#include "softmax.cuh"

#ifdef HAS_WARPGROUPS

template <Type KIND, int SIZE>
struct HopperAttention {
    static constexpr int KEYS = SIZE > 128 ? HOPPER_KEYS / 2 : HOPPER_KEYS, ROW_BYTES = SIZE * BYTES<KIND>;
    static constexpr int CHUNKS = ROW_BYTES / 16, WARP_KEYS = KEYS / (HOPPER_THREADS / 32);
    static_assert(BLOCK % WARP_KEYS == 0, "a warp copies from one block");
    using Queries = Panels<HOPPER_ROWS>;
    using Keys = Panels<KEYS>;

    const Attend& p;
    const Tile tile;
    // The keys that any of the tile's queries sees. Others may be stale or lie in another sequence's blocks.
    const int begin, end;
    // For this lane's two queries: the largest score so far, its part of the weights' sum, and the values' sums.
    float largest[2] = {minus_infinity(), minus_infinity()}, total[2] = {}, sums[SIZE / 8][4] = {};

    DEVICE HopperAttention(const Attend& p, const Tile& tile)
        : p(p), tile(tile), begin(Query(p, tile, 0).begin), end(Query(p, tile, tile.count - 1).end) {}

    // After the queries come two stages, each with keys and values.
    DEVICE static char* staged(int round, bool of_values) {
        return shared_memory() + (HOPPER_ROWS + (round % 2 * 2 + of_values) * KEYS) * ROW_BYTES;
    }
    DEVICE static unsigned own_query(int half) { return 16 * warp() + 8 * half + own_row(); }

    // The block that this warp copies from, for the tile of keys at `start`.
    DEVICE unsigned block_at(int start) const {
        const int first = start + warp() * WARP_KEYS;
        return first < end && first + WARP_KEYS > begin ? tile.table[first / BLOCK] : 0;
    }

    // Visits the key and the first chunk of each of this thread's copies, which fill so many chunks.
    template <int FILLED, class Visit>
    DEVICE static void each_copy(Visit visit) {
        constexpr int IN_ROW = CHUNKS / FILLED, APART = 32 / IN_ROW;
#pragma unroll
        for (int i = 0; i < WARP_KEYS; i += APART)
            visit(warp() * WARP_KEYS + i + lane() / IN_ROW, lane() % IN_ROW * FILLED);
    }

    // Keys that no query sees become zeros, since a weight of zero would not cancel a NaN. So do unused columns.
    DEVICE void fetch(char* to, int start, unsigned block, bool of_values) const {
        const Rows& rows = of_values ? p.pages.values : p.pages.keys;
        const auto is_there = [&](int key, unsigned chunk) {
            return begin <= start + key && start + key < end && 8 * chunk < rows.stride;
        };
        if (p.pages.codes.scales) {
            each_copy<2>([&](unsigned key, unsigned chunk) {
                const bool as_values = of_values || 8 * chunk < p.pages.codes.key_scale_start;
                fetch_codes(to + Keys::at(key, chunk),
                            codes_of(p.pages, rows, block, blockIdx.y, key % BLOCK) + 8 * chunk,
                            scales_of(p.pages, as_values, block, blockIdx.y), key % BLOCK, is_there(key, chunk),
                            key % 2 ? -16 : 16);
            });
        } else {
            const unsigned char* page = page_of(p.pages, rows, block, blockIdx.y, KIND).data;
            each_copy<1>([&](unsigned key, unsigned chunk) {
                const unsigned offset = key % BLOCK * rows.stride * BYTES<KIND> + 16 * chunk;
                copy_async(to + Keys::at(key, chunk), page + offset, is_there(key, chunk) ? 16 : 0);
            });
        }
    }

    DEVICE void expand(char* at) const {
        each_copy<2>([&](unsigned key, unsigned chunk) {
            expand_codes<KIND>(p.pages.codes, at + Keys::at(key, chunk), key % BLOCK, key % 2 ? -16 : 16);
        });
    }

    // Waits for the keys of this round, if it has any, and for the values of the one before.
    DEVICE void await_tiles(int round, bool has_keys) const {
        commit_copies();
        wait_copies<0>();
        if (p.pages.codes.scales) {
#pragma unroll 1
            for (int of_values = !has_keys; of_values <= (round > 0); of_values++)
                expand(staged(round - of_values, of_values));
        }
        publish_shared();
        __syncthreads();
    }

    // All of a thread's loads come before its first store, so that they wait for memory together.
    DEVICE void stage_queries() const {
        constexpr int APART = HOPPER_THREADS / CHUNKS;
        const unsigned first = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
        uint4 loaded[HOPPER_ROWS / APART];
#pragma unroll
        for (unsigned i = 0; i < HOPPER_ROWS / APART; i++)
            loaded[i] = load_query<KIND>(p, Query(p, tile, first + i * APART), 8 * chunk);
#pragma unroll
        for (unsigned i = 0; i < HOPPER_ROWS / APART; i++)
            *(uint4*)(shared_memory() + Queries::at(first + i * APART, chunk)) = loaded[i];
    }

    DEVICE void start_scores(float (&scores)[KEYS / 8][4], int round) const {
        const u64 left = Queries::operand(shared_memory()) + Queries::down(warpgroup_row());
        const u64 right = Keys::operand(staged(round, false));
#pragma unroll
        for (int step = 0; step < ROW_BYTES / STEP_BYTES; step++)
            start_product<KIND>(scores, left + Queries::along(step), right + Keys::along(step), step > 0);
        commit_products();
    }

    // Adds the values of the round before. The first round has none, and multiplies what it finds, since a branch
    // would make the compiler wait for each matmul. The second round overwrites those sums.
    DEVICE void start_sums(const unsigned (&weights)[KEYS / 16][4], int round) {
        const u64 right = Keys::operand(staged(round + 1, true));
#pragma unroll
        for (int step = 0; step < KEYS / 16; step++)
            start_upright_product<KIND>(sums, weights[step], right + Keys::down(16 * step), step > 0 || round > 1);
        commit_products();
    }

    // Turns one query's scores into weights. It returns the factor that scales the sums so far to the same largest
    // score.
    DEVICE float online_softmax(float (&scores)[KEYS / 8][4], int half, const Query& query, int start) {
        const auto each = [&](auto visit) {
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++)
                visit(scores[i / 2][2 * half + i % 2], start + i / 2 * 8 + (int)own_column() + i % 2);
        };
        // Plain scores are scaled in the exponent, which costs nothing.
        float scale = p.scale, highest = minus_infinity();
        if (adjusts_scores(p) || scale <= 0) {
            each([&](float& score, int) { score *= scale; });
            adjust_scores(p, tile, query, each);
            scale = 1;
        }
        mask_scores(query, start, KEYS, each);
        each([&](float& score, int) { highest = fmaxf(highest, score); });
        highest = fmaxf(largest[half], scale * across_warp<4>(highest, Largest()));

        const float shift = highest == minus_infinity() ? 0.0f : highest;
        const float fading = quick_exp2((largest[half] - shift) * LOG2_E), factor = scale * LOG2_E,
                    offset = -shift * LOG2_E;
        largest[half] = highest;
        total[half] *= fading;
        each([&](float& score, int) { total[half] += score = quick_exp2(fmaf(score, factor, offset)); });
        return fading;
    }

    DEVICE void attend(const Query (&own)[2], int from, int to) {
        unsigned weights[KEYS / 16][4] = {}, block = block_at(from), next = block_at(from + KEYS);
        float scores[KEYS / 8][4] = {};
        fetch(staged(0, false), from, block, false);
        stage_queries();
        int round = 0;
#pragma unroll 1
        for (int start = from; start < to; start += KEYS, round++) {
            await_tiles(round, true);
            pin_all(sums), pin_all(weights), pin_all(scores);
            begin_products();
            start_scores(scores, round);
            start_sums(weights, round);
            if (start + KEYS < to) fetch(staged(round + 1, false), start + KEYS, next, false);
            fetch(staged(round, true), start, block, true);
            block = next, next = block_at(start + 2 * KEYS);
            wait_products<1>();
            pin_all(scores);
            const float fading[2] = {online_softmax(scores, 0, own[0], start),
                                     online_softmax(scores, 1, own[1], start)};
            pin_all(scores);
            wait_products<0>();
            pin_all(sums), pin_all(weights);
#pragma unroll
            for (int i = 0; i < SIZE / 2; i++) sums[i / 4][i % 4] *= fading[i / 2 % 2];
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++)
                weights[i / 4][i % 4] = pack(KIND, scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
        }
        await_tiles(round, false);
        pin_all(sums), pin_all(weights);
        begin_products();
        start_sums(weights, round);
        wait_products<0>();
        pin_all(sums);
    }

    // The grid is tiles by KV heads.
    DEVICE void run() {
        const auto [from, to] = own_keys(tile, begin, end, KEYS);
        const Query own[2] = {Query(p, tile, own_query(0)), Query(p, tile, own_query(1))};
        // A sink is like a key that comes before all others.
        if (p.sinks && tile.split == 0) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                largest[half] = p.sinks[own[half].head];
                total[half] = own_column() == 0;
            }
        }
        if (from < to) attend(own, from, to);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float2 state = {largest[half], across_warp<4>(total[half], Sum())};
            if (own_query(half) >= tile.count) continue;
            const Outlet outlet(p, tile, own[half], own_query(half), HOPPER_ROWS, SIZE);
            if (own_column() == 0) outlet.store_state(state);
            outlet.store_sums(0, sums, half, state.y);
        }
    }
};

#define ATTEND_ON_HOPPER(name, KIND, SIZE)                                     \
    KERNEL(attend_hopper_##name##_##SIZE, Attend, HOPPER_THREADS AT_ONCE(1)) { \
        const Tile tile = p.tiles[blockIdx.x];                                 \
        if (tile.count > 0) HopperAttention<KIND, SIZE>(p, tile).run();        \
    }
#define ATTEND_ON_HOPPER_AT_EACH_SIZE(name, KIND) \
    ATTEND_ON_HOPPER(name, KIND, 64) ATTEND_ON_HOPPER(name, KIND, 128) ATTEND_ON_HOPPER(name, KIND, 256)
ATTEND_ON_HOPPER_AT_EACH_SIZE(bf16, Type::Bf16)
ATTEND_ON_HOPPER_AT_EACH_SIZE(f16, Type::F16)

#endif
