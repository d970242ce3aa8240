#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

// A file is a little-endian u64 length, a JSON header of that length, and then row-major data.
namespace dtensor::safetensors {

static_assert(std::endian::native == std::endian::little,
              "tensors are read and written as they are");

inline constexpr int64_t kLengthBytes = 8;
inline constexpr uint64_t kLargestHeader = 100'000'000;
inline constexpr std::string_view kMetadataKey = "__metadata__";
// Strided tensors pass through a buffer of this size.
inline constexpr int64_t kBufferBytes = 1 << 20;

}  // namespace dtensor::safetensors
