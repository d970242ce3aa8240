#pragma once

#include <aws/common/byte_buf.h>

#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "dtensor/base/internal/shared_library.h"

// The AWS Common Runtime's S3 client, which is loaded on first use.
namespace dtensor::s3 {

// It must have succeeded before any DT_AWS.
absl::Status LoadLibrary();
void* FindAwsFunction(const char* name);

#define DT_AWS(name) DT_LAZY_FUNCTION(::dtensor::s3::FindAwsFunction, name)

inline aws_allocator* Heap() { return DT_AWS(aws_default_allocator)(); }
inline aws_byte_cursor Cursor(std::string_view text) {
  return {text.size(), reinterpret_cast<uint8_t*>(const_cast<char*>(text.data()))};
}
inline std::string_view TextOf(aws_byte_cursor bytes) {
  return {reinterpret_cast<const char*>(bytes.ptr), bytes.len};
}

// For a URL's path, which keeps its slashes, or for a value in its query.
std::string UrlEncoded(std::string_view text, bool is_path);

}  // namespace dtensor::s3
