#pragma once

#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "dtensor/collectives/exchange.h"
#include "dtensor/collectives/nccl/operation.h"
#include "dtensor/tensor/stream.h"

// From <nccl.h>.
struct ncclComm;  // NOLINT(readability-identifier-naming)

namespace dtensor::nccl {

// One rank's NCCL communicators: the world's, which is number 0, and those split from it. They are
// non-blocking, so a thread holds the lock only for a moment, and another can abort them whenever
// it gets the lock. Methods throw Error, also once they are aborted.
class Comms {
 public:
  static constexpr int kWorld = 0;

  // For Open, by one rank.
  static void CheckVersion();
  static std::string MakeId();
  static size_t IdBytes();

  Comms() = default;
  ~Comms() { Abort(); }

  // Collective, on the current device.
  void Open(std::string_view id, int rank, int size);

  int count() const { return static_cast<int>(groups_.size()); }
  // World ranks, in increasing order, which is that of their ranks in the communicator.
  const std::vector<int>& members(int comm) const { return groups_[comm].members; }
  // Every member of the group gets the same answer.
  std::optional<int> Find(const Exchange::Collective& collective) const;
  // Every rank of the world gets the same answer.
  bool WantsSplit(const Exchange::Collective& collective) const;
  // Collective over the world, with no operation under way.
  void Split(const Exchange::Collective& collective);

  // As one group. It returns once they are on the stream.
  void Launch(int comm, absl::Span<const Operation> operations, absl::Span<std::byte* const> bases,
              CudaStream stream);

  // These two are for any thread, and don't throw. Abort ends what is running, unfinished; the
  // other methods fail at once, without waiting for that.
  absl::Status AsyncError();
  void Abort();

  // Ends them in good order, if that takes no longer than `timeout`.
  void Close(std::chrono::milliseconds timeout);

 private:
  using Clock = std::chrono::steady_clock;

  struct Group {
    std::vector<int> members;
    uint64_t partition;
  };

  std::unique_lock<std::mutex> LockToUse(int comm);
  void Settle(int comm, std::string_view what, std::optional<Clock::time_point> deadline = {});

  int rank_ = 0;
  std::vector<Group> groups_;
  std::mutex mutex_;
  std::vector<ncclComm*> handles_;
  int gpu_ = 0;
  // The only one whose call may be in progress.
  int last_used_ = kWorld;
  // NCCL writes it from a thread of its own.
  const std::shared_ptr<ncclComm*> splitting_ = std::make_shared<ncclComm*>();
  bool is_aborted_ = false;
};

}  // namespace dtensor::nccl
