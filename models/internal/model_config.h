#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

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

  // As it applies to one tensor. A model with several parts has a section for its text and for each
  // tower, and some have other heads in some layers.
  ModelConfig For(std::string_view tensor) const;

  const std::string& path() const { return file_->path; }
  const std::string& text() const { return file_->text; }
  const JsonValue& json() const { return file_->json; }
  // Empty for a params.json.
  std::string model_type() const;
  // That of its language model, and then its own.
  const std::vector<std::string>& model_types() const { return file_->model_types; }
  bool is_params() const;

  // A positive integer: one of the names of docs/models.md, such as hidden or heads, under
  // whichever key this config has for it, or else the key `name` itself.
  std::optional<int64_t> Find(std::string_view name) const;
  // The key that holds that size, or would.
  std::optional<std::string> KeyOf(std::string_view name) const;
  bool IsTrue(std::string_view key) const { return json()[key].AsBool().value_or(false); }
  // How many rows or columns of a float8 weight share a scale, if the config says.
  std::optional<int64_t> ScaleBlock(int dim_from_end) const;

 private:
  struct File {
    std::string text;
    JsonValue json;
    std::string path;
    std::optional<JsonValue> text_section = std::nullopt;
    std::vector<std::string> model_types = {};
  };

  explicit ModelConfig(std::shared_ptr<const File> file) : file_(std::move(file)) {}

  std::optional<int64_t> ValueOf(std::string_view key) const;

  std::shared_ptr<const File> file_;
  // These three are set by For.
  std::optional<JsonValue> section_;
  bool is_of_tower_ = false;
  std::optional<int64_t> layer_;
};

// A vision or audio tower uses the text model's names, with sizes of its own.
bool IsOfATower(std::string_view name);
// The list that a tensor's layer is in, as "model.layers.", and its number, by the usual names.
std::optional<std::pair<std::string_view, int64_t>> FindLayer(std::string_view name);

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
