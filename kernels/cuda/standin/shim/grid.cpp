// One block runs at a time, and one warp of it all the way to its next barrier, so that a read which lacks a barrier
// goes wrong every time, in one of the two orders.
#include "grid.h"

#include <cstdlib>
#include <cstring>
#include <deque>
#include <vector>

#include "../process.h"
#include "../sanitizers.h"
#include "fiber.h"

standin::Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace standin {
namespace {

constexpr unsigned MOST_THREADS = 1024;

[[noreturn]] void thread_main();

// What a thread has started in the background, in groups.
template <class Work>
class Pending {
  public:
    void start(Work work) { started.push_back({work, closed_groups}); }
    void close_group() { closed_groups++; }

    Work take(unsigned pending) {
        if (started.empty() || closed_groups - started.front().group <= pending) return {};
        Work work = started.front().work;
        started.pop_front();
        return work;
    }

  private:
    struct Started {
        Work work;
        unsigned group;
    };
    std::deque<Started> started;
    unsigned closed_groups = 0;
};

struct Thread {
    Fiber fiber{thread_main};
    Pending<Copy> copies;
    Pending<Product> products;
};

// A crew is the threads that run a block. ThreadSanitizer takes the blocks of one crew to be ordered by their barriers.
// So under it two crews take alternate blocks, and a race between neighbouring blocks is still seen.
struct Crew {
    Thread* threads[MOST_THREADS];
    // A warp may reach the next barrier before another has left the last, so barriers alternate.
    Ordering barriers[2], warp_barriers[MOST_THREADS / LANES][2];
};

// The lanes of the running warp that wait for the rest.
struct Meeting {
    unsigned arrived = 0;
    Site site;
    Combine combine;
    void* operands[LANES];
};

struct Running {
    Launch launch;
    const void* params;
    bool reverse;
    Fiber* scheduler;
    Crew* crew;
    char* shared;
    unsigned barriers_passed;
    Meeting meeting;
    bool warp_returned;
    unsigned warp_barriers_passed;
    bool has_waited;
};

Crew crews[2];
Ordering launch_began, launch_ended;
Running now;

std::deque<Kernel>& kernels() {
    static auto& all = *new std::deque<Kernel>;
    return all;
}

Thread& this_thread() { return *now.crew->threads[threadIdx.x]; }

unsigned in_order(unsigned index, unsigned count) { return now.reverse ? count - 1 - index : index; }

void resume(Fiber& from, unsigned thread) {
    threadIdx.x = thread;
    from.switch_to(this_thread().fiber);
}

void check_same_site(Site here, Site there, bool same_kind, const char* others) {
    if (same_kind && here.line == there.line && (here.file == there.file || !strcmp(here.file, there.file))) return;
    fault(here, (std::string(others) + " wait at " + there.file + ":" + std::to_string(there.line)).c_str());
}

// At these two, the whole warp parks and the scheduler goes on.
void park_at_barrier(void* const*) { this_thread().fiber.switch_to(*now.scheduler); }

void park_at_end(void* const*) {
    now.warp_returned = true;
    this_thread().fiber.switch_to(*now.scheduler);
}

void thread_main() {
    for (;;) {
        launch_began.acquire();
        now.launch.kernel->run(now.params);
        launch_ended.release();
        meet_warp(Site("the kernel's end", 0), park_at_end, nullptr);
    }
}

void run_warps() {
    unsigned warps = now.launch.threads / LANES, live = warps;
    bool returned[MOST_THREADS / LANES] = {};
    for (now.barriers_passed = 0; live > 0; now.barriers_passed++) {
        Site barrier(nullptr, 0);
        for (unsigned turn = 0; turn < warps; turn++) {
            unsigned warp = in_order(turn, warps);
            if (returned[warp]) continue;
            now.warp_returned = false;
            resume(*now.scheduler, warp * LANES + in_order(0, LANES));
            if (now.warp_returned) {
                returned[warp] = true;
                live--;
            } else if (barrier.file) {
                check_same_site(now.meeting.site, barrier, true, "other warps");
            } else {
                barrier = now.meeting.site;
            }
        }
    }
}

void run_block() {
    now.crew = &crews[finding_races() ? (blockIdx.x + blockIdx.y + blockIdx.z) % 2 : 0];
    // A new allocation gives AddressSanitizer exact bounds, and has no earlier accesses for ThreadSanitizer.
    void* shared;
    if (posix_memalign(&shared, 128, now.launch.shared_bytes)) die("no memory for a block");
    now.shared = static_cast<char*>(memset(shared, 0xFF, now.launch.shared_bytes));
    for (unsigned index = 0; index < now.launch.threads; index++) {
        if (!now.crew->threads[index]) now.crew->threads[index] = new Thread;
    }
    run_warps();
    free(shared);
}

}  // namespace

bool register_kernel(const Kernel& kernel) {
    kernels().push_back(kernel);
    return true;
}

const Kernel* find_kernel(const char* name) {
    for (const Kernel& kernel : kernels()) {
        if (!strcmp(kernel.name, name)) return &kernel;
    }
    return nullptr;
}

void run_grid(const Launch& launch, const void* params) {
    Fiber scheduler;
    now.launch = launch;
    now.params = params;
    now.reverse = settings().reverse;
    now.scheduler = &scheduler;
    now.has_waited = false;
    gridDim = launch.grid;
    blockDim = {launch.threads, 1, 1};

    launch_began.release();
    for (unsigned z = 0; z < gridDim.z; z++) {
        for (unsigned y = 0; y < gridDim.y; y++) {
            for (unsigned x = 0; x < gridDim.x; x++) {
                blockIdx = {in_order(x, gridDim.x), in_order(y, gridDim.y), in_order(z, gridDim.z)};
                run_block();
            }
        }
    }
    launch_ended.acquire();
    if (!now.has_waited) die("no thread of %s waited for the kernel before it", launch.kernel->name);
}

void fault(Site site, const char* what) {
    die("%s:%d: %s (kernel %s, block %u %u %u, thread %u)", site.file, site.line, what, now.launch.kernel->name,
        blockIdx.x, blockIdx.y, blockIdx.z, threadIdx.x);
}

void meet_warp(Site site, Combine combine, void* operands) {
    Meeting& meeting = now.meeting;
    if (meeting.arrived == 0) {
        meeting.site = site;
        meeting.combine = combine;
    } else {
        check_same_site(site, meeting.site, combine == meeting.combine, "other lanes of the warp");
    }
    unsigned lane = threadIdx.x % LANES;
    meeting.operands[lane] = operands;
    if (++meeting.arrived < LANES) {
        unsigned next = (now.reverse ? lane - 1 : lane + 1) % LANES;
        resume(this_thread().fiber, threadIdx.x - lane + next);
    } else {
        meeting.arrived = 0;
        combine(meeting.operands);
    }
}

void meet_block(Site site) {
    Ordering& barrier = now.crew->barriers[now.barriers_passed % 2];
    barrier.release();
    meet_warp(site, park_at_barrier, nullptr);
    barrier.acquire();
}

void order_warp(Site site) {
    Ordering& barrier = now.crew->warp_barriers[threadIdx.x / LANES][now.warp_barriers_passed % 2];
    barrier.release();
    meet_warp(site, [](void* const*) { now.warp_barriers_passed++; }, nullptr);
    barrier.acquire();
}

void note_wait() { now.has_waited = true; }

char* block_memory() { return now.shared; }

void check_shared(Site site, const void* piece) {
    uintptr_t offset = reinterpret_cast<uintptr_t>(piece) - reinterpret_cast<uintptr_t>(now.shared);
    if (offset % 16) fault(site, "a shared address is not a multiple of 16");
    if (offset / 16 >= now.launch.shared_bytes / 16) fault(site, "an address is outside the block's shared memory");
}

void start_copy(Copy copy) { this_thread().copies.start(copy); }
void close_copy_group() { this_thread().copies.close_group(); }
Copy take_copy(unsigned pending) { return this_thread().copies.take(pending); }

void start_product(Product product) { this_thread().products.start(product); }
void close_product_group() { this_thread().products.close_group(); }
Product take_product(unsigned pending) { return this_thread().products.take(pending); }

}  // namespace standin
