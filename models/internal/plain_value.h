#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace dtensor::models {

// What an entry that is not a tensor holds, as Python would have it.
struct PlainValue {
  enum class Kind : uint8_t {
    kNone,
    kBool,
    kInteger,
    kFloat,
    kString,
    kTuple,
    kList,
    // Its items are keys and values in turn.
    kDict,
    // Anything else. It can be compared, by a hash, but not written. A torch.Size has its sizes as
    // items, and a Namespace its attributes, as a dict would.
    kObject,
  };

  // A dict's value for this key, or null.
  const PlainValue* Find(std::string_view key) const;
  bool CanBeWritten() const;
  // Cut short, for messages.
  std::string ToString() const;
  // Gives what is inside dicts dotted names, as DCP does, so that two formats' entries line up.
  void Flatten(const std::string& name, std::map<std::string, PlainValue>& leaves) const;
  friend bool operator==(const PlainValue&, const PlainValue&) = default;

  Kind kind = Kind::kNone;
  // Of a number, or an object's hash.
  int64_t bits = 0;
  // A string, or an object's class.
  std::string text = {};
  std::vector<PlainValue> items = {};
};

}  // namespace dtensor::models
