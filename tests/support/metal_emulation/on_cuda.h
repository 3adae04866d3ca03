// Metal's execution model in CUDA, where a warp is a simdgroup.
#include <cuda_fp16.h>
#include <stdint.h>

#define FUNCTION __device__ __forceinline__
#define METHOD FUNCTION
#define threadgroup __shared__
#include "types.h"

FUNCTION float simd_shuffle(float x, ushort lane) {
    return __shfl_sync(~0u, x, lane);
}

FUNCTION float simd_sum(float x) {
    for (int distance = 16; distance; distance /= 2)
        x += __shfl_xor_sync(~0u, x, distance);
    return x;
}

FUNCTION float simd_max(float x) {
    for (int distance = 16; distance; distance /= 2)
        x = fmaxf(x, __shfl_xor_sync(~0u, x, distance));
    return x;
}

FUNCTION void simdgroup_barrier(mem_flags) {
    __syncwarp();
}

FUNCTION void threadgroup_barrier(mem_flags) {
    __syncthreads();
}

namespace fast {
FUNCTION float exp2(float x) {
    return exp2f(x);
}
} // namespace fast

#define thread_index_in_threadgroup threadIdx.x
#define thread_index_in_simdgroup (threadIdx.x % 32)
#define simdgroup_index_in_threadgroup (threadIdx.x / 32)
#define threadgroup_position_in_grid blockIdx
#define threadgroups_per_grid gridDim
