#pragma once

#include <vector>

#include "absl/functional/function_ref.h"
#include "dtensor/dtensor/ops/operator.h"

namespace dtensor::ops {

// Shows a rank the keys and values of all the ranks that cut their positions, a part at a time. A
// part has a slice of each run that its owner holds, so under a zigzag cut every rank has the same
// work in every step. The next part arrives while this one is used.
class KeyRing {
 public:
  // Each tensor is [batch, head, position, width].
  struct Part {
    Tensor keys;
    Tensor values;
    std::vector<Range> positions;
    // Going backward: the f32 gradients, to add to.
    Tensor of_keys = {};
    Tensor of_values = {};
  };

  // For the keys that are input 1 of `call`, which must outlive it.
  KeyRing(const LocalCall& call, Tensor keys, Tensor values);

  bool is_alone() const { return ranks_.size() == 1; }

  // Collective. Given the gradients of this rank's keys and values, it adds every rank's to them.
  void Run(absl::FunctionRef<void(const Part&)> visit, const Tensor& of_keys = {},
           const Tensor& of_values = {}) const;

 private:
  int RankAt(int64_t distance) const;
  std::vector<Range> PositionsOf(int64_t part, int64_t step) const;
  // Keys and values lie side by side in it.
  Tensor NewBuffer(int64_t part, int64_t step, DType dtype) const;
  Tensor KeysIn(const Tensor& buffer) const { return buffer.Slice(3, 0, keys_.size(3)); }
  Tensor ValuesIn(const Tensor& buffer) const {
    return buffer.Slice(3, keys_.size(3), buffer.size(3));
  }
  // Calls `pair` with each slice of this rank's part, in `own` and in `packed`.
  void ForEachSlice(int64_t part, const Tensor& own, const Tensor& packed,
                    absl::FunctionRef<void(const Tensor& own, const Tensor& packed)> pair) const;
  Handle Pass(const Tensor& sent, const Tensor& received) const;

  const LocalCall& call_;
  const Tensor keys_;
  const Tensor values_;
  const std::vector<int> ranks_;
  const int64_t index_;
  const int64_t parts_;
};

}  // namespace dtensor::ops
