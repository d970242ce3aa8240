#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace dtensor::checkpoint {

// Puts files in the order of the one number in which their paths differ, one for each of `ranks`,
// which are sorted. The numbers are the ranks themselves, or count up from 0 or 1.
absl::StatusOr<std::vector<std::string>> OrderRankFiles(const std::vector<std::string>& files,
                                                        const std::vector<int>& ranks);

// Fails if one is missing of "model-00001-of-00003.safetensors" and so on.
absl::Status CheckSeriesIsWhole(const std::vector<std::string>& files);

// Of files whose names have their number first: one that is missing between `first` and the
// highest.
std::optional<std::string> FindGap(const std::vector<std::string>& files, int first);

}  // namespace dtensor::checkpoint
