#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "dtensor/nn/module.h"

#pragma GCC visibility push(default)

namespace dtensor::nn {

// The mesh axis that styles speak of. The others are data parallel: a tensor keeps its placements
// on them, and a local one is taken to be cut along dim 0. With no such axis, a style cuts nothing.
class TensorAxis {
 public:
  TensorAxis(DeviceMesh mesh, std::optional<int> axis,
             std::optional<int> expert_axis = std::nullopt,
             std::optional<int> context_axis = std::nullopt)
      : mesh_(std::move(mesh)),
        axis_(axis),
        expert_axis_(expert_axis),
        context_axis_(context_axis) {}

  // In a pipeline, that of the module's stage.
  const DeviceMesh& mesh() const { return mesh_; }
  std::optional<int> axis() const { return axis_; }
  std::optional<int> expert_axis() const { return expert_axis_; }
  int64_t size() const { return axis_ ? mesh_.shape()[*axis_] : 1; }

  // Gives a local tensor `placement`, and returns any other as it is. The ranks exchange their
  // sizes if a dim is cut, unless that is the last one and its global size is given.
  DTensor Wrap(const DTensor& x, const Placement& placement,
               std::optional<int64_t> last_size = std::nullopt) const;
  // The reverse. It refuses a tensor that Wrap would get wrong: one not cut as a batch is.
  DTensor Unwrap(const DTensor& x) const;
  // The layout of `x` with `placement` on this axis.
  Layout LayoutFor(const DTensor& x, Placement placement) const;
  DTensor Move(const DTensor& x, const Placement& placement) const;

 private:
  std::vector<Placement> OfBatch(const DTensor& x) const;

  DeviceMesh mesh_;
  std::optional<int> axis_;
  std::optional<int> expert_axis_;
  std::optional<int> context_axis_;
};

struct AxisPlacement {
  Parameter* parameter;
  // Any but the fully sharded ones and the pipeline's.
  int axis;
  Placement placement;
};

// What a style asks for. Nothing changes until every style of the plan has succeeded.
struct StyleEffects {
  // On the tensor axis. A parameter that no style places is replicated.
  std::vector<std::pair<Parameter*, Placement>> placements;
  Module::Hook on_inputs;
  Module::Hook on_outputs;
  // For a style that addresses several axes.
  std::vector<AxisPlacement> placements_by_axis = {};
};

// styles.h has the usual ones. A style throws Error if it doesn't suit the module.
using Style = std::function<StyleEffects(Module& module, const TensorAxis& axis)>;

// Patterns of dotted module names, with their styles, in order. In a pattern, * and ? match within
// one part, ** matches any number of parts, and "" is the module itself.
using ParallelPlan = std::vector<std::pair<std::string, Style>>;

// By default the names of the mesh's axes decide: "tp", or the only axis if it has none of these
// names, is the tensor axis; "fsdp" is fully sharded; "ep", "cp" and "pp" are the last three below;
// "dp" and "replica" replicate; and others are refused. If any axis is named here, those that
// aren't replicate.
struct ParallelOptions {
  std::string tensor_axis = {};
  // They cut dim 0 of what the tensor axis leaves. A parameter is gathered when it is used, and its
  // gradient is reduce-scattered.
  std::vector<std::string> fully_sharded_axes = {};
  // Frees a gathered parameter after the forward pass, and gathers it again for Backward.
  bool reshard_after_forward = true;
  // ExpertParallel cuts the experts over it. For all else it is data parallel.
  std::string expert_axis = {};
  // It cuts `sequence_dim` of the module's first input, in a zigzag.
  std::string context_axis = {};
  int sequence_dim = 1;
  // It gives each stage a run of a Sequential's layers. Those whose names end in a number are
  // shared evenly, unless `stage_starts` names the first layer of each stage after the first.
  std::string pipeline_axis = {};
  std::vector<std::string> stage_starts = {};
};

// Collective. Gives every parameter of `module` its layout on `mesh`, with the values that the
// mesh's first rank would give it, and applies the plan. Cut the batch along the other axes, as
// BatchLayout does, and Backward sums the gradients over them. Throws Error.
void Parallelize(Module& module, const DeviceMesh& mesh, const ParallelPlan& plan,
                 const ParallelOptions& options = {});

// Dim 0 cut over the data-parallel axes, and replicated over the tensor, context and pipeline axes.
Layout BatchLayout(const DeviceMesh& mesh, const ParallelOptions& options = {});

}  // namespace dtensor::nn

#pragma GCC visibility pop
