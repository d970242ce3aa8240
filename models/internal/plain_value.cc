#include "dtensor/models/internal/plain_value.h"

#include <algorithm>
#include <bit>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "dtensor/base/text.h"

namespace dtensor::models {

const PlainValue* PlainValue::Find(std::string_view key) const {
  for (size_t at = 0; at + 1 < items.size(); at += 2) {
    if (items[at].kind == Kind::kString && items[at].text == key) return &items[at + 1];
  }
  return nullptr;
}

bool PlainValue::CanBeWritten() const {
  return kind != Kind::kObject && std::ranges::all_of(items, &PlainValue::CanBeWritten);
}

std::string PlainValue::ToString() const {
  constexpr size_t kLongest = 100;
  switch (kind) {
    case Kind::kNone:
      return "None";
    case Kind::kBool:
      return bits != 0 ? "True" : "False";
    case Kind::kInteger:
      return absl::StrCat(bits);
    case Kind::kFloat:
      return absl::StrFormat("%.15g", std::bit_cast<double>(bits));
    case Kind::kString:
      return Quoted(text);
    case Kind::kObject:
      return absl::StrFormat("<%s %08x>", Escaped(text), static_cast<uint32_t>(bits));
    default:
      break;
  }
  const char* brackets = kind == Kind::kTuple ? "()" : kind == Kind::kList ? "[]" : "{}";
  std::string shown(1, brackets[0]);
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) shown += kind == Kind::kDict && i % 2 == 1 ? ": " : ", ";
    if (shown.size() > kLongest) return shown + "...";
    shown += items[i].ToString();
  }
  return shown + brackets[1];
}

void PlainValue::Flatten(const std::string& name, std::map<std::string, PlainValue>& leaves) const {
  if (kind == Kind::kDict) {
    for (size_t i = 0; i + 1 < items.size(); i += 2) {
      const PlainValue& key = items[i];
      items[i + 1].Flatten(name + "." + (key.kind == Kind::kString ? key.text : key.ToString()),
                           leaves);
    }
  } else if (kind == Kind::kList && std::ranges::count(items, Kind::kDict, &PlainValue::kind) > 0) {
    for (size_t i = 0; i < items.size(); ++i) items[i].Flatten(absl::StrCat(name, ".", i), leaves);
  } else {
    leaves[name] = *this;
  }
}

}  // namespace dtensor::models
