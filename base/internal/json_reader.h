#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dtensor/base/status_util.h"

namespace dtensor {

// Whether `text` starts as a JSON object or list does, or as a comment or a byte-order mark.
bool LooksLikeJson(std::string_view text);

// The contents of a file that holds a document, such as a layout or a plan: with no byte-order
// mark, and not in UTF-16.
absl::StatusOr<std::string> ReadDocumentFile(const std::string& path);

// A value in a parsed document, which knows its path there, so that every error can give it. It
// keeps nlohmann/json, which is slow to compile, out of other files.
class JsonValue {
 public:
  // Reads JSON as people save it: with a byte-order mark, in UTF-16, with CRLF and with comments.
  // A repeated key is an error, since one of its values would be ignored.
  static absl::StatusOr<JsonValue> Parse(std::string_view text);
  // Reads JSON that a program wrote. The last of a repeated key wins.
  static absl::StatusOr<JsonValue> ParseMachineWritten(std::string_view text);

  bool is_null() const;
  bool is_string() const;
  bool is_list() const;
  bool is_object() const;

  absl::StatusOr<bool> AsBool() const;
  absl::StatusOr<int64_t> AsInteger() const;
  // An integer that fits in an int.
  absl::StatusOr<int> AsInt() const;
  absl::StatusOr<double> AsNumber() const;
  absl::StatusOr<std::string> AsString() const;
  absl::StatusOr<std::vector<JsonValue>> AsList() const;
  // Sorted by key.
  absl::StatusOr<std::vector<std::pair<std::string, JsonValue>>> AsObject() const;

  // For example `value.AsListOf(&JsonValue::AsInt)`.
  template <typename T>
  absl::StatusOr<std::vector<T>> AsListOf(absl::StatusOr<T> (JsonValue::*read)() const) const {
    DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> items, AsList());
    std::vector<T> values;
    for (const JsonValue& item : items) {
      DT_ASSIGN_OR_RETURN(T value, (item.*read)());
      values.push_back(std::move(value));
    }
    return values;
  }

  std::optional<JsonValue> Find(std::string_view key) const;
  // If the key is missing, every As... of the result fails and says so.
  JsonValue operator[](std::string_view key) const;
  // If the key is there, sets `target` to what `read` makes of its value and the `arguments`.
  template <typename T, typename Read, typename... Arguments>
  absl::Status ReadIfPresent(std::string_view key, T& target, Read read,
                             Arguments... arguments) const {
    if (const std::optional<JsonValue> value = Find(key)) {
      DT_ASSIGN_OR_RETURN(target, std::invoke(read, *value, arguments...));
    }
    return absl::OkStatus();
  }
  // Fails unless this is an object with only these keys, suggesting the nearest to a stray one.
  absl::Status CheckKeys(absl::Span<const std::string_view> known) const;
  // Fails if this object's "version" is there and is not from 1 to `newest`.
  absl::Status CheckVersion(int newest) const;

  // One line of JSON.
  std::string ToText() const;

  // An error about this value, with its path in front.
  absl::Status Fail(std::string_view message) const;
  absl::Status Locate(const absl::Status& status) const {
    return status.ok() ? status : Fail(status.message());
  }
  template <typename T>
  absl::StatusOr<T> Locate(absl::StatusOr<T> result) const {
    if (result.ok()) return result;
    return Locate(result.status());
  }

 private:
  JsonValue(std::shared_ptr<const nlohmann::json> value, std::string path)
      : value_(std::move(value)), path_(std::move(path)) {}

  JsonValue Child(const nlohmann::json* value, std::string_view key) const;
  absl::Status Expected(std::string_view kind) const;

  // Shares ownership of the whole document. Null for a missing key.
  std::shared_ptr<const nlohmann::json> value_;
  std::string path_;
};

// `text` as a JSON string. Broken UTF-8 becomes U+FFFD.
std::string JsonQuoted(std::string_view text);

}  // namespace dtensor
