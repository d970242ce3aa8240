#pragma once

#include <chrono>
#include <functional>
#include <type_traits>

#include "absl/status/status.h"
#include "dtensor/collectives/world.h"

#pragma GCC visibility push(default)

namespace dtensor {

struct RunOptions {
  enum class Mode { kProcesses, kThreads };

  // Processes are forked, so start them before other threads where you can.
  Mode mode = Mode::kProcesses;
  // shm, ucx between the hosts that `world` declares, or nccl with rank i on GPU i. A process that
  // has used CUDA can't fork ranks that use it.
  Backend backend = Backend::kShm;
  WorldOptions world = {};
  // Gives each rank its own cores, if there are enough. For a job that has the machine to itself.
  bool bind_to_cores = false;
  // After a failure, how long the other processes get to end by themselves before they are killed.
  std::chrono::milliseconds grace_period = std::chrono::seconds(10);
};

// Runs `body` on `count` ranks of this machine, and waits for all of them.
// Returns the first failure: a status returned, an exception thrown, or a death. Any of these
// poisons the world, so that the other ranks stop. No process outlives the caller.
absl::Status RunRanks(int count, const std::function<absl::Status(World&)>& body,
                      const RunOptions& options = {});

// For a body that returns nothing, and throws on failure.
template <typename Body>
  requires std::is_void_v<std::invoke_result_t<Body&, World&>>
absl::Status RunRanks(int count, Body body, const RunOptions& options = {}) {
  const auto returning_ok = [&body](World& world) {
    body(world);
    return absl::OkStatus();
  };
  return RunRanks(count, returning_ok, options);
}

}  // namespace dtensor

#pragma GCC visibility pop
