#pragma once

// Compiled for the GPU by nvcc, and by the host's compiler.
#if defined(__CUDACC__)
#define DT_HOST_DEVICE __host__ __device__ __forceinline__
#define DT_UNROLL _Pragma("unroll")
#define DT_NO_UNROLL _Pragma("unroll 1")
#else
#define DT_HOST_DEVICE inline
#define DT_UNROLL
#define DT_NO_UNROLL
#endif
