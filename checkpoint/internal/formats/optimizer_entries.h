#pragma once

#include <string>
#include <vector>

#include "dtensor/checkpoint/internal/formats/contents.h"

// A trainer's state under "optimizer.", named and nested as get_optimizer_state_dict has it.
namespace dtensor::checkpoint {

// Puts "optimizer" and these keys before the item's own name, which may be empty.
Item UnderOptimizer(Item item, const KeyPath& keys);
// An entry that holds `value`.
Item EntryUnderOptimizer(PlainValue value, const KeyPath& keys);
// An entry for each setting of each of an optimiser's `groups`, whose parameters have these names.
void AddParameterGroups(const PlainValue& groups,
                        const std::vector<std::vector<std::string>>& names,
                        std::vector<Item>& items);

}  // namespace dtensor::checkpoint
