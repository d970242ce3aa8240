#pragma once

#include <sched.h>

#include <memory>

#include "absl/types/span.h"
#include "dtensor/collectives/internal/host/segment.h"

namespace dtensor {

// The cores that a rank may run on, and how many ranks run on them, itself included.
struct CoreShare {
  static cpu_set_t Allowed();
  // `all` has the cores of each rank on the machine.
  static CoreShare Of(const cpu_set_t& own, absl::Span<const cpu_set_t> all);

  // Without one, a rank that spins only delays the peer that it waits for.
  bool has_own_core() const { return cores >= ranks; }

  int cores;
  int ranks;
};

// A rank's place among those that share its host's segment.
struct Membership {
  int world_rank() const { return segment->WorldRank(local_rank); }
  std::chrono::milliseconds timeout() const { return segment->state(local_rank).timeout; }

  std::shared_ptr<Segment> segment;
  int local_rank;
  int world_size;
  CoreShare cores;
};

}  // namespace dtensor
