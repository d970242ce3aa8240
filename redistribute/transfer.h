#pragma once

#include <cstdint>

#include "dtensor/tensor/box.h"

#pragma GCC visibility push(default)

namespace dtensor {

// When a transfer happens. A plan uses only the stages that it needs.
enum class Stage : uint16_t {
  kHostReduce,  // The addends of one host, or of one row of a grid, become one value.
  kReduce,      // Each element gets its final value, on one rank.
  kFirstCopy,
  kSecondCopy,  // Ranks pass on what the copy before brought them.
  // More copies may follow, with no names.
};

// Internal.
constexpr Stage After(Stage stage, int count = 1) {
  return static_cast<Stage>(static_cast<int>(stage) + count);
}

// Where on a rank a value is.
enum class Place : uint8_t { kSource, kTarget, kScratch };

// A box of the global tensor going from one rank to another, or staying on one.
// The addends of one reduction follow each other, in the order that they are combined.
struct Transfer {
  bool reduces() const { return stage < Stage::kFirstCopy; }

  Box box;
  int from_rank;
  int to_rank;
  Stage stage;
  Place from_place;
  Place to_place;
};

}  // namespace dtensor

#pragma GCC visibility pop
