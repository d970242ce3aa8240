#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/base/status_util.h"

namespace dtensor::cli {

// The command line, with its values still as they were typed.
struct Arguments {
  using Value = std::optional<std::string>;

  std::string command;
  // All that is printed if no command runs: the help, the version or a completion script.
  std::string text;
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

  Value backend;
  std::string repeat = "5";
  Value timeout;
  Value dump;
  bool share_gpus = false;

  // The checkpoints named, or the preset.
  std::array<std::string, 2> paths;
  Value config;
  std::vector<std::string> transforms;
  Value format;
  Value max_file_size;
  Value threads;
  bool partial = false;
  bool first_replica = false;
  bool hard_links = false;
  bool overwrite = false;
  bool no_sync = false;
  bool dry_run = false;

  // Of weight sync.
  bool is_link = false;
  std::string name;
  Value meet;
  std::string step = "0";

  std::string ranks;
  std::string grace = "5s";
  std::vector<std::string> program;

  // All of it, with the command's own name first.
  std::vector<std::string> line;
};

absl::StatusOr<Arguments> ParseArguments(int argc, const char* const* argv);

// Sets `value` to what `parse` makes of an option's text, if the option was given.
template <typename T, typename Parse>
absl::Status ReadOption(std::string_view option, const Arguments::Value& text, Parse parse,
                        T& value) {
  if (!text) return absl::OkStatus();
  DT_ASSIGN_OR_RETURN(value, WithContext(parse(*text), option));
  return absl::OkStatus();
}

absl::StatusOr<int> ParseInRange(std::string_view option, std::string_view text, int lowest,
                                 int highest);

}  // namespace dtensor::cli
