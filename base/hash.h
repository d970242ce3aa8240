#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "absl/types/span.h"
#include "dtensor/base/mix.h"

#pragma GCC visibility push(default)

namespace dtensor {

// A hash of a sequence of values that is the same in every process, unlike absl::Hash.
class Hasher {
 public:
  template <typename T>
    requires std::is_integral_v<T> || std::is_enum_v<T>
  Hasher& Add(T value) {
    state_ = Mix(state_ + 0x9e3779b97f4a7c15 + static_cast<uint64_t>(value));
    return *this;
  }
  Hasher& Add(absl::Span<const int64_t> values) { return AddAll(values); }
  Hasher& Add(absl::Span<const int> values) { return AddAll(values); }
  Hasher& AddBytes(std::string_view bytes);

  uint64_t value() const { return state_; }

 private:
  template <typename T>
  Hasher& AddAll(absl::Span<const T> values) {
    for (const T value : values) Add(value);
    return Add(values.size());
  }

  uint64_t state_ = 0;
};

}  // namespace dtensor

#pragma GCC visibility pop
