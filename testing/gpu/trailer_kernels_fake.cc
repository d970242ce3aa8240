// Runs the trailers' real kernel bodies on the host, over the registered memory that only they use.

#include "dtensor/collectives/internal/nccl/trailer_kernels.h"
#include "dtensor/testing/gpu/machine.h"

namespace dtensor::testing::gpu {
namespace {

// Sizes by address, under the machine's lock.
std::map<const void*, size_t>& RegisteredMemory() {
  static auto* const registered = new std::map<const void*, size_t>;
  return *registered;
}

// Turns the job's addresses into the host's, after checking all that it may touch.
bool ResolveTrailerJob(Machine& machine, int device, nccl::TrailerJob& job) {
  const auto resolve = [&]<typename T>(T*& address, int64_t count) {
    address = reinterpret_cast<T*>(machine.Resolve(device, address, 0, count * sizeof(T)));
    return address != nullptr;
  };
  const auto registered = RegisteredMemory().find(job.verdict);
  if (registered == RegisteredMemory().end() ||
      registered->second < sizeof(nccl::Verdict) + (job.local_rank + 1) * sizeof(nccl::Finding)) {
    return machine.Violate("a GPU is given host memory that is not registered");
  }
  return resolve(job.links, job.link_count) && resolve(job.words, job.word_count()) &&
         resolve(job.histories, job.is_group() ? 1 : job.links[job.link_count - 1].rank + 1);
}

cudaError_t LaunchTrailerJob(const nccl::TrailerJob& job, cudaStream_t handle,
                             void (*body)(const nccl::TrailerJob&)) {
  return LaunchKernel(1, handle, [body, on_host = job](Machine& machine, int device) mutable {
    ++machine.counts(device).kernels_run;
    if (ResolveTrailerJob(machine, device, on_host)) body(on_host);
  });
}

}  // namespace
}  // namespace dtensor::testing::gpu

namespace dtensor::nccl {

cudaError_t LaunchStamp(const TrailerJob& job, cudaStream_t stream) {
  testing::gpu::NoteCall(job.is_group() ? "trailers of a group" : "trailers of pairs");
  return testing::gpu::LaunchTrailerJob(job, stream, [](const TrailerJob& on_host) {
    for (int thread = kTrailerThreads - 1; thread >= 0; --thread) on_host.Stamp(thread);
  });
}

cudaError_t LaunchJudge(const TrailerJob& job, cudaStream_t stream) {
  return testing::gpu::LaunchTrailerJob(job, stream, [](const TrailerJob& on_host) {
    for (int thread = kTrailerThreads - 1; thread >= 0; --thread) {
      if (on_host.FindsFault(thread)) return on_host.Report();
    }
  });
}

cudaError_t LoadTrailerKernels() { return cudaSuccess; }

}  // namespace dtensor::nccl

// NOLINTBEGIN(readability-identifier-naming): CUDA's names.
extern "C" {

cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned /*flags*/) {
  const dtensor::testing::gpu::Machine::Access machine;
  const bool is_new = dtensor::testing::gpu::RegisteredMemory().emplace(address, bytes).second;
  return is_new ? cudaSuccess : cudaErrorHostMemoryAlreadyRegistered;
}

cudaError_t cudaHostGetDevicePointer(void** on_gpu, void* address, unsigned /*flags*/) {
  const dtensor::testing::gpu::Machine::Access machine;
  *on_gpu = address;
  return dtensor::testing::gpu::RegisteredMemory().contains(address) ? cudaSuccess
                                                                     : cudaErrorInvalidValue;
}

cudaError_t cudaHostUnregister(void* address) {
  const dtensor::testing::gpu::Machine::Access machine;
  const bool was_there = dtensor::testing::gpu::RegisteredMemory().erase(address) > 0;
  return was_there ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
