#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "dtensor/models/internal/model.h"

namespace dtensor::models {

// Our own optimisers' entry for the random numbers; see training_state.h. It is never cut.
inline constexpr const char* kRandomStreamName = "optimizer.random_stream";

// Whether a name has a word that optimisers use, like "exp_avg" or "step".
bool SoundsLikeOptimiserState(std::string_view name);
// Such as Adafactor's "col_var".
bool IsColumnStatistic(std::string_view name);

// The index of each tensor, and that of its leader if it has one: the weight that it is the scales
// of, or the parameter whose name its own contains, as optimiser state's does. A leader comes
// before those that follow it.
std::vector<std::pair<size_t, std::optional<size_t>>> LeadersFirst(const std::vector<Item>& items);

// Which entries, tensors or not, are an optimiser's for which parameter.
struct OptimiserState {
  struct Entry {
    const Item* item;
    // The part of its name that is the parameter's.
    std::string_view parameter_name;
  };

  // `items` must outlive it.
  explicit OptimiserState(const std::vector<Item>& items);

  std::map<const Item*, std::vector<Entry>> of_parameter;
  // Every name by which an optimiser may know a parameter.
  std::map<std::string_view, const Item*> parameters;
};

}  // namespace dtensor::models
