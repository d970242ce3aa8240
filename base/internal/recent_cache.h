#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <unordered_map>
#include <utility>

namespace dtensor {

// A map from hashes that keeps at least the `kKept` entries used last, and at most twice as many.
// Callers compare their full key with the entry found, so that a collision is only a miss.
template <typename Entry, size_t kKept = 1024>
class RecentCache {
 public:
  // Pointers are valid until the next call.
  const Entry* Find(uint64_t hash) {
    Shortcut& shortcut = shortcuts_[hash % shortcuts_.size()];
    if (shortcut.entry != nullptr && shortcut.hash == hash) return shortcut.entry;
    if (const auto found = young_.find(hash); found != young_.end()) {
      shortcut = {hash, &found->second};
      return shortcut.entry;
    }
    auto node = old_.extract(hash);
    return node ? Insert(hash, std::move(node.mapped())) : nullptr;
  }

  const Entry* Insert(uint64_t hash, Entry entry) {
    if (young_.size() >= kKept) {
      old_ = std::exchange(young_, {});
      shortcuts_ = {};
    }
    return &young_.insert_or_assign(hash, std::move(entry)).first->second;
  }

 private:
  // Into `young_`, whose own search divides and follows pointers.
  struct Shortcut {
    uint64_t hash;
    const Entry* entry;
  };

  std::array<Shortcut, 64> shortcuts_ = {};
  std::unordered_map<uint64_t, Entry> young_;
  std::unordered_map<uint64_t, Entry> old_;
};

}  // namespace dtensor
