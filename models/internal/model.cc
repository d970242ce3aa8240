#include "dtensor/models/internal/model.h"

#include <algorithm>

#include "absl/strings/strip.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor::models {

std::string Item::Describe() const {
  return is_tensor() ? absl::StrCat(type->name, "[", ShapeToString(shape), "]") : "not a tensor";
}

void Item::Rename(std::string new_name) {
  // The keys at either end that the new name still has stay, and the rest of it becomes one key.
  const auto text = [&](size_t step) {
    return std::visit([](const auto& key) { return absl::StrCat(key); }, path[step]);
  };
  if (new_name != name && !path.empty()) {
    std::string_view middle = new_name;
    size_t begin = 0;
    size_t end = path.size();
    while (begin < end && absl::ConsumePrefix(&middle, text(begin) + ".")) ++begin;
    while (begin < end && absl::ConsumeSuffix(&middle, "." + text(end - 1))) --end;
    path.insert(path.erase(path.begin() + begin, path.begin() + end), std::string(middle));
  }
  name = std::move(new_name);
}

bool Model::Is(std::string_view word) const {
  if (const auto found = settings.find(word); found != settings.end() && found->second != 0)
    return true;
  if (FindItem(items, word) != nullptr) return true;
  const ModelConfig* own = usable_config();
  return own != nullptr && (own->IsTrue(word) || std::ranges::count(own->model_types(), word) > 0);
}

const Item* FindItem(const std::vector<Item>& items, std::string_view name) {
  const auto found = std::ranges::lower_bound(
      items, name, {}, [](const Item& item) { return std::string_view(item.name); });
  return found != items.end() && found->name == name ? &*found : nullptr;
}

absl::Status SortItems(std::vector<Item>& items) {
  if (!std::ranges::is_sorted(items, {}, &Item::name)) std::ranges::sort(items, {}, &Item::name);
  const auto twin = std::ranges::adjacent_find(items, {}, &Item::name);
  if (twin == items.end()) return absl::OkStatus();
  return Invalid("two tensors have the name ", Quoted(twin->name), "; give each its own");
}

std::string ListNames(const std::vector<std::string>& names, size_t most) {
  std::string text;
  for (size_t i = 0; i < std::min(names.size(), most); ++i) {
    absl::StrAppend(&text, i > 0 ? ", " : "", Quoted(names[i]));
  }
  if (names.size() > most) absl::StrAppend(&text, " and ", names.size() - most, " more");
  return text;
}

}  // namespace dtensor::models
