#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace dtensor::checkpoint {

// Up to 8 bytes.
inline uint64_t FromLittleEndian(std::string_view bytes) {
  uint64_t value = 0;
  for (size_t i = bytes.size(); i-- > 0;) value = value << 8 | static_cast<uint8_t>(bytes[i]);
  return value;
}

inline void AppendLittleEndian(std::string& text, int bytes, uint64_t value) {
  for (; bytes > 0; --bytes, value >>= 8) text += static_cast<char>(value);
}

}  // namespace dtensor::checkpoint
