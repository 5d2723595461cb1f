// The instructions that a warp executes together: each one's operands in a lane, and the `Combine` that executes it.
#pragma once
#include "grid.h"

namespace standin {

struct Shuffle {
    unsigned long long value;
    unsigned source_lane;
    unsigned long long result;
};
void shuffle(void* const* lanes);

// These two replace each lane's word.
void keep_largest(void* const* lanes);
void transpose(void* const* lanes);

struct MatrixLoad {
    // The 16 bytes at the address that this lane gave.
    unsigned row[4];
    unsigned* to;
};
void deal_matrices(void* const* lanes);
void deal_matrices_transposed(void* const* lanes);

struct Mma {
    float* c;
    const unsigned* a;
    unsigned b[2];
};
void multiply_f16(void* const* lanes);
void multiply_bf16(void* const* lanes);
void multiply_tf32(void* const* lanes);

constexpr unsigned MOST_PRODUCT_COLUMNS = 256;

// A warp's 16 rows of a `wgmma`. Of each 16 by 16 values in shared memory, the lane 2r + h has half h of row r.
struct ProductPart {
    const Product& product;
    const unsigned *left, *right;
};
void multiply_panels(void* const* lanes);

}  // namespace standin
