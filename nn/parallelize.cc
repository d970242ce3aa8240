#include "dtensor/nn/parallelize.h"

#include <algorithm>

#include "dtensor/base/text.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/dtensor/ops/local.h"
#include "dtensor/nn/internal/axis_roles.h"
#include "dtensor/nn/internal/stages.h"
#include "dtensor/redistribute/internal/redistribution.h"

namespace dtensor::nn {
namespace {

std::string NameOf(std::string_view path) {
  return path.empty() ? "the module itself" : Quoted(path);
}

using Effects = std::vector<std::pair<Module*, StyleEffects>>;

Effects EffectsOf(Module& root, const ParallelPlan& plan, const AxisRoles& roles,
                  const Stages& stages) {
  Effects effects;
  for (const auto& [pattern, style] : plan) {
    for (const auto& [path, module] : root.ModulesMatching(pattern)) {
      try {
        effects.emplace_back(module, style(*module, roles.On(stages.MeshOf(*module))));
      } catch (const Error& error) {
        throw Error(WithContext(error.status(), NameOf(path)));
      }
    }
  }
  return effects;
}

using Asked = std::multimap<const Parameter*, std::pair<int, Placement>>;

Asked PlacementsAskedFor(const Effects& effects, const DeviceMesh& mesh, const AxisRoles& roles) {
  // With no tensor axis, styles must still agree.
  const int tensor = roles.tensor.value_or(mesh.ndim());
  Asked asked;
  bool has_experts = false;
  for (const auto& [styled, effect] : effects) {
    for (const auto& [parameter, placement] : effect.placements)
      asked.insert({parameter, {tensor, placement}});
    for (const auto& [parameter, axis, placement] : effect.placements_by_axis) {
      if (axis < 0 || axis >= mesh.ndim() || axis == roles.pipeline ||
          std::ranges::count(roles.fully_sharded, axis) > 0)
        ThrowInvalid("a style can't place a parameter on axis ", axis, " of ", mesh.ToString());
      asked.insert({parameter, {axis, placement}});
      has_experts |= axis == roles.expert;
    }
  }
  if (roles.expert && mesh.shape()[*roles.expert] > 1 && !has_experts) {
    ThrowInvalid("axis ", Quoted(mesh.names()[*roles.expert]),
                 " has no experts to cut; add ExpertParallel to the plan, or call it dp");
  }
  return asked;
}

std::vector<Placement> PlacementsOf(const Parameter& parameter, const Asked& asked, int axes) {
  std::map<int, Placement> chosen;
  for (auto [entry, end] = asked.equal_range(&parameter); entry != end; ++entry) {
    const Placement& first = chosen.insert(entry->second).first->second;
    if (first == entry->second.second) continue;
    ThrowInvalid("one style places it as ", ToString(first), " and another as ",
                 ToString(entry->second.second));
  }
  std::vector<Placement> placements;
  placements.reserve(axes);
  for (int axis = 0; axis < axes; ++axis)
    placements.push_back(chosen.try_emplace(axis, Replicate{}).first->second);
  return placements;
}

// As it is stored, and as it is used.
std::pair<Layout, Layout> LayoutsOf(const Parameter& parameter,
                                    const std::vector<Placement>& placements,
                                    const DeviceMesh& mesh, const AxisRoles& roles) {
  const Layout used = OrThrow(Layout::Create(mesh, placements));
  OrThrow(BoundLayout::Create(used, parameter.shape()).status());
  if (roles.fully_sharded.empty() || parameter.shape().empty()) return {used, used};
  MeshSpec stored = *used.mesh_spec();
  for (const int axis : roles.fully_sharded) stored.placements[axis] = Shard{0};
  std::ranges::stable_partition(stored.order, [&](int axis) {
    const auto* shard = std::get_if<Shard>(&placements[axis]);
    return shard != nullptr && OrThrow(ResolveDim(shard->dim, parameter.shape())) == 0;
  });
  return {OrThrow(Layout::Create(std::move(stored))), used};
}

Module::Hook CuttingTheSequence(const DeviceMesh& mesh, int axis, int dim) {
  return [=](Values& inputs) {
    const OperationScope scope("context parallel");
    const MeshSpec* spec = inputs[0].layout().mesh_spec();
    if (spec == nullptr || spec->mesh != mesh) {
      ops::Fail("the input is on ", inputs[0].layout().ToString(), "; give it a layout on ",
                mesh.ToString(), ", such as BatchLayout");
    }
    MeshSpec cut = *spec;
    cut.placements[axis] = Shard{ops::DimOf(inputs[0], dim), SplitRule::kZigzag};
    inputs.positional[0] =
        OrThrow(InOperation(inputs[0].Redistribute(OrThrow(Layout::Create(std::move(cut))))));
  };
}

}  // namespace

std::vector<Placement> TensorAxis::OfBatch(const DTensor& x) const {
  std::vector<Placement> placements(mesh_.ndim(),
                                    x.shape().empty() ? Placement(Replicate{}) : Shard{0});
  if (context_axis_) placements[*context_axis_] = Replicate{};
  return placements;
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
  // A sequence is cut among the context axis first, so that this move stays within each part.
  const Shard* shard = std::get_if<Shard>(&placement);
  const Shard* part =
      context_axis_ ? std::get_if<Shard>(&spec.placements[*context_axis_]) : nullptr;
  if (shard != nullptr && part != nullptr && shard->dim == part->dim)
    std::ranges::stable_partition(spec.order, [&](int axis) { return axis != axis_; });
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
  const auto stages =
      std::make_shared<const Stages>(module, mesh, roles.pipeline, options.stage_starts);
  Effects effects = EffectsOf(module, plan, roles, *stages);
  const Asked asked = PlacementsAskedFor(effects, mesh, roles);

  const std::vector<NamedParameter> parameters = module.Parameters();
  std::vector<std::pair<Layout, Layout>> layouts;
  for (const auto& [name, parameter] : parameters) {
    try {
      if (parameter->layout())
        ThrowInvalid("it has a layout already; give one call the whole mesh and plan");
      layouts.push_back(LayoutsOf(*parameter, PlacementsOf(*parameter, asked, mesh.ndim()),
                                  stages->MeshOf(*parameter), roles));
    } catch (const Error& error) {
      throw Error(WithContext(error.status(), Quoted(name)));
    }
  }
  Parameter::PrepareForMesh(parameters, mesh);
  for (size_t i = 0; i < parameters.size(); ++i) {
    Parameter& parameter = *parameters[i].parameter;
    const auto& [stored, used] = layouts[i];
    parameter.SetLayout(stored, used, options.reshard_after_forward);
    if (stages->SharesWithOthers(parameter))
      parameter.SetStageLayout(OnMesh(stored, stages->own_mesh()),
                               OnMesh(used, stages->own_mesh()));
  }
  module.GatherAhead();
  if (stages->count() > 1) static_cast<Sequential&>(module).SetStages(stages);
  if (roles.context && mesh.shape()[*roles.context] > 1)
    module.AddInputHook(
        CuttingTheSequence(stages->own_mesh(), *roles.context, options.sequence_dim));
  for (auto& [styled, effect] : effects) {
    if (effect.on_inputs) styled->AddInputHook(std::move(effect.on_inputs));
    if (effect.on_outputs) styled->AddOutputHook(std::move(effect.on_outputs));
  }
} catch (const Error& error) {
  throw Error(WithContext(error.status(), "Parallelize"));
}

Layout BatchLayout(const DeviceMesh& mesh, const ParallelOptions& options) {
  std::vector<Placement> placements(mesh.ndim(), Shard{0});
  const AxisRoles roles(mesh, options);
  for (const std::optional<int> axis : {roles.tensor, roles.context, roles.pipeline}) {
    if (axis) placements[*axis] = Replicate{};
  }
  return OrThrow(Layout::Create(mesh, placements));
}

}  // namespace dtensor::nn
