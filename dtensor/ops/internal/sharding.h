#pragma once

#include <memory>
#include <vector>

#include "dtensor/dtensor/distributed_tensor.h"
#include "dtensor/dtensor/ops/sharding_rule.h"

namespace dtensor::ops {

// The layouts in which one call of an operator runs, forward and backward.
struct Sharding {
  struct Operand {
    BoundLayout layout;
    BoundLayout gradient_layout;
    Shape local_shape;
    // The global index of this rank's first element.
    Dims offsets;
  };
  // What an input needs to get its layout.
  enum class Change : uint8_t {
    kNone,
    // Every rank holds the right pieces already.
    kRelabel,
    // From Replicate to Partial, for the rule's added input.
    kAddOnce,
    kLocal,
    kCommunicate,
  };

  std::vector<Operand> inputs;
  std::vector<Operand> outputs;
  std::vector<Change> changes;
  // Whether this rank is in the mesh.
  bool is_member = false;
};

// The rule's layouts that move the fewest bytes, from the world's cache. With `output_layouts`, the
// inputs stay as they are, and the rule gives only shapes. Throws if the inputs don't fit.
std::shared_ptr<const Sharding> FindSharding(const ShardingRule& rule,
                                             absl::Span<const Layout> output_layouts,
                                             absl::Span<const DTensor> inputs);

// Whether every rank has the same local tensor in both.
bool HoldTheSame(const BoundLayout& a, const BoundLayout& b);

// What a rank of a mesh with placements holds of one dim, even if it holds none of another.
std::vector<Range> RunsOf(const BoundLayout& layout, int dim, int rank);

// The mesh axes that cut any of `dims`.
std::vector<int> AxesThatCut(const Layout& layout, absl::Span<const int> dims);

}  // namespace dtensor::ops
