// Reading and writing rows of any type, as float32.
#pragma once
#include "params.h"
#include "ptx.cuh"

using u64 = unsigned long long;

constexpr int bytes_of_f32 = 4, bytes_of_half = 2;
constexpr float LOG2_E = 1.44269504f;

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }
DEVICE bool is_finite(float value) { return fabsf(value) < -minus_infinity(); }
DEVICE int bytes_of(Type kind) { return kind == Type::F32 ? bytes_of_f32 : bytes_of_half; }
DEVICE unsigned ceil_div(unsigned count, unsigned size) { return (count + size - 1) / size; }

DEVICE char* address(const Rows& rows, u64 row, unsigned column) {
    return (char*)rows.data + (row * rows.stride + column) * bytes_of(rows.kind);
}

DEVICE unsigned pack(Type kind, float low, float high) {
    return kind == Type::Bf16 ? pack_bf16(low, high) : pack_f16(low, high);
}

DEVICE float widen(Type kind, unsigned bits) {
    return kind == Type::Bf16 ? __uint_as_float(bits << 16) : widen_f16((unsigned short)bits);
}

DEVICE float load(const Rows& rows, u64 row, unsigned column) {
    const char* at = address(rows, row, column);
    return rows.kind == Type::F32 ? *(const float*)at : widen(rows.kind, *(const unsigned short*)at);
}

DEVICE void store(const Rows& rows, u64 row, unsigned column, float value) {
    char* at = address(rows, row, column);
    if (rows.kind == Type::F32) *(float*)at = value;
    else *(unsigned short*)at = (unsigned short)pack(rows.kind, value, 0);
}

// Stores two neighbours from an even column.
DEVICE void store_whole_pair(const Rows& rows, u64 row, unsigned column, float first, float second) {
    char* at = address(rows, row, column);
    if (rows.kind == Type::F32) *(float2*)at = float2{first, second};
    else *(unsigned*)at = pack(rows.kind, first, second);
}

// Stores two neighbours, as far as they come before the column `end`.
DEVICE void store_pair(const Rows& rows, u64 row, unsigned column, unsigned end, float first, float second) {
    if (column + 1 < end && column % 2 == 0) {
        store_whole_pair(rows, row, column, first, second);
    } else {
        if (column < end) store(rows, row, column, first);
        if (column + 1 < end) store(rows, row, column + 1, second);
    }
}

// Four neighbours from a column that four divides. The last of a row may reach into its padding.
struct Quad {
    float at[4];
};

DEVICE Quad load_quad(const float* values) {
    const float4 four = *(const float4*)values;
    return {{four.x, four.y, four.z, four.w}};
}

DEVICE Quad load_quad(const Rows& rows, u64 row, unsigned column) {
    const char* at = address(rows, row, column);
    if (rows.kind == Type::F32) return load_quad((const float*)at);
    const uint2 two = *(const uint2*)at;
    return {{widen(rows.kind, two.x), widen(rows.kind, two.x >> 16), widen(rows.kind, two.y),
             widen(rows.kind, two.y >> 16)}};
}

DEVICE void store_quad(const Rows& rows, u64 row, unsigned column, const Quad& quad) {
    char* at = address(rows, row, column);
    if (rows.kind == Type::F32) *(float4*)at = float4{quad.at[0], quad.at[1], quad.at[2], quad.at[3]};
    else *(uint2*)at = uint2{pack(rows.kind, quad.at[0], quad.at[1]), pack(rows.kind, quad.at[2], quad.at[3])};
}

// Stores a quad at any column, as far as it comes before the column `end`.
DEVICE void store_within(const Rows& rows, u64 row, unsigned column, unsigned end, const Quad& quad) {
    if (column + 4 <= end && ((u64)address(rows, row, column) & (4 * bytes_of(rows.kind) - 1)) == 0) {
        return store_quad(rows, row, column, quad);
    }
#pragma unroll
    for (unsigned i = 0; i < 4; i++) {
        if (column + i < end) store(rows, row, column + i, quad.at[i]);
    }
}

DEVICE void add_to(Quad& sums, const Quad& more, float factor = 1) {
#pragma unroll
    for (int i = 0; i < 4; i++) sums.at[i] += factor * more.at[i];
}

DEVICE void load_words(unsigned* to, const char* from) {
    const uint4 four = *(const uint4*)from;
    to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
}

// Maps floats to unsigned integers in the same order.
DEVICE unsigned ordered(float value) {
    const unsigned bits = __float_as_uint(value + 0.0f);  // Makes one zero of the two.
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

// A score with its index, as one number that is largest for the best score, and of equals for the lowest index.
DEVICE u64 ranked(float score, unsigned index) { return (u64)ordered(score) << 32 | ~index; }
DEVICE unsigned index_of(u64 rank) { return ~(unsigned)rank; }
DEVICE float score_of(u64 rank) {
    const unsigned bits = (unsigned)(rank >> 32);
    return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}
