#pragma once

#include <string>

#include "dtensor/cli/workload.h"
#include "dtensor/collectives/world.h"

namespace dtensor::cli {

// What `dtensor run` asks of its ranks.
struct Job {
  const Workload& workload;
  int64_t repeats;
  Arguments::Value dump;
};

// Plain bytes, so that it can pass between ranks and processes.
struct Outcome {
  int64_t bytes_received;
  int64_t cross_host_bytes;
  int64_t synchronizations;
  // Of the slowest rank.
  double median_seconds;
  // Empty if every element was right.
  char difference[1000];
};

// Collective. Fills the sources, redistributes, checks and times. Every rank gets the outcome of
// all.
absl::StatusOr<Outcome> RunJob(World& world, const Job& job);

std::string DumpPath(const std::string& folder, int rank);

}  // namespace dtensor::cli
