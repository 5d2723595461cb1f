// The layouts are those of the PTX manual, under "Matrix Fragments for mma.m16n8k16", "mma.m16n8k8" and "ldmatrix".
// `group` and `member` are its `groupID` and `threadID_in_group`.
#include "warp.h"

#include <algorithm>

#include "../floats.h"

namespace standin {
namespace {

template <class Operands>
Operands& of(void* const* lanes, unsigned lane) {
    return *static_cast<Operands*>(lanes[lane]);
}

// Element `i` of a vector of registers that hold two each.
unsigned short element(const unsigned* registers, unsigned i) { return registers[i / 2] >> (i % 2 * 16); }

template <unsigned K>
void accumulate(void* const* lanes, const float (&a)[16][K], const float (&b)[K][8]) {
    using Row = float __attribute__((vector_size(32)));
    Row sums[16] = {};
    for (unsigned k = 0; k < K; k++) {
        Row of_b;
        __builtin_memcpy(&of_b, b[k], sizeof of_b);
        for (unsigned row = 0; row < 16; row++) sums[row] += a[row][k] * of_b;
    }
    for (unsigned lane = 0; lane < LANES; lane++) {
        unsigned group = lane >> 2, member = lane % 4;
        float* c = of<Mma>(lanes, lane).c;
        for (unsigned i = 0; i < 4; i++) c[i] += sums[i < 2 ? group : group + 8][member * 2 + (i & 1)];
    }
}

template <float widen(unsigned short)>
void multiply_halves(void* const* lanes) {
    float a[16][16], b[16][8];
    for (unsigned lane = 0; lane < LANES; lane++) {
        unsigned group = lane >> 2, member = lane % 4;
        const Mma& held = of<Mma>(lanes, lane);
        for (unsigned i = 0; i < 8; i++) {
            unsigned row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
            a[row][member * 2 + (i & 1) + (i < 4 ? 0 : 8)] = widen(element(held.a, i));
        }
        for (unsigned i = 0; i < 4; i++) b[member * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = widen(element(held.b, i));
    }
    accumulate(lanes, a, b);
}

template <float widen(unsigned short)>
void multiply_panels_of(void* const* lanes) {
    const Product& product = of<ProductPart>(lanes, 0).product;
    float a[16][16], b[16][MOST_PRODUCT_COLUMNS], sums[16][MOST_PRODUCT_COLUMNS] = {};
    for (unsigned lane = 0; lane < LANES; lane++) {
        const ProductPart& held = of<ProductPart>(lanes, lane);
        const unsigned* registers = held.product.left_registers;
        for (unsigned i = 0; i < 8; i++) {
            const unsigned row = lane / 2, column = lane % 2 * 8 + i;
            if (registers) a[lane / 4 + i / 2 % 2 * 8][lane % 4 * 2 + i % 2 + i / 4 * 8] = widen(element(registers, i));
            else a[row][column] = widen(element(held.left, i));
            for (unsigned first = 0; first < product.columns; first += 16)
                (registers ? b[row][first + column] : b[column][first + row]) =
                    widen(element(held.right + first / 4, i));
        }
    }
    for (unsigned row = 0; row < 16; row++) {
        for (unsigned k = 0; k < 16; k++) {
            for (unsigned column = 0; column < product.columns; column++) sums[row][column] += a[row][k] * b[k][column];
        }
    }
    for (unsigned lane = 0; lane < LANES; lane++) {
        float* c = of<ProductPart>(lanes, lane).product.sums;
        for (unsigned i = 0; i < product.columns / 2; i++)
            c[i] = (product.adds ? c[i] : 0) + sums[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2];
    }
}

}  // namespace

void keep_largest(void* const* lanes) {
    unsigned largest = 0;
    for (unsigned lane = 0; lane < LANES; lane++) largest = std::max(largest, of<unsigned>(lanes, lane));
    for (unsigned lane = 0; lane < LANES; lane++) of<unsigned>(lanes, lane) = largest;
}

void transpose(void* const* lanes) {
    unsigned words[LANES];
    for (unsigned lane = 0; lane < LANES; lane++) words[lane] = of<unsigned>(lanes, lane);
    for (unsigned lane = 0; lane < LANES; lane++) {
        const unsigned first = lane % 4 * 16 + lane / 4;
        of<unsigned>(lanes, lane) = element(words, first) | unsigned{element(words, first + 8)} << 16;
    }
}

void multiply_panels(void* const* lanes) {
    if (of<ProductPart>(lanes, 0).product.is_bf16) multiply_panels_of<from_bf16>(lanes);
    else multiply_panels_of<from_f16>(lanes);
}

void shuffle(void* const* lanes) {
    for (unsigned lane = 0; lane < LANES; lane++) {
        Shuffle& mine = of<Shuffle>(lanes, lane);
        mine.result = of<Shuffle>(lanes, mine.source_lane).value;
    }
}

void deal_matrices(void* const* lanes) {
    for (unsigned lane = 0; lane < LANES; lane++) {
        for (unsigned matrix = 0; matrix < 4; matrix++) {
            of<MatrixLoad>(lanes, lane).to[matrix] = of<MatrixLoad>(lanes, 8 * matrix + lane / 4).row[lane % 4];
        }
    }
}

void deal_matrices_transposed(void* const* lanes) {
    for (unsigned lane = 0; lane < LANES; lane++) {
        unsigned group = lane >> 2, member = lane % 4;
        for (unsigned matrix = 0; matrix < 4; matrix++) {
            unsigned low = element(of<MatrixLoad>(lanes, 8 * matrix + member * 2).row, group);
            unsigned high = element(of<MatrixLoad>(lanes, 8 * matrix + member * 2 + 1).row, group);
            of<MatrixLoad>(lanes, lane).to[matrix] = low | high << 16;
        }
    }
}

void multiply_f16(void* const* lanes) { multiply_halves<from_f16>(lanes); }

void multiply_bf16(void* const* lanes) { multiply_halves<from_bf16>(lanes); }

void multiply_tf32(void* const* lanes) {
    float a[16][8], b[8][8];
    for (unsigned lane = 0; lane < LANES; lane++) {
        unsigned group = lane >> 2, member = lane % 4;
        const Mma& held = of<Mma>(lanes, lane);
        for (unsigned i = 0; i < 4; i++) {
            a[i % 2 == 0 ? group : group + 8][i < 2 ? member : member + 4] = float_of(held.a[i] & TF32_BITS);
        }
        for (unsigned i = 0; i < 2; i++) b[member + 4 * i][group] = float_of(held.b[i] & TF32_BITS);
    }
    accumulate(lanes, a, b);
}

}  // namespace standin
