#pragma once

// Compiled for the GPU by nvcc, and by the host's compiler.
#if defined(__CUDACC__)
#define DT_HOST_DEVICE __host__ __device__ __forceinline__
#define DT_UNROLL _Pragma("unroll")
#else
#define DT_HOST_DEVICE inline
#define DT_UNROLL
#endif
