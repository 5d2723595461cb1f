// Every name of `ptx_hopper.cuh`, for `shim.h`. A matmul runs as late as it may, at the wait. So a kernel goes wrong
// every time if it reads the sums, or overwrites an operand, before that.
#pragma once

inline unsigned long long describe(const char* panel, unsigned bytes_to_next_panel, standin::Site site = {}) {
    const unsigned long long offset = panel - shared_memory();
    if (offset % 1024) standin::fault(site, "a panel does not start at a multiple of 1024 bytes");
    return 1ull << 62 | 64ull << 32 | bytes_to_next_panel / 16 << 16 | offset / 16;
}

inline void meet_warpgroups() { standin::meet_block({"any barrier of the warpgroups", 0}); }
inline void publish_shared() {}
inline void begin_products() {}
inline void commit_products() { standin::close_product_group(); }
inline void pin(float&) {}
inline void pin(unsigned&) {}

namespace standin {

// The 16 bytes of an operand in this row, so many bytes along it. The swizzle is a function of the address.
inline uint4 chunk_of(unsigned long long operand, unsigned row, unsigned bytes) {
    const auto field = [&](int shift) { return static_cast<unsigned>(operand >> shift & 0x3FFF) * 16; };
    const unsigned at = field(0) + bytes / 128 * field(16) + row / 8 * field(32) + row % 8 * 128 + bytes % 128;
    return *reinterpret_cast<const uint4*>(block_memory() + (at ^ (at >> 3 & 0x70)));
}

// Each lane reads a part of the operands, so that the sanitizers see it, and the warp then multiplies them.
inline void run_product(const Product& product, Site site) {
    uint4 left{}, right[MOST_PRODUCT_COLUMNS / 16];
    const unsigned lane = threadIdx.x % LANES, first_row = threadIdx.x % 128 / LANES * 16;
    if (!product.left_registers) left = chunk_of(product.left, first_row + lane / 2, lane % 2 * 16);
    for (unsigned i = 0; i < product.columns / 16; i++) {
        right[i] = product.left_registers ? chunk_of(product.right, lane / 2, 32 * i + lane % 2 * 16)
                                          : chunk_of(product.right, 16 * i + lane / 2, lane % 2 * 16);
    }
    ProductPart mine{product, &left.x, &right[0].x};
    meet_warp(site, multiply_panels, &mine);
}

}  // namespace standin

template <int PENDING>
void wait_products(standin::Site site = {}) {
    for (standin::Product product; (product = standin::take_product(PENDING)).sums;)
        standin::run_product(product, site);
}

#define PRODUCTS(type, is_bf16)                                                                                \
    template <int TILES>                                                                                       \
    void wgmma_##type(float (&c)[TILES][4], unsigned long long a, unsigned long long b, bool adds) {           \
        standin::start_product({c[0], 8 * TILES, nullptr, a, b, is_bf16, adds});                               \
    }                                                                                                          \
    template <int TILES>                                                                                       \
    void wgmma_upright_##type(float (&c)[TILES][4], const unsigned (&a)[4], unsigned long long b, bool adds) { \
        standin::start_product({c[0], 8 * TILES, a, 0, b, is_bf16, adds});                                     \
    }
PRODUCTS(bf16, true)
PRODUCTS(f16, false)
#undef PRODUCTS
