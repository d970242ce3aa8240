#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/tensor/reduction.h"

#pragma GCC visibility push(default)

namespace dtensor {

// How a length is shared among ranks.
enum class SplitRule : uint8_t {
  kChunk,     // Ceil-sized chunks, as PyTorch. 9 over 4: 3,3,3,0.
  kEven,      // Sizes differ by at most one, larger first. 10 over 4: 3,3,2,2.
  kNonEmpty,  // As kChunk unless the last would be empty; then floor-sized. 9 over 4: 2,2,2,3.
  // Twice as many even parts as ranks. Each rank takes one from the front and its mirror image,
  // which balances causal attention. 8 over 2: 0:2 with 6:8, and 2:6.
  kZigzag,
};

// The ranks along a mesh axis each hold a part of tensor dim `dim`, which may count from the end.
struct Shard {
  int dim = 0;
  SplitRule split = SplitRule::kChunk;
  // Each rank's size. It replaces every other option.
  std::vector<int64_t> sizes = {};
  // For fused weights: each section is split, and a rank's parts are joined in order.
  std::vector<int64_t> sections = {};
  // Splits whole units of this many elements; the last may be short. One, or one per section.
  std::vector<int64_t> unit = {};
  // Where a section's units are fewer than the ranks and divide them, each unit goes to several
  // neighbours. One, or one per section.
  std::vector<bool> repeat = {};

  // Whether only `dim` is set.
  bool is_plain() const { return *this == Shard{dim}; }
  friend bool operator==(const Shard&, const Shard&) = default;
};

// The ranks along a mesh axis hold the same values.
struct Replicate {
  friend bool operator==(const Replicate&, const Replicate&) = default;
};

// The ranks along a mesh axis hold addends, and the tensor is their reduction.
struct Partial {
  Reduction reduction = Reduction::kSum;

  friend bool operator==(const Partial&, const Partial&) = default;
};

using Placement = std::variant<Shard, Replicate, Partial>;

// "S(0)", "R", "P" or "P(max)". A shard that isn't plain is written as JSON.
std::string ToString(const Placement& placement);

// Reads "S(0),R,P(max)" and PyTorch's "(Shard(dim=0), Replicate())", in any letter case.
absl::StatusOr<std::vector<Placement>> ParsePlacements(std::string_view text);

}  // namespace dtensor

#pragma GCC visibility pop
