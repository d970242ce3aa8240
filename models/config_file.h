#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace dtensor {

class JsonValue;

#pragma GCC visibility push(default)

// A model's config.json, for a program that builds the model. Keys may be dotted, as in
// "rope_scaling.factor", and null counts as missing. The getters throw Error, with the file and the
// key, for a value of another type, or a missing one that has no `otherwise`.
class ConfigFile {
 public:
  // Of a file, or of a folder that has one.
  static absl::StatusOr<ConfigFile> Read(const std::string& path);

  const std::string& path() const { return path_; }
  bool Has(std::string_view key) const;

  int64_t Integer(std::string_view key, std::optional<int64_t> otherwise = std::nullopt) const;
  double Number(std::string_view key, std::optional<double> otherwise = std::nullopt) const;
  bool Flag(std::string_view key, std::optional<bool> otherwise = std::nullopt) const;
  std::string Text(std::string_view key, std::optional<std::string> otherwise = std::nullopt) const;
  // A missing list is empty.
  std::vector<int64_t> Integers(std::string_view key) const;
  std::vector<std::string> Texts(std::string_view key) const;

 private:
  ConfigFile(std::string path, std::shared_ptr<const JsonValue> json)
      : path_(std::move(path)), json_(std::move(json)) {}

  template <typename T, typename Reader>
  T Get(std::string_view key, std::optional<T> otherwise, Reader read) const;

  std::string path_;
  std::shared_ptr<const JsonValue> json_;
};

#pragma GCC visibility pop

}  // namespace dtensor
