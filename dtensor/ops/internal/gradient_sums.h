#pragma once

#include <optional>
#include <vector>

#include "dtensor/dtensor/internal/cause.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/by_ranks.h"

// How Backward adds gradients up. These throw Error.
namespace dtensor::autograd {

// Both have one layout. The sum stays in f32 until the last addend, whose dtype it then takes. It
// reuses the memory of either, if nothing else refers to that.
void Accumulate(DTensor& total, const DTensor& addend, bool is_last);
// For a sum whose last addend never came.
DTensor Rounded(DTensor total, DType dtype);

// Whether SumSharedGradients has summed the leaf's gradient, and nobody has zeroed it since.
bool HoldsSumOverRanks(const Node& leaf);

DTensor InHighPrecision(DTensor gradient);

// Adds gradients to their leaves. Those that must move go in batches, each while the earlier
// layers' are computed.
class LeafSums {
 public:
  // Collective. `cause` names the operator that found the gradient.
  void Add(Node& leaf, DTensor gradient, const Cause& cause);
  // Collective. Only after it do the leaves have everything.
  void Finish();

 private:
  struct Batch {
    std::vector<DTensor> gradients;
    std::vector<Layout> layouts;
    std::vector<Node*> leaves;
    std::string names;
    int64_t bytes = 0;
    Cause cause;
  };

  struct Lane {
    void Start();
    void Await();

    Batch filling;
    std::optional<Pending<std::vector<DTensor>>> moving;
    std::vector<Node*> moving_leaves;
  };

  ByRanks<Lane> lanes_;
};

}  // namespace dtensor::autograd
