// Modules and launches. A module's image is only looked at: the kernels that run are those compiled with the shim.
#include <cstring>

#include "../process.h"
#include "../shim/grid.h"
#include "stream.h"

using namespace standin;

namespace {

constexpr uint32_t FATBIN_MAGIC = 0xBA55ED50;
constexpr unsigned DEFAULT_SHARED_BYTES = 48 << 10;
// The least of any card from sm_80 on, which is that of sm_86 and sm_89.
constexpr int MOST_SHARED_BYTES = 99 << 10, HOPPER_SHARED_BYTES = 227 << 10;
constexpr std::string_view PREFIX = "penstock_";

struct Module {
    const Context* context;
    std::map<const Kernel*, CUfunction> functions = {};
    bool loaded = true;
};

struct Function {
    std::shared_ptr<Module> module;
    const Kernel* kernel;
    unsigned most_shared_bytes = DEFAULT_SHARED_BYTES;
};

using Modules = Handles<CUmodule, Module, CUDA_ERROR_INVALID_HANDLE>;
using Functions = Handles<CUfunction, Function, CUDA_ERROR_INVALID_HANDLE>;

bool is_for_hopper(const Kernel* kernel) { return strstr(kernel->name, "hopper"); }

void check_limits(const Function& function, Dim3 grid, Dim3 block, unsigned shared_bytes) {
    auto check = [&](bool holds, const char* why) {
        if (!holds) throw Refusal<CUresult>{CUDA_ERROR_INVALID_VALUE, function.kernel->name + std::string(": ") + why};
    };
    check(grid.x && grid.y && grid.z && block.x, "the grid or the block is empty");
    check(grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535, "the grid is too large");
    check(block.y == 1 && block.z == 1 && block.x % LANES == 0, "the shim needs a block to be a row of whole warps");
    check(block.x <= std::min(function.kernel->most_threads, 1024u), "more threads than the kernel's bound");
    check(shared_bytes <= function.most_shared_bytes, "more shared memory than the function's attribute allows");
}

// The parameters have no types here, so a pointer is any word that points into an allocation.
std::vector<const Allocation*> pointed_at(const Kernel& kernel, const std::vector<uintptr_t>& words) {
    std::vector<const Allocation*> found;
    for (uintptr_t word : words) {
        const Allocation* allocation = allocation_at(word);
        if (!allocation) continue;
        if (allocation->state != Allocation::LIVE) die("%s is launched with a pointer to freed memory", kernel.name);
        check_current(allocation->context);
        found.push_back(allocation);
    }
    return found;
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
    return driver_call(__func__, [&] {
        check_no_capture_forbids();
        require(image && !memcmp(image, &FATBIN_MAGIC, sizeof FATBIN_MAGIC), CUDA_ERROR_INVALID_IMAGE, "not a fatbin");
        // `fatbinary_section.h` holds an image as 64-bit words.
        require(reinterpret_cast<uintptr_t>(image) % 8 == 0, CUDA_ERROR_INVALID_IMAGE, "the fatbin is misaligned");
        require(settings().capability >= 80, CUDA_ERROR_NO_BINARY_FOR_GPU, "the card is older than sm_80");
        *handle = Modules::add(Module{&current_context()});
    });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
    return driver_call(__func__, [&] {
        auto module = Modules::get(handle);
        check_current(module->context);
        const bool has_prefix = std::string_view(name).substr(0, PREFIX.size()) == PREFIX;
        const Kernel* kernel = has_prefix ? find_kernel(name + PREFIX.size()) : nullptr;
        if (!kernel || (is_for_hopper(kernel) && settings().capability != 90))
            throw Refusal<CUresult>{CUDA_ERROR_NOT_FOUND, std::string("there is no kernel ") + name};
        CUfunction& known = module->functions[kernel];
        if (!known) known = Functions::add(Function{module, kernel});
        *function = known;
    });
}

CUresult cuModuleUnload(CUmodule handle) {
    return driver_call(__func__, [&] {
        auto module = Modules::take(handle);
        check_current(module->context);
        for (const auto& [kernel, function] : module->functions) Functions::take(function);
        module->loaded = false;
    });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
    return driver_call(__func__, [&] {
        auto function = Functions::get(handle);
        check_current(function->module->context);
        require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_INVALID_VALUE,
                "the stand-in lacks this attribute");
        const int most = is_for_hopper(function->kernel) ? HOPPER_SHARED_BYTES : MOST_SHARED_BYTES;
        require(0 <= value && value <= most, CUDA_ERROR_INVALID_VALUE, "sm_86 has less shared memory");
        function->most_shared_bytes = value;
    });
}

// Shared memory is counted as a card of this capability does. The shim has no registers, so a thread is given 128.
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction handle, int threads, size_t shared_bytes) {
    return driver_call(__func__, [&] {
        auto function = Functions::get(handle);
        check_current(function->module->context);
        check_limits(*function, {1, 1, 1}, {unsigned(threads), 1, 1}, shared_bytes);
        const int capability = settings().capability, registers = 65536, reserved = 1024, unit = 128;
        const int bytes = (capability == 80 ? 164 : capability >= 90 && capability < 120 ? 228 : 100) << 10;
        const int taken = (int(shared_bytes) + reserved + unit - 1) / unit * unit;
        *blocks = std::min(bytes / taken, registers / 128 / threads);
    });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments,
                        void** extra) {
    return driver_call(__func__, [&] {
        auto function = Functions::get(handle);
        check_current(function->module->context);
        const Kernel* kernel = function->kernel;
        Launch launch{kernel, {grid_x, grid_y, grid_z}, block_x, shared_bytes};
        check_limits(*function, launch.grid, {block_x, block_y, block_z}, shared_bytes);
        require(arguments && !extra, CUDA_ERROR_INVALID_VALUE, "the stand-in takes arguments in `kernelParams`");

        std::vector<uintptr_t> params((kernel->params_bytes + 7) / 8);
        memcpy(params.data(), arguments[0], kernel->params_bytes);
        kernel->clear_padding(params.data());
        auto run = [=] {
            if (!function->module->loaded) die("%s runs after its module was unloaded", kernel->name);
            run_grid(launch, params.data());
        };
        stream_of(stream)->add_traced({std::string("launch ") + kernel->name, pointed_at(*kernel, params), run});
    });
}

// The kernel still runs after the one before it has ended, which is one of the orders that the attribute allows.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** arguments, void** extra) {
    const CUresult status = driver_call(__func__, [&] {
        require(config->numAttrs == 1 && config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                CUDA_ERROR_INVALID_VALUE, "the stand-in lacks these attributes");
        require(settings().capability >= 90, CUDA_ERROR_NOT_SUPPORTED, "a dependent launch needs sm_90");
        require(settings().driver >= 12030, CUDA_ERROR_NOT_SUPPORTED, "a graph's dependent launches need CUDA 12.3");
    });
    if (status != CUDA_SUCCESS) return status;
    return cuLaunchKernel(handle, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                          config->blockDimY, config->blockDimZ, config->sharedMemBytes, config->hStream, arguments,
                          extra);
}
