#pragma once

#include "dtensor/collectives/world.h"
#include "dtensor/tensor/internal/math/threads.h"

namespace dtensor::ops {

// While it lives, this thread's CPU maths uses the rank's share of the cores.
class RankThreads : math::ThreadScope {
 public:
  explicit RankThreads(World& world) : ThreadScope(PoolOf(world)) {}

 private:
  static ThreadPool& PoolOf(World& world) {
    auto& pool = world.Cache<std::optional<ThreadPool>>();
    return pool ? *pool : pool.emplace(world.communicator().compute_threads());
  }
};

}  // namespace dtensor::ops
