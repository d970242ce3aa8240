#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/models/internal/layout_preset.h"
#include "dtensor/models/internal/model.h"
#include "dtensor/placement/bound_layout.h"
#include "dtensor/placement/layout_rules.h"

namespace dtensor::models {

// The shape of a tensor in the file of each rank that has it.
using LocalShapes = std::map<int, Shape>;

// One for each item. Those that aren't tensors have none.
using ItemLayouts = std::vector<std::optional<BoundLayout>>;

// Gives every tensor of a checkpoint its layout, from rules or from a preset. Scales follow their
// weight, and optimiser state its parameter.
class LayoutChooser {
 public:
  // A LAYOUT as the command takes it. `option` names it in messages.
  static absl::StatusOr<LayoutChooser> Load(const std::string& text, std::string option);

  // Null for a preset.
  const LayoutRules* rules() const { return rules_ ? &*rules_ : nullptr; }
  // Null for rules.
  const LayoutPreset* preset() const { return preset_ ? &*preset_ : nullptr; }
  const DeviceMesh& preset_mesh() const { return *mesh_; }
  // Every rank that it may give anything, sorted.
  std::vector<int> Ranks() const;

  // Uses the items' names, types and shapes. `config` may be null.
  absl::StatusOr<ItemLayouts> Choose(const std::vector<Item>& items, const ModelConfig* config,
                                     std::vector<std::string>& warnings) const;
  // The same, but works out each shape from `locals`, which has an entry for each item. An item
  // that doesn't fit gets a problem instead, so that it can still be dropped.
  absl::StatusOr<ItemLayouts> Infer(std::vector<Item>& items,
                                    const std::vector<LocalShapes>& locals,
                                    const ModelConfig* config,
                                    std::vector<std::string>& warnings) const;

 private:
  class Choice;

  LayoutChooser() = default;

  std::string option_;
  std::optional<LayoutRules> rules_;
  std::optional<LayoutPreset> preset_;
  std::optional<DeviceMesh> mesh_;
};

// Fails unless exactly the layout's ranks have the tensor, in the shapes that it gives them. A rank
// whose share is empty may lack it.
absl::Status CheckLocalShapes(const BoundLayout& layout, const LocalShapes& locals);

// Fails unless `given`, which is from --from, cuts the item as its files say that it is cut.
absl::Status CheckGivenLayout(const Item& item, const BoundLayout& given, PartMaps& maps);

}  // namespace dtensor::models
