#include "dtensor/testing/dense_reference.h"

#include <algorithm>
#include <numeric>
#include <set>

namespace dtensor::testing {
namespace {

using Indices = std::vector<int64_t>;

Indices Count(int64_t first, int64_t count) {
  Indices indices(count);
  std::iota(indices.begin(), indices.end(), first);
  return indices;
}

// How many of `total` things each of `ranks` gets, by dealing them out.
Indices Deal(int64_t total, int64_t ranks, SplitRule split) {
  Indices counts(ranks);
  for (int64_t thing = 0; thing < total; ++thing) ++counts[thing % ranks];
  if (split == SplitRule::kEven) return counts;
  const int64_t most = counts.front();
  const int64_t least = counts.back();
  std::ranges::fill(counts, 0);
  for (int64_t thing = 0; thing < total; ++thing) ++counts[thing / most];
  if (split == SplitRule::kChunk || counts.back() > 0) return counts;
  std::ranges::fill(counts, least);
  counts.back() += total - least * ranks;
  return counts;
}

Indices CutIndices(const Indices& held, const Shard& shard, int64_t ranks, int64_t index) {
  Indices kept;
  auto next = held.begin();
  const Indices sections = shard.sections.empty() ? Indices{std::ssize(held)} : shard.sections;
  for (size_t section = 0; section < sections.size(); ++section) {
    const int64_t unit = shard.unit.empty() ? 1 : shard.unit[section % shard.unit.size()];
    std::vector<Indices> units;
    for (int64_t i = 0; i < sections[section]; ++i) {
      if (i % unit == 0) units.emplace_back();
      units.back().push_back(*next++);
    }
    const int64_t count = std::ssize(units);
    if (shard.split == SplitRule::kZigzag) {
      const Indices counts = Deal(count, 2 * ranks, SplitRule::kEven);
      for (int64_t part = 0, first = 0; part < 2 * ranks; first += counts[part++]) {
        for (int64_t i = 0; std::min(part, 2 * ranks - 1 - part) == index && i < counts[part]; ++i)
          kept.insert(kept.end(), units[first + i].begin(), units[first + i].end());
      }
      continue;
    }
    const bool repeats = !shard.repeat.empty() && shard.repeat[section % shard.repeat.size()] &&
                         count > 0 && count < ranks && ranks % count == 0;
    const Indices counts = shard.sizes.empty() ? Deal(count, ranks, shard.split) : shard.sizes;
    const int64_t first = repeats
                              ? index * count / ranks
                              : std::accumulate(counts.begin(), counts.begin() + index, int64_t{0});
    for (int64_t i = 0; i < (repeats ? 1 : counts[index]); ++i) {
      kept.insert(kept.end(), units[first + i].begin(), units[first + i].end());
    }
  }
  return kept;
}

DenseShard Product(const std::vector<Indices>& by_dim, DimsView shape) {
  DenseShard shard{.elements = {0}};
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    Indices longer;
    for (const int64_t outer : shard.elements) {
      for (const int64_t index : by_dim[dim]) longer.push_back(outer * shape[dim] + index);
    }
    shard.elements = longer;
    shard.local_shape.push_back(std::ssize(by_dim[dim]));
  }
  return shard;
}

std::vector<Indices> IndicesOf(DimsView offsets, DimsView sizes) {
  std::vector<Indices> by_dim(sizes.size());
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    by_dim[dim] = Count(offsets.empty() ? 0 : offsets[dim], sizes[dim]);
  }
  return by_dim;
}

void AddMesh(const MeshSpec& spec, DimsView shape, DenseLayout& dense) {
  const Shape& sizes = spec.mesh.shape();
  Indices at(sizes.size());
  for (const int rank : spec.mesh.ranks()) {
    std::vector<Indices> held = IndicesOf({}, shape);
    for (const int axis : spec.order) {
      if (const auto* shard = std::get_if<Shard>(&spec.placements[axis])) {
        Indices& indices = held[shard->dim + (shard->dim < 0 ? std::ssize(shape) : 0)];
        indices = CutIndices(indices, *shard, sizes[axis], at[axis]);
      }
    }
    DenseShard& shard = dense.by_rank[rank] = Product(held, shape);
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      if (std::holds_alternative<Partial>(spec.placements[axis])) {
        shard.addend = static_cast<int>(shard.addend * sizes[axis] + at[axis]);
      }
    }
    dense.addends = shard.addend + 1;
    for (size_t axis = sizes.size(); axis-- > 0;) {
      at[axis] = (at[axis] + 1) % sizes[axis];
      if (at[axis] != 0) break;
    }
  }
}

}  // namespace

DenseLayout::DenseLayout(const Layout& layout, DimsView shape) {
  for (const int64_t size : shape) num_elements *= size;
  if (const auto* on_mesh = std::get_if<MeshSpec>(&layout.spec())) {
    AddMesh(*on_mesh, shape, *this);
  } else if (const auto* chunks = std::get_if<ChunkSpec>(&layout.spec())) {
    AddMesh({layout.mesh(), {Shard{chunks->dim}}, {0}}, shape, *this);
  } else if (const auto* listed = std::get_if<EnumerableSpec>(&layout.spec())) {
    for (const auto& [rank, box] : listed->shards) {
      by_rank[rank] = Product(IndicesOf(box.offsets, box.sizes), shape);
    }
  } else {
    const auto& flat = std::get<FlatSpec>(layout.spec());
    Indices counts = Deal(num_elements, std::ssize(flat.ranks), SplitRule::kChunk);
    for (size_t i = 0; i < flat.offsets.size(); ++i) {
      counts[i] =
          (i + 1 < flat.offsets.size() ? flat.offsets[i + 1] : num_elements) - flat.offsets[i];
    }
    for (int64_t i = 0, first = 0; i < std::ssize(counts); first += counts[i++]) {
      by_rank[flat.ranks[i]] = {{counts[i]}, Count(first, counts[i])};
    }
  }
}

int64_t BruteForceBound(const DenseLayout& from, const DenseLayout& to) {
  std::vector<std::set<int>> sources(from.num_elements);
  std::vector<int64_t> destinations(from.num_elements);
  std::vector<int64_t> destinations_that_hold(from.num_elements);
  for (const auto& [rank, shard] : from.by_rank) {
    for (const int64_t element : shard.elements) sources[element].insert(rank);
  }
  for (const auto& [rank, shard] : to.by_rank) {
    for (const int64_t element : shard.elements) {
      ++destinations[element];
      destinations_that_hold[element] += sources[element].contains(rank) ? 1 : 0;
    }
  }
  int64_t bound = 0;
  for (int64_t element = 0; element < from.num_elements; ++element) {
    bound += from.addends == 1 ? destinations[element] - destinations_that_hold[element]
                               : from.addends - 1 + destinations[element] -
                                     (destinations_that_hold[element] > 0 ? 1 : 0);
  }
  return bound;
}

std::vector<int64_t> ElementsOf(const Box& box, DimsView shape) {
  return Product(IndicesOf(box.offsets, box.sizes), shape).elements;
}

double ReduceDense(const std::vector<double>& addends, Reduction reduction) {
  double total = addends.front();
  for (size_t i = 1; i < addends.size(); ++i) {
    if (reduction == Reduction::kMax) {
      total = std::max(total, addends[i]);
    } else if (reduction == Reduction::kMin) {
      total = std::min(total, addends[i]);
    } else {
      total = reduction == Reduction::kProd ? total * addends[i] : total + addends[i];
    }
  }
  return reduction == Reduction::kAvg ? total / static_cast<double>(addends.size()) : total;
}

}  // namespace dtensor::testing
