#pragma once

#include <nccl.h>

#include "dtensor/base/internal/shared_library.h"

// nccl.h, for a library that is loaded on first use.
namespace dtensor::nccl {

// Throws Error if the library can't be loaded. testing/gpu has a fake.
void* FindFunction(const char* name);

}  // namespace dtensor::nccl

#define DT_NCCL_FUNCTION(name) DT_LAZY_FUNCTION(::dtensor::nccl::FindFunction, name)

// A function that isn't listed fails to link.
#define ncclAllGather DT_NCCL_FUNCTION(ncclAllGather)
#define ncclAllReduce DT_NCCL_FUNCTION(ncclAllReduce)
#define ncclBroadcast DT_NCCL_FUNCTION(ncclBroadcast)
#define ncclCommAbort DT_NCCL_FUNCTION(ncclCommAbort)
#define ncclCommCount DT_NCCL_FUNCTION(ncclCommCount)
#define ncclCommDestroy DT_NCCL_FUNCTION(ncclCommDestroy)
#define ncclCommFinalize DT_NCCL_FUNCTION(ncclCommFinalize)
#define ncclCommGetAsyncError DT_NCCL_FUNCTION(ncclCommGetAsyncError)
#define ncclCommInitRankConfig DT_NCCL_FUNCTION(ncclCommInitRankConfig)
#define ncclCommSplit DT_NCCL_FUNCTION(ncclCommSplit)
#define ncclGetErrorString DT_NCCL_FUNCTION(ncclGetErrorString)
#define ncclGetLastError DT_NCCL_FUNCTION(ncclGetLastError)
#define ncclGetUniqueId DT_NCCL_FUNCTION(ncclGetUniqueId)
#define ncclGetVersion DT_NCCL_FUNCTION(ncclGetVersion)
#define ncclGroupEnd DT_NCCL_FUNCTION(ncclGroupEnd)
#define ncclGroupStart DT_NCCL_FUNCTION(ncclGroupStart)
#define ncclRecv DT_NCCL_FUNCTION(ncclRecv)
#define ncclReduceScatter DT_NCCL_FUNCTION(ncclReduceScatter)
#define ncclSend DT_NCCL_FUNCTION(ncclSend)
