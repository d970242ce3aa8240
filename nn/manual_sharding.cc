#include "dtensor/nn/manual_sharding.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/gradient_sums.h"
#include "dtensor/dtensor/ops/internal/replicas.h"
#include "dtensor/dtensor/ops/mesh_group.h"
#include "dtensor/mesh/internal/axis_role.h"

namespace dtensor::nn {
namespace {

using AxisNames = std::vector<std::string>;

// The model axes that share `parameter`, and that its gradient is not summed over.
AxisNames UnsummedAxes(const Parameter& parameter, const ManualSharding& sharding) {
  const auto has = [&](const AxisNames& names, const std::string& wanted) {
    return std::ranges::any_of(names, [&](const std::string& name) {
      return OrThrow(sharding.mesh.FindAxis(name)) == OrThrow(sharding.mesh.FindAxis(wanted));
    });
  };
  AxisNames axes = sharding.AxesSharing(parameter);
  std::erase_if(axes, [&](const std::string& axis) {
    return !has(sharding.model_axes, axis) || has(parameter.gradient_summed_over, axis);
  });
  return axes;
}

// An axis that no mark names may divide the data, or a pipeline, whose stages have other
// parameters.
ManualSharding ByMarks(const std::vector<NamedParameter>& parameters, const DeviceMesh& mesh) {
  std::set<std::string> marked;
  for (const auto& [name, parameter] : parameters) {
    for (const AxisNames& axes :
         {parameter->shared_over.value_or(AxisNames()), parameter->gradient_summed_over}) {
      for (const std::string& axis : axes) marked.insert(absl::AsciiStrToLower(axis));
    }
  }
  ManualSharding sharding{mesh, mesh.names()};
  std::erase_if(sharding.model_axes, [&](const std::string& axis) {
    const std::optional<AxisRole> role = RoleOfAxis(axis);
    if (role == AxisRole::kData || role == AxisRole::kFullySharded) return true;
    return role != AxisRole::kTensor && role != AxisRole::kContext && !marked.empty() &&
           !marked.contains(absl::AsciiStrToLower(axis));
  });
  return sharding;
}

DTensor GradientOrZeros(const Parameter& parameter) {
  if (std::optional<DTensor> gradient = parameter.grad()) return *std::move(gradient);
  World& world = parameter.world();
  return DTensor::Local(world,
                        Tensor::Zeros(parameter.shape(), parameter.dtype(), world.allocator()));
}

void SumGradient(const NamedParameter& named, const DeviceMesh& mesh) {
  Parameter& parameter = *named.parameter;
  const MeshGroup group(parameter.world(), mesh, parameter.gradient_summed_over);
  autograd::Node& leaf = *autograd::Access::EdgeOf(parameter.value()).node;
  if (group.size() > 1 && autograd::HoldsSumOverRanks(leaf)) {
    ops::Fail(
        "the gradient of ", Quoted(named.name),
        " has been summed already, and would count "
        "several times; call this once, after the last Backward of a step, and then ZeroGrad");
  }
  // Another rank may have used what this one didn't.
  parameter.value().SetGrad(GradientOrZeros(parameter));
  OrThrow(WithContext(AllReduceInPlace(parameter.world(), group.ranks(), parameter.grad()->local()),
                      named.name));
  leaf.is_summed_by_hand = true;
}

}  // namespace

void SyncSharedParameters(Module& module, const ManualSharding& sharding) {
  const OperationScope scope("SyncSharedParameters");
  const std::vector<NamedParameter> parameters = module.Parameters();
  for (const auto& [name, parameter] : parameters) {
    if (parameter->layout() || parameter->shared_over) continue;
    const AxisNames axes = UnsummedAxes(*parameter, sharding);
    const MeshGroup group(module.world(), sharding.mesh, axes);
    if (group.size() == 1 || group.IsEqualOnAllRanks(parameter->value())) continue;
    ops::Fail("the parameter ", Quoted(name), " is unmarked, and differs along ",
              absl::StrJoin(axes, ", "),
              "; set its shared_over to the axes along which it is to be copied, or to an empty "
              "list if each rank has a shard of its own");
  }
  const auto remembered = std::make_shared<const ManualSharding>(sharding);
  for (const auto& [name, parameter] : parameters) {
    if (parameter->layout()) continue;
    parameter->manual_sharding = remembered;
    const MeshGroup group(module.world(), sharding.mesh, sharding.AxesSharing(*parameter));
    const absl::Status copied =
        Broadcast(module.world(), group.ranks(), parameter->value().local(), group.ranks()[0]);
    OrThrow(WithContext(copied, name));
  }
}

void SumSharedGradients(Module& module, const DeviceMesh& mesh) {
  const OperationScope scope("SumSharedGradients");
  const std::vector<NamedParameter> parameters = module.Parameters();
  const ManualSharding by_marks = ByMarks(parameters, mesh);
  for (const NamedParameter& named : parameters) {
    const Parameter& parameter = *named.parameter;
    if (parameter.layout() || !parameter.is_trainable()) continue;
    if (!parameter.gradient_summed_over.empty()) SumGradient(named, mesh);
    CheckSharedGradient(
        named, parameter.manual_sharding != nullptr ? *parameter.manual_sharding : by_marks);
  }
}

void CheckSharedGradient(const NamedParameter& named, const ManualSharding& sharding) {
  const Parameter& parameter = *named.parameter;
  World& world = parameter.world();
  const AxisNames axes = UnsummedAxes(parameter, sharding);
  const MeshGroup group(world, sharding.mesh, axes);
  if (group.size() == 1 || !parameter.is_trainable()) return;
  const DTensor replicas =
      OrThrow(DTensor::FromLocal(world, GradientOrZeros(parameter).local(),
                                 OrThrow(Layout::Replicated(group.ranks())), parameter.shape()));
  try {
    if (ops::ReplicasAgree(replicas)) return;
  } catch (const Error& error) {
    throw Error(WithContext(error.status(), "comparing the gradients of " + Quoted(named.name)));
  }
  ops::Fail("the gradient of ", Quoted(named.name), " differs along ", absl::StrJoin(axes, ", "),
            "; add to its gradient_summed_over the axes along which ranks find parts of it, or "
            "leave out of its shared_over those along which they hold shards");
}

}  // namespace dtensor::nn
