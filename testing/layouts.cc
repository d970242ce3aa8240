#include "dtensor/testing/layouts.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "absl/strings/str_cat.h"
#include "dtensor/placement/bound_layout.h"
#include "dtensor/tensor/error.h"

namespace dtensor::testing {
namespace {

std::vector<int> Counting(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

void AddEveryOrder(MeshSpec spec, std::vector<Layout>& layouts) {
  std::set<std::vector<int>> seen;
  do {
    // Only the order among the axes that cut one dim matters.
    std::vector<int> cutting;
    std::ranges::copy_if(spec.order, std::back_inserter(cutting), [&](int axis) {
      return std::holds_alternative<Shard>(spec.placements[axis]);
    });
    std::ranges::stable_sort(cutting, {},
                             [&](int axis) { return std::get<Shard>(spec.placements[axis]).dim; });
    const absl::StatusOr<Layout> layout = Layout::Create(spec);  // It refuses mixed reductions.
    if (layout.ok() && seen.insert(cutting).second) layouts.push_back(*layout);
  } while (std::ranges::next_permutation(spec.order).found);
}

}  // namespace

Layout L(std::string_view text) { return OrThrow(Layout::Parse(text)); }

std::vector<Layout> EveryLayout(std::string_view mesh_text, int ndim,
                                const std::vector<Reduction>& reductions) {
  const DeviceMesh mesh = OrThrow(DeviceMesh::Parse(mesh_text));
  std::vector<Placement> choices = {Replicate{}};
  for (int dim = 0; dim < ndim; ++dim) choices.emplace_back(Shard{dim});
  for (const Reduction reduction : reductions) choices.emplace_back(Partial{reduction});
  std::vector<Layout> layouts;
  for (size_t number = 0;; ++number) {
    MeshSpec spec{mesh, {}, Counting(mesh.ndim())};
    size_t rest = number;
    for (int axis = 0; axis < mesh.ndim(); ++axis, rest /= choices.size()) {
      spec.placements.push_back(choices[rest % choices.size()]);
    }
    if (rest != 0) return layouts;
    AddEveryOrder(std::move(spec), layouts);
  }
}

std::string Move::ToString() const {
  return absl::StrCat("--shape ", ShapeToString(shape), " --from '", from.ToString(), "' --to '",
                      to.ToString(), "'");
}

Shape Generator::RandomShape() {
  Shape shape(OneIn(15) ? 0 : 1 + Below(3));
  for (int64_t& size : shape) {
    size = OneIn(40) ? 0 : 1 + Below(shape.size() == 1 ? 30 : shape.size() == 2 ? 12 : 6);
  }
  return shape;
}

Layout Generator::RandomLayout(DimsView shape, int world_size) {
  const std::vector<int> ranks = RandomRanks(1 + Below(world_size), world_size);
  const int kind = Below(8);
  if (kind == 0 && !shape.empty()) {
    return OrThrow(Layout::Create(ChunkSpec{Below(std::ssize(shape)), ranks}));
  }
  if (kind == 1) return OrThrow(Layout::Create(RandomBoxes(shape, ranks)));
  if (kind != 2) return RandomPlacements(RandomMesh(world_size), shape, kAllReductions[Below(5)]);
  FlatSpec flat{ranks, OneIn(2) ? RandomSizes(NumElements(shape), std::ssize(ranks))
                                : std::vector<int64_t>()};
  std::exclusive_scan(flat.offsets.begin(), flat.offsets.end(), flat.offsets.begin(), int64_t{0});
  return OrThrow(Layout::Create(flat));
}

Move Generator::RandomMove(int world_size) {
  const Shape shape = RandomShape();
  if (OneIn(2)) return {shape, RandomLayout(shape, world_size), RandomLayout(shape, world_size)};
  const DeviceMesh mesh = RandomMesh(world_size);
  const Reduction reduction = kAllReductions[Below(5)];
  return {shape, RandomPlacements(mesh, shape, reduction),
          RandomPlacements(mesh, shape, OneIn(3) ? kAllReductions[Below(5)] : reduction)};
}

Hosts Generator::RandomHosts(int world_size) {
  if (!OneIn(4)) return OrThrow(Hosts::WithRanksPerHost(1 + Below(std::min(world_size, 6))));
  std::vector<int> list(world_size);
  for (int& host : list) host = Below(4);
  return OrThrow(Hosts::FromList(list));
}

std::vector<int> Generator::RandomRanks(int count, int world_size) {
  std::vector<int> ranks = Counting(world_size);
  if (OneIn(3)) {
    for (int i = 1; i < world_size; ++i) std::swap(ranks[i], ranks[Below(i + 1)]);
  }
  const int first = OneIn(2) ? 0 : Below(world_size - count + 1);
  return {ranks.begin() + first, ranks.begin() + first + count};
}

std::vector<int64_t> Generator::RandomSizes(int64_t total, int64_t count) {
  std::vector<int64_t> ends(count, total);
  for (int64_t i = 0; i + 1 < count; ++i) ends[i] = Below(total + 1);
  std::ranges::sort(ends);
  std::adjacent_difference(ends.begin(), ends.end(), ends.begin());
  return ends;
}

DeviceMesh Generator::RandomMesh(int world_size) {
  std::vector<DeviceMesh::Axis> axes;
  int size = 1;
  for (int left = 1 + Below(3); left > 0; --left) {
    const int room = world_size / size;
    axes.push_back({absl::StrCat("x", axes.size()),
                    left == 1 && !OneIn(3) ? room : 1 + Below(std::min(room, 4))});
    size *= static_cast<int>(axes.back().size);
  }
  return OrThrow(DeviceMesh::Create(axes, RandomRanks(size, world_size)));
}

Shard Generator::RandomShard(int dim, int64_t length, int64_t ranks) {
  Shard shard{dim};
  if (OneIn(2)) return shard;
  if (OneIn(5)) return {.dim = dim, .sizes = RandomSizes(length, ranks)};
  shard.split = static_cast<SplitRule>(Below(4));
  if (OneIn(2)) shard.sections = RandomSizes(length, 1 + Below(3));
  const auto count = [&] {
    return OneIn(2) ? size_t{1} : std::max<size_t>(shard.sections.size(), 1);
  };
  if (OneIn(2)) shard.unit.resize(count());
  if (shard.split != SplitRule::kZigzag && OneIn(2)) shard.repeat.resize(count());
  for (int64_t& unit : shard.unit) unit = 1 + Below(4);
  for (auto&& repeat : shard.repeat) repeat = !OneIn(4);
  return shard;
}

Layout Generator::RandomPlacements(const DeviceMesh& mesh, DimsView shape, Reduction reduction) {
  while (true) {
    MeshSpec spec{mesh, {}, Counting(mesh.ndim())};
    if (OneIn(3)) std::swap(spec.order[Below(mesh.ndim())], spec.order[0]);
    for (const int64_t ranks : mesh.shape()) {
      const int kind = Below(shape.empty() ? 2 : 5);
      const int dim = kind < 2 ? 0 : Below(std::ssize(shape));
      spec.placements.push_back(kind == 0   ? Placement(Replicate{})
                                : kind == 1 ? Placement(Partial{reduction})
                                            : RandomShard(dim, shape[dim], ranks));
    }
    // Sizes and sections may not fit what an earlier cut leaves.
    Layout layout = OrThrow(Layout::Create(spec));
    if (BoundLayout::Create(layout, shape).ok()) return layout;
  }
}

EnumerableSpec Generator::RandomBoxes(DimsView shape, const std::vector<int>& ranks) {
  // Each rank either splits a box with those who have it, or becomes another replica of it.
  EnumerableSpec spec{{{ranks.front(), Box::Whole(shape)}}};
  for (size_t i = 1; i < ranks.size(); ++i) {
    const Box chosen = spec.shards[Below(std::ssize(spec.shards))].box;
    Box taken = chosen;
    if (!shape.empty() && !OneIn(4)) {
      const int dim = Below(std::ssize(shape));
      const int64_t kept = Below(chosen.sizes[dim] + 1);
      taken.offsets[dim] += kept;
      taken.sizes[dim] -= kept;
      for (auto& entry : spec.shards) {
        if (entry.box == chosen) entry.box.sizes[dim] = kept;
      }
    }
    spec.shards.push_back({ranks[i], taken});
  }
  return spec;
}

}  // namespace dtensor::testing
