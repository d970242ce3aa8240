#pragma once

#include <string_view>

#include "absl/status/status.h"
#include "dtensor/tensor/dtype.h"
#include "dtensor/tensor/shape.h"

namespace dtensor::models {

// An element type, and what the file formats call it. One that dtensor lacks is carried, bit for
// bit, as an integer dtype of its width. Floats narrower than a byte are packed along the last dim,
// as in PyTorch: an element is then the fewest of them that fill whole bytes.
struct StoredType {
  static const StoredType& Of(DType dtype);
  // Null if there is none. `field` is one of the names below.
  static const StoredType* Find(std::string_view StoredType::* field, std::string_view value);

  bool is_native() const { return this == &Of(dtype); }
  int64_t size() const { return SizeOf(dtype) * lanes; }
  // Fails if its bytes, or its values, can't be counted.
  absl::Status CheckShape(DimsView shape) const;

  std::string_view name;
  DType dtype;
  // Each is empty if that format has no such name.
  std::string_view safetensors;
  std::string_view torch;
  std::string_view torch_storage;
  // How many of `dtype` carry an element, where no dtype has its width.
  int lanes = 1;
  // How many values an element packs.
  int packed = 1;
};

}  // namespace dtensor::models
