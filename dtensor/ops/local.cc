#include "dtensor/dtensor/ops/local.h"

#include <algorithm>

#include "dtensor/dtensor/internal/cause.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/replicas.h"
#include "dtensor/dtensor/ops/internal/scaling.h"
#include "dtensor/dtensor/ops/internal/sharding.h"
#include "dtensor/tensor/internal/math/math.h"

namespace dtensor {
namespace {

// How much the tensor changes for a change in one rank's addend.
double WeightOfAddend(const Layout& layout) {
  const Reduction reduction = layout.reduction().value_or(Reduction::kSum);
  if (reduction == Reduction::kSum || layout.addend_count() == 1) return 1;
  if (reduction == Reduction::kAvg) return 1.0 / layout.addend_count();
  ops::Fail("an addend of Partial(", ToString(reduction), ") has no gradient; Detach it");
}

Tensor Weighted(const Tensor& x, double weight) {
  return weight == 1 ? x : math::Mapped(math::Function::kMul, x, weight);
}

void ExpectLocal(const DTensor& local) {
  if (local.is_local()) return;
  ops::Fail("the tensor is distributed already, on ", local.layout().ToString());
}

// Whether `layout` makes different parts of what ToLocal took to be the same work on every rank.
// Their gradients may well be equal, so comparing those wouldn't show it.
bool DividesSameWork(const DTensor& local, const Layout& layout) {
  const auto& assumed = autograd::Access::EdgeOf(local).node->assumed_replicas;
  return assumed != nullptr && layout.mesh_spec() != nullptr &&
         assumed->mesh.SameArrangement(layout.mesh()) &&
         (assumed->axes & ~ops::ReplicatedAxes(layout)) != 0;
}

DTensor Wrapped(const DTensor& local, DTensor whole) {
  if (local.has_scale()) {
    if (whole.layout().reduction()) ops::Fail("float8 is never summed, so it can't be Partial");
    ops::ExpectEqualScales(local, whole.layout().ranks());
    whole = ops::WithScaleOf(whole, local);
  }
  autograd::PassOnGaps({&local, 1}, {&whole, 1});
  if (!autograd::IsRecorded({&local, 1})) return whole;
  autograd::Node* node = autograd::Record(
      {&local, 1}, {&whole, 1},
      [layout = local.bound_layout(), weight = WeightOfAddend(whole.layout()),
       divides = DividesSameWork(local, whole.layout())](
          absl::Span<const DTensor> gradients) -> autograd::Gradients {
        if (divides) ops::FailDifferentWork(ops::kPartsComeFromReplica);
        const Tensor gradient = Weighted(gradients[0].local(), weight).Reshape(layout.shape());
        return {autograd::Access::Make(gradients[0].world(), layout, gradient)};
      });
  if (node != nullptr) node->assumed_replicas = nullptr;
  return whole;
}

bool IsReplicatedOn(const Layout& layout, int axis) {
  return layout.mesh_spec() != nullptr &&
         std::holds_alternative<Replicate>(layout.mesh_spec()->placements[axis]);
}

// On an axis that replicates an input, ranks either all do the same work with it, or each a part.
std::vector<Placement> GradientPlacements(size_t index, const std::vector<DTensor>& inputs,
                                          const std::vector<Layout>& outputs) {
  const DTensor& input = inputs[index];
  if (input.layout().mesh_spec() == nullptr || !autograd::IsRecorded({&input, 1})) return {};
  const DeviceMesh& mesh = input.layout().mesh();
  std::vector<Placement> placements =
      autograd::WithoutPartials(input.bound_layout()).layout().mesh_spec()->placements;
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    if (!IsReplicatedOn(input.layout(), axis) || mesh.shape()[axis] == 1) continue;
    const auto is_replicated = [&](const Layout& layout) { return IsReplicatedOn(layout, axis); };
    if (std::ranges::all_of(outputs, is_replicated) &&
        std::ranges::all_of(inputs, is_replicated, &DTensor::layout))
      continue;
    const auto is_addend_or_shard = [&](const Layout& layout) {
      return !is_replicated(layout) &&
             layout.reduction().value_or(Reduction::kSum) == Reduction::kSum;
    };
    if (!std::ranges::all_of(outputs, is_addend_or_shard) ||
        input.layout().reduction().value_or(Reduction::kSum) != Reduction::kSum) {
      ops::Fail("the gradient of input ", index, " may be Partial or Replicate on axis ",
                mesh.names()[axis], "; give gradient_placements");
    }
    placements[axis] = Partial{};
  }
  return placements;
}

// No placement can say how the gradients of such copies add up.
void ExpectNoRepeats(const DTensor& x) {
  if (!ops::RepeatsShards(x.bound_layout())) return;
  ops::Fail("it has no gradient with ", x.layout().ToString(),
            ", which repeats shards; use Replicate");
}

template <typename T>
void ExpectNoneOrOneEach(const std::vector<T>& given, std::string_view name, size_t count,
                         std::string_view of) {
  if (given.empty() || given.size() == count) return;
  ops::Fail("there are ", given.size(), " ", name, " for ", count, " ", of);
}

// Unless the caller has declared the placements, Backward checks what they assume.
DTensor Unwrapped(const DTensor& x, const std::vector<Placement>& gradient_placements,
                  bool is_declared) {
  const OperationScope scope("ToLocal");
  ops::ExpectOneScale(x);
  DTensor local = ops::WithScaleOf(DTensor::Local(x.world(), x.local()), x);
  autograd::PassOnGaps({&x, 1}, {&local, 1});
  if (!autograd::IsRecorded({&x, 1})) return local;
  BoundLayout layout = autograd::WithoutPartials(x.bound_layout());
  if (!gradient_placements.empty()) {
    if (x.layout().mesh_spec() == nullptr)
      ThrowInvalid("ToLocal: gradient placements need a layout with placements");
    MeshSpec spec = *x.layout().mesh_spec();
    spec.placements = gradient_placements;
    const BoundLayout declared =
        OrThrow(BoundLayout::Create(OrThrow(Layout::Create(std::move(spec))), x.shape()));
    if (!ops::HoldTheSame(autograd::WithoutPartials(declared), layout)) {
      ThrowInvalid("ToLocal: a gradient on ", declared.layout().ToString(),
                   " isn't cut as the tensor on ", x.layout().ToString(), " is");
    }
    layout = declared;
  }
  autograd::Node* node = autograd::Record(
      {&x, 1}, {&local, 1},
      [layout, is_declared, weight = 1 / WeightOfAddend(x.layout()),
       name = autograd::NameOf(x)](absl::Span<const DTensor> gradients) -> autograd::Gradients {
        DTensor gradient = autograd::Access::Make(gradients[0].world(), layout,
                                                  Weighted(gradients[0].local(), weight));
        if (is_declared || ops::ReplicasAgree(gradient)) return {std::move(gradient)};
        ops::FailDifferentWork(absl::StrCat("ranks that replicate ",
                                            name.empty() ? "the tensor" : name,
                                            " have found different gradients for it"));
      });
  const uint32_t assumed = ops::ReplicatedAxes(x.layout()) & ops::ReplicatedAxes(layout.layout());
  if (node != nullptr && !is_declared && assumed != 0) {
    node->assumed_replicas =
        std::make_shared<const autograd::AssumedReplicas>(x.layout().mesh(), assumed);
  }
  return local;
}

}  // namespace

DTensor ToLocal(const DTensor& x, const std::vector<Placement>& gradient_placements) {
  return Unwrapped(x, gradient_placements, /*is_declared=*/!gradient_placements.empty());
}

DTensor FromLocal(const DTensor& local, const Layout& layout, DimsView shape) {
  const OperationScope scope("FromLocal");
  ExpectLocal(local);
  return Wrapped(local, OrThrow(DTensor::FromLocal(local.world(), local.local(), layout, shape)));
}

DTensor FromLocal(const DTensor& local, const Layout& layout) {
  const OperationScope scope("FromLocal");
  ExpectLocal(local);
  const auto is_shard = [](const Placement& placement) {
    return std::holds_alternative<Shard>(placement);
  };
  if (layout.mesh_spec() != nullptr &&
      std::ranges::none_of(layout.mesh_spec()->placements, is_shard)) {
    return FromLocal(local, layout, local.shape());
  }
  return Wrapped(local, OrThrow(DTensor::FromLocal(local.world(), local.local(), layout)));
}

std::vector<DTensor> LocalMap(const LocalFunction& function, const std::vector<DTensor>& inputs,
                              const LocalMapLayouts& layouts) {
  std::vector<DTensor> tensors = inputs;
  {
    const OperationScope scope("LocalMap");
    ExpectNoneOrOneEach(layouts.inputs, "layouts", inputs.size(), "inputs");
    ExpectNoneOrOneEach(layouts.gradient_placements, "gradient placements", inputs.size(),
                        "inputs");
    ExpectNoneOrOneEach(layouts.shapes, "shapes", layouts.outputs.size(), "outputs");
    std::vector<Layout> all = layouts.outputs;
    for (size_t i = 0; i < inputs.size(); ++i) {
      all.push_back(layouts.inputs.empty() ? inputs[i].layout()
                                           : layouts.inputs[i].value_or(inputs[i].layout()));
    }
    for (const Layout& layout : all) {
      if (layout.mesh().SameArrangement(all[0].mesh())) continue;
      ops::Fail(layout.ToString(), " and ", all[0].ToString(), " are on different meshes");
    }
    std::vector<DTensor> moved;
    moved.reserve(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i)
      moved.push_back(OrThrow(inputs[i].Redistribute(all[layouts.outputs.size() + i])));
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (autograd::IsRecorded(inputs)) ExpectNoRepeats(moved[i]);
      const bool is_given =
          !layouts.gradient_placements.empty() && !layouts.gradient_placements[i].empty();
      tensors[i] = Unwrapped(
          moved[i],
          is_given ? layouts.gradient_placements[i] : GradientPlacements(i, moved, layouts.outputs),
          is_given);
    }
  }
  tensors = function(tensors);
  const OperationScope scope("LocalMap");
  if (tensors.size() != layouts.outputs.size()) {
    ops::Fail("the function gave ", tensors.size(), " tensors for ", layouts.outputs.size(),
              " layouts");
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    tensors[i] = layouts.shapes.empty()
                     ? FromLocal(tensors[i], layouts.outputs[i])
                     : FromLocal(tensors[i], layouts.outputs[i], layouts.shapes[i]);
    if (autograd::IsRecorded(inputs)) ExpectNoRepeats(tensors[i]);
  }
  return tensors;
}

}  // namespace dtensor
