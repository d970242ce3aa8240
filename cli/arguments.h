#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace dtensor::cli {

// The command line, with its values still as they were typed.
struct Arguments {
  enum class Command { kHelp, kShow, kPlan, kRun };
  using Value = std::optional<std::string>;

  Command command = Command::kHelp;
  std::string help;
  bool json = false;

  Value shape;
  Value dtype;
  Value tensors;

  std::string layout;
  Value from;
  Value to;
  Value plan;
  Value ranks_per_host;
  Value memory;
  Value svg;

  Value rank;
  bool transfers = false;
  Value intra_host_latency;
  Value intra_host_bandwidth;
  Value inter_host_latency;
  Value inter_host_bandwidth;

  std::string backend = "shm";
  std::string repeat = "5";
  Value timeout;
  Value dump;
};

absl::StatusOr<Arguments> ParseArguments(int argc, const char* const* argv);

}  // namespace dtensor::cli
