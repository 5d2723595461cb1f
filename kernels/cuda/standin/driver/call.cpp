#include "call.h"

namespace standin {
namespace {

std::condition_variable_any& changed() {
    static auto& condition = *new std::condition_variable_any;
    return condition;
}

}  // namespace

std::mutex& the_lock() {
    static auto& lock = *new std::mutex;
    return lock;
}

void await_change() { changed().wait(the_lock()); }

void announce_change() { changed().notify_all(); }

uintptr_t new_handle() {
    static uintptr_t last = 0;
    return last += 16;
}

}  // namespace standin

CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAME(code) \
    case code: *name = #code; return CUDA_SUCCESS
    switch (error) {
        NAME(CUDA_SUCCESS);
        NAME(CUDA_ERROR_CAPTURED_EVENT);
        NAME(CUDA_ERROR_CONTEXT_IS_DESTROYED);
        NAME(CUDA_ERROR_ILLEGAL_STATE);
        NAME(CUDA_ERROR_INVALID_CONTEXT);
        NAME(CUDA_ERROR_INVALID_DEVICE);
        NAME(CUDA_ERROR_INVALID_HANDLE);
        NAME(CUDA_ERROR_INVALID_IMAGE);
        NAME(CUDA_ERROR_INVALID_VALUE);
        NAME(CUDA_ERROR_NOT_FOUND);
        NAME(CUDA_ERROR_NOT_INITIALIZED);
        NAME(CUDA_ERROR_NOT_READY);
        NAME(CUDA_ERROR_NOT_SUPPORTED);
        NAME(CUDA_ERROR_NO_BINARY_FOR_GPU);
        NAME(CUDA_ERROR_NO_DEVICE);
        NAME(CUDA_ERROR_OUT_OF_MEMORY);
        NAME(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        NAME(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        NAME(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
        NAME(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH);
        default: *name = nullptr; return CUDA_ERROR_INVALID_VALUE;
    }
#undef NAME
}
