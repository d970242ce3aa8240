#include "dtensor/models/config_file.h"

#include "absl/strings/str_split.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/model_config.h"
#include "dtensor/tensor/error.h"

namespace dtensor {
namespace {

std::optional<JsonValue> AtDottedKey(const JsonValue& json, std::string_view key) {
  std::optional<JsonValue> value = json;
  for (const std::string_view part : absl::StrSplit(key, '.')) {
    value = value->Find(part);
    if (!value || value->is_null()) return std::nullopt;
  }
  return value;
}

}  // namespace

absl::StatusOr<ConfigFile> ConfigFile::Read(const std::string& path) {
  DT_ASSIGN_OR_RETURN(const models::ModelConfig config, models::ModelConfig::Load(path));
  return ConfigFile(config.path(), std::make_shared<const JsonValue>(config.json()));
}

template <typename T, typename Reader>
T ConfigFile::Get(std::string_view key, std::optional<T> otherwise, Reader read) const {
  const std::optional<JsonValue> value = AtDottedKey(*json_, key);
  if (!value && otherwise) return *std::move(otherwise);
  if (!value) ThrowInvalid(path_, " has no ", Quoted(key));
  absl::StatusOr<T> result = std::invoke(read, *value);
  if (!result.ok()) throw Error(WithContext(result.status(), path_));
  return *std::move(result);
}

bool ConfigFile::Has(std::string_view key) const { return AtDottedKey(*json_, key).has_value(); }

int64_t ConfigFile::Integer(std::string_view key, std::optional<int64_t> otherwise) const {
  return Get(key, otherwise, &JsonValue::AsInteger);
}
double ConfigFile::Number(std::string_view key, std::optional<double> otherwise) const {
  return Get(key, otherwise, &JsonValue::AsNumber);
}
bool ConfigFile::Flag(std::string_view key, std::optional<bool> otherwise) const {
  return Get(key, otherwise, &JsonValue::AsBool);
}
std::string ConfigFile::Text(std::string_view key, std::optional<std::string> otherwise) const {
  return Get(key, std::move(otherwise), &JsonValue::AsString);
}

std::vector<int64_t> ConfigFile::Integers(std::string_view key) const {
  return Get(key, std::optional(std::vector<int64_t>()),
             [](const JsonValue& list) { return list.AsListOf(&JsonValue::AsInteger); });
}
std::vector<std::string> ConfigFile::Texts(std::string_view key) const {
  return Get(key, std::optional(std::vector<std::string>()),
             [](const JsonValue& list) { return list.AsListOf(&JsonValue::AsString); });
}

}  // namespace dtensor
