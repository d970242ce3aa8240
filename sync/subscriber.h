#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/state_dict.h"
#include "dtensor/sync/tensors.h"

#pragma GCC visibility push(default)

namespace dtensor {

// The same on every rank.
struct SubscriberOptions {
  // As the publisher's.
  std::string meet = {};
  // Of the tensors that have none, after the transforms. Their shapes come from the publisher.
  std::optional<std::string> layout = std::nullopt;
  // As for Reshard.
  std::vector<std::string> transforms = {};
  // The model's config.json, its folder, or "none". By default the publisher's, if it has one.
  std::optional<std::string> config = std::nullopt;
  // What a rank may use beyond its tensors. If what it receives fits, it writes nothing until all
  // has arrived, and so keeps its old version when the publisher dies.
  int64_t memory_budget = int64_t{256} << 20;
  // Between hosts, only the elements that changed travel, where that is faster.
  bool sends_changes = true;
  // Without it, a publisher on this host is reached through UCX, as if on another.
  bool shares_memory = true;
};

// One rank's totals.
struct SubscriberStats {
  // Read in place from the publisher's snapshots.
  int64_t bytes_copied = 0;
  // Received from the publisher as messages: whole elements, or their changes.
  int64_t bytes_received = 0;
  // Passed on by replicas in this job.
  int64_t bytes_relayed = 0;
  // Received from the publisher's GPUs.
  int64_t bytes_through_nccl = 0;
};

// Fills a job's tensors from the publisher of a name, in any layout and through any transform. The
// publisher may start later, and may be replaced. See docs/sync.md.
//
// All the ranks of the world make each call, and get the same status. The world must outlive it.
class Subscriber {
 public:
  // Keeps references to the tensors, and doesn't look for the publisher yet. A rank with tensors on
  // a GPU keeps a copy in host memory of those that don't come through NCCL.
  static absl::StatusOr<Subscriber> Create(World& world, const std::string& name,
                                           const StateDict& into,
                                           const SubscriberOptions& options = {});
  static absl::StatusOr<Subscriber> Create(World& world, const std::string& name,
                                           const SyncTensors& into,
                                           const SubscriberOptions& options = {});

  Subscriber(Subscriber&&) noexcept;
  Subscriber& operator=(Subscriber&&) noexcept;
  // Not collective.
  ~Subscriber();

  // Waits for a version that was published after its own, takes the latest, and returns its step.
  // It converts among f64, f32, f16 and bf16. `timeout` doesn't stop a transfer that is under way.
  //
  // DeadlineExceeded says that there was none, and that the tensors are as they were. After any
  // other failure, ask version(). A tensor that only one side has, or that has another shape, is an
  // InvalidArgument that names it, before anything is written.
  absl::StatusOr<int64_t> Pull(std::chrono::milliseconds timeout = std::chrono::minutes(10));

  // The step that the tensors hold whole, if any. Not collective, and thread-safe.
  std::optional<int64_t> version() const;
  // Not collective.
  SubscriberStats stats() const;

 private:
  class Impl;
  explicit Subscriber(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace dtensor

#pragma GCC visibility pop
