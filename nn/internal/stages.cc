#include "dtensor/nn/internal/stages.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/text.h"

namespace dtensor::nn {
namespace {

using Layers = std::vector<std::pair<std::string, Module*>>;

// Layers with no number, such as the embedding and the head, go with their neighbours.
std::vector<int64_t> EvenStarts(const Layers& layers, int64_t stages) {
  std::vector<int> counted = IndicesWhere(
      layers.size(), [&](int i) { return absl::ascii_isdigit(layers[i].first.back()); });
  if (counted.empty()) counted = Indices(layers.size());
  if (std::ssize(counted) < stages) {
    ThrowInvalid("there are ", stages, " stages and only ", Counted(std::ssize(counted), "layer"),
                 "; use fewer stages");
  }
  std::vector<int64_t> starts = {0};
  for (int64_t stage = 1; stage < stages; ++stage)
    starts.push_back(counted[EvenPart(std::ssize(counted), stages, stage).begin]);
  return starts;
}

std::vector<int64_t> NamedStarts(const Layers& layers, int64_t stages,
                                 const std::vector<std::string>& names) {
  if (std::ssize(names) != stages - 1) {
    ThrowInvalid("stage_starts has ", Counted(std::ssize(names), "name"), " for ",
                 Counted(stages, "stage"), "; give one for each stage after the first");
  }
  std::vector<int64_t> starts = {0};
  for (const std::string& name : names) {
    const auto layer = std::ranges::find(layers, name, &Layers::value_type::first);
    if (layer == layers.end())
      ThrowInvalid("stage_starts names ", Quoted(name), ", which is no layer");
    if (layer - layers.begin() <= starts.back())
      ThrowInvalid("starting a stage at ", Quoted(name), " leaves the one before with no layer");
    starts.push_back(layer - layers.begin());
  }
  return starts;
}

}  // namespace

Layout OnMesh(const Layout& layout, const DeviceMesh& mesh) {
  MeshSpec spec = *layout.mesh_spec();
  spec.mesh = mesh;
  return OrThrow(Layout::Create(std::move(spec)));
}

Stages::Stages(Module& model, DeviceMesh mesh, std::optional<int> axis,
               const std::vector<std::string>& starts)
    : mesh_(std::move(mesh)), meshes_{mesh_} {
  if (!axis || mesh_.shape()[*axis] == 1) return;
  axis_ = *axis;
  const auto* sequential = dynamic_cast<const Sequential*>(&model);
  if (sequential == nullptr) {
    ThrowInvalid("axis ", Quoted(mesh_.names()[axis_]),
                 " cuts a Sequential into stages, and this is a ", model.type_name(),
                 "; derive it from nn::Sequential");
  }
  const Layers layers = sequential->Layers();
  const int stages = static_cast<int>(mesh_.shape()[axis_]);
  starts_ = starts.empty() ? EvenStarts(layers, stages) : NamedStarts(layers, stages, starts);
  starts_.push_back(std::ssize(layers));
  if (const auto place = mesh_.CoordinatesOf(model.world().rank()))
    own_ = static_cast<int>((*place)[axis_]);
  meshes_ = VectorOf(Indices(stages), [&](int stage) { return MeshOfStages({stage}); });
  for (int stage = 0; stage < stages; ++stage) {
    for (int64_t i = starts_[stage]; i < starts_[stage + 1]; ++i) {
      for (const auto& [name, module] : layers[i].second->Modules()) of_modules_[module] = stage;
      for (const auto& [name, parameter] : layers[i].second->Parameters())
        of_parameters_[parameter.get()].insert(stage);
    }
  }
}

DeviceMesh Stages::MeshOfStages(const std::set<int>& stages) const {
  std::vector<DeviceMesh::Axis> axes;
  axes.reserve(mesh_.ndim());
  for (int axis = 0; axis < mesh_.ndim(); ++axis)
    axes.push_back({mesh_.names()[axis], axis == axis_ ? std::ssize(stages) : mesh_.shape()[axis]});
  std::vector<int> ranks = mesh_.ranks();
  std::erase_if(ranks, [&](int rank) {
    return !stages.contains(static_cast<int>(mesh_.CoordinatesOf(rank).value()[axis_]));
  });
  return OrThrow(DeviceMesh::Create(axes, std::move(ranks)));
}

const DeviceMesh& Stages::MeshOf(const Module& module) const {
  const auto found = of_modules_.find(&module);
  return meshes_[found != of_modules_.end() ? found->second : own_];
}

DeviceMesh Stages::MeshOf(const Parameter& parameter) const {
  const auto found = of_parameters_.find(&parameter);
  if (found == of_parameters_.end()) return meshes_[0];
  return found->second.size() == 1 ? meshes_[*found->second.begin()] : MeshOfStages(found->second);
}

bool Stages::SharesWithOthers(const Parameter& parameter) const {
  const auto found = of_parameters_.find(&parameter);
  return found != of_parameters_.end() && found->second.size() > 1 &&
         found->second.contains(own_) && mesh_.Contains(parameter.world().rank());
}

}  // namespace dtensor::nn
