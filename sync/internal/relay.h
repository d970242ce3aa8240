#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/sync/internal/targets.h"

namespace dtensor::sync {

// Passes each replica's share of the targets on to the others, by the planner.
class Relay {
 public:
  // Throws Error.
  Relay(World& world, const std::vector<Target>& targets);

  // Collective.
  absl::Status Run() const;
  // What this rank receives.
  int64_t bytes() const { return bytes_; }

 private:
  struct Batch {
    std::vector<DTensor> from;
    std::vector<DTensor> to;
  };

  // By replica group, which gives all ranks one order.
  std::map<std::vector<int>, Batch> batches_;
  int64_t bytes_ = 0;
};

}  // namespace dtensor::sync
