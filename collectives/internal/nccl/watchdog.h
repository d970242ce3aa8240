#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "dtensor/collectives/internal/nccl/call_log.h"
#include "dtensor/collectives/internal/nccl/comms.h"
#include "dtensor/tensor/internal/gpu.h"

namespace dtensor::nccl {

// An NCCL kernel waits for its peers for ever. This watches the calls that are under way,
// poisons the world when one can't end or its trailer was bad, and aborts the communicators of a
// poisoned world, which frees whoever waits for them.
class Watchdog {
 public:
  Watchdog(const Membership& membership, CallLog& call_log, Comms& comms,
           std::chrono::milliseconds timeout);

  // Around each launch. The call is under way until `ended` is reached.
  void Begin(std::string_view description);
  void End(StreamMark ended);

  // Adds the rank and the call to an error of CUDA or NCCL, or names the death that is behind it.
  absl::Status Explain(const absl::Status& error);

 private:
  using Clock = std::chrono::steady_clock;

  struct Call {
    std::array<char, 256> description;
    bool is_launched;
    StreamMark ended;
  };
  // When the host runs further ahead than this, its latest calls are watched as one.
  static constexpr uint64_t kMostCalls = 128;

  // Returns false once it is time to stop.
  bool Nap(std::unique_lock<std::mutex>& lock, const std::stop_token& stop);
  // On two threads, since CUDA may block the one that calls it while a kernel is stuck.
  void RetireCalls(const std::stop_token& stop);
  void Watch(const std::stop_token& stop);
  absl::Status Diagnose();
  RankInCall Self() const;

  const Membership membership_;
  CallLog& call_log_;
  Comms& comms_;
  const std::chrono::milliseconds timeout_;

  std::mutex mutex_;
  std::condition_variable_any stopped_;
  std::array<Call, kMostCalls> calls_ = {};
  uint64_t oldest_ = 0;
  uint64_t next_ = 0;
  Clock::time_point oldest_since_;
  std::jthread watcher_;
  std::jthread retirer_;
};

}  // namespace dtensor::nccl
