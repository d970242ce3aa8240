#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/models/internal/model.h"

// The transforms that move a tensor's elements. Each moves its scales to match, or fails.
namespace dtensor::models {

// A tensor, and then its scales if it has any.
using Family = std::vector<Item>;

// The tensor that `item` is the scales of, or null.
const Item* WeightOf(const Item& item, const std::vector<Item>& items);
Family FamilyOf(const Item& weight, const std::vector<Item>& items);
// Those, and what other quantisers call a weight's scales. Some of them divide by theirs.
std::vector<const Item*> PossibleScalesOf(const Item& weight, const std::vector<Item>& items);

// A scalar has no dim to join or split: its copies must be equal, and it is repeated. The other
// three leave a scalar as it is. With several `groups`, the parts take turns: the fused tensor has
// the first group of each, then the second, and so on. `config` may be null.
absl::StatusOr<Family> Fuse(const std::vector<Family>& parts, const std::string& name, int dim,
                            int64_t groups, const ModelConfig* config);
// Along a new first dim.
absl::StatusOr<Family> Stack(const std::vector<Family>& parts, const std::string& name);
// One for each index of the first dim.
absl::StatusOr<std::vector<Family>> Unstack(const Family& whole,
                                            const std::vector<std::string>& names);
absl::StatusOr<Family> Transpose(Family family, int dim_a, int dim_b, const ModelConfig* config);
// Without `sizes`, into equal parts.
absl::StatusOr<std::vector<Family>> Unfuse(const Family& whole,
                                           const std::vector<std::string>& names, int dim,
                                           std::vector<int64_t> sizes, int64_t groups,
                                           const ModelConfig* config);
absl::StatusOr<Family> Pad(Family family, int dim, int64_t multiple, const ModelConfig* config);
absl::StatusOr<Family> Trim(Family family, int dim, int64_t size, const ModelConfig* config);
absl::StatusOr<Family> Rope(Family family, int64_t head_dim, bool to_halves,
                            const ModelConfig* config);

}  // namespace dtensor::models
