#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "dtensor/base/internal/json_reader.h"

namespace dtensor::models {

// A Hugging Face config.json, or a params.json of Meta's or Mistral's.
class ModelConfig {
 public:
  // The path within a folder of its config. Empty if it has none.
  static std::string NameIn(const std::string& folder);
  // Of a file, or of a folder that has one.
  static absl::StatusOr<ModelConfig> Load(const std::string& path);
  // `path` names it in errors.
  static absl::StatusOr<ModelConfig> Parse(std::string text, std::string path);

  const std::string& path() const { return path_; }
  const std::string& text() const { return text_; }
  const JsonValue& json() const { return json_; }
  // Empty for a params.json.
  std::string model_type() const;
  bool is_params() const;

  // A positive integer: one of hidden, heads, kv_heads, head_dim, layers, ffn and vocab, under
  // whichever key this config has for it, or else the key `name` itself.
  std::optional<int64_t> Find(std::string_view name) const;
  // The key that holds that size, or would.
  std::optional<std::string> KeyOf(std::string_view name) const;
  bool IsTrue(std::string_view key) const { return json_[key].AsBool().value_or(false); }
  // How many rows or columns of a float8 weight share a scale, if the config says.
  std::optional<int64_t> ScaleBlock(int dim_from_end) const;

 private:
  ModelConfig(std::string text, JsonValue json, std::string path)
      : text_(std::move(text)), json_(std::move(json)), path_(std::move(path)) {}

  std::string text_;
  JsonValue json_;
  std::string path_;
};

// A size in a preset: an integer, or text like "(heads + 2 * kv_heads) * head_dim" over a config.
class Size {
 public:
  static absl::StatusOr<Size> Read(const JsonValue& json);
  static absl::StatusOr<Size> Parse(std::string text);

  // `config` may be null. The error says what is missing.
  absl::StatusOr<int64_t> Evaluate(const ModelConfig* config) const;
  const std::string& text() const { return text_; }

 private:
  explicit Size(std::string text) : text_(std::move(text)) {}

  std::string text_;
};

}  // namespace dtensor::models
