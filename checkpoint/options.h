#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/status.h"

namespace dtensor {

// How a checkpoint is understood.
struct OpenOptions {
  // The layout of bare per-rank files: short text, a preset like "tp=4:llama", JSON, or a file.
  std::optional<std::string> from = std::nullopt;
  // The model's config.json or params.json, or "none". By default the one beside the weights.
  std::optional<std::string> config = std::nullopt;
};

// How a checkpoint's values are gone through.
struct StreamingOptions {
  // For buffers, over all threads.
  int64_t memory_budget = int64_t{256} << 20;
  // If 0, the cores, up to 8.
  int threads = 0;
  // Called often, on the calling thread, with counts of bytes. A failure stops the work.
  std::function<absl::Status(int64_t done, int64_t total)> on_progress = nullptr;
};

}  // namespace dtensor
