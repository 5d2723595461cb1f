// Every kernel, as one module.
#include "attention.cuh"
#include "exercise.cuh"
#include "kv_cache.cuh"
#include "matmul.cuh"
#include "moe.cuh"
#include "quantized.cuh"
#include "rowwise.cuh"
#include "sample.cuh"
