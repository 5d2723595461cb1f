// Each primitive by itself, for the self-test: the shim can only stand in for what these are believed to do.
#pragma once
#include "fragments.cuh"

// Writes the first matrix times the second, transposed unless it is UPRIGHT.
template <Type KIND, bool UPRIGHT = false>
DEVICE void exercise_matmul(const float* matrices, unsigned*& words) {
    using Both = Layout<2 * 16, 16 * BYTES<KIND>>;
    const char *left = shared_memory(), *right = left + Both::at(16);
    for (unsigned i = lane(); i < 2 * 16 * 16; i += 32) {
        store(Rows{(unsigned char*)left + Both::at(i / 16), 0, KIND}, 0, i % 16, matrices[i]);
    }
    __syncthreads();
    float sums[2][4] = {};
    if constexpr (UPRIGHT) {
        unsigned rows[4], columns[4];
        load_left<Both>(rows, left);
        load_right_upright<Both>(columns, right);
        for (int j = 0; j < 2; j++) multiply_add<KIND>(sums[j], rows, columns[2 * j], columns[2 * j + 1]);
    } else {
        for (int step = 0; step < 16 * BYTES<KIND>; step += STEP_BYTES) {
            multiply_step<KIND, Both>(sums, left + step, right + step);
        }
    }
    for (int i = 0; i < 8; i++) {
        words[(own_row() + i / 2 % 2 * 8) * 16 + i / 4 * 8 + own_column() + i % 2] =
            __float_as_uint(sums[i / 4][i % 4]);
    }
    words += 16 * 16;
    __syncthreads();
}

// One warp. The words come in the order that `probe.rs` expects.
KERNEL(exercise, Exercise, 32) {
    unsigned* words = p.words;
    exercise_matmul<Type::F32>(p.matrices, words);
    exercise_matmul<Type::Bf16>(p.matrices, words);
    exercise_matmul<Type::F16>(p.matrices, words);
    exercise_matmul<Type::F16, true>(p.matrices, words);

    const auto put = [&](unsigned word) {
        words[lane()] = word;
        words += 32;
    };
    const float low = p.values[2 * lane()], high = p.values[2 * lane() + 1];
    put(pack_f16(low, high));
    put(pack_bf16(low, high));
    put(__float_as_uint(widen_f16((unsigned short)pack_f16(low, high))));
    put(round_tf32(low));
    put(fma_f16(pack_f16(low, high), pack_f16(3, -5), pack_f16(high, low)));
    put(fma_bf16(pack_bf16(low, high), pack_bf16(3, -5), pack_bf16(high, low)));
    put(mask_and_flip(lane(), 0x1c, 0x2a));
    put(__byte_perm(0x13121110, 0x17161514, 0x7040 + lane() / 8 * 0x100 + lane() % 8));
    put(permute_with_signs(0x13921110, 0x17161594, 0xa2c4 + lane() % 2 * 0x11));
    put(transposed(0x10000 + 0x20002 * lane()));
    put(__reduce_max_sync(WHOLE_WARP, lane() * 7 % 32 << 27));
    put(__shfl_xor_sync(WHOLE_WARP, lane(), 5));
    put(__shfl_up_sync(WHOLE_WARP, lane(), 3));

    copy_async(shared_memory() + 16 * lane(), p.values, lane() % 9 * 2);
    commit_copies();
    wait_copies<0>();
    __syncthreads();
    for (int i = 0; i < 4; i++) put(((const unsigned*)shared_memory())[32 * i + lane()]);
}
