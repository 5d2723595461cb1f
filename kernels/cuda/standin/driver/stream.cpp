#include "stream.h"

#include <chrono>

#include "../process.h"

using namespace standin;

namespace {

using Time = std::optional<std::chrono::steady_clock::time_point>;

struct Event {
    const Context* context;
    // Null unless it is timed, and empty until its stream reaches it.
    std::shared_ptr<Time> time = nullptr;
    std::shared_ptr<Stream> stream = nullptr;
    uint64_t position = 0;
    bool captured = false;
};

using Streams = Handles<CUstream, Stream, CUDA_ERROR_INVALID_HANDLE>;
using Events = Handles<CUevent, Event, CUDA_ERROR_INVALID_HANDLE>;

std::shared_ptr<Event> event_of(CUevent handle) {
    auto event = Events::get(handle);
    check_current(event->context);
    return event;
}

}  // namespace

void Stream::add(std::shared_ptr<const Work> work) {
    if (capture) {
        require(!capture->invalidated, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "the capture has already failed");
        capture->works.push_back(std::move(work));
    } else {
        queue.push_back(std::move(work));
        announce_change();
    }
}

void Stream::add_traced(Work work) {
    if (!capture) trace(work.name);
    add(std::move(work));
}

bool Stream::run_one() {
    if (running || queue.empty()) return false;
    const Work& work = *queue.front();
    for (const Allocation* used : work.uses) {
        if (used->state == Allocation::FREED) {
            die("`%s` uses an allocation of %zu bytes that was freed before it ran", work.name.c_str(), used->bytes);
        }
    }
    running = true;
    work.run();
    running = false;
    queue.pop_front();
    finished++;
    announce_change();
    return true;
}

void Stream::run_until(uint64_t position) {
    while (finished < position) {
        if (!run_one()) await_change();
    }
}

void Stream::synchronize() {
    check_not_capturing("a stream is synchronized during its capture");
    check_no_capture_forbids();
    trace("synchronize");
    run_until(position());
}

void Stream::check_not_capturing(const char* why) {
    if (capture) capture->invalidated = true;
    require(!capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, why);
}

std::shared_ptr<Stream> standin::stream_of(CUstream handle) {
    auto stream = Streams::get(handle);
    check_current(stream->context);
    return stream;
}

void standin::check_no_capture_forbids() {
    for (const auto& [handle, stream] : Streams::all()) {
        const auto& capture = stream->capture;
        if (!capture || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
        if (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL || capture->thread == std::this_thread::get_id()) {
            stream->check_not_capturing("a capture that is under way forbids this call");
        }
    }
}

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
    return driver_call(__func__, [&] {
        require(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "unknown flags");
        *handle = Streams::add(std::make_shared<Stream>());
    });
}

// What is queued still runs, as on a GPU.
CUresult cuStreamDestroy(CUstream handle) {
    return driver_call(__func__, [&] {
        auto stream = stream_of(handle);
        Streams::take(handle);
        stream->run_until(stream->position());
    });
}

CUresult cuStreamSynchronize(CUstream handle) {
    return driver_call(__func__, [&] { stream_of(handle)->synchronize(); });
}

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
    return driver_call(__func__, [&] {
        unsigned known = CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING;
        require((flags & ~known) == 0, CUDA_ERROR_INVALID_VALUE, "unknown flags");
        *handle = Events::add(
            Event{&current_context(), flags & CU_EVENT_DISABLE_TIMING ? nullptr : std::make_shared<Time>()});
    });
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
    return driver_call(__func__, [&] {
        auto stream = stream_of(stream_handle);
        auto event = event_of(handle);
        auto time = event->time ? std::make_shared<Time>() : nullptr;
        if (time) stream->add({"note the time", {}, [=] { *time = std::chrono::steady_clock::now(); }});
        *event = {stream->context, time, stream, stream->position(), stream->capture.has_value()};
    });
}

CUresult cuEventSynchronize(CUevent handle) {
    return driver_call(__func__, [&] {
        Event event = *event_of(handle);
        require(!event.captured, CUDA_ERROR_CAPTURED_EVENT, "the event was last recorded during a capture");
        check_no_capture_forbids();
        if (event.stream) event.stream->run_until(event.position);
    });
}

// The header names a later version, which drivers for CUDA 12.0 lack.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    return driver_call(__func__, [&] {
        auto from = event_of(start)->time, to = event_of(end)->time;
        require(from && to, CUDA_ERROR_INVALID_HANDLE, "an event is not timed");
        require(*from && *to, CUDA_ERROR_NOT_READY, "the stream has not reached an event");
        *milliseconds = std::chrono::duration<float, std::milli>(**to - **from).count();
    });
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* data) {
    return driver_call(__func__, [&] { stream_of(handle)->add({"host function", {}, [=] { function(data); }}); });
}

CUresult cuEventDestroy(CUevent handle) {
    return driver_call(__func__, [&] { check_current(Events::take(handle)->context); });
}
