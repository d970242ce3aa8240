#pragma once

#include <atomic>
#include <string>

#include "dtensor/collectives/internal/bootstrap/backends.h"
#include "dtensor/collectives/internal/nccl/trailers.h"
#include "dtensor/collectives/internal/nccl/watchdog.h"
#include "dtensor/tensor/internal/cuda/cuda_gpu.h"

namespace dtensor::nccl {

// One rank's GPU, streams and communicators, from joining to leaving. Methods throw Error.
class Connection {
 public:
  Connection(JoiningRank member, const WorldOptions& options);
  // Waits for the calls under way, and for the other ranks of the host to leave.
  ~Connection();

  // Picks the GPU, makes it the thread's current one, and meets the other ranks. Divides `hosts`
  // by the real ones.
  void Open(Hosts& hosts);

  const Membership& membership() const { return member_.membership; }
  cuda::CudaGpu& gpu() const { return *gpu_; }
  // For every NCCL call, and for the kernels that run beside them.
  CudaStream stream() const { return stream_; }
  CudaStream kernel_stream() const { return kernel_stream_; }
  CallLog& call_log() { return call_log_; }
  Comms& comms() { return comms_; }
  Watchdog& watchdog() { return *watchdog_; }
  // Null if the world has one host.
  Trailers* trailers() { return trailers_ ? &*trailers_ : nullptr; }

  // OK, or the world's first failure, with all that this host's GPUs have found by now. For the
  // program's eyes. Thread-safe.
  absl::Status status() const;
  void Poison(const absl::Status& cause) const;

 private:
  int PickGpu() const;
  std::string AgreeOnId();
  void FindHosts(Hosts& hosts);
  bool AwaitDepartures() const;
  void EndGuard();

  JoiningRank member_;
  const std::chrono::milliseconds timeout_;
  const bool shares_gpus_;
  cuda::CudaGpu* gpu_ = nullptr;
  CudaStream stream_ = nullptr;
  CudaStream kernel_stream_ = nullptr;
  CallLog call_log_;
  Comms comms_;
  std::optional<Trailers> trailers_;
  std::optional<Watchdog> watchdog_;
  bool is_open_ = false;
  mutable std::atomic<bool> has_reported_ = false;
};

}  // namespace dtensor::nccl
