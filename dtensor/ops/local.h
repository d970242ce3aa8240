#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "dtensor/dtensor/distributed_tensor.h"

#pragma GCC visibility push(default)

// Between distributed tensors and local ones (see DTensor::Local), with gradients. None of these
// copies. They throw Error.
namespace dtensor {

// This rank's part. The local gradients that come back are taken to have `gradient_placements`:
// Partial on an axis where ranks do different work with a replica, and Replicate where they do the
// same. By default they are those of `x`, with Replicate for Partial, and Backward checks that: it
// fails if replicas find different gradients, or if FromLocal or a MeshGroup makes shards or
// addends of their work.
DTensor ToLocal(const DTensor& x, const std::vector<Placement>& gradient_placements = {});

// The tensor of which `local` is this rank's part.
DTensor FromLocal(const DTensor& local, const Layout& layout, DimsView shape);
// Collective if the layout cuts anything: the ranks work the shape out.
DTensor FromLocal(const DTensor& local, const Layout& layout);

struct LocalMapLayouts {
  // The function gets each input in its layout here, or as it is if that is empty.
  std::vector<std::optional<Layout>> inputs = {};
  // The layouts of what it returns.
  std::vector<Layout> outputs;
  // Their global shapes. Without them, the ranks exchange their local ones.
  std::vector<Shape> shapes = {};
  // As for ToLocal. By default, a replicated input's gradient is Partial on an axis where the
  // outputs differ by rank. Where that may be wrong, it must be given.
  std::vector<std::vector<Placement>> gradient_placements = {};
};

using LocalFunction = std::function<std::vector<DTensor>(const std::vector<DTensor>& locals)>;

// Collective, for the ranks of the layouts, which share a mesh. Runs `function` on each rank's
// local tensors. It may use operators and MeshGroup, and is then differentiable.
std::vector<DTensor> LocalMap(const LocalFunction& function, const std::vector<DTensor>& inputs,
                              const LocalMapLayouts& layouts);

}  // namespace dtensor

#pragma GCC visibility pop
