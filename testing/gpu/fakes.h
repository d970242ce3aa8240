#pragma once

#include <cstdint>
#include <string>
#include <vector>

// Fakes of the CUDA runtime, of our kernels' launches and of NCCL, which run on host memory and
// are stricter than the real ones:
//
// - Nothing runs until the host or a peer waits for it, and then the newest work goes first, so a
//   missing event gives wrong values.
// - Device addresses can't be read by the host. New memory holds garbage, and every access is
//   checked against the allocations that are live at that point of the stream.
// - A GPU runs one NCCL kernel at a time, and a send ends only once it is received, so a wrong
//   order deadlocks. A dead peer gives no error.
// - A non-blocking call starts a thread, and reaches its stream only after it has been polled. A
//   blocking one waits for each peer that it is the first to use, until that comes or is aborted.
// - An aborted kernel receives nothing more, and still sends: garbage, if it is a collective.
// - After a bad access, a GPU refuses all work. A process that is forked after CUDA has started
//   can't use it.
// - A warp has 32 lanes, a vector must be aligned, a kernel stores the GPU's NaN, and float8
// products sum as Hopper's.
//
// There are FAKE_GPU_COUNT GPUs, by default 8, of which the even ones have float8 products. Ranks
// may be threads or processes.
namespace dtensor::testing::gpu {

// cuBLASLt has no algorithm for a result this wide.
inline constexpr int64_t kColumnsWithNoMatmul = 29;

// The contracts broken since the last call. Each is also printed when it happens. It mends the
// GPUs.
std::vector<std::string> TakeViolations();

// One GPU's totals.
struct Counts {
  Counts operator-(const Counts& before) const;

  int64_t allocations = 0;
  int64_t live_allocations = 0;
  // Allocations that took more memory than was ever in use before.
  int64_t pool_growths = 0;
  int64_t pinned_allocations = 0;
  int64_t events_made = 0;
  int64_t selections = 0;
  int64_t host_waits = 0;
  int64_t copies = 0;
  // To or from host memory that is not pinned. CUDA may make the host wait for those.
  int64_t pageable_copies = 0;
  int64_t kernels_launched = 0;
  int64_t kernels_run = 0;
  // What the maths kernels have run an element at a time, and in vectors.
  int64_t scalar_elements = 0;
  int64_t vector_elements = 0;
  int64_t matmul_searches = 0;
  int64_t sends = 0;
  int64_t collectives = 0;
  int64_t splits = 0;
  int64_t live_communicators = 0;
  int64_t threads_started = 0;
};
Counts CountsOf(int device);

// Runs whatever a GPU can run by now, whether or not anyone waits for it.
void RunAllThatCan(int device);

}  // namespace dtensor::testing::gpu
