#include "dtensor/checkpoint/internal/formats/optimizer_entries.h"

#include "absl/strings/str_join.h"

namespace dtensor::checkpoint {

Item UnderOptimizer(Item item, const KeyPath& keys) {
  KeyPath path = {"optimizer"};
  path.insert(path.end(), keys.begin(), keys.end());
  if (item.path.empty() && !item.name.empty()) item.path = {item.name};
  path.insert(path.end(), item.path.begin(), item.path.end());
  item.name = absl::StrJoin(path, ".", [](std::string* name, const auto& key) {
    std::visit([&](const auto& one) { absl::StrAppend(name, one); }, key);
  });
  item.path = std::move(path);
  return item;
}

Item EntryUnderOptimizer(PlainValue value, const KeyPath& keys) {
  const Item::Kind kind = value.CanBeWritten() ? Item::Kind::kOpaque : Item::Kind::kLeftOut;
  return UnderOptimizer({.kind = kind, .read_plain = [kept = std::move(value)] { return kept; }},
                        keys);
}

void AddParameterGroups(const PlainValue& groups,
                        const std::vector<std::vector<std::string>>& names,
                        std::vector<Item>& items) {
  for (int64_t group = 0; group < std::min(std::ssize(groups.items), std::ssize(names)); ++group) {
    const std::vector<PlainValue>& settings = groups.items[group].items;
    for (size_t at = 0; at + 1 < settings.size(); at += 2) {
      PlainValue value = settings[at + 1];
      if (settings[at].text == "params") {
        value = {PlainValue::Kind::kList};
        for (const std::string& name : names[group])
          value.items.push_back({PlainValue::Kind::kString, 0, name});
      }
      items.push_back(
          EntryUnderOptimizer(std::move(value), {"param_groups", group, settings[at].text}));
    }
  }
}

}  // namespace dtensor::checkpoint
