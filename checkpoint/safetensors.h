#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dtensor/tensor/tensor.h"

#pragma GCC visibility push(default)

namespace dtensor {

using SafetensorsMetadata = std::map<std::string, std::string>;

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

// Checkpoint reads it back. The file appears whole or not at all, and replaces any that was there.
// Tensors may have any strides. The metadata gains "format": "pt" unless it has a format, as
// transformers expects one.
absl::Status WriteSafetensors(const std::string& path, absl::Span<const NamedTensor> tensors,
                              SafetensorsMetadata metadata = {});

}  // namespace dtensor

#pragma GCC visibility pop
