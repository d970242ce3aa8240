#pragma once

#include <cstdint>
#include <string_view>

namespace dtensor::checkpoint {

// The CRC-32 of ZIP and zlib.
uint32_t Crc32(std::string_view bytes);

// A CRC is linear, so a message's can be put together from parts in any order, on any thread or
// rank: it is CrcOfZeros(length), xor the share of each part. A part may have gaps, as zeros.
uint32_t CrcShare(const void* part, int64_t bytes, int64_t bytes_after);
uint32_t CrcOfZeros(int64_t bytes);

}  // namespace dtensor::checkpoint
