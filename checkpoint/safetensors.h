#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dtensor/tensor/tensor.h"

namespace dtensor {

namespace checkpoint {
class Store;
}

using SafetensorsMetadata = std::map<std::string, std::string>;

// One safetensors file. Opening it reads and checks only the header; tensors are read on demand, in
// whole or in part. Copies share the open file, and reading is thread-safe.
class SafetensorsFile {
 public:
  struct Entry {
    std::string name;
    DType dtype;
    Shape shape;
    // Of its first byte in the file.
    int64_t offset;
  };

  static absl::StatusOr<SafetensorsFile> Open(const std::string& path);

  // Sorted by name.
  const std::vector<Entry>& entries() const { return entries_; }
  const SafetensorsMetadata& metadata() const { return metadata_; }

  absl::StatusOr<Tensor> Read(std::string_view name, Allocator& allocator = HeapAllocator()) const;
  // Reads one box of a tensor. `destination` has the box's sizes, the tensor's dtype and any
  // strides.
  absl::Status ReadBox(std::string_view name, const Box& box, const Tensor& destination) const;

 private:
  SafetensorsFile() = default;

  absl::StatusOr<const Entry*> Find(std::string_view name) const;

  // It has an extent for each entry.
  std::shared_ptr<const checkpoint::Store> store_;
  std::vector<Entry> entries_;
  SafetensorsMetadata metadata_;
};

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

// The file appears whole or not at all, and replaces any that was there. Tensors may have any
// strides. The metadata gains "format": "pt" unless it has a format, as transformers expects one.
absl::Status WriteSafetensors(const std::string& path, absl::Span<const NamedTensor> tensors,
                              SafetensorsMetadata metadata = {});

}  // namespace dtensor
