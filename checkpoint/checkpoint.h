#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/options.h"
#include "dtensor/placement/layout.h"
#include "dtensor/tensor/tensor.h"

namespace dtensor {

namespace checkpoint {
struct Contents;
}

#pragma GCC visibility push(default)

// A checkpoint in any format of docs/checkpoints.md. Opening it reads and checks only what
// describes the tensors. Copies share the open files, and reading is thread-safe.
//
// Damage to the files, or a change since they were opened, is a DataLoss, and a wrong argument an
// InvalidArgument.
class Checkpoint {
 public:
  struct Entry {
    std::string name;
    Shape shape;
    // A type that dtensor lacks, such as "u32" or "c64", is read as an integer of its width. One
    // of a width that no integer has, such as "c128", can only be resharded and compared.
    DType dtype;
    std::string_view stored_type;
    // If the format records one, or OpenOptions::from gave it.
    std::optional<Layout> layout;
    // How many different boxes it is stored in.
    int64_t chunks;
    // OK, or why it can't be read.
    absl::Status problem;
    int64_t bytes = 0;
  };

  static absl::StatusOr<Checkpoint> Open(const std::string& path, const OpenOptions& options = {});

  // "safetensors", "torch", "hf", "dcp", "sharded-safetensors", "ranks" or "rank-files".
  const std::string& format() const;
  // Sorted by name.
  const std::vector<Entry>& entries() const { return *entries_; }
  // The names of the entries that aren't tensors.
  std::vector<std::string> OtherEntries() const;
  // As JSON: those that a manifest records.
  const std::vector<std::string>& transforms() const;
  const std::vector<std::string>& warnings() const;
  // Of its safetensors files, but for the keys that describe the format.
  const std::map<std::string, std::string>& metadata() const;
  bool HasChecksums() const;
  // Fails if this looks like only a part of a checkpoint, unless OpenOptions::partial allows that.
  absl::Status CheckWhole() const;

  // The whole tensor, whose checksums and replicas it checks.
  absl::StatusOr<Tensor> Read(std::string_view name, Allocator& allocator = HeapAllocator()) const;
  // One box of the first replica, with no checksum. `destination` has the box's sizes, the tensor's
  // dtype and any strides.
  absl::Status ReadBox(std::string_view name, const Box& box, const Tensor& destination) const;

  // One of OtherEntries(), as torch.save writes it. Outside a DCP, only plain values can be read.
  absl::StatusOr<std::string> ReadOtherEntry(std::string_view name) const;
  // Checks that it is whole, reads everything, checks every checksum, and compares all replicas.
  absl::Status Verify(const StreamingOptions& options = {}) const;

  // Internal.
  explicit Checkpoint(checkpoint::Contents contents);
  const checkpoint::Contents& contents() const { return *contents_; }

 private:
  std::shared_ptr<const checkpoint::Contents> contents_;
  std::shared_ptr<const std::vector<Entry>> entries_;
};

struct TensorDifference {
  enum class Kind : uint8_t { kOnlyInFirst, kOnlyInSecond, kShape, kDType, kValues };

  std::string name;
  Kind kind;
  // In words.
  std::string detail;
  // For kValues of a tensor: how many elements have other bits, the first of them, and by how much
  // at most.
  int64_t count = 0;
  Dims first_index = {};
  double largest = 0;
};

// Whether both formats can hold entries that aren't tensors, so that Diff compares those.
bool ComparesOtherEntries(const Checkpoint& first, const Checkpoint& second);

// Compares tensors bit for bit, whatever the formats and layouts, and other entries by value.
// Sorted by name.
absl::StatusOr<std::vector<TensorDifference>> Diff(const Checkpoint& first,
                                                   const Checkpoint& second,
                                                   const StreamingOptions& options = {});

#pragma GCC visibility pop

}  // namespace dtensor
