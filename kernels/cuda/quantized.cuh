// Matmuls of more rows than a matvec's with quantized weights, which are dequantized in registers. The weights are the
// tensor core's left operand, so a step takes as few as 8 rows.
//
// A lane multiplies a grain of weights by the same grain of a row's inputs. That is not the order in which a step
// numbers its inputs, but it is the same on both sides.
#pragma once
#include "matmul.cuh"
#include "rowwise.cuh"
#include "slabs.cuh"

// ROWS rows of inputs in shared memory, PITCH bytes of each at a time. Those past `count` are never brought, since
// their sums are not stored.
template <Type KIND, int ROWS, int PITCH, int THREADS>
struct Inputs {
    static constexpr int CHUNKS = PITCH / 16, APART = THREADS / CHUNKS;
    const char* sources[ROWS / APART];
    unsigned copies_from, copies_to, loads_from;

    template <class Source>
    DEVICE Inputs(unsigned count, Source source)
        : copies_from(hoisted(threadIdx.x % CHUNKS * 16)),
          copies_to(hoisted(place(threadIdx.x / CHUNKS, threadIdx.x % CHUNKS))),
          loads_from(hoisted(place(own_row(), lane() % 4 * (GRAIN_WORDS<KIND> / 4)))) {
#pragma unroll
        for (int i = 0; i < ROWS / APART; i++) {
            const unsigned row = threadIdx.x / CHUNKS + i * APART;
            sources[i] = row < count ? source(row) : nullptr;
        }
    }

    // A quarter of a warp reads the same chunk of four grains in two rows. The swizzle gives each its own banks.
    static DEVICE unsigned place(unsigned row, unsigned chunk) {
        return row * PITCH + (chunk ^ row % 2 ^ (chunk / 4 & 2)) * 16;
    }

    DEVICE void start(char* tile, int done, int row_bytes) const {
        if (!sources[0]) return;
        const int from = done + copies_from, bytes = max(0, min(16, row_bytes - from));
        char* to = tile + copies_to;
#pragma unroll
        for (int i = 0; i < ROWS / APART; i++) {
            if (sources[i]) copy_async(to + i * APART * PITCH, sources[i] + (bytes ? from : 0), bytes);
        }
    }

    // A chunk of the lane's grain, in its one of the 8 rows from `row` on.
    DEVICE void load(unsigned (&to)[4], const char* tile, unsigned row, unsigned chunk) const {
        load_words(to, tile + row * PITCH + (loads_from ^ chunk * 16));
    }
};

// Adds the weights of a slab of each of a warp's strips, times their inputs in `tile`.
template <Type KIND, int ROW_TILES, int STRIPS, class Feed>
DEVICE void multiply_slabs(float (&sums)[ROW_TILES][STRIPS][4], const unsigned (&weights)[STRIPS][2][GRAIN_WORDS<KIND>],
                           const Feed& feed, const char* tile) {
#pragma unroll
    for (int step = 0; step < GRAIN_WORDS<KIND> / 4 * ROW_TILES; step++) {
        const int chunk = step / ROW_TILES, i = step % ROW_TILES;
        unsigned inputs[4];
        feed.load(inputs, tile, 8 * i, chunk);
#pragma unroll
        for (int k = 0; k < 4; k += 2) {
#pragma unroll
            for (int j = 0; j < STRIPS; j++) {
                const unsigned *even = weights[j][0] + 4 * chunk, *odd = weights[j][1] + 4 * chunk;
                const unsigned left[4] = {even[k], odd[k], even[k + 1], odd[k + 1]};
                multiply_add<KIND>(sums[i][j], left, inputs[k], inputs[k + 1]);
            }
        }
    }
}

// The grid's x is the group of rows, and its y the outputs. Its z splits the inputs, and each part has output rows of
// its own. Warps have STRIPS strips each. Shared memory has any table of levels, and then a ring of stages.
template <Type KIND, int ROWS, int WARPS, bool NIBBLES>
DEVICE void multiply_quantized(const Matmul& p) {
    constexpr int STRIPS = WIDE_STRIPS / WARPS;
    constexpr unsigned INPUT_BYTES = SLAB_INPUTS * BYTES<KIND>, TILE_BYTES = ROWS * INPUT_BYTES;
    const Share share(p, ROWS);
    if (share.group.count == 0) return;

    const Form form = NIBBLES ? as_nibbles<KIND>(p.form) : p.form;
    const unsigned first_strip = (blockIdx.y * WARPS + warp()) * STRIPS;
    const char* weights = (const char*)share.weights(KIND).data;
    if (form.codes == CodeKind::Table && 16 * threadIdx.x < TABLE_BYTES) {
        copy_async(shared_memory() + 16 * threadIdx.x, weights + form.table_at + 16 * threadIdx.x, 16);
    }
    const auto input = [&](unsigned row) { return share.input(row); };
    const Inputs<KIND, ROWS, INPUT_BYTES, 32 * WARPS> inputs(share.group.count, input);
    const SlabFeed slabs(form, weights + (u64)first_strip * form.strip_bytes);

    const unsigned all = p.weights.stride / SLAB_INPUTS, ahead = p.stages - 1;
    const unsigned begin = all * blockIdx.z / gridDim.z, end = all * (blockIdx.z + 1) / gridDim.z;
    // A stage has a slab of this warp's strip if it starts before this.
    unsigned ends[STRIPS];
#pragma unroll
    for (int j = 0; j < STRIPS; j++) {
        ends[j] = hoisted((first_strip + j) * SLAB_OUTPUTS < p.outputs ? end : 0);
    }
    const unsigned owner = hoisted(lane()), own_slabs = hoisted(TILE_BYTES + warp() * STRIPS * form.staged_bytes);
    const unsigned stage_bytes = TILE_BYTES + WARPS * STRIPS * form.staged_bytes;
    const unsigned last_at = hoisted(RING_AT + (p.stages - 1) * stage_bytes);

    // The first rounds only fill the ring. `slab` and `at` are those of the stage which a round starts to copy.
    float sums[ROWS / 8][STRIPS][4] = {};
#pragma unroll 1
    for (unsigned slab = begin, at = RING_AT; slab < end + ahead; slab++) {
        const bool multiplies = slab >= begin + ahead;
        if (multiplies) {
            static_assert(STAGES == 4);
            if (p.stages == 4) wait_copies<2>();
            else if (p.stages == 3) wait_copies<1>();
            else wait_copies<0>();
            // All threads have the oldest stage and are done with the previous one, which the next copies overwrite.
            __syncthreads();
        }
        const auto slab_of = [&](int strip) { return shared_memory() + at + own_slabs + strip * form.staged_bytes; };
#pragma unroll
        for (int j = 0; j < STRIPS; j++) {
            if (slab < ends[j]) slabs.start(form, slab_of(j), slab, j * form.strip_bytes);
        }
        if (slab < end) inputs.start(shared_memory() + at, slab * INPUT_BYTES, p.inputs * BYTES<KIND>);
        commit_copies();

        at = at == last_at ? RING_AT : at + stage_bytes;
        if (!multiplies || slab - ahead >= ends[0]) continue;
        unsigned dequantized[STRIPS][2][GRAIN_WORDS<KIND>];
#pragma unroll
        for (int j = 0; j < STRIPS; j++) {
            dequantize<KIND>(dequantized[j], form, slabs.arrived(form, slab_of(j)), shared_memory(), owner);
        }
        multiply_slabs<KIND>(sums, dequantized, inputs, shared_memory() + at);
    }

    // Only bfloat16 sums are ever rounded.
    const bool rounds = KIND == Type::Bf16 && p.output.kind == KIND;
    const Rows output = {p.output.data, p.output.stride, rounds ? Type::Bf16 : Type::F32};
#pragma unroll
    for (int i = 0; i < ROWS / 4; i++) {
        const unsigned row = i / 2 * 8 + own_column() + i % 2;
        if (row >= share.group.count) continue;
        const unsigned to = blockIdx.z * p.rows + share.output_row(row);
#pragma unroll
        for (int j = 0; j < STRIPS; j++) {
            const unsigned column = p.first_output + (first_strip + j) * SLAB_OUTPUTS + 2 * own_row();
            const float* pair = sums[i / 2][j] + i % 2;
            store_pair(output, to, column, p.first_output + p.outputs, pair[0], pair[2]);
        }
    }
}

// The grid's x is the strip, and a warp has one slab.
template <Type KIND>
DEVICE void expand(const Expand& p) {
    const unsigned slab = place_in_row() / 32;
    if (slab * SLAB_INPUTS >= p.from.stride) return;
    unsigned weights[2][GRAIN_WORDS<KIND>];
    dequantize_at<KIND>(weights, p.form, p.from, p.first_strip + blockIdx.x, slab, lane());
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const unsigned output = blockIdx.x * SLAB_OUTPUTS + 2 * own_row() + half, *words = weights[half];
        uint4* to = (uint4*)address(p.to, output, slab * SLAB_INPUTS + lane() % 4 * GRAIN);
#pragma unroll
        for (int i = 0; i < GRAIN_WORDS<KIND>; i += 4) {
            to[i / 4] = uint4{words[i], words[i + 1], words[i + 2], words[i + 3]};
        }
    }
}

KERNEL(expand_f32, Expand, 256) { expand<Type::F32>(p); }
KERNEL(expand_bf16, Expand, 256) { expand<Type::Bf16>(p); }
KERNEL(expand_f16, Expand, 256) { expand<Type::F16>(p); }

#define WIDE(name, KIND, ROWS, WARPS, BLOCKS, NIBBLES) \
    KERNEL(matmul_##name, Matmul, 32 * WARPS AT_ONCE(BLOCKS)) { multiply_quantized<KIND, ROWS, WARPS, NIBBLES>(p); }
#define WIDE_IN_HALVES(name, KIND, NIBBLES)                    \
    WIDE(some_##name, KIND, SOME_ROWS, WIDE_WARPS, 4, NIBBLES) \
    WIDE(many_##name, KIND, MANY_ROWS, WIDE_WARPS, 2, NIBBLES)
// Float32 lacks the registers for two strips in a warp, and for many rows.
WIDE(some_quantized_f32, Type::F32, SOME_ROWS, WIDE_STRIPS, 1, false)
WIDE_IN_HALVES(quantized_bf16, Type::Bf16, false)
WIDE_IN_HALVES(quantized_f16, Type::F16, false)
WIDE_IN_HALVES(nibbles_bf16, Type::Bf16, true)
WIDE_IN_HALVES(nibbles_f16, Type::F16, true)

// Puts a matmul's inputs in the order of its matrix's columns, as act-order needs. The grid's x is the group, or else
// the row, and each output row holds the inputs for the matmul's output row of that number.
KERNEL(map_columns, Matmul, 256) {
    const Share share(p, 1);
    const unsigned column = place_in_row();
    if (share.group.count == 0 || column >= p.inputs) return;
    const unsigned input = input_of(p.form, share.weights(p.weights.kind), column);
    for (unsigned row = 0; row < share.group.count; row++) {
        const unsigned to = share.output_row(row);
        store(p.output, to, column, input == NO_INPUT ? 0.0f : load(p.input, to / p.repeats, input));
    }
}

// A thread has one grain of a row, and `width` counts the held columns. The weights are rounded to the table's type.
KERNEL(gather_quantized, Gather, 256) {
    const unsigned row = blockIdx.x, first = GRAIN * place_in_row(), id = gathered_row(p);
    if (first >= p.width || (id >= p.held && p.keeps_others)) return;
    unsigned weights[2][GRAIN] = {};
    const unsigned owner = id % SLAB_OUTPUTS / 2 * 4 + first / GRAIN % 4;
    if (id < p.held) dequantize_at<Type::F32>(weights, p.form, p.from, id / SLAB_OUTPUTS, first / SLAB_INPUTS, owner);
#pragma unroll
    for (unsigned i = 0; i < GRAIN; i++) {
        const unsigned input = first + i < p.width ? input_of(p.form, p.from, first + i) : NO_INPUT;
        float weight = __uint_as_float(id % 2 ? weights[1][i] : weights[0][i]);
        if (p.from.kind != Type::F32) weight = widen(p.from.kind, pack(p.from.kind, weight, 0));
        if (input != NO_INPUT) store(p.to, row, input, weight * p.scale);
    }
}
