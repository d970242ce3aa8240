#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dtensor/models/box_map.h"

#pragma GCC visibility push(default)

namespace dtensor {

struct TensorDescription {
  std::string name;
  Shape shape;
  DType dtype;
};

struct MappedTensor : TensorDescription {
  // Its sources are positions in the list that was given.
  BoxMap map;
};

// What `transforms` make of `tensors`, sorted by name. It needs no values, files or ranks. Each
// transform is as for --transform, and `config` is the path of the model's config. A step that
// computes from several elements, as a cast does that applies scales, or quantises, has no map and
// is refused.
absl::StatusOr<std::vector<MappedTensor>> MapTransforms(
    absl::Span<const TensorDescription> tensors, const std::vector<std::string>& transforms,
    const std::optional<std::string>& config = std::nullopt);

}  // namespace dtensor

#pragma GCC visibility pop
