// What the stand-ins take from their process and tell it.
#pragma once
#include <cstdint>
#include <string>

namespace standin {

// The `STANDIN_*` variables.
struct Settings {
    int cards;
    uint64_t memory;
    int capability;
    int driver;
    // What `cuInit` returns.
    int start_status;
    // Its free memory then reads as none, as under a full page cache.
    bool integrated;
    bool reverse;
};
const Settings& settings();

// Appends `PID event` to the file that `STANDIN_TRACE` names, if any.
void trace(const std::string& event);

// Ends the process, for a mistake that a GPU would answer with wrong numbers or a hang rather than an error.
[[noreturn]] __attribute__((format(printf, 1, 2))) void die(const char* format, ...);

}  // namespace standin
