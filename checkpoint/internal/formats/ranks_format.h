#pragma once

#include <string_view>

#include "dtensor/checkpoint/files.h"

// Our own format: a plain safetensors file for each rank, and a manifest. docs/checkpoints.md
// describes it.
namespace dtensor::checkpoint {

inline constexpr std::string_view kRanksFormat = "dtensor-ranks";
// What the files are called without a manifest.
inline constexpr std::string_view kBareRanksFormat = "rank-files";
inline constexpr int kRanksVersion = 1;
inline constexpr const char* kManifestName = "manifest.json";

}  // namespace dtensor::checkpoint
