#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/status.h"

#pragma GCC visibility push(default)

namespace dtensor {

// How a checkpoint is understood.
struct OpenOptions {
  // The layout of bare per-rank files: short text, a preset like "tp=4:llama", JSON, or a file.
  std::optional<std::string> from = std::nullopt;
  // The model's config.json or params.json, its folder, or "none". By default the one beside the
  // weights.
  std::optional<std::string> config = std::nullopt;
  // Accepts what looks like only a part of a checkpoint: one rank's file, or a model that lacks a
  // tensor.
  bool partial = false;
  // Where ranks saved the same thing, takes the first one's without comparing the others.
  bool first_replica = false;
  // Leaves `from` aside unless the source is bare rank files. Otherwise it must agree with the
  // source.
  bool from_only_if_needed = false;
};

// How a checkpoint's values are gone through.
struct StreamingOptions {
  // For buffers, over all threads.
  int64_t memory_budget = int64_t{256} << 20;
  // If 0, the cores, up to 8.
  int threads = 0;
  // Called often, on the calling thread, with counts of bytes. A failure stops the work.
  // Reshard first calls it before it writes anything, and last before the result is put in place.
  std::function<absl::Status(int64_t done, int64_t total)> on_progress = nullptr;
};

}  // namespace dtensor

#pragma GCC visibility pop
