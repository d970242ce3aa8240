#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "dtensor/checkpoint/models/contents.h"

namespace dtensor::checkpoint {

// Whether a name has a word that optimisers use, like "exp_avg" or "step".
bool SoundsLikeOptimiserState(std::string_view name);
// Such as Adafactor's "col_var".
bool IsColumnStatistic(std::string_view name);

// The index of each tensor, and that of its leader if it has one: the weight that it is the scales
// of, or the parameter whose name its own contains, as optimiser state's does. A leader comes
// before those that follow it.
std::vector<std::pair<size_t, std::optional<size_t>>> LeadersFirst(const std::vector<Item>& items);

}  // namespace dtensor::checkpoint
