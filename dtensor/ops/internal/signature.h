#pragma once

#include <vector>

#include "dtensor/dtensor/distributed_tensor.h"
#include "dtensor/dtensor/ops/sharding_rule.h"

namespace dtensor::ops {

// A rule applied to the shapes of one call.
struct Signature {
  struct Label {
    int64_t length = -1;
    bool is_whole = false;
    bool is_contiguous = false;
  };
  // A dim has `multiple` elements for each of its label's.
  struct Dim {
    static constexpr int kNeverCut = -1;

    int label = kNeverCut;
    int64_t multiple = 1;
  };
  struct Operand {
    // The dim that has it, or -1.
    int Find(int label) const;

    Shape shape;
    std::vector<Dim> dims;
  };

  // Throws if the shapes don't fit the rule.
  Signature(const ShardingRule& rule, absl::Span<const DTensor> tensors);

  std::vector<Label> labels;
  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
};

// A rule's letters for `count` dims.
std::string Letters(int count);

}  // namespace dtensor::ops
