// Quantized weights, as `slabs.rs` lays them out and describes them.
#pragma once
#include "fragments.cuh"

constexpr int RUN = 8;

template <Type KIND>
constexpr int RUN_WORDS = RUN * BYTES<KIND> / 4;

constexpr DEVICE unsigned level_bytes(unsigned bits) { return SLAB_OUTPUTS * SLAB_INPUTS * bits / 8; }
constexpr DEVICE unsigned slab_bytes(unsigned bits) { return level_bytes(bits) + SLAB_SCALE_BYTES; }

DEVICE const char* slab_at(const Rows& weights, unsigned bits, u64 strip, unsigned slab) {
    return (const char*)weights.data + (strip * (weights.stride / SLAB_INPUTS) + slab) * slab_bytes(bits);
}

DEVICE void load_words(unsigned* to, const char* from) {
    const uint4 four = *(const uint4*)from;
    to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
}

// Dequantizes a single weight.
DEVICE float load_quantized(const Rows& weights, unsigned bits, unsigned output, unsigned input) {
    const char* slab = slab_at(weights, bits, output / SLAB_OUTPUTS, input / SLAB_INPUTS);
    const unsigned g = output % SLAB_OUTPUTS / 2, t = input / RUN % 4, run = input / 32 % 2 * 2 + output % 2;
    const unsigned at = (run * RUN + input % RUN) / 2 * bits, word = at / 16;
    const unsigned levels = ((const unsigned*)slab)[word / 4 * 128 + (4 * g + t) * 4 + word % 4];
    const int level = (int)(levels >> (at % 16 + input % 2 * 16) & ((1u << bits) - 1)) - (1 << (bits - 1));
    const unsigned scale = ((const unsigned short*)(slab + level_bytes(bits)))[4 * g + run];
    const float weight = level * widen(weights.kind == Type::F16 ? Type::F16 : Type::Bf16, scale);
    return weights.kind == Type::F32 ? weight : widen(weights.kind, pack(weights.kind, weight, 0));
}

// A lane's four runs of a slab, in registers. It gives those of the first group until it is advanced.
template <Type KIND, int BITS>
struct Runs {
    unsigned levels[BITS];
    uint2 scales;

    DEVICE void load(const char* slab) {
        scales = ((const uint2*)(slab + level_bytes(BITS)))[own_row()];
#pragma unroll
        for (int word = 0; word < BITS; word += 4) load_words(levels + word, slab + word * 128 + lane() * 16);
    }

    DEVICE void advance() {
#pragma unroll
        for (int word = 0; word < BITS / 2; word++) levels[word] = levels[BITS / 2 + word];
        scales.x = scales.y;
    }

    // A level becomes a float without a conversion instruction: it is put in the last bits of a number whose last place
    // is one, and that number is then subtracted, which is exact.
    DEVICE void dequantize(unsigned (&to)[RUN_WORDS<KIND>], int run) const {
        constexpr unsigned BOTH = 0x10001, MASK = (1 << BITS) - 1, ZERO = 1 << (BITS - 1), MINUS = 0x8000 * BOTH;
        constexpr unsigned F16_ONE = 0x3c00, F16_1024 = 0x6400, BF16_ONE = 0x3f80, BF16_128 = 0x4300;
        const unsigned scale = scales.x >> run * 16 & 0xffff;
#pragma unroll
        for (int i = 0; i < RUN / 2; i++) {
            const int at = (run * RUN / 2 + i) * BITS;
            const unsigned pair = levels[at / 16] >> at % 16;
            if constexpr (KIND == Type::F32) {
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    const float raised = __uint_as_float(mask_and_flip(pair >> 16 * half, MASK, 0x4b000000));
                    to[2 * i + half] = __float_as_uint((raised - (0x800000 + ZERO)) * widen(Type::Bf16, scale));
                }
            } else if constexpr (KIND == Type::F16) {
                const unsigned raised = mask_and_flip(pair, MASK * BOTH, F16_1024 * BOTH);
                to[i] = fma_f16(fma_f16(raised, F16_ONE * BOTH, MINUS | (F16_1024 + ZERO) * BOTH), scale * BOTH, MINUS);
            } else {
                // Bfloat16 has room for seven bits. The eighth says whether 128 or 256 is taken off.
                const unsigned raised = mask_and_flip(pair, (MASK & 0x7f) * BOTH, BF16_128 * BOTH);
                const unsigned excess = MINUS | (BF16_128 + ZERO) * BOTH;
                const unsigned offset = BITS == 8 ? mask_and_flip(pair, 0x80 * BOTH, excess) : excess;
                to[i] = fma_bf16(fma_bf16(raised, BF16_ONE * BOTH, offset), scale * BOTH, MINUS);
            }
        }
    }
};
