#include "context.h"

#include "../process.h"
#include "memory.h"

using namespace standin;

namespace {

constexpr int MULTIPROCESSORS = 4;

// A released context stays here, so that what was made in it can be told from what is made in the next.
using Contexts = Handles<CUcontext, Context, CUDA_ERROR_INVALID_CONTEXT>;

bool initialized = false;
thread_local Context* current = nullptr;

void check_initialized() { require(initialized, CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded"); }

void check_card(int card) {
    check_initialized();
    require(0 <= card && card < settings().cards, CUDA_ERROR_INVALID_DEVICE, "there is no such card");
}

// Null unless it is retained.
CUcontext primary_context(int card) {
    check_card(card);
    for (const auto& [handle, context] : Contexts::all()) {
        if (context->card == card && context->retained > 0) return handle;
    }
    return nullptr;
}

int attribute_of_card(CUdevice_attribute attribute) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return settings().capability / 10;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return settings().capability % 10;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return MULTIPROCESSORS;
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return 1;
        case CU_DEVICE_ATTRIBUTE_INTEGRATED: return settings().integrated;
        default: throw Refusal<CUresult>{CUDA_ERROR_INVALID_VALUE, "the stand-in lacks this attribute"};
    }
}

}  // namespace

Context& standin::current_context() {
    check_initialized();
    require(current, CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
    require(current->retained > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED, "this thread's context has been released");
    return *current;
}

void standin::check_current(const Context* owner) {
    require(owner == &current_context(), CUDA_ERROR_INVALID_CONTEXT, "an argument belongs to another context");
}

CUresult cuInit(unsigned flags) {
    return driver_call(__func__, [&] {
        require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
        require(settings().start_status == 0, CUresult(settings().start_status), "");
        require(settings().cards > 0, CUDA_ERROR_NO_DEVICE, "");
        initialized = true;
    });
}

CUresult cuDriverGetVersion(int* version) {
    return driver_call(__func__, [&] { *version = settings().driver; });
}

CUresult cuDeviceGetCount(int* count) {
    return driver_call(__func__, [&] {
        check_initialized();
        *count = settings().cards;
    });
}

CUresult cuDeviceGet(CUdevice* card, int ordinal) {
    return driver_call(__func__, [&] {
        check_card(ordinal);
        *card = ordinal;
    });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice card) {
    return driver_call(__func__, [&] {
        check_card(card);
        require(length > 0, CUDA_ERROR_INVALID_VALUE, "there is no room for the name");
        snprintf(name, length, "Stand-in GPU");
    });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice card) {
    return driver_call(__func__, [&] {
        check_card(card);
        *bytes = settings().memory;
    });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice card) {
    return driver_call(__func__, [&] {
        check_card(card);
        *value = attribute_of_card(attribute);
    });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice card) {
    return driver_call(__func__, [&] {
        *handle = primary_context(card);
        if (!*handle) *handle = Contexts::add(Context{card});
        Contexts::get(*handle)->retained++;
    });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice card) {
    return driver_call(__func__, [&] {
        auto context = Contexts::get(primary_context(card));
        if (--context->retained == 0) free_all(*context);
    });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
    return driver_call(__func__, [&] {
        check_initialized();
        current = handle ? Contexts::get(handle).get() : nullptr;
    });
}
