#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/models/internal/scales.h"
#include "dtensor/models/internal/values.h"
#include "dtensor/sync/internal/encoding.h"

namespace dtensor::sync {

using models::View;

// Strided elements of one rank's local tensor, and what is made of them before they travel. The
// publisher carries it out for other hosts, and on its host the subscriber does.
struct Read {
  // So that the steps of one that converts stay in the cache.
  static constexpr int64_t kMostConverted = 32 << 10;

  struct Quantising {
    // Where the elements lie in the weight.
    Dims offsets;
    models::Blocks blocks;
    // Without one, the result is the largest magnitude among them in each block.
    std::optional<DType> to;
  };

  // Throws Error unless it is well formed.
  static Read Decode(Decoder& from, int64_t most_elements);
  void Encode(Encoder& to) const;

  bool converts() const { return !casts.empty() || quantising; }
  // The blocks that a read which quantises meets.
  Box Blocks() const { return models::BlocksOf({quantising->offsets, sizes}, quantising->blocks); }
  DType result_dtype() const;
  Dims ResultSizes() const { return quantising && !quantising->to ? Blocks().sizes : sizes; }
  int64_t ResultBytes() const { return NumElements(ResultSizes()) * SizeOf(result_dtype()); }
  // One past the last element that it reads.
  int64_t End() const;

  // Its place in the manifest.
  int tensor = 0;
  DType dtype = DType::kU8;
  int64_t start = 0;
  Dims sizes = {};
  Dims strides = {};
  std::vector<DType> casts = {};
  // After the casts, which leave f32.
  std::optional<Quantising> quantising = std::nullopt;
};

// What a read is carried out on.
struct ReadSource {
  const std::byte* elements;
  // For errors.
  std::string_view name;
  // Of Blocks(), if it quantises.
  absl::Span<const float> scales = {};
};

// From this many bytes in all, a version no longer stays in the cache.
inline constexpr int64_t kSmallestStreamed = 8 << 20;

// With `stream`, a plain copy writes around the cache. Thread-safe.
absl::Status CarryOut(const Read& read, const ReadSource& source, const View& to,
                      bool stream = false);
// The result in row-major order: in place if it lies so, and otherwise in `buffer`.
absl::StatusOr<const std::byte*> PackedResult(const Read& read, const ReadSource& source,
                                              std::vector<std::byte>& buffer);

// A result in a reply: its bytes, or the changes from the subscriber's version.
struct Result {
  static Result Decode(Decoder& from) { return {from.Int(), from.Text()}; }
  // `base` is the subscriber's version, or null.
  static absl::Status Encode(const Read& read, const ReadSource& source, const ReadSource* base,
                             Encoder& to);
  static int64_t ChecksumOf(const std::byte* elements, int64_t bytes);

  bool is_whole() const { return base_checksum < 0; }
  const std::byte* elements() const { return reinterpret_cast<const std::byte*>(bytes.data()); }

  // Of what the changes apply to. A program may have written to its tensors since it pulled.
  int64_t base_checksum;
  std::string_view bytes;
};

}  // namespace dtensor::sync
