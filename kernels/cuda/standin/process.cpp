#include "process.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace standin {
namespace {

uint64_t number(const char* name, uint64_t otherwise) {
    const char* text = getenv(name);
    if (!text) return otherwise;
    char* end;
    uint64_t value = strtoull(text, &end, 10);
    if (end == text || *end) die("%s is `%s`, not a number", name, text);
    return value;
}

bool reverse_order() {
    const char* text = getenv("STANDIN_ORDER");
    if (!text || !strcmp(text, "forward")) return false;
    if (strcmp(text, "reverse")) die("STANDIN_ORDER is `%s`, not `forward` or `reverse`", text);
    return true;
}

}  // namespace

const Settings& settings() {
    static const Settings read{
        int(number("STANDIN_CARDS", 2)),
        number("STANDIN_MEMORY", 256 << 20),
        int(number("STANDIN_CAPABILITY", 90)),
        int(number("STANDIN_DRIVER", 13000)),
        int(number("STANDIN_START_STATUS", 0)),
        number("STANDIN_INTEGRATED", 0) != 0,
        reverse_order(),
    };
    return read;
}

void trace(const std::string& event) {
    static const char* path = getenv("STANDIN_TRACE");
    if (!path) return;
    static const int file = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    // One write, so that the lines of several processes do not mix.
    std::string line = std::to_string(getpid()) + " " + event + "\n";
    if (write(file, line.data(), line.size()) < 0) die("cannot write to %s", path);
}

void die(const char* format, ...) {
    char text[512];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    fprintf(stderr, "stand-in: %s\n", text);
    abort();
}

}  // namespace standin
