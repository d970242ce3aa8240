#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/options.h"
#include "dtensor/placement/layout.h"

#pragma GCC visibility push(default)

namespace dtensor {

class World;

// What Reshard writes; see docs/checkpoints.md.
enum class CheckpointFormat : uint8_t { kRanks, kHf, kDcp };

std::string_view ToString(CheckpointFormat format);
absl::StatusOr<CheckpointFormat> ParseCheckpointFormat(std::string_view name);

// The options of `dtensor reshard`, whose flags the errors name.
struct ReshardOptions {
  // Short text, a preset like "tp=4:llama", JSON, or a file.
  std::optional<std::string> to = std::nullopt;
  // The path of a plan, in place of `to` and `transforms`.
  std::optional<std::string> plan = std::nullopt;
  // Each is a preset's name, JSON, or a file. They run in order, before the layout applies.
  std::vector<std::string> transforms = {};
  // By default ranks if there is a layout, and otherwise hf.
  std::optional<CheckpointFormat> format = std::nullopt;
  // For hf and dcp. A tensor or a chunk that is larger gets a file to itself.
  int64_t max_file_size = 5'000'000'000;
  // Replaces the checkpoint at the destination. Other files there stay.
  bool overwrite = false;
  // Waits until the result is on the disk before it is renamed into place.
  bool sync = true;
  // Only reports what would be written.
  bool dry_run = false;
  OpenOptions source = {};
  StreamingOptions streaming = {};
  // Makes the call collective: all its ranks share the work, on a file system that they share.
  World* world = nullptr;
  // Called with each warning, before anything is written.
  std::function<void(const std::string&)> on_warning = nullptr;
  // Rank files that would be identical become links to one, so that writing to one changes all.
  bool hard_links = false;
};

// What Reshard wrote, or in a dry run would write.
struct ReshardReport {
  struct Entry {
    std::string name;
    Shape shape;
    std::string_view stored_type;
    int64_t source_chunks;
    // Each is empty where the tensor is whole, or the format records no layout.
    std::optional<Layout> from;
    std::optional<Layout> to;
  };
  struct File {
    std::string name;
    int64_t bytes;
    // Empty unless it is a hard link to that file.
    std::string same_as;
  };

  std::string source_format;
  CheckpointFormat format;
  std::vector<Entry> tensors = {};
  // Those that hold tensors.
  std::vector<File> files = {};
  std::vector<std::string> transforms = {};
  std::vector<std::string> warnings = {};
  // Of all the files, and of the destination's file system beforehand.
  int64_t bytes_needed = 0;
  int64_t bytes_free = 0;
  // Of the source's tensors, by all ranks.
  int64_t bytes_read = 0;
  // The source's files that don't come along, by their paths within it.
  std::vector<std::string> left_out = {};
};

// Rewrites a checkpoint in another layout or format, in fixed memory. The source is only read, and
// the destination appears whole or not at all.
absl::StatusOr<ReshardReport> Reshard(const std::string& source, const std::string& destination,
                                      const ReshardOptions& options = {});

}  // namespace dtensor

#pragma GCC visibility pop
