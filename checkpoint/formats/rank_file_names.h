#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace dtensor::checkpoint {

// Puts files in the order of the one number in which their paths differ, one for each of `ranks`,
// which are sorted. The numbers are the ranks themselves, or count up from 0 or 1.
absl::StatusOr<std::vector<std::string>> OrderRankFiles(const std::vector<std::string>& files,
                                                        const std::vector<int>& ranks);

}  // namespace dtensor::checkpoint
