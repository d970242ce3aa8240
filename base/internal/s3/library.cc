#include "dtensor/base/internal/s3/library.h"

#include <aws/common/uri.h>
#include <aws/s3/s3.h>

namespace dtensor::s3 {
namespace {

const absl::StatusOr<void*>& AwsLibrary() {
  // Its name has the version of its interface, so it has every function that the headers declare.
  static const auto* library = new absl::StatusOr<void*>(
      OpenSharedLibrary("the S3 client", {"libaws-c-s3-dtensor.so.1.0", "libaws-c-s3.so.1.0"}));
  return *library;
}

}  // namespace

absl::Status LoadLibrary() {
  if (!AwsLibrary().ok()) return AwsLibrary().status();
  [[maybe_unused]] static const bool is_ready = [] {
    // It would read its sockets 16 KiB at a time.
    *static_cast<size_t*>(FindAwsFunction("g_aws_channel_max_fragment_size")) = 256 << 10;
    DT_AWS(aws_s3_library_init)(Heap());
    return true;
  }();
  return absl::OkStatus();
}

void* FindAwsFunction(const char* name) { return FindInSharedLibrary(*AwsLibrary(), name).value(); }

std::string UrlEncoded(std::string_view text, bool is_path) {
  aws_byte_buf encoded{};
  DT_AWS(aws_byte_buf_init)(&encoded, Heap(), 3 * text.size() + 1);
  const aws_byte_cursor plain = Cursor(text);
  is_path ? DT_AWS(aws_byte_buf_append_encoding_uri_path)(&encoded, &plain)
          : DT_AWS(aws_byte_buf_append_encoding_uri_param)(&encoded, &plain);
  std::string result(TextOf({encoded.len, encoded.buffer}));
  DT_AWS(aws_byte_buf_clean_up)(&encoded);
  return result;
}

}  // namespace dtensor::s3
