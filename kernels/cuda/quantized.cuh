// Matmuls with int8 or int4 weights, which are dequantized in registers. The weights are the tensor core's left
// operand, so a step takes as few as 8 rows.
//
// A lane multiplies a run of weights by the same run of a row's inputs. That is not the order in which a step numbers
// its inputs, but it is the same on both sides.
#pragma once
#include "matmul.cuh"
#include "rowwise.cuh"
#include "slabs.cuh"

// ROWS rows of inputs in shared memory, PITCH bytes of each at a time. Those past `count` are never brought, since
// their sums are not stored.
template <Type KIND, int ROWS, int PITCH, int THREADS>
struct Inputs {
    static constexpr int CHUNKS = PITCH / 16, APART = THREADS / CHUNKS, RUN_CHUNKS = RUN_WORDS<KIND> / 4;
    const char* sources[ROWS / APART];

    template <class Source>
    DEVICE Inputs(unsigned count, Source source) {
#pragma unroll
        for (int i = 0; i < ROWS / APART; i++) {
            const unsigned row = threadIdx.x / CHUNKS + i * APART;
            sources[i] = row < count ? source(row) : nullptr;
        }
    }

    // Two rows are read at once, so odd ones swap their chunks into the banks that even ones leave free.
    static DEVICE unsigned place(unsigned row, unsigned chunk) {
        return row * PITCH + (chunk ^ row % 2 * (KIND == Type::F32 ? 1 : 4)) * 16;
    }

    DEVICE void start(char* tile, int done, int row_bytes) const {
        const int chunk = threadIdx.x % CHUNKS, from = done + chunk * 16, bytes = max(0, min(16, row_bytes - from));
        char* to = tile + place(threadIdx.x / CHUNKS, chunk);
#pragma unroll
        for (int i = 0; i < ROWS / APART; i++) {
            if (sources[i]) copy_async(to + i * APART * PITCH, sources[i] + (bytes ? from : 0), bytes);
        }
    }

    // The lane's run of a group of inputs, in its one of the first 8 rows of `tile`.
    static DEVICE void load(unsigned (&to)[RUN_WORDS<KIND>], const char* tile, unsigned group) {
#pragma unroll
        for (int i = 0; i < RUN_CHUNKS; i++) {
            load_words(to + 4 * i, tile + place(own_row(), (4 * group + lane() % 4) * RUN_CHUNKS + i));
        }
    }
};

// Adds a slab of each of a warp's strips, times the inputs from `first_group` on in `tile`.
template <Type KIND, int BITS, class Feed, int ROW_TILES, int STRIPS>
DEVICE void multiply_slabs(float (&sums)[ROW_TILES][STRIPS][4], const char* slabs, const char* tile,
                           unsigned first_group) {
    Runs<KIND, BITS> runs[STRIPS];
#pragma unroll
    for (int j = 0; j < STRIPS; j++) runs[j].load(slabs + j * slab_bytes(BITS));
    // Float32 has the registers for only one group at a time.
#pragma unroll(KIND == Type::F32 ? 1 : 2)
    for (int group = 0; group < 2; group++) {
        unsigned weights[STRIPS][2][RUN_WORDS<KIND>], inputs[RUN_WORDS<KIND>];
#pragma unroll
        for (int j = 0; j < STRIPS; j++) {
            runs[j].dequantize(weights[j][0], 0);
            runs[j].dequantize(weights[j][1], 1);
            runs[j].advance();
        }
#pragma unroll
        for (int i = 0; i < ROW_TILES; i++) {
            Feed::load(inputs, tile + Feed::place(8 * i, 0), first_group + group);
#pragma unroll
            for (int k = 0; k < RUN_WORDS<KIND>; k += 2) {
#pragma unroll
                for (int j = 0; j < STRIPS; j++) {
                    const auto &even = weights[j][0], &odd = weights[j][1];
                    const unsigned left[4] = {even[k], odd[k], even[k + 1], odd[k + 1]};
                    multiply_add<KIND>(sums[i][j], left, inputs[k], inputs[k + 1]);
                }
            }
        }
    }
}

// Adds up all the warps' sums in order, and leaves the result in the first warp.
template <int WARPS>
DEVICE void add_up_warps(float (&sums)[4]) {
    float4* of_threads = (float4*)shared_memory();
    __syncthreads();
    of_threads[threadIdx.x] = float4{sums[0], sums[1], sums[2], sums[3]};
    __syncthreads();
    if (warp() > 0) return;
#pragma unroll
    for (int other = 1; other < WARPS; other++) {
        const float4 more = of_threads[32 * other + lane()];
        sums[0] += more.x, sums[1] += more.y, sums[2] += more.z, sums[3] += more.w;
    }
}

// The grid's x is the group of rows, and its y the outputs. Its z splits the inputs, and each part has output rows of
// its own. Warps have STRIPS strips each, or else take TURNS at the slabs of one strip.
template <Type KIND, int BITS, int ROWS, int WARPS, int STRIPS, bool TURNS>
DEVICE void multiply_quantized(const Matmul& p) {
    constexpr unsigned DEPTH = TURNS ? WARPS : 1, SLAB_BYTES = slab_bytes(BITS);
    constexpr unsigned INPUT_BYTES = SLAB_INPUTS * BYTES<KIND>, TILE_BYTES = ROWS * DEPTH * INPUT_BYTES;
    constexpr unsigned STAGE_BYTES = TILE_BYTES + WARPS * STRIPS * SLAB_BYTES;
    constexpr unsigned FITTING = PAIRED_SHARED_BYTES / STAGE_BYTES, HELD = FITTING < STAGES ? FITTING : STAGES;
    static_assert(HELD >= 2, "one stage comes while another is multiplied");
    const Share share(p, ROWS);
    if (share.group.count == 0) return;

    using Feed = Inputs<KIND, ROWS, DEPTH * INPUT_BYTES, 32 * WARPS>;
    const Feed feed(share.group.count, [&](unsigned row) { return share.input(row); });
    const unsigned turn = TURNS ? warp() : 0, first_strip = TURNS ? blockIdx.y : (blockIdx.y * WARPS + warp()) * STRIPS;
    const unsigned slabs = p.weights.stride / SLAB_INPUTS, own_slabs = TILE_BYTES + warp() * STRIPS * SLAB_BYTES;
    const unsigned begin = slabs * blockIdx.z / gridDim.z, end = slabs * (blockIdx.z + 1) / gridDim.z;
    const char* weights = slab_at(share.weights(KIND), BITS, first_strip, turn) + 16 * lane();
    const auto is_there = [&](unsigned stage, int strip) {
        return begin + stage * DEPTH + turn < end && (first_strip + strip) * SLAB_OUTPUTS < p.outputs;
    };
    const auto start = [&](unsigned stage) {
        const unsigned slab = begin + stage * DEPTH;
        char* tile = shared_memory() + stage % HELD * STAGE_BYTES;
#pragma unroll
        for (int j = 0; j < STRIPS; j++) {
            if (!is_there(stage, j)) continue;
            const char* from = weights + (j * slabs + slab) * SLAB_BYTES;
            char* to = tile + own_slabs + j * SLAB_BYTES + 16 * lane();
#pragma unroll
            for (unsigned at = 0; at < SLAB_BYTES; at += 16 * 32) {
                if (at + 16 * lane() < SLAB_BYTES) copy_async(to + at, from + at, 16);
            }
        }
        if (slab < end) feed.start(tile, slab * INPUT_BYTES, p.inputs * BYTES<KIND>);
        commit_copies();
    };

    float sums[ROWS / 8][STRIPS][4] = {};
    for (unsigned stage = 0; stage < HELD - 1; stage++) start(stage);
    for (unsigned stage = 0; begin + stage * DEPTH < end; stage++) {
        wait_copies<HELD - 2>();
        // All threads have this stage and are done with the previous one, which the next copies overwrite.
        __syncthreads();
        start(stage + HELD - 1);
        const char* tile = shared_memory() + stage % HELD * STAGE_BYTES;
        if (is_there(stage, 0)) multiply_slabs<KIND, BITS, Feed>(sums, tile + own_slabs, tile, 2 * turn);
    }
    if constexpr (TURNS) {
        static_assert(ROWS == 8 && STRIPS == 1);
        add_up_warps<WARPS>(sums[0][0]);
        if (warp() > 0) return;
    }

    // Only bfloat16 sums are ever rounded, and the last pair may reach into its row's padding.
    const bool rounds = KIND == Type::Bf16 && p.output.kind == KIND;
    const Rows output = {p.output.data, p.output.stride, rounds ? Type::Bf16 : Type::F32};
#pragma unroll
    for (int i = 0; i < ROWS / 4; i++) {
        const unsigned row = i / 2 * 8 + own_column() + i % 2;
        if (row >= share.group.count) continue;
        const unsigned to = blockIdx.z * p.rows + share.output_row(row);
#pragma unroll
        for (int j = 0; j < STRIPS; j++) {
            const unsigned column = (first_strip + j) * SLAB_OUTPUTS + 2 * own_row();
            if (column < p.outputs)
                store_whole_pair(output, to, column, sums[i / 2][j][i % 2], sums[i / 2][j][i % 2 + 2]);
        }
    }
}

// The grid's x is the strip, and a warp has one slab.
template <Type KIND, int BITS>
DEVICE void expand(const Expand& p) {
    const unsigned slab = place_in_row() / 32;
    if (slab * SLAB_INPUTS >= p.from.stride) return;
    Runs<KIND, BITS> runs;
    runs.load(slab_at(p.from, BITS, p.first_strip + blockIdx.x, slab));
#pragma unroll
    for (int run = 0; run < 4; run++) {
        unsigned weights[RUN_WORDS<KIND>];
        if (run == 2) runs.advance();
        runs.dequantize(weights, run % 2);
        const unsigned output = blockIdx.x * SLAB_OUTPUTS + 2 * own_row() + run % 2;
        uint4* to = (uint4*)address(p.to, output, slab * SLAB_INPUTS + run / 2 * 32 + lane() % 4 * RUN);
#pragma unroll
        for (int i = 0; i < RUN_WORDS<KIND>; i += 4) {
            to[i / 4] = uint4{weights[i], weights[i + 1], weights[i + 2], weights[i + 3]};
        }
    }
}

#define QUANTIZED(name, KIND, BITS)                                                          \
    KERNEL(matmul_few_##name, Matmul, 32 * FEW_WARPS AT_ONCE(KIND == Type::F32 ? 2 : 4)) {   \
        multiply_quantized<KIND, BITS, FEW_ROWS, FEW_WARPS, 1, true>(p);                     \
    }                                                                                        \
    KERNEL(matmul_some_##name, Matmul, 32 * WIDE_WARPS AT_ONCE(KIND == Type::F32 ? 2 : 4)) { \
        multiply_quantized<KIND, BITS, SOME_ROWS, WIDE_WARPS, WIDE_STRIPS, false>(p);        \
    }                                                                                        \
    KERNEL(expand_##name, Expand, 256) { expand<KIND, BITS>(p); }
// Float32 lacks the registers for many rows.
#define QUANTIZED_HALVES(name, KIND, BITS)                                            \
    QUANTIZED(name, KIND, BITS)                                                       \
    KERNEL(matmul_many_##name, Matmul, 32 * WIDE_WARPS AT_ONCE(3)) {                  \
        multiply_quantized<KIND, BITS, MANY_ROWS, WIDE_WARPS, WIDE_STRIPS, false>(p); \
    }
QUANTIZED(int8_f32, Type::F32, 8)
QUANTIZED(int4_f32, Type::F32, 4)
QUANTIZED_HALVES(int8_bf16, Type::Bf16, 8)
QUANTIZED_HALVES(int4_bf16, Type::Bf16, 4)
QUANTIZED_HALVES(int8_f16, Type::F16, 8)
QUANTIZED_HALVES(int4_f16, Type::F16, 4)
