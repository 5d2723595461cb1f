// Quantized weights, as `slabs.rs` lays them out and describes them. The form is the same for a whole launch, so
// branching on it costs a warp little, and one kernel serves every scheme.
#pragma once
#include "fragments.cuh"

template <Type KIND>
constexpr int GRAIN_WORDS = GRAIN * BYTES<KIND> / 4;

// Where one lane's part of a slab is, in global or in shared memory.
struct Slab {
    const char *codes, *record, *outer;
};

// The commonest form has kernels of its own: four bits, with scales in the type that they are multiplied in. This tells
// the compiler what the host has checked.
template <Type KIND>
DEVICE Form as_nibbles(Form form) {
    form.bits = 4;
    form.codes = CodeKind::Integer;
    form.scales = KIND == Type::Bf16 ? ScaleKind::Bf16 : ScaleKind::F16;
    form.offsets = form.offsets == OffsetKind::ZeroPoints ? OffsetKind::ZeroPoints : OffsetKind::None;
    form.outer_at = 0;
    form.in_pairs = true;
    return form;
}

DEVICE unsigned code_bytes(const Form& form) { return form.bits * PLANE_BYTES; }

// Twice the number of a lane's grain in a strip. Times a form's reciprocal, its upper word is the grain's group.
DEVICE unsigned twice_grain(unsigned slab, unsigned owner) { return 2 * (slab * (SLAB_INPUTS / GRAIN) + owner % 4); }

// One lane's part in bringing slabs into shared memory, where each has its codes, a record for each of its four grains,
// and any outer record. The lane brings some of the codes, and 16 bytes of its grain's record. Where there are outer
// records the others are short, so the last four lanes are free to bring those.
struct SlabFeed {
    const char *codes, *records;
    unsigned codes_to, record_to, record_at, grain, reciprocal, step;

    DEVICE SlabFeed(const Form& form, const char* strip) {
        const bool is_outer = form.outer_at && own_row() == 7;
        const unsigned chunk = 16 * (is_outer ? lane() % 4 : own_row());
        codes_to = hoisted(16 * lane());
        codes = strip + codes_to;
        records = strip + hoisted((is_outer ? form.outer_at : form.records_at) + chunk);
        record_at = hoisted(code_bytes(form) + lane() % 4 * form.record_bytes);
        grain = hoisted(twice_grain(0, lane()));
        reciprocal = is_outer ? form.outer_reciprocal : form.reciprocal;
        step = is_outer ? OUTER_BYTES : form.record_bytes;
        record_to = hoisted(chunk < step ? (is_outer ? outer_at(form) : record_at) + chunk : 0);
    }

    static DEVICE unsigned outer_at(const Form& form) { return form.staged_bytes - OUTER_BYTES; }

    // The slab is in the strip that lies `further` bytes on.
    DEVICE void start(const Form& form, char* to, unsigned slab, unsigned further) const {
        const char* from = codes + (further + slab * code_bytes(form));
        if (codes_to < code_bytes(form)) copy_async(to + codes_to, from, 16);
        if (form.bits > 4 && codes_to + 512 < code_bytes(form)) copy_async(to + codes_to + 512, from + 512, 16);
        const unsigned group = __umulhi(grain + twice_grain(slab, 0), reciprocal);
        if (record_to) copy_async(to + record_to, records + (further + group * step), 16);
    }

    DEVICE Slab arrived(const Form& form, const char* at) const { return {at, at + record_at, at + outer_at(form)}; }
};

// Gives each code WIDTH lower bits, and moves on to the next plane.
template <int WIDTH>
DEVICE void append_plane(unsigned (&codes)[8], const char*& plane, unsigned owner) {
    struct alignas(4 * WIDTH) Words {
        unsigned at[WIDTH];
    };
    const Words words = ((const Words*)plane)[owner];
#pragma unroll
    for (int i = 0; i < 8; i++) {
        codes[i] = codes[i] << WIDTH | (words.at[i * WIDTH / 8] >> i * WIDTH % 8 & ((1 << WIDTH) - 1) * 0x01010101);
    }
    plane += WIDTH * PLANE_BYTES;
}

// A lane's codes, in a byte each.
DEVICE void load_codes(unsigned (&codes)[8], const Form& form, const char* plane, unsigned owner) {
#pragma unroll
    for (int i = 0; i < 8; i++) codes[i] = 0;
    if (form.bits == 4) {
        append_plane<4>(codes, plane, owner);
    } else if (form.bits == 8) {
        load_words(codes, plane + 16 * owner);
        load_words(codes + 4, plane + 16 * (32 + owner));
    } else {
        if (form.bits & 4) append_plane<4>(codes, plane, owner);
        if (form.bits & 2) append_plane<2>(codes, plane, owner);
        if (form.bits & 1) append_plane<1>(codes, plane, owner);
    }
}

DEVICE float2 widen_pair(Type kind, unsigned pair) { return {widen(kind, pair), widen(kind, pair >> 16)}; }

// Four E4M3, each divided by E4M3_FACTOR, which is what their bits mean in a float16.
constexpr float E4M3_FACTOR = 256;
DEVICE Quad widen_e4m3(unsigned codes) {
    // Only NaN has all seven bits set, and it carries into the eighth.
    const unsigned sizes = codes & 0x7f7f7f7f, wider = sizes | ((sizes + 0x01010101) & 0x80808080);
    const float2 even = widen_pair(Type::F16, (wider << 7 & 0x7f807f80) | (codes << 8 & 0x80008000));
    const float2 odd = widen_pair(Type::F16, (wider >> 1 & 0x7f807f80) | (codes & 0x80008000));
    return {{even.x, odd.x, even.y, odd.y}};
}

// The scales of the outputs 2g and 2g + 1, or their added offsets.
template <bool OFFSETS>
DEVICE float2 load_factors(const Form& form, const Slab& slab, unsigned g) {
    const char* at = slab.record + (OFFSETS ? form.offsets_at : 0);
    if (form.scales == ScaleKind::F16) return widen_pair(Type::F16, ((const unsigned*)at)[g]);
    if (form.scales == ScaleKind::Bf16) return widen_pair(Type::Bf16, ((const unsigned*)at)[g]);
    if (form.scales == ScaleKind::F32) return ((const float2*)at)[g];
    const unsigned bytes = ((const unsigned short*)at)[g], first = bytes & 0xff, second = bytes >> 8;
    if (!OFFSETS && form.scales == ScaleKind::E8m0) {
        // The least power is subnormal.
        return {__uint_as_float(max(first << 23, 1u << 22)), __uint_as_float(max(second << 23, 1u << 22))};
    }
    if (!OFFSETS && form.scales == ScaleKind::E4m3) {
        const Quad inner = widen_e4m3(bytes);
        const float2 outer = ((const float2*)slab.outer)[g];
        return {inner.at[0] * E4M3_FACTOR * outer.x, inner.at[1] * E4M3_FACTOR * outer.y};
    }
    const auto integer = [&](unsigned byte) {
        return form.scales == ScaleKind::Bytes ? (int)(signed char)byte : (int)(OFFSETS ? byte >> 4 : byte & 15);
    };
    const float2 outer = widen_pair(Type::F16, ((const unsigned*)(slab.outer + OFFSETS * OUTER_BYTES / 2))[g]);
    return {integer(first) * outer.x, integer(second) * outer.y};
}

// Integers whose scales have the weights' own 16-bit type take half the instructions, with the same result. A code is
// put in the last bits of a number whose last place is one, and that number is then subtracted, which is exact.
template <Type KIND>
DEVICE void dequantize_pairs(unsigned (&to)[GRAIN / 2], const unsigned* codes, unsigned zero, unsigned scale) {
    constexpr unsigned BOTH = 0x10001, MINUS = 0x8000 * BOTH;
    constexpr unsigned ONE = KIND == Type::F16 ? 0x3c00 : 0x3f80, BASE = KIND == Type::F16 ? 0x6400 : 0x4300;
    const auto fma = [](unsigned a, unsigned b, unsigned c) {
        return KIND == Type::F16 ? fma_f16(a, b, c) : fma_bf16(a, b, c);
    };
#pragma unroll
    for (unsigned i = 0; i < GRAIN / 2; i++) {
        const unsigned raised = __byte_perm(codes[i / 2], BASE, i % 2 ? 0x5352 : 0x5150);
        to[i] = fma(fma(raised, ONE * BOTH, MINUS | (BASE + zero) * BOTH), scale * BOTH, MINUS);
    }
}

// The weights of the lane `owner`: a grain of each of its two outputs, worked out in float32 and rounded once.
template <Type KIND>
DEVICE void dequantize(unsigned (&to)[2][GRAIN_WORDS<KIND>], const Form& form, const Slab& slab, const char* table,
                       unsigned owner) {
    unsigned codes[8], zeros[2] = {form.zero, form.zero};
    load_codes(codes, form, slab.codes, owner);
    const unsigned g = owner / 4;
    if (form.offsets == OffsetKind::ZeroPoints) {
        const unsigned points = ((const unsigned short*)(slab.record + form.offsets_at))[g];
        zeros[0] += points & 0xff, zeros[1] += points >> 8;
    }
    if constexpr (KIND != Type::F32) {
        if (form.in_pairs) {
            const unsigned scales = ((const unsigned*)slab.record)[g];
            dequantize_pairs<KIND>(to[0], codes, zeros[0], scales & 0xffff);
            dequantize_pairs<KIND>(to[1], codes + 4, zeros[1], scales >> 16);
            return;
        }
    }

    const float2 scales = load_factors<false>(form, slab, g);
    const float2 offsets = form.offsets == OffsetKind::Added ? load_factors<true>(form, slab, g) : float2{0, 0};
    // `levels_of` gives the levels of a word's codes, divided by `factor`.
    const auto scale_all = [&](float factor, auto levels_of) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float scale = factor * (i < 4 ? scales.x : scales.y), offset = i < 4 ? offsets.x : offsets.y;
            Quad weights = levels_of(codes[i], zeros[i / 4]);
#pragma unroll
            for (int j = 0; j < 4; j++) weights.at[j] = fmaf(weights.at[j], scale, offset);
            unsigned* words = to[i / 4] + i % 4 * BYTES<KIND>;
#pragma unroll
            for (int j = 0; j < BYTES<KIND>; j++) {
                if constexpr (KIND == Type::F32) words[j] = __float_as_uint(weights.at[j]);
                else words[j] = pack(KIND, weights.at[2 * j], weights.at[2 * j + 1]);
            }
        }
    };
    const auto of_each = [](auto level) { return Quad{{level(0), level(1), level(2), level(3)}}; };
    if (form.codes == CodeKind::Integer) {
        scale_all(1, [&](unsigned word, unsigned zero) {
            // This is 2²³, whose last place is one.
            constexpr unsigned BASE = 0x4b000000;
            const float base = __uint_as_float(BASE + zero);
            return of_each([&](int j) { return __uint_as_float(__byte_perm(word, BASE, 0x7440 + j)) - base; });
        });
    } else if (form.codes == CodeKind::Table) {
        scale_all(1, [&](unsigned word, unsigned) {
            return of_each([&](int j) { return *(const float*)(table + __byte_perm(word * 4, 0, 0x4440 + j)); });
        });
    } else if (form.codes == CodeKind::E4m3) {
        scale_all(E4M3_FACTOR, [](unsigned word, unsigned) { return widen_e4m3(word); });
    } else {
        // E5M2 is the upper byte of a float16.
        scale_all(1, [&](unsigned word, unsigned) {
            return of_each([&](int j) { return widen(Type::F16, __byte_perm(word, 0, 0x4404 + 16 * j)); });
        });
    }
}

// The same for a slab in global memory.
template <Type KIND>
DEVICE void dequantize_at(unsigned (&to)[2][GRAIN_WORDS<KIND>], const Form& form, const Rows& weights, u64 strip,
                          unsigned slab, unsigned owner) {
    const char* start = (const char*)weights.data + strip * form.strip_bytes;
    const unsigned grain = twice_grain(slab, owner);
    const Slab from = {start + slab * code_bytes(form),
                       start + form.records_at + __umulhi(grain, form.reciprocal) * form.record_bytes,
                       start + form.outer_at + __umulhi(grain, form.outer_reciprocal) * OUTER_BYTES};
    dequantize<KIND>(to, form, from, (const char*)weights.data + form.table_at, owner);
}

DEVICE unsigned input_of(const Form& form, const Rows& weights, unsigned column) {
    return form.map_at ? ((const unsigned*)(weights.data + form.map_at))[column] : column;
}
