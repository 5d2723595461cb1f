// Attention for many queries on Hopper, as in prefill, where the matmuls take most of the time.
//
// Each of two warpgroups has 64 queries. In a round it multiplies them by a tile of keys, adds the values of the tile
// before, and then runs the softmax. The second warpgroup is half a round late, so that each has the tensor cores
// during the other's softmax, like the ping-pong schedule of FlashAttention-3.
#pragma once
#include "kv_cache.cuh"
#include "kv_codes.cuh"
#include "panels.cuh"
#include "softmax.cuh"

#ifdef HAS_WARPGROUPS

template <Type KIND, int SIZE, bool CODED>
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

    // Visits the key and the first chunk of each run of codes that this thread copies. A run fills two chunks.
    template <class Visit>
    DEVICE static void each_run_of_codes(Visit visit) {
        constexpr int IN_ROW = CHUNKS / 2;
#pragma unroll 1
        for (unsigned key = lane() / IN_ROW; key < WARP_KEYS; key += 32 / IN_ROW)
            visit(warp() * WARP_KEYS + key, lane() % IN_ROW * 2);
    }

    // Keys that no query sees become zeros, since a weight of zero would not cancel a NaN. So do unused columns.
    DEVICE void fetch(char* to, int start, unsigned block, bool of_values) const {
        const Rows& rows = of_values ? p.pages.values : p.pages.keys;
        if constexpr (CODED) {
            each_run_of_codes([&](int key, unsigned chunk) {
                const bool as_values = of_values || 8 * chunk < p.pages.codes.key_scale_start;
                const bool is_there = begin <= start + key && start + key < end && 8 * chunk < rows.stride;
                fetch_codes(
                    to + Keys::at(key, chunk), codes_of(p.pages, rows, block, blockIdx.y, key % BLOCK) + 8 * chunk,
                    scales_of(p.pages, as_values, block, blockIdx.y), key % BLOCK, is_there, key % 2 ? -16 : 16);
            });
        } else {
            constexpr int APART = 32 / CHUNKS;
            const unsigned key = warp() * WARP_KEYS + lane() / CHUNKS, chunk = lane() % CHUNKS;
            const unsigned row_bytes = rows.stride * BYTES<KIND>, place = Keys::at(key, chunk);
            const unsigned seen = 16 * chunk < row_bytes ? end - begin : 0, counted = start + key - begin;
            const char* from =
                (const char*)rows.data + (u64)block * (p.pages.block_len * BYTES<KIND>)+(
                                                          (blockIdx.y * BLOCK + key % BLOCK) * row_bytes + 16 * chunk);
            // The key's lowest bits and i have none in common, so each has its own part of the swizzle.
            const auto copy_all = [&](unsigned pitch, auto is_seen) {
#pragma unroll
                for (int i = 0; i < WARP_KEYS; i += APART)
                    copy_async(to + (place ^ i % 8 * 16) + i * PANEL_BYTES, from + i * pitch, is_seen(i) ? 16 : 0);
            };
            // Nearly all tiles are whole, and then need neither tests nor multiplications.
            if (row_bytes == ROW_BYTES && begin <= start && start + KEYS <= end)
                copy_all(ROW_BYTES, [](int) { return true; });
            else copy_all(row_bytes, [&](int i) { return counted + i < seen; });
        }
    }

    DEVICE void expand(char* at) const {
        each_run_of_codes([&](unsigned key, unsigned chunk) {
            expand_codes<KIND>(p.pages.codes, at + Keys::at(key, chunk), key % BLOCK, key % 2 ? -16 : 16);
        });
    }

    // Waits for the keys of this round, if it has any, and for the values of the one before.
    DEVICE void await_tiles(int round, bool has_keys) const {
        commit_copies();
        wait_copies<0>();
        if constexpr (CODED) {
#pragma unroll 1
            for (int of_values = !has_keys; of_values <= (round > 0); of_values++)
                expand(staged(round - of_values, of_values));
        }
        publish_shared();
        meet_warpgroups();
    }

    DEVICE void stage_queries() const {
        constexpr int APART = HOPPER_THREADS / CHUNKS;
        const unsigned first = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
        const auto query = [&](int i) { return Query(p, tile, first + i * APART); };
        load_queries<KIND, HOPPER_ROWS / APART>(p, 8 * chunk, query, [&](int i, uint4 run) {
            *(uint4*)(shared_memory() + Queries::at(first + i * APART, chunk)) = run;
        });
    }

    DEVICE void start_scores(float (&scores)[KEYS / 8][4], int round) const {
        const u64 left = Queries::operand(shared_memory()) + Queries::down(warpgroup_row());
        const u64 right = Keys::operand(staged(round, false));
#pragma unroll
        for (int step = 0; step < ROW_BYTES / STEP_BYTES; step++)
            start_product<KIND>(scores, left + Queries::along(step), right + Keys::along(step), step > 0);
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

    // Turns the scores into weights, and scales the sums so far to the same largest score.
    DEVICE void online_softmax(float (&scores)[KEYS / 8][4], unsigned (&weights)[KEYS / 16][4], const Query (&own)[2],
                               int start) {
        const auto of_query = [&](int half) {
            return [&, half](auto visit) { each_in_row(scores, half, start, visit); };
        };
        // Plain scores are scaled in the exponent, which costs nothing.
        float scale = p.scale;
        if (adjusts_scores(p) || scale <= 0) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                of_query(half)([&](float& score, int) { score *= scale; });
                adjust_scores(p, tile, own[half], of_query(half));
            }
            scale = 1;
        }
        mask_scores(own[0], start, KEYS, of_query(0));
        mask_scores(own[1], start, KEYS, of_query(1));

        // Each of a fragment's four places has a maximum and a sum of its own, so that their instructions overlap.
        float highest[4], parts[4] = {}, offsets[2], fading[2];
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++)
            highest[i % 4] = i < 4 ? scores[0][i % 4] : fmaxf(highest[i % 4], scores[i / 4][i % 4]);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float of_tile = across_warp<4>(fmaxf(highest[2 * half], highest[2 * half + 1]), Largest());
            const float of_all = fmaxf(largest[half], scale * of_tile), shift = shift_for(of_all);
            fading[half] = quick_exp2((largest[half] - shift) * LOG2_E);
            offsets[half] = -shift * LOG2_E;
            largest[half] = of_all;
        }
#pragma unroll
        for (int i = 0; i < KEYS / 2; i++) {
            float& score = scores[i / 4][i % 4];
            parts[i % 4] += score = quick_exp2(fmaf(score, scale * LOG2_E, offsets[i / 2 % 2]));
        }
#pragma unroll
        for (int half = 0; half < 2; half++)
            total[half] = total[half] * fading[half] + (parts[2 * half] + parts[2 * half + 1]);
#pragma unroll
        for (int i = 0; i < SIZE / 2; i++) sums[i / 4][i % 4] *= fading[i / 2 % 2];
#pragma unroll
        for (int i = 0; i < KEYS / 4; i++)
            weights[i / 4][i % 4] = pack(KIND, scores[i / 2][i % 2 * 2], scores[i / 2][i % 2 * 2 + 1]);
    }

    DEVICE void attend(const Query (&own)[2], int from, int to) {
        unsigned weights[KEYS / 16][4] = {}, block = block_at(from), next = block_at(from + KEYS);
        float scores[KEYS / 8][4] = {};
        fetch(staged(0, false), from, block, false);
        stage_queries();
        // Once both warpgroups have come to a round, each fetches its part of what the next one needs.
        const auto fetch_after = [&](int round) {
            const int start = from + round * KEYS;
            if (start + KEYS < to) fetch(staged(round + 1, false), start + KEYS, next, false);
            if (start < to) fetch(staged(round, true), start, block, true);
            block = next, next = block_at(start + 2 * KEYS);
        };
        const bool is_late = __shfl_sync(WHOLE_WARP, warpgroup_row(), 0) > 0;
        if (is_late) await_tiles(0, true), fetch_after(0);
        int round = 0;
#pragma unroll 1
        for (int start = from; start < to; start += KEYS, round++) {
            if (!is_late) await_tiles(round, true);
            pin_all(sums), pin_all(weights), pin_all(scores);
            begin_products();
            start_scores(scores, round);
            start_sums(weights, round);
            if (!is_late) fetch_after(round);
            wait_products<0>();
            pin_all(sums), pin_all(weights), pin_all(scores);
            if (is_late) await_tiles(round + 1, start + KEYS < to), fetch_after(round + 1);
            online_softmax(scores, weights, own, start);
        }
        if (!is_late) await_tiles(round, false);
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
        if (p.sinks && tile.split == 0) start_at_sinks(p, own, own_column() == 0, largest, total);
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

#define ATTEND_ON_HOPPER(name, KIND, SIZE, CODED)                              \
    KERNEL(attend_hopper_##name##_##SIZE, Attend, HOPPER_THREADS AT_ONCE(1)) { \
        const Tile tile = p.tiles[blockIdx.x];                                 \
        if (tile.count > 0) HopperAttention<KIND, SIZE, CODED>(p, tile).run(); \
    }
#define ATTEND_ON_HOPPER_AT_EACH_SIZE(name, KIND, CODED) \
    ATTEND_ON_HOPPER(name, KIND, 64, CODED)              \
    ATTEND_ON_HOPPER(name, KIND, 128, CODED) ATTEND_ON_HOPPER(name, KIND, 256, CODED)
ATTEND_ON_HOPPER_AT_EACH_SIZE(bf16, Type::Bf16, false)
ATTEND_ON_HOPPER_AT_EACH_SIZE(f16, Type::F16, false)
ATTEND_ON_HOPPER_AT_EACH_SIZE(codes_bf16, Type::Bf16, true)
ATTEND_ON_HOPPER_AT_EACH_SIZE(codes_f16, Type::F16, true)

#endif
