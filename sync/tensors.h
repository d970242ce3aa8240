#pragma once

#include <map>
#include <optional>
#include <string>

#include "dtensor/placement/bound_layout.h"
#include "dtensor/tensor/tensor.h"

#pragma GCC visibility push(default)

namespace dtensor {

// One rank's part of a tensor that a Publisher or a Subscriber is given.
struct SyncTensor {
  Tensor local;
  // Without one, the options' `layout` says what it is a part of. Without that too, it is whole.
  std::optional<BoundLayout> layout = std::nullopt;
  // For integers that carry a type that dtensor lacks: its name, like "u32" or "e8m0".
  std::string stored_type = {};
};

using SyncTensors = std::map<std::string, SyncTensor>;

}  // namespace dtensor

#pragma GCC visibility pop
