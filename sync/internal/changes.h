#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

// The elements in which two arrays differ. Each is a byte that counts the equal ones before it, and
// then its new bits. A count of 255 has no element after it.
namespace dtensor::sync {

// False, as soon as it is clear, if that would take more than half the array's bytes.
bool EncodeChanges(const std::byte* before, const std::byte* after, int64_t count,
                   int64_t element_bytes, std::string& changes);
// Throws Error if they don't fit the array.
void ApplyChanges(std::string_view changes, std::byte* values, int64_t count,
                  int64_t element_bytes);

}  // namespace dtensor::sync
