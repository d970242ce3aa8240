// The part of the CUDA runtime that this project and its tests call.

#include <cstdio>
#include <cstring>

#include "dtensor/testing/gpu/machine.h"

using dtensor::testing::gpu::Machine;
using dtensor::testing::gpu::Point;
using dtensor::testing::gpu::Work;

struct CUmemPoolHandle_st {  // NOLINT(readability-identifier-naming)
  int device;
};

namespace {

constexpr size_t kLargestAllocation = size_t{8} << 30;

thread_local bool has_context = false;

int GetContext(void** context) {
  *context = has_context ? &has_context : nullptr;
  return 0;
}

cudaError_t Await(Machine::Access& machine, Point point, int device) {
  ++machine->counts(device).host_waits;
  Machine::Demand(point);
  machine.WaitUntil([&] { return Machine::IsReached(point); });
  return machine->StickyError(device);
}

// Handles stay valid until the process ends.
template <typename T>
T* Keep(T value) {
  static auto* const kept = new std::deque<T>;
  return &kept->emplace_back(value);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): CUDA's names.
extern "C" {

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorIllegalAddress) return "an illegal memory access was encountered";
  if (error == cudaErrorInitializationError) return "initialization error";
  return error == cudaErrorNoDevice ? "no CUDA-capable device is detected" : "refused by the fake";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int* version) { return *version = 0, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaGetDeviceCount(int* count) {
  if (Machine::IsInherited()) return cudaErrorInitializationError;
  *count = Machine::Access()->device_count();
  return *count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaGetDevice(int* device) {
  if (Machine::IsInherited()) return cudaErrorInitializationError;
  *device = Machine::CurrentDevice();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (Machine::IsInherited()) return cudaErrorInitializationError;
  if (device < 0 || device >= Machine::Access()->device_count()) return cudaErrorInvalidDevice;
  ++Machine::Access()->counts(device).selections;
  Machine::CurrentDevice() = device;
  has_context = true;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* /*result*/) {
  if (std::strcmp(name, "cuCtxGetCurrent") != 0) return cudaErrorInvalidValue;
  *function = reinterpret_cast<void*>(GetContext);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  return std::snprintf(id, length, "0000:%02X:00.0", device) < length ? cudaSuccess
                                                                      : cudaErrorInvalidValue;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  const Machine::Access machine;
  if (flags != cudaStreamNonBlocking) machine->Violate("a stream waits for the default stream");
  *stream = machine->MakeStream(Machine::CurrentDevice());
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Machine::Access machine;
  stream->is_destroyed = true;
  return cudaSuccess;
}

cudaError_t cudaStreamGetId(cudaStream_t handle, unsigned long long* id) {
  const CUstream_st* stream = Machine::Access()->StreamOf(handle, Machine::CurrentDevice());
  *id = reinterpret_cast<uintptr_t>(stream);
  return stream != nullptr ? cudaSuccess : cudaErrorInvalidResourceHandle;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  Machine::Access machine;
  CUstream_st* stream = machine->StreamOf(handle, Machine::CurrentDevice());
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  return Await(machine, Machine::EndOf(stream), stream->device);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned /*flags*/) {
  const Machine::Access machine;
  CUstream_st* stream = machine->StreamOf(handle, Machine::CurrentDevice());
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  machine->Enqueue(stream, Work{.after = event->point});
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  const Machine::Access machine;
  ++machine->counts(Machine::CurrentDevice()).events_made;
  *event = Keep(CUevent_st{Machine::CurrentDevice()});
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  const Machine::Access machine;
  CUstream_st* stream = machine->StreamOf(handle, event->device);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  event->point = Machine::EndOf(stream);
  return cudaSuccess;
}

// Whoever asks will ask again, so the work is then done.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Machine::Access machine;
  Machine::Demand(event->point);
  machine->Pump();
  return Machine::IsReached(event->point) ? machine->StickyError(event->device) : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Machine::Access machine;
  return Await(machine, event->point, event->device);
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  if (properties->allocType != cudaMemAllocationTypePinned ||
      properties->location.type != cudaMemLocationTypeDevice) {
    return cudaErrorInvalidValue;
  }
  const Machine::Access machine;
  *pool = Keep(CUmemPoolHandle_st{properties->location.id});
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t /*pool*/, cudaMemPoolAttr /*attribute*/,
                                    void* /*value*/) {
  return cudaSuccess;
}

cudaError_t cudaMallocFromPoolAsync(void** address, size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t handle) {
  const Machine::Access machine;
  CUstream_st* stream = machine->StreamOf(handle, pool->device);
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  if (const cudaError_t error = machine->StickyError(stream->device)) return error;
  if (bytes > kLargestAllocation) return cudaErrorMemoryAllocation;
  *address = machine->Allocate(stream, bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t handle) {
  const Machine::Access machine;
  CUstream_st* stream = machine->StreamOf(handle, Machine::CurrentDevice());
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  machine->Free(stream, address);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  *address = Machine::Access()->AllocatePinned(bytes);
  return cudaSuccess;
}

// Pageable memory is read at once, and pinned memory when the stream gets there. Both are written
// late.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t handle) {
  const Machine::Access machine;
  CUstream_st* stream = machine->StreamOf(handle, Machine::CurrentDevice());
  if (stream == nullptr) return cudaErrorInvalidResourceHandle;
  if (Machine::IsDeviceAddress(to) == (kind == cudaMemcpyDeviceToHost) ||
      Machine::IsDeviceAddress(from) == (kind == cudaMemcpyHostToDevice)) {
    machine->Violate("a copy's direction doesn't match its addresses");
    return cudaErrorInvalidValue;
  }
  ++machine->counts(stream->device).copies;
  std::string read;
  const auto size = static_cast<int64_t>(bytes);
  const bool is_pageable = kind != cudaMemcpyDeviceToDevice &&
                           !machine->IsPinned(kind == cudaMemcpyHostToDevice ? from : to, 0, size);
  machine->counts(stream->device).pageable_copies += is_pageable ? 1 : 0;
  const bool is_read = is_pageable && kind == cudaMemcpyHostToDevice;
  if (is_read) read.assign(static_cast<const char*>(from), bytes);
  machine->Enqueue(stream, [=, self = &*machine, read = std::move(read)] {
    void* target = kind == cudaMemcpyDeviceToHost ? to : self->Resolve(stream->device, to, 0, size);
    const void* source = read.data();
    if (!is_read) source = self->Resolve(stream->device, from, 0, size);
    if (target != nullptr && source != nullptr) std::memcpy(target, source, bytes);
  });
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
