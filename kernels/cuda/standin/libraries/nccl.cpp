// libnccl: sums and gathers between processes. Each rank sends its part to all the others, and computes the result.
#include "nccl.h"

#include <cstring>
#include <random>

#include "../driver/stream.h"
#include "../process.h"
#include "elements.h"
#include "mesh.h"

using namespace standin;

namespace {

constexpr char ID_PREFIX[] = "standin-nccl-";

struct Communicator {
    Communicator(const std::string& name, int rank, int ranks) : rank(rank), ranks(ranks), mesh(name, rank, ranks) {}

    const Context* context = &current_context();
    size_t rank, ranks;
    Mesh mesh;
    // That of the latest collective.
    std::shared_ptr<Stream> stream;
    uint64_t captured = 0;
    // Every captured collective holds a copy.
    std::shared_ptr<bool> in_graphs = std::make_shared<bool>();
    std::thread helper;

    // A rank that waits in a collective waits for this rank's stream too, even if this process never does.
    void run_stream_for_others() {
        std::lock_guard<std::mutex> held(the_lock());
        while (!mesh.closed()) {
            if (!(mesh.awaited() && stream && stream->run_one())) await_change();
        }
    }

    void close() {
        mesh.close();
        Unlocked waiting;
        if (helper.joinable()) helper.join();
    }
};

using Communicators = Handles<ncclComm_t, Communicator, ncclInvalidArgument>;

// Makes the result from every rank's bytes.
using Finish = std::function<void(const std::vector<std::string>& parts)>;

template <class Body>
ncclResult_t nccl_call(const char* function, Body body) {
    return call(function, ncclUnhandledCudaError, body);
}

Element element_of(int type) {
    if (type == ncclFloat32) return Element::F32;
    if (type == ncclFloat16) return Element::F16;
    require(type == ncclBfloat16, ncclInvalidArgument, "the stand-in lacks this type");
    return Element::BF16;
}

struct Collective {
    const char* name;
    size_t count;
    int type;
    const void* from;
    void* to;
    size_t to_bytes;
    // Where `from` lies in `to`, if the collective is in place.
    size_t own_offset;
    Finish finish;
    bool averages = false;
};

void queue(const std::shared_ptr<Communicator>& communicator, CUstream stream_handle, const Collective& collective) {
    check_current(communicator->context);
    auto stream = communicator->stream = stream_of(stream_handle);
    size_t bytes = collective.count * bytes_of(element_of(collective.type));
    bool in_place = collective.from == static_cast<char*>(collective.to) + collective.own_offset;
    if (!in_place && overlap(collective.from, bytes, collective.to, collective.to_bytes)) {
        die("the buffers of %s overlap, but it is not in place", collective.name);
    }
    // As in NCCL, a rank that is alone then gives the stream nothing.
    if (in_place && communicator->ranks == 1 && !collective.averages) return;

    // The ranks must replay graphs that they captured together, so the captured collectives are numbered.
    std::string how = stream->capture ? "as captured call " + std::to_string(++communicator->captured) : "eagerly";
    std::string terms = std::string(collective.name) + " of " + std::to_string(collective.count) + " values of type " +
                        std::to_string(collective.type) + " " + how;
    auto run = [=, in_graph = stream->capture ? communicator->in_graphs : nullptr] {
        auto parts = communicator->mesh.exchange(terms + '\0' + std::string((const char*)collective.from, bytes));
        for (std::string& part : parts) {
            if (terms != part.c_str()) die("one rank runs %s, and another %s", terms.c_str(), part.c_str());
            part.erase(0, terms.size() + 1);
        }
        if (!parts.empty()) collective.finish(parts);
    };
    stream->add_traced(
        {"collective", {device_range(collective.from, bytes), device_range(collective.to, collective.to_bytes)}, run});
}

// As in a ring, each stretch of the values starts its sum at another rank.
void sum_in_ring(const std::vector<std::string>& parts, Element type, size_t count, void* to) {
    for (size_t index = 0; index < count; index++) {
        size_t first = index * parts.size() / count;
        store(type, to, index, load(type, parts[first].data(), index));
        for (size_t hop = 1; hop < parts.size(); hop++) {
            const std::string& part = parts[(first + hop) % parts.size()];
            store(type, to, index, load(type, to, index) + load(type, part.data(), index));
        }
    }
}

// Null if all is well.
const char* fault_in_ranks(Communicator& communicator) {
    auto counts = communicator.mesh.exchange(std::to_string(communicator.ranks));
    auto cards = communicator.mesh.exchange(std::to_string(communicator.context->card));
    for (size_t rank = 0; rank < communicator.ranks; rank++) {
        if (counts[rank] != counts[0]) return "the ranks disagree on how many they are";
        for (size_t other = 0; other < rank; other++) {
            if (cards[other] == cards[rank]) return "two ranks have the same card";
        }
    }
    return nullptr;
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
    *version = 22803;
    return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
    switch (result) {
        case ncclSuccess: return "no error";
        case ncclUnhandledCudaError: return "unhandled cuda error";
        case ncclInvalidArgument: return "invalid argument";
        case ncclInvalidUsage: return "invalid usage";
    }
    return "unknown result code";
}

const char* ncclGetLastError(ncclComm_t) { return "the stand-in wrote the reason to standard error"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    std::random_device random;
    *id = {};
    snprintf(id->internal, sizeof id->internal, "%s%08x%08x%08x", ID_PREFIX, random(), random(), random());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* handle, int ranks, ncclUniqueId id, int rank) {
    return nccl_call(__func__, [&] {
        current_context();
        check_no_capture_forbids();
        require(0 <= rank && rank < ranks, ncclInvalidArgument, "the rank is out of range");
        std::string name(id.internal, strnlen(id.internal, sizeof id.internal));
        require(name.rfind(ID_PREFIX, 0) == 0, ncclInvalidArgument, "the id is not from ncclGetUniqueId");
        const char* monitors = getenv("NCCL_RAS_ENABLE");
        if (!monitors || strcmp(monitors, "0")) die("NCCL would listen on port 28028: NCCL_RAS_ENABLE is not 0");
        auto communicator = std::make_shared<Communicator>(name, rank, ranks);
        const char* fault = fault_in_ranks(*communicator);
        if (fault) communicator->close();
        require(!fault, ncclInvalidUsage, fault);
        communicator->helper = std::thread(&Communicator::run_stream_for_others, communicator.get());
        *handle = Communicators::add(communicator);
    });
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
    return nccl_call(__func__, [&] {
        auto communicator = Communicators::take(handle);
        if (communicator->in_graphs.use_count() > 1) die("ncclCommAbort would hang: a graph still holds a collective");
        communicator->close();
    });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, int type, int operation, ncclComm_t handle,
                           CUstream stream) {
    return nccl_call(__func__, [&] {
        auto communicator = Communicators::get(handle);
        bool averages = operation == ncclAvg && communicator->ranks == 1;
        require(operation == ncclSum || averages, ncclInvalidArgument, "the stand-in only sums");
        Element element = element_of(type);
        Finish sum = [=](const auto& parts) { sum_in_ring(parts, element, count, to); };
        size_t bytes = count * bytes_of(element);
        queue(communicator, stream, {"an all-reduce", count, type, from, to, bytes, 0, sum, averages});
    });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, int type, ncclComm_t handle, CUstream stream) {
    return nccl_call(__func__, [&] {
        auto communicator = Communicators::get(handle);
        size_t bytes = count * bytes_of(element_of(type));
        Finish gather = [=](const auto& parts) {
            for (size_t rank = 0; rank < parts.size(); rank++) parts[rank].copy((char*)to + rank * bytes, bytes);
        };
        size_t all_bytes = communicator->ranks * bytes, own_offset = communicator->rank * bytes;
        queue(communicator, stream, {"an all-gather", count, type, from, to, all_bytes, own_offset, gather});
    });
}

}  // extern "C"
