#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/checkpoint/models/model_config.h"
#include "dtensor/checkpoint/storage/stored_type.h"
#include "dtensor/checkpoint/storage/values.h"
#include "dtensor/placement/layout.h"

namespace dtensor::checkpoint {

// Where an entry stood in a nested state dict: keys, and positions in lists.
using KeyPath = std::vector<std::variant<std::string, int64_t>>;

// One named entry of a checkpoint.
struct Item {
  enum class Kind : uint8_t {
    kTensor,
    // Not a tensor. Its values are the bytes that DCP keeps it in.
    kOpaque,
    // Not a tensor, and only its name is known.
    kLeftOut,
  };

  bool is_tensor() const { return kind == Kind::kTensor; }
  int64_t bytes() const { return NumElements(shape) * type->size(); }
  // "f32[8x6]".
  std::string Describe() const;
  void Rename(std::string new_name);

  std::string name;
  Kind kind = Kind::kTensor;
  const StoredType* type = &StoredType::Of(DType::kU8);
  Shape shape = {0};
  std::shared_ptr<const Values> values = nullptr;
  // Why the values can't be read. The rest of the checkpoint can, once this is dropped.
  absl::Status problem = {};
  // If the format records one, or the caller gave one.
  std::optional<Layout> layout = std::nullopt;
  // How many different boxes it is stored in.
  int64_t chunks = 1;
  // Empty if the name is the whole path.
  KeyPath path = {};
};

// A file that goes with the weights, such as a config or a tokenizer.
struct Companion {
  std::string name;
  // It is copied from `path` if that isn't empty, and otherwise holds `text`.
  std::string path;
  std::string text = {};
};

// A checkpoint as it was opened, or as transforms have left it. It holds no values, only the way
// to them.
struct Contents {
  // Null if there is no config.
  const ModelConfig* model() const { return config ? &*config : nullptr; }

  std::string format;
  // What the values read from.
  std::shared_ptr<Store> store = std::make_shared<Store>(FileSet::Mode::kRead);
  // Sorted by name.
  std::vector<Item> items;
  // Of safetensors files, without what describes the format.
  std::map<std::string, std::string> metadata;
  std::vector<Companion> companions;
  std::optional<ModelConfig> config;
  // Whether the config was named by the caller, and whether shapes were worked out from chunks.
  bool config_is_given = false;
  bool shapes_are_inferred = false;
  // As JSON, with every size a number: those that a manifest records, and then those made since.
  std::vector<std::string> transforms;
  std::vector<std::string> warnings;
};

// Null if there is none. `items` are sorted by name.
const Item* FindItem(const std::vector<Item>& items, std::string_view name);
// Sorts by name, and fails if two have the same.
absl::Status SortItems(std::vector<Item>& items);
// "'a', 'b', 'c' and 4 more".
std::string ListNames(const std::vector<std::string>& names, size_t most = 3);

}  // namespace dtensor::checkpoint
