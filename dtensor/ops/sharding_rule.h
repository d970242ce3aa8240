#pragma once

#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "dtensor/tensor/shape.h"

#pragma GCC visibility push(default)

namespace dtensor {

// Says in which layouts an operator may run on local pieces. A mesh axis may replicate everything,
// or cut one letter in every operand that has it, or pass Partial(sum) through linear inputs.
struct ShardingRule {
  using Inputs = absl::InlinedVector<int, 2>;

  // A letter for each dim, as in an einsum: "...k,nk->...n". "..." is leading dims, which
  // broadcast. "_" is a dim of any size that is never cut, and "1" an output's dim of size 1.
  // Where a letter is cut and an output lacks it, that output is Partial(sum).
  std::string dims;
  // Letters that are never cut.
  std::string whole = {};
  // Letters of which a rank must hold one run, so that LocalCall::Offset tells where it is.
  std::string contiguous = {};
  // Letters whose dims are multiples of each other, like query and key heads, and are cut in
  // proportion.
  std::string grouped = {};
  // Each set of inputs that it is linear in, together: {{0, 1}} for a + b, {{0}, {1}} for a * b.
  // A set counts only if no other input but `added` is a float: times an infinity, addends of both
  // signs would add up to NaN.
  absl::InlinedVector<Inputs, 2> linear_in = {};
  // An input that is added to the output, like a bias. If the output is Partial, it is added once.
  int added = -1;
  // The local function reduces over LocalCall::Group itself, so cutting makes no Partial.
  bool reduces_itself = false;
  // The outputs' shapes, where the letters don't give them.
  std::vector<Shape> shapes = {};

  friend bool operator==(const ShardingRule&, const ShardingRule&) = default;
};

}  // namespace dtensor

#pragma GCC visibility pop
