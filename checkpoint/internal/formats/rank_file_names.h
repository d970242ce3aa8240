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

// In the order of their numbers, of which any may differ.
absl::StatusOr<std::vector<std::string>> SortRankFiles(std::vector<std::string> files);

// Whether a file's or a folder's name has a rank's number, as "mp_rank_01" has.
bool NamesARank(const std::string& name);

// Fails if the names of these files, or of those beside them, show that they are not all: as
// "model-00001-of-00003.safetensors", "model_world_size_4_rank_0.pt" or "mp_rank_01/model.pt" alone
// do. With `has_layout`, the ranks may start anywhere.
absl::Status CheckNamesShowNoMore(const std::vector<std::string>& files, bool has_layout);

// Of files whose names have their number first: one that is missing between `first` and the
// highest.
std::optional<std::string> FindGap(const std::vector<std::string>& files, int first);

}  // namespace dtensor::checkpoint
