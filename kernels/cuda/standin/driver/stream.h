// A stream runs as late as a real one may: work runs only when something waits for it, and only up to that point. So
// reusing staging memory or reading a result too soon goes wrong every time.
#pragma once
#include <deque>
#include <functional>
#include <optional>
#include <thread>
#include <vector>

#include "memory.h"

namespace standin {

struct Work {
    std::string name;
    // None of these may be freed before the work has run.
    std::vector<const Allocation*> uses;
    std::function<void()> run;
};

using Works = std::vector<std::shared_ptr<const Work>>;

struct Capture {
    CUstreamCaptureMode mode;
    std::thread::id thread = std::this_thread::get_id();
    Works works = {};
    bool invalidated = false;
};

class Stream {
  public:
    const Context* const context = &current_context();
    std::optional<Capture> capture;

    // Queues the work, or captures it.
    void add(std::shared_ptr<const Work> work);
    void add(Work work) { add(std::make_shared<const Work>(std::move(work))); }
    // The same, and traces its name unless it is captured.
    void add_traced(Work work);

    // Counts all the work that was ever queued.
    uint64_t position() const { return finished + queue.size(); }
    void run_until(uint64_t position);
    void synchronize();
    // Runs the oldest work, unless there is none or another thread is at it.
    bool run_one();

    // A refusal also invalidates the capture.
    void check_not_capturing(const char* why);

  private:
    std::deque<std::shared_ptr<const Work>> queue;
    uint64_t finished = 0;
    bool running = false;
};

// A stream of the current context. The default streams are refused, since they cannot be captured.
std::shared_ptr<Stream> stream_of(CUstream handle);

// For the calls that the manual names "potentially unsafe", under `cuThreadExchangeStreamCaptureMode`.
void check_no_capture_forbids();

}  // namespace standin
