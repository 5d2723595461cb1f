// Runs a kernel's threads, and lets them meet. The kernels include this, so it includes no standard header.
#pragma once

namespace standin {

constexpr unsigned LANES = 32;

struct Dim3 {
    unsigned x, y, z;
};

struct Kernel {
    const char* name;
    void (*run)(const void* params);
    // Zeroes the padding of the parameters, which may hold anything.
    void (*clear_padding)(void* params);
    unsigned params_bytes;
    unsigned most_threads;
};

bool register_kernel(const Kernel& kernel);
// Null if there is none.
const Kernel* find_kernel(const char* name);

struct Launch {
    const Kernel* kernel;
    Dim3 grid;
    unsigned threads;
    unsigned shared_bytes;
};

// Runs every block. Only one call may be under way in a process.
void run_grid(const Launch& launch, const void* params);

// The rest is for a running thread.

// A place in a kernel's source. As a default argument, it is the caller's.
struct Site {
    Site(const char* file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
    const char* file;
    int line;
};

// Ends the process, naming the kernel, the block and the thread.
[[noreturn]] void fault(Site site, const char* what);

// Waits for the whole warp. The last lane to come calls `combine` with the operands of all. Like `shfl`, `ldmatrix`
// and `mma`, this orders no memory.
using Combine = void (*)(void* const* operands);
void meet_warp(Site site, Combine combine, void* operands);

// Waits for every warp of the block that has not returned.
void meet_block(Site site);

// Waits for the whole warp, and orders its memory.
void order_warp(Site site);

// A launch must call this at least once, or the next kernel could run before the previous one has ended.
void note_wait();

char* block_memory();
// Checks that `piece` is 16 aligned bytes of the block's shared memory.
void check_shared(Site site, const void* piece);

// A `cp.async` that has not landed.
struct Copy {
    void* to;
    const void* from;
    unsigned bytes;
};
void start_copy(Copy copy);
void close_copy_group();
// Takes the thread's oldest copy, unless it is in the newest `pending` groups or in none. `to` is then null.
Copy take_copy(unsigned pending);

// A `wgmma` that has not run. These three work as those for copies do.
struct Product {
    float* sums;
    unsigned columns;
    // If the left operand is in registers, the right one is upright.
    const unsigned* left_registers;
    unsigned long long left, right;
    bool is_bf16, adds;
};
void start_product(Product product);
void close_product_group();
Product take_product(unsigned pending);

}  // namespace standin

extern standin::Dim3 threadIdx, blockIdx, blockDim, gridDim;
