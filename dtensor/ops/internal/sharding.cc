#include "dtensor/dtensor/ops/internal/sharding.h"

#include <algorithm>

#include "dtensor/base/hash.h"
#include "dtensor/base/internal/recent_cache.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/layout_search.h"
#include "dtensor/placement/internal/piece_source.h"

namespace dtensor::ops {
namespace {

struct CachedSharding {
  ShardingRule rule;
  std::vector<Layout> output_layouts;
  std::vector<std::pair<BoundLayout, DType>> inputs;
  std::shared_ptr<const Sharding> sharding;
};

uint64_t HashOfCall(const ShardingRule& rule, absl::Span<const Layout> output_layouts,
                    absl::Span<const DTensor> inputs) {
  Hasher hasher;
  hasher.AddBytes(rule.dims).Add(rule.added * 2 + (rule.reduces_itself ? 1 : 0));
  for (const std::string* letters : {&rule.whole, &rule.contiguous, &rule.grouped}) {
    if (!letters->empty()) hasher.AddBytes(*letters);
  }
  for (const ShardingRule::Inputs& set : rule.linear_in) hasher.Add(set);
  for (const Shape& shape : rule.shapes) hasher.Add(shape);
  for (const Layout& layout : output_layouts) hasher.Add(layout.hash());
  for (const DTensor& input : inputs)
    hasher.Add(input.bound_layout().hash() + static_cast<int>(input.dtype()));
  return hasher.value();
}

// Where an axis divides the work, each rank finds only a part of a replicated input's gradient.
BoundLayout InputGradientLayout(const BoundLayout& input, const std::vector<bool>& divides_work) {
  MeshSpec spec = *input.layout().mesh_spec();
  for (size_t axis = 0; axis < spec.placements.size(); ++axis) {
    Placement& placement = spec.placements[axis];
    if (std::holds_alternative<Partial>(placement)) {
      placement = Replicate{};
    } else if (std::holds_alternative<Replicate>(placement) && divides_work[axis]) {
      placement = Partial{};
    }
  }
  return OrThrow(BoundLayout::Create(OrThrow(Layout::Create(std::move(spec))), input.shape()));
}

Sharding Completed(const ChosenLayouts& chosen, int rank) {
  const DeviceMesh& mesh = chosen.inputs[0].layout().mesh();
  std::vector<bool> divides_work(mesh.ndim());
  for (const BoundLayout& input : chosen.inputs) {
    for (int axis = 0; axis < mesh.ndim(); ++axis) {
      const Placement& placement = input.layout().mesh_spec()->placements[axis];
      if (mesh.shape()[axis] > 1 && !std::holds_alternative<Replicate>(placement))
        divides_work[axis] = true;
    }
  }
  const auto operand = [&](const BoundLayout& layout,
                           BoundLayout gradient_layout) -> Sharding::Operand {
    const std::vector<Piece> pieces = layout.Pieces(rank);
    return {layout, std::move(gradient_layout), layout.LocalShape(rank),
            pieces.empty() ? Dims(layout.shape().size(), 0) : pieces[0].box.offsets};
  };
  Sharding sharding{.changes = chosen.changes, .is_member = mesh.Contains(rank)};
  for (const BoundLayout& input : chosen.inputs) {
    sharding.inputs.push_back(operand(input, InputGradientLayout(input, divides_work)));
  }
  for (const BoundLayout& output : chosen.outputs) {
    sharding.outputs.push_back(operand(output, autograd::WithoutPartials(output)));
  }
  return sharding;
}

ChosenLayouts Declared(const ShardingRule& rule, absl::Span<const Layout> output_layouts,
                       absl::Span<const DTensor> inputs) {
  ChosenLayouts chosen{.changes = std::vector(inputs.size(), Sharding::Change::kNone)};
  for (const DTensor& input : inputs) chosen.inputs.push_back(input.bound_layout());
  for (size_t i = 0; i < output_layouts.size(); ++i) {
    chosen.outputs.push_back(OrThrow(BoundLayout::Create(output_layouts[i], rule.shapes[i])));
  }
  return chosen;
}

// Axes of size 1 don't count.
std::vector<int> AxesWithAddends(const Layout& layout) {
  std::vector<int> axes = layout.AxesOf<Partial>();
  std::erase_if(axes, [&](int axis) { return layout.mesh().shape()[axis] == 1; });
  return axes;
}

}  // namespace

std::shared_ptr<const Sharding> FindSharding(const ShardingRule& rule,
                                             absl::Span<const Layout> output_layouts,
                                             absl::Span<const DTensor> inputs) {
  World& world = inputs[0].world();
  auto& cache = world.Cache<RecentCache<CachedSharding>>();
  const uint64_t hash = HashOfCall(rule, output_layouts, inputs);
  const auto is_same = [](const std::pair<BoundLayout, DType>& known, const DTensor& input) {
    return known.first == input.bound_layout() && known.second == input.dtype();
  };
  if (const CachedSharding* cached = cache.Find(hash);
      cached != nullptr && cached->rule == rule &&
      std::ranges::equal(cached->inputs, inputs, is_same) &&
      std::ranges::equal(cached->output_layouts, output_layouts)) {
    return cached->sharding;
  }
  CachedSharding entry{rule, {output_layouts.begin(), output_layouts.end()}};
  for (const DTensor& input : inputs)
    entry.inputs.emplace_back(input.bound_layout(), input.dtype());
  entry.sharding = std::make_shared<const Sharding>(Completed(
      output_layouts.empty() ? SearchLayouts(rule, inputs) : Declared(rule, output_layouts, inputs),
      world.rank()));
  return cache.Insert(hash, std::move(entry))->sharding;
}

bool HoldTheSame(const BoundLayout& a, const BoundLayout& b) {
  if (a == b) return true;
  const Layout &first = a.layout(), &second = b.layout();
  if (first.ranks() != second.ranks() || AxesWithAddends(first) != AxesWithAddends(second))
    return false;
  if (first.addend_count() > 1 &&
      (first.reduction() != second.reduction() || !first.mesh().SameArrangement(second.mesh()))) {
    return false;
  }
  return std::ranges::all_of(first.ranks(), [&](int rank) {
    return a.LocalShape(rank) == b.LocalShape(rank) && a.Pieces(rank) == b.Pieces(rank);
  });
}

std::vector<Range> RunsOf(const BoundLayout& layout, int dim, int rank) {
  const Dims place = layout.layout().mesh().CoordinatesOf(rank).value();
  Segments held = WholeDim(layout.shape()[dim]);
  for (const Cut& cut : CutsOfDim(*layout.layout().mesh_spec(), dim))
    held = cut.Apply(held, place[cut.axis]);
  return {held.begin(), held.end()};
}

std::vector<int> AxesThatCut(const Layout& layout, absl::Span<const int> dims) {
  std::vector<int> axes;
  for (int axis = 0; layout.mesh_spec() != nullptr && axis < layout.mesh().ndim(); ++axis) {
    const auto* shard = std::get_if<Shard>(&layout.mesh_spec()->placements[axis]);
    if (shard != nullptr && std::ranges::count(dims, shard->dim) > 0) axes.push_back(axis);
  }
  return axes;
}

}  // namespace dtensor::ops
