#pragma once

#include <chrono>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "dtensor/collectives/exchange.h"
#include "dtensor/collectives/internal/nccl/operation.h"
#include "dtensor/tensor/stream.h"

// From <nccl.h>.
struct ncclComm;  // NOLINT(readability-identifier-naming)

namespace dtensor::nccl {

// One rank's NCCL communicators: the world's, which is number 0, and those of smaller groups.
// Methods throw Error, also once they are aborted.
//
// A non-blocking communicator starts a thread for every launch. A blocking one doesn't, but keeps
// its caller inside NCCL while it connects to a peer, and aborting it would free it under that
// caller. So the calls run on blocking communicators, which are all split from a non-blocking root
// that carries no data. With `splitShare` they have the root's abort flag, which every wait of NCCL
// for a peer polls. Joining and splitting are calls on the root, and can be aborted at any point.
// Aborting the root also ends the others' kernels and frees their caller, and only once that has
// returned are they aborted themselves.
class Comms {
 public:
  static constexpr int kWorld = 0;
  // Each may take hundreds of megabytes of the GPU.
  static constexpr int kMost = 17;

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

  // As one group. It returns once they are on the stream, which waits for a peer only if NCCL must
  // first connect to it.
  void Launch(int comm, absl::Span<const Operation> operations, absl::Span<std::byte* const> bases,
              CudaStream stream);

  // These two are for any thread, and don't throw. Abort ends what is running, unfinished; the
  // other methods fail at once, without waiting for that.
  absl::Status AsyncError();
  void Abort();

  // Ends them in good order, if that takes no longer than `timeout`.
  void Close(std::chrono::milliseconds timeout);

 private:
  struct Group {
    std::vector<int> members;
    uint64_t partition;
  };

  // What an abort needs, which may outlast this object.
  struct Shared {
    // Held inside a blocking call, and taken before `mutex_`.
    std::mutex launching;
    // NCCL writes it from a thread of its own.
    ncclComm* splitting = nullptr;
  };

  // The thread that aborts or closes. It selects the GPU in advance, since CUDA may block any call
  // while a kernel is stuck.
  class Ender {
   public:
    explicit Ender(int gpu);
    ~Ender();

    // Only once. NCCL's teardown can wait for a stalled peer for ever, and is then left running.
    bool RunForAtMost(std::chrono::milliseconds longest, std::function<void()> work);

   private:
    using Task = std::packaged_task<void()>;

    std::promise<Task> task_;
    std::thread thread_;
  };

  void AddGroup(Group group, std::string_view what);
  std::unique_lock<std::mutex> LockToUse();
  void Settle(ncclComm* handle, std::string_view what);

  int rank_ = 0;
  // For whoever takes the handles away.
  std::optional<Ender> ender_;
  std::vector<Group> groups_;
  const std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  // Over the rest. It is never held while NCCL waits for a peer.
  std::mutex mutex_;
  // The root, and then one for each group.
  std::vector<ncclComm*> handles_;
  bool is_aborted_ = false;
};

}  // namespace dtensor::nccl
