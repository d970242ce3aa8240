#include "dtensor/nn/parallelize.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "dtensor/base/name_pattern.h"
#include "dtensor/base/text.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/dtensor/ops/local.h"
#include "dtensor/mesh/internal/axis_role.h"
#include "dtensor/redistribute/internal/redistribution.h"

namespace dtensor::nn {
namespace {

struct AxisRoles {
  AxisRoles(const DeviceMesh& mesh, const ParallelOptions& options) {
    if (!options.tensor_axis.empty()) tensor = OrThrow(mesh.FindAxis(options.tensor_axis));
    for (const std::string& name : options.fully_sharded_axes)
      fully_sharded.push_back(OrThrow(mesh.FindAxis(name)));
    if (tensor && std::ranges::count(fully_sharded, *tensor) > 0) {
      ThrowInvalid("axis ", Quoted(options.tensor_axis),
                   " can't be the tensor axis and fully sharded too");
    }
    if (tensor || !fully_sharded.empty()) return;
    for (int axis = 0; axis < mesh.ndim(); ++axis) {
      const std::optional<AxisRole> role = RoleOfAxis(mesh.names()[axis]);
      if (role == AxisRole::kData) continue;
      if (role == AxisRole::kFullySharded) {
        fully_sharded.push_back(axis);
      } else if (role == AxisRole::kTensor || (!role && mesh.ndim() == 1)) {
        tensor = axis;
      } else {
        ThrowInvalid("axis ", Quoted(mesh.names()[axis]),
                     " is not tp, fsdp, dp or replica; rename it, or say what the axes do "
                     "in ParallelOptions");
      }
    }
  }

  std::optional<int> tensor;
  std::vector<int> fully_sharded;
};

std::string NameOf(std::string_view path) {
  return path.empty() ? "the module itself" : Quoted(path);
}

using Effects = std::vector<std::pair<Module*, StyleEffects>>;

Effects EffectsOf(Module& root, const ParallelPlan& plan, const TensorAxis& axis) {
  const auto modules = root.Modules();
  Effects effects;
  for (const auto& [pattern, style] : plan) {
    const size_t before = effects.size();
    const NamePattern glob = NamePattern::GlobOfParts(pattern);
    for (const auto& [path, module] : modules) {
      if (!glob.Matches(path)) continue;
      try {
        effects.emplace_back(module, style(*module, axis));
      } catch (const Error& error) {
        throw Error(WithContext(error.status(), NameOf(path)));
      }
    }
    if (effects.size() > before) continue;
    std::vector<std::string> names;
    for (const auto& [path, module] : absl::MakeSpan(modules).subspan(1, 8)) names.push_back(path);
    ThrowInvalid("the pattern ", Quoted(pattern),
                 " matches no module; * stays within one part of a name, and ** doesn't. Modules: ",
                 absl::StrJoin(names, ", "), modules.size() > 9 ? ", ..." : "");
  }
  return effects;
}

Placement PlacementOf(const Parameter& parameter,
                      const std::multimap<const Parameter*, Placement>& asked) {
  const auto [first, end] = asked.equal_range(&parameter);
  for (auto other = first; other != end; ++other) {
    if (other->second == first->second) continue;
    ThrowInvalid("one style places it as ", ToString(first->second), " and another as ",
                 ToString(other->second));
  }
  return first == end ? Replicate{} : first->second;
}

// As it is stored, and as it is used.
std::pair<Layout, Layout> LayoutsOf(const Parameter& parameter, const Placement& placement,
                                    const DeviceMesh& mesh, const AxisRoles& roles) {
  std::vector<Placement> placements(mesh.ndim(), Replicate{});
  if (roles.tensor) placements[*roles.tensor] = placement;
  const Layout used = OrThrow(Layout::Create(mesh, placements));
  OrThrow(BoundLayout::Create(used, parameter.shape()).status());
  if (roles.fully_sharded.empty() || parameter.shape().empty()) return {used, used};
  MeshSpec stored = *used.mesh_spec();
  for (const int axis : roles.fully_sharded) stored.placements[axis] = Shard{0};
  if (const auto* shard = std::get_if<Shard>(&placement);
      shard != nullptr && OrThrow(ResolveDim(shard->dim, parameter.shape())) == 0) {
    std::ranges::stable_partition(stored.order, [&](int axis) { return axis == roles.tensor; });
  }
  return {OrThrow(Layout::Create(std::move(stored))), used};
}

}  // namespace

std::vector<Placement> TensorAxis::OfBatch(const DTensor& x) const {
  return std::vector<Placement>(mesh_.ndim(),
                                x.shape().empty() ? Placement(Replicate{}) : Shard{0});
}

DTensor TensorAxis::Wrap(const DTensor& x, const Placement& placement,
                         std::optional<int64_t> last_size) const {
  if (!x.is_local()) return x;
  std::vector<Placement> placements = OfBatch(x);
  if (axis_) placements[*axis_] = placement;
  const Layout layout = OrThrow(Layout::Create(mesh_, placements));
  const auto* shard = axis_ ? std::get_if<Shard>(&placement) : nullptr;
  const bool cuts_last = shard != nullptr && ops::DimOf(x, shard->dim) == ops::DimOf(x, -1);
  if (mesh_.size() > size() || !cuts_last || !last_size) return FromLocal(x, layout);
  Shape shape = x.shape();
  shape.back() = *last_size;
  return FromLocal(x, layout, shape);
}

DTensor TensorAxis::Unwrap(const DTensor& x) const {
  const MeshSpec* spec = x.layout().mesh_spec();
  const std::vector<Placement> assumed = OfBatch(x);
  for (int axis = 0; spec != nullptr && spec->mesh == mesh_ && axis < mesh_.ndim(); ++axis) {
    if (axis == axis_ || mesh_.shape()[axis] == 1 || spec->placements[axis] == assumed[axis])
      continue;
    ops::Fail("a local tensor must be ", ToString(assumed[axis]), " on axis ",
              Quoted(mesh_.names()[axis]), ", and this one is ", ToString(spec->placements[axis]),
              "; use BatchLayout, or leave use_local_output off");
  }
  return ToLocal(x);
}

Layout TensorAxis::LayoutFor(const DTensor& x, Placement placement) const {
  const MeshSpec* own = x.layout().mesh_spec();
  Layout start = own != nullptr && own->mesh == mesh_ ? x.layout()
                                                      : OrThrow(Layout::Create(mesh_, OfBatch(x)));
  if (auto* shard = std::get_if<Shard>(&placement)) shard->dim = ops::DimOf(x, shard->dim);
  if (!axis_ || start.mesh_spec()->placements[*axis_] == placement) return start;
  MeshSpec spec = *start.mesh_spec();
  spec.placements[*axis_] = std::move(placement);
  return OrThrow(Layout::Create(std::move(spec)));
}

DTensor TensorAxis::Move(const DTensor& x, const Placement& placement) const {
  const Layout layout = LayoutFor(x, placement);
  return layout == x.layout() ? x : OrThrow(InOperation(x.Redistribute(layout)));
}

void Parallelize(Module& module, const DeviceMesh& mesh, const ParallelPlan& plan,
                 const ParallelOptions& options) try {
  OrThrow(CheckRanksInWorld(BatchLayout(mesh, options), module.world()));
  const AxisRoles roles(mesh, options);
  Effects effects = EffectsOf(module, plan, TensorAxis(mesh, roles.tensor));
  std::multimap<const Parameter*, Placement> asked;
  for (const auto& [styled, effect] : effects)
    asked.insert(effect.placements.begin(), effect.placements.end());

  const std::vector<NamedParameter> parameters = module.Parameters();
  std::vector<std::pair<Layout, Layout>> layouts;
  for (const auto& [name, parameter] : parameters) {
    try {
      if (parameter->layout())
        ThrowInvalid("it has a layout already; give one call the whole mesh and plan");
      layouts.push_back(LayoutsOf(*parameter, PlacementOf(*parameter, asked), mesh, roles));
    } catch (const Error& error) {
      throw Error(WithContext(error.status(), Quoted(name)));
    }
  }
  Parameter::PrepareForMesh(parameters, mesh);
  for (size_t i = 0; i < parameters.size(); ++i) {
    parameters[i].parameter->SetLayout(layouts[i].first, layouts[i].second,
                                       options.reshard_after_forward);
  }
  module.GatherAhead();
  for (auto& [styled, effect] : effects) {
    if (effect.on_inputs) styled->AddInputHook(std::move(effect.on_inputs));
    if (effect.on_outputs) styled->AddOutputHook(std::move(effect.on_outputs));
  }
} catch (const Error& error) {
  throw Error(WithContext(error.status(), "Parallelize"));
}

Layout BatchLayout(const DeviceMesh& mesh, const ParallelOptions& options) {
  std::vector<Placement> placements(mesh.ndim(), Shard{0});
  if (const std::optional<int> axis = AxisRoles(mesh, options).tensor)
    placements[*axis] = Replicate{};
  return OrThrow(Layout::Create(mesh, placements));
}

}  // namespace dtensor::nn
