#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "dtensor/models/internal/model_config.h"
#include "dtensor/models/internal/part_map.h"
#include "dtensor/models/internal/plain_value.h"
#include "dtensor/models/internal/stored_type.h"
#include "dtensor/models/internal/values.h"
#include "dtensor/placement/layout.h"

namespace dtensor::models {

// Where an entry stood in a nested state dict: keys, and positions in lists.
using KeyPath = std::vector<std::variant<std::string, int64_t>>;

// One named entry of a checkpoint.
struct Item {
  enum class Kind : uint8_t {
    kTensor,
    // Not a tensor. Its values are the bytes that DCP keeps it in, or null once it has changed.
    kOpaque,
    // Not a tensor, and it is never written.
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
  // Of an entry that is not a tensor. Null if it was passed over.
  std::function<absl::StatusOr<PlainValue>()> read_plain = nullptr;
  // Why the values can't be read, or an entry that is not a tensor can't be written. The rest of
  // the checkpoint can, once this is dropped.
  absl::Status problem = {};
  // If the format records one, or the caller gave one.
  std::optional<Layout> layout = std::nullopt;
  // How many different boxes it is stored in.
  int64_t chunks = 1;
  // Those boxes, if there is no layout.
  std::shared_ptr<const PartMap> stored_as = nullptr;
  // Empty if the name is the whole path.
  KeyPath path = {};
  // The dim that was last padded or trimmed, and its length before.
  std::optional<std::pair<int, int64_t>> resized = std::nullopt;
  // Of scales that a step has made: how many of the weight's indices share one, along each dim.
  Dims blocks = {};
};

// A weight that a step has quantised. Its values are those from before.
struct Quantised {
  Item weight;
  DType to;
  Dims blocks;
};

// Named tensors and a config, as they were given or as transforms have left them. It holds no
// values, only the way to them.
struct Model {
  // Null if there is none, or it is ignored.
  const ModelConfig* usable_config() const {
    return config && !ignores_config ? &*config : nullptr;
  }

  // Whether `word` is its model type, a key of its config that is true, a trainer's setting that
  // is, or an item's name.
  bool Is(std::string_view word) const;

  // Sorted by name.
  std::vector<Item> items;
  // The numbers and booleans that Megatron was started with.
  std::map<std::string, double, std::less<>> settings;
  // Opens the weights in a LoRA adapter's folder. Null where there are no files.
  absl::StatusOr<std::shared_ptr<const Model>> (*open_adapter)(const std::string& path) = nullptr;
  // How many sources the items' maps began with. Each of `quantised` is two more: its float8
  // values, and then its scales.
  int sources = 0;
  std::vector<Quantised> quantised;
  // Texts that are written in place of the source's files of these names.
  std::map<std::string, std::string> made_files;
  // Files that the transforms have made untrue, and that no loader of the result needs.
  std::vector<std::string> outdated_files;
  // Whether a step has made it one of Megatron's, which must be a DCP.
  bool is_for_megatron = false;
  // What the steps took without matching it. State that went with its parameter has its new name
  // here, and scales that were applied have none.
  std::multimap<std::string, std::string> followed;
  // Whether a step has moved elements within their shape, which no loader of old state could see.
  bool is_reordered = false;

  std::optional<ModelConfig> config;
  // Its path within the checkpoint.
  std::string config_name;
  // Whether the caller named the config, or asked for none. It is then only kept true.
  bool config_is_given = false;
  bool ignores_config = false;
  // Why no config can describe what the transforms have made.
  absl::Status stale_config;
  // Why a reader of the result's files would misread them.
  absl::Status unstorable;

  // Whether the files record no global shapes, so that they were worked out from the chunks.
  bool shapes_are_inferred = false;
  // Whether dtensor wrote it. It then lists all that it was meant to hold.
  bool is_own = false;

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

}  // namespace dtensor::models
