#include "dtensor/nn/internal/axis_roles.h"

#include <map>

#include "dtensor/base/text.h"
#include "dtensor/mesh/internal/axis_role.h"

namespace dtensor::nn {

AxisRoles::AxisRoles(const DeviceMesh& mesh, const ParallelOptions& options) {
  std::map<int, std::string_view> named;
  const auto find = [&](const std::string& name, std::string_view role) -> std::optional<int> {
    if (name.empty()) return std::nullopt;
    const auto [entry, is_new] = named.emplace(OrThrow(mesh.FindAxis(name)), role);
    if (!is_new)
      ThrowInvalid("axis ", Quoted(name), " can't be ", entry->second, " and ", role, " too");
    return entry->first;
  };
  tensor = find(options.tensor_axis, "the tensor axis");
  expert = find(options.expert_axis, "the expert axis");
  context = find(options.context_axis, "the context axis");
  pipeline = find(options.pipeline_axis, "the pipeline axis");
  for (const std::string& name : options.fully_sharded_axes) {
    if (const std::optional<int> axis = find(name, "fully sharded")) fully_sharded.push_back(*axis);
  }
  if (!named.empty()) return;
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    const std::optional<AxisRole> role = RoleOfAxis(mesh.names()[axis]);
    if (!role && mesh.ndim() > 1) {
      ThrowInvalid(
          "axis ", Quoted(mesh.names()[axis]),
          " is not tp, fsdp, ep, cp, pp, dp or replica; rename it, or say what the axes do "
          "in ParallelOptions");
    }
    if (!role || role == AxisRole::kTensor) tensor = axis;
    if (role == AxisRole::kExpert) expert = axis;
    if (role == AxisRole::kContext) context = axis;
    if (role == AxisRole::kPipeline) pipeline = axis;
    if (role == AxisRole::kFullySharded) fully_sharded.push_back(axis);
  }
}

}  // namespace dtensor::nn
