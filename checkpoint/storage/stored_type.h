#pragma once

#include <string_view>

#include "absl/types/span.h"
#include "dtensor/tensor/dtype.h"

namespace dtensor::checkpoint {

// An element type, and what the file formats call it. One that dtensor lacks is carried, bit for
// bit, as an integer dtype of its width.
struct StoredType {
  static const StoredType& Of(DType dtype);
  // Null if there is none. `field` is one of the names below.
  static const StoredType* Find(std::string_view StoredType::* field, std::string_view value);

  bool is_native() const { return this == &Of(dtype); }
  int64_t size() const { return SizeOf(dtype); }

  std::string_view name;
  DType dtype;
  // Each is empty if that format has no such name.
  std::string_view safetensors;
  std::string_view torch;
  std::string_view torch_storage;
};

}  // namespace dtensor::checkpoint
