#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/collectives/communicator.h"
#include "dtensor/mesh/hosts.h"

#pragma GCC visibility push(default)

namespace dtensor {

// The most ranks that share memory on one machine.
inline constexpr int kMaxLocalRanks = 1024;

// The same on every rank.
struct WorldOptions {
  // How long a rank waits for another that shows no progress, before it poisons the world.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  // What a redistribution may use on a rank beyond its source and its result.
  int64_t memory_budget = int64_t{256} << 20;
  // How far ahead of their use a model gathers its fully sharded parameters; it may hold one more.
  // With 0, no collective of a model overlaps with its computation.
  int64_t overlap_bytes = int64_t{64} << 20;
  // Which ranks plans treat as sharing a host. JoinWorld finds the real hosts, and divides them
  // further by these.
  Hosts hosts = {};
  // Freed memory that a rank keeps for reuse. If negative, the ranks of a host share a quarter of
  // its memory.
  int64_t idle_pool_bytes = -1;
  // Threads per rank for large copies and maths. If 0, the cores divided by the local ranks, at
  // least one.
  int compute_threads = 0;
  // The buffer, per peer, through which tensors outside the arena are sent.
  int64_t pipe_bytes = int64_t{256} << 10;
  // Lets the kernel copy long runs of such tensors once, with process_vm_readv, where the system
  // allows that and it is quicker.
  bool reads_private_memory = true;
  // Ranks always compare their calls, but NCCL ranks on different hosts do so after the data, so
  // the error comes later, and for calls of different sizes perhaps only at the deadline. With this
  // they compare first too, and the call itself fails. It blocks the host until each such call has
  // ended.
  bool check_calls = false;
  // Lets NCCL ranks share a GPU, by making NCCL take them for different hosts. Slow: for tests.
  bool share_gpus = false;
  // The most that a rank's arena may hold; if 0, all the memory there is. Every rank of a host
  // reserves addresses for all their arenas, so a program with many worlds should limit it.
  int64_t arena_bytes = 0;
};

// One rank's membership of a job: its number, its memory, its communicator and its caches. Nothing
// about a rank is global, because ranks may be threads. Use a World from one thread at a time.
//
// An error that all ranks compute alike, such as a bad layout, leaves the world usable. Any other
// poisons it: pending and later calls, on every rank, return the first cause.
class World {
 public:
  // Internal: JoinWorld and RunRanks make worlds.
  World(std::unique_ptr<Transport> transport, WorldOptions options);

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(ranks_.size()); }
  // 0 to size() - 1: the group of all ranks.
  const std::vector<int>& ranks() const { return ranks_; }
  const WorldOptions& options() const { return options_; }
  const Hosts& hosts() const { return options_.hosts; }

  Backend backend() const { return communicator_.backend(); }
  // Where results live: the CPU, or this rank's GPU.
  Device device() const { return allocator().device(); }
  // "rank 1 of 8 on 2 hosts, with nccl on cuda:1".
  std::string ToString() const;

  // The arena, whose tensors other ranks read in place, or the GPU's pool. Its tensors may outlive
  // the world.
  Allocator& allocator() const { return communicator_.allocator(); }
  Communicator& communicator() { return communicator_; }
  CommunicatorStats stats() const { return communicator_.stats(); }

  // Waits for every call issued so far, and on a GPU for the current stream. Returns status().
  absl::Status Synchronize() { return communicator_.WaitForAll(); }
  // OK, or the first cause of failure.
  absl::Status status() const { return communicator_.status(); }
  // Tells the other ranks that this one can't go on. Returns the first cause.
  absl::Status Poison(const absl::Status& cause) { return communicator_.Poison(cause); }
  // Changes this rank's timeout, for the call that is running too. Thread-safe. Not on nccl.
  absl::Status SetTimeout(std::chrono::milliseconds timeout) {
    return communicator_.SetTimeout(timeout);
  }
  // Whether that rank is known to have died or to have ended its world. Thread-safe. Only shm and
  // ucx find that out between calls.
  bool HasGone(int rank) { return communicator_.HasGone(rank); }

  // Internal. This rank's one object of type T, made on first use. Later layers keep their caches
  // here.
  template <typename T>
  [[gnu::visibility("hidden")]] T& Cache() {
    // Its address names the type, faster than typeid does.
    static char key;
    for (const auto& [known, cache] : caches_) {
      if (known == &key) return *static_cast<T*>(cache.get());
    }
    return *static_cast<T*>(caches_.emplace_back(&key, std::make_shared<T>()).second.get());
  }

 private:
  const WorldOptions options_;
  Communicator communicator_;
  const int rank_;
  std::vector<int> ranks_;
  std::vector<std::pair<const char*, std::shared_ptr<void>>> caches_;
};

}  // namespace dtensor

#pragma GCC visibility pop
