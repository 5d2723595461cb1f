// Hopper's warpgroup matmuls (`wgmma`). The shim in `standin/` defines the same names for the CPU.
//
// A warpgroup is four warps. Together they multiply 64 rows, of which each warp has 16, and a lane's sums are laid out
// as for `mma`. The operands in shared memory are *panels*: rows of 128 bytes, from a multiple of 1024 bytes on, with
// the chunk c of the row r at the place c ^ r % 8.
#pragma once
#include "ptx.cuh"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDACC__)
#define HAS_WARPGROUPS
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Names an operand. Adding n to the result moves it on by 16 n bytes.
DEVICE unsigned long long describe(const char* panel, unsigned bytes_to_next_panel) {
    constexpr unsigned long long SWIZZLED = 1ull << 62, EIGHT_ROWS_APART = 1024ull / 16 << 32;
    return SWIZZLED | EIGHT_ROWS_APART | bytes_to_next_panel / 16 << 16 | (shared_address(panel) & 0x3ffff) / 16;
}

// As `__syncthreads`, but each warpgroup may come to it at another place in the code.
DEVICE void meet_warpgroups() { asm volatile("barrier.sync 1, %0;" ::"r"(blockDim.x) : "memory"); }

// Lets the matmuls that follow a barrier see what this thread has written to shared memory.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Matmuls run in the background, in groups that these two enclose. Until a wait, their registers must be left alone.
DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving work on these registers across a wait or into a group.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(unsigned& value) { asm volatile("" : "+r"(value)::"memory"); }

#define SUMS_1(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define SUMS_4(i) SUMS_1(i), SUMS_1(i + 1), SUMS_1(i + 2), SUMS_1(i + 3)
#define SUMS_64 SUMS_4(0), SUMS_4(4)
#define SUMS_128 SUMS_64, SUMS_4(8), SUMS_4(12)
#define SUMS_256 SUMS_128, SUMS_4(16), SUMS_4(20), SUMS_4(24), SUMS_4(28)
#define TEN(n) "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "
#define THIRTY TEN() TEN(1) TEN(2)
#define SIXTY THIRTY TEN(3) TEN(4) TEN(5)
#define NAMES_64 THIRTY "%30, %31"
#define NAMES_128 SIXTY "%60, %61, %62, %63"
#define NAMES_256 SIXTY TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA(type, N, adds)                                                                   \
    "{ .reg .pred adds; setp.ne.b32 adds, %" #adds ", 0; wgmma.mma_async.sync.aligned.m64n" #N \
    "k16"                                                                                      \
    ".f32." #type "." #type " {" NAMES_##N "}, "

// c[64 x N] = a[64 x 16] b[N x 16]ᵀ, plus c if it `adds`. In the upright form `a` is in registers as for `mma`, and `b`
// is 16 rows of N columns, in a panel for each 64. The numbers are those of the operands after the sums.
#define PRODUCTS(type, N, o0, o1, o2, o3, o4, o5)                                                                     \
    DEVICE void wgmma_##type(float (&c)[N / 8][4], unsigned long long a, unsigned long long b, bool adds) {           \
        asm volatile(WGMMA(type, N, o0) "%" #o1 ", %" #o2 ", adds, 1, 1, 0, 0; }"                                     \
                     : SUMS_##N                                                                                       \
                     : "r"((unsigned)adds), "l"(a), "l"(b));                                                          \
    }                                                                                                                 \
    DEVICE void wgmma_upright_##type(float (&c)[N / 8][4], const unsigned (&a)[4], unsigned long long b, bool adds) { \
        asm volatile(WGMMA(type, N, o0) "{%" #o1 ", %" #o2 ", %" #o3 ", %" #o4 "}, %" #o5 ", adds, 1, 1, 1; }"        \
                     : SUMS_##N                                                                                       \
                     : "r"((unsigned)adds), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                      \
    }
#define PRODUCTS_OF(type)                       \
    PRODUCTS(type, 64, 32, 33, 34, 35, 36, 37)  \
    PRODUCTS(type, 128, 64, 65, 66, 67, 68, 69) \
    PRODUCTS(type, 256, 128, 129, 130, 131, 132, 133)
PRODUCTS_OF(bf16)
PRODUCTS_OF(f16)

#endif
