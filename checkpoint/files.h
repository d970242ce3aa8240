#pragma once

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_format.h"

#pragma GCC visibility push(default)

namespace dtensor {

// What the ranks format calls a rank's file.
inline std::string RankFileName(int rank) { return absl::StrFormat("rank-%05d.safetensors", rank); }

// The file appears whole or not at all. A link is followed, and a device or a pipe is written to.
absl::Status WriteFile(const std::string& path, std::string_view contents);

}  // namespace dtensor

#pragma GCC visibility pop
