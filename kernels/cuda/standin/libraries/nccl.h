// The few types and constants of NCCL 2 that the stand-in needs. Its real header comes only in a 200 MB wheel.
#pragma once

enum ncclResult_t { ncclSuccess = 0, ncclUnhandledCudaError = 1, ncclInvalidArgument = 4, ncclInvalidUsage = 5 };

enum { ncclSum = 0, ncclAvg = 4 };
enum { ncclFloat16 = 6, ncclFloat32 = 7, ncclBfloat16 = 9 };

using ncclComm_t = struct ncclComm*;

struct ncclUniqueId {
    char internal[128];
};
