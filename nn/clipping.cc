#include <algorithm>
#include <set>

#include "dtensor/collectives/collectives.h"
#include "dtensor/dtensor/ops/internal/rank_threads.h"
#include "dtensor/dtensor/ops/internal/support.h"
#include "dtensor/dtensor/ops/mesh_group.h"
#include "dtensor/nn/optimizers.h"
#include "dtensor/placement/internal/piece_source.h"
#include "dtensor/placement/internal/tiling.h"

namespace dtensor::nn {
namespace {

// What this rank counts of a gradient, so that the ranks count each element once.
std::vector<Tensor> CountedParts(const DTensor& gradient) {
  const Layout& layout = gradient.layout();
  const int rank = gradient.world().rank();
  const std::optional<Dims> place = layout.mesh().CoordinatesOf(rank);
  if (!place) return {};
  bool is_simple = layout.mesh_spec() != nullptr;
  for (int axis = 0; is_simple && axis < layout.mesh().ndim(); ++axis) {
    const auto* shard = std::get_if<Shard>(&layout.mesh_spec()->placements[axis]);
    if (shard == nullptr && (*place)[axis] != 0) return {};
    is_simple = shard == nullptr || shard->repeat.empty();
  }
  if (is_simple) return {gradient.local()};
  std::vector<Tensor> parts;
  const Tiling tiling = gradient.bound_layout().source().MakeTiling();
  for (const Piece& piece : gradient.Pieces()) {
    for (int tile = 0; tile < tiling.size(); ++tile) {
      if (!piece.box.Contains(tiling.box(tile)) ||
          layout.ranks()[std::ranges::min(tiling.replicas(tile))] != rank)
        continue;
      parts.push_back(gradient.LocalView(piece, tiling.box(tile)));
    }
  }
  return parts;
}

bool CountsLocal(const Parameter& parameter, const ManualSharding& sharding) {
  const Dims place = *sharding.mesh.CoordinatesOf(parameter.world().rank());
  return std::ranges::none_of(sharding.AxesSharing(parameter), [&](const std::string& name) {
    const int axis = OrThrow(sharding.mesh.FindAxis(name));
    const auto is_it = [&](const std::string& other) {
      return OrThrow(sharding.mesh.FindAxis(other)) == axis;
    };
    return place[axis] != 0 && std::ranges::any_of(sharding.model_axes, is_it);
  });
}

std::vector<int> RanksThatClip(const std::vector<NamedParameter>& parameters,
                               const ClipOptions& options) {
  World& world = parameters[0].parameter->world();
  const auto has_layout = [](const NamedParameter& named) {
    return named.parameter->layout().has_value();
  };
  const auto laid_out = std::ranges::count_if(parameters, has_layout);
  if (laid_out != 0 && (laid_out != std::ssize(parameters) || options.manual)) {
    ops::Fail(
        "parameters with a layout can't be clipped together with local ones, or as sharded by "
        "hand");
  }
  if (options.manual) {
    const MeshGroup group(world, options.manual->mesh, options.manual->model_axes);
    if (options.ranks.empty()) return group.ranks();
  }
  if (!options.ranks.empty()) return options.ranks;
  if (laid_out == 0) return {world.rank()};
  std::set<int> ranks;
  for (const auto& [name, parameter] : parameters)
    ranks.insert(parameter->layout()->ranks().begin(), parameter->layout()->ranks().end());
  return {ranks.begin(), ranks.end()};
}

void ScaleGradients(const std::vector<NamedParameter>& parameters, const Tensor& norm,
                    double max_norm) {
  const Tensor scale = math::Mapped(math::Function::kAdd, norm, 1e-6);
  math::Map(scale, math::Function::kDiv, max_norm, scale);
  math::Map(scale, math::Function::kMinimum, scale, 1);
  // A GPU multiplies by 1 rather than have the host wait to learn that it could skip that.
  if (scale.device().is_cpu() && scale.At({}).ToDouble() == 1) return;
  math::Batch batch;
  for (const auto& [name, parameter] : parameters) {
    const std::optional<DTensor> gradient = parameter->grad();
    if (!gradient) continue;
    const Tensor& values = gradient->local();
    math::Launcher(math::Kernel::kMap, values.shape())
        .Add({values, values, scale.To(values.device()), 0})
        .With(math::Function::kMul)
        .RunIn(batch);
  }
  batch.Run();
}

}  // namespace

GradientNorm ClipGradientNorm(const std::vector<NamedParameter>& parameters, double max_norm,
                              const ClipOptions& given) {
  const OperationScope scope("ClipGradientNorm");
  if (parameters.empty()) ops::Fail("there are no parameters");
  if (!(max_norm >= 0)) ops::Fail("max_norm is ", max_norm, "; give 0 or more");
  World& world = parameters[0].parameter->world();
  const ops::RankThreads threads(world);
  ClipOptions options = given;
  if (const Parameter& first = *parameters[0].parameter; !options.manual && options.ranks.empty() &&
                                                         !first.layout() &&
                                                         first.manual_sharding != nullptr)
    options.manual = *first.manual_sharding;
  const std::vector<int> ranks = RanksThatClip(parameters, options);
  // An unmarked parameter counts once, which would leave out most of one that is cut.
  for (const NamedParameter& named : parameters) {
    if (options.manual && !named.parameter->shared_over)
      CheckSharedGradient(named, *options.manual);
  }

  std::vector<Tensor> counted;
  for (const auto& [name, parameter] : parameters) {
    if (!parameter->grad() || (options.manual && !CountsLocal(*parameter, *options.manual)))
      continue;
    for (const Tensor& part : CountedParts(*parameter->grad()))
      counted.push_back(part.To(world.device()));
  }
  const Tensor norm = math::Mapped(
      math::Function::kSqrt,
      OrThrow(AllReduce(world, ranks, math::SumOfSquares(counted, world.allocator()))));
  ScaleGradients(parameters, norm, max_norm);
  return GradientNorm(norm);
}

}  // namespace dtensor::nn
