#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/state_dict.h"
#include "dtensor/sync/tensors.h"

#pragma GCC visibility push(default)

namespace dtensor {

struct PublisherOptions {
  // For subscribers on other hosts: a folder that both jobs see, or "tcp://HOST:PORT", where HOST
  // is that of the publisher's rank 0. If empty, they meet on this host.
  std::string meet = {};
  // Of the tensors that have none: short text, a preset like "tp=4:llama", JSON, or a file.
  std::optional<std::string> layout = std::nullopt;
  // The model's config.json, or its folder. Subscribers that name none get this one.
  std::optional<std::string> config = std::nullopt;
  // The copies of its shard that a rank keeps in host memory. With 2, a pull can finish while the
  // next version is written. With 1, it starts again. With 0, Publish waits for the subscribers,
  // and sends from GPU to GPU where NCCL can.
  int snapshots = 2;
  // With no snapshots: Publish waits for every subscriber that has ever asked for a version and
  // still runs, and for at least this many.
  int subscribers = 1;
  // For replies on their way to subscribers.
  int64_t memory_budget = int64_t{256} << 20;
  // Fills `to` with the values of this rank's part of a tensor. The tensors that were given then
  // only say shapes and dtypes, and which are tied. For memory that dtensor can't reach.
  std::function<absl::Status(const std::string& name, const Tensor& to)> read = nullptr;
};

// Offers a job's tensors to the subscribers of a name, which are other jobs. It serves them on a
// thread of its own, and nothing that they do holds it up. See docs/sync.md.
//
// All the ranks of the world make each call, and get the same status. The world must outlive it.
class Publisher {
 public:
  // Keeps references to the tensors. Ranks may pass different ones, as pipeline stages do. Tensors
  // that share their memory are tied, and are copied and sent once.
  static absl::StatusOr<Publisher> Create(World& world, const std::string& name,
                                          const StateDict& state,
                                          const PublisherOptions& options = {});
  static absl::StatusOr<Publisher> Create(World& world, const std::string& name,
                                          const SyncTensors& tensors,
                                          const PublisherOptions& options = {});
  // Each Publish reads the checkpoint, with a share of the tensors for each rank.
  static absl::StatusOr<Publisher> Create(World& world, const std::string& name,
                                          const Checkpoint& checkpoint,
                                          PublisherOptions options = {});

  Publisher(Publisher&&) noexcept;
  Publisher& operator=(Publisher&&) noexcept;
  // Not collective. Pulls from other hosts that are under way get up to a minute to finish.
  ~Publisher();

  // Makes the tensors' values the latest version, under any number. They may change once it
  // returns. With no snapshots it waits for the subscribers, up to `timeout`, and returns how many
  // took the version. Otherwise it returns 0.
  absl::StatusOr<int> Publish(int64_t step,
                              std::chrono::milliseconds timeout = std::chrono::minutes(1));

 private:
  class Impl;
  explicit Publisher(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace dtensor

#pragma GCC visibility pop
