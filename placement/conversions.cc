#include "dtensor/placement/conversions.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "dtensor/base/status_util.h"

namespace dtensor {
namespace {

using Entry = EnumerableSpec::Entry;

absl::Status CheckNoAddends(const BoundLayout& layout) {
  return layout.layout().addend_count() == 1
             ? absl::OkStatus()
             : Invalid("a sharding spec can't be Partial; reduce the tensor first");
}

// Each rank's one box, in the layout's order.
absl::StatusOr<std::vector<Entry>> BoxesOf(const BoundLayout& layout) {
  DT_RETURN_IF_ERROR(CheckNoAddends(layout));
  std::vector<Entry> entries;
  for (const int rank : layout.layout().ranks()) {
    const std::vector<Piece> pieces = layout.Pieces(rank);
    if (pieces.size() > 1) return Invalid("rank ", rank, " holds more than one box");
    if (pieces.empty() && layout.shape().empty()) {
      return Invalid("rank ", rank, " holds nothing, and a scalar has no empty box");
    }
    Shape sizes = layout.LocalShape(rank);
    sizes.resize(layout.shape().size());
    entries.push_back({rank, pieces.empty() ? Box::Whole(sizes) : pieces.front().box});
  }
  return entries;
}

// Boxes that form a grid, with the same number of replicas in every cell.
struct Grid {
  static absl::StatusOr<Grid> Of(const std::vector<Entry>& entries, DimsView shape) {
    Grid grid{.edges = std::vector<std::set<int64_t>>(shape.size())};
    for (size_t dim = 0; dim < shape.size(); ++dim) grid.edges[dim] = {0, shape[dim]};
    for (const auto& [rank, box] : entries) {
      (box.empty() ? grid.idle_ranks : grid.ranks_at[box.offsets]).push_back(rank);
      for (int dim = 0; dim < box.ndim() && !box.empty(); ++dim) {
        grid.edges[dim].insert(box.offsets[dim]);
      }
    }
    size_t cells = 1;
    for (const std::set<int64_t>& edges : grid.edges) {
      cells = std::min(cells * (edges.size() - 1), entries.size() + 1);
    }
    if (cells != grid.ranks_at.size()) return Invalid("the boxes don't form a grid");
    grid.replicas = std::ssize(grid.ranks_at.begin()->second);
    if (std::ranges::any_of(grid.ranks_at, [&](const auto& cell) {
          return std::ssize(cell.second) != grid.replicas;
        })) {
      return Invalid("the boxes have different numbers of replicas");
    }
    return grid;
  }

  // Finds axis sizes, from `dim` on, that multiply to `cells`. Extra places are for the idle ranks.
  bool FindAxisSizes(size_t dim, int64_t cells, Dims& sizes) const {
    if (dim == edges.size()) return cells == 1;
    for (sizes[dim] = std::ssize(edges[dim]) - 1; sizes[dim] <= cells; ++sizes[dim]) {
      if (cells % sizes[dim] == 0 && FindAxisSizes(dim + 1, cells / sizes[dim], sizes)) return true;
    }
    return false;
  }

  std::vector<std::set<int64_t>> edges;
  std::map<Dims, std::vector<int>> ranks_at = {};
  std::vector<int> idle_ranks = {};
  int64_t replicas = 1;
};

Shard ShardWithEdges(int dim, const std::set<int64_t>& edges, int64_t parts) {
  std::vector<int64_t> sizes(edges.size());
  std::adjacent_difference(edges.begin(), edges.end(), sizes.begin());
  sizes.erase(sizes.begin());
  sizes.resize(parts);
  for (int64_t part = 0; part < parts; ++part) {
    if (sizes[part] != ChunkPart(*edges.rbegin(), parts, part).size()) {
      return {.dim = dim, .sizes = sizes};
    }
  }
  return {dim};
}

// `sizes` has one axis for each dim and then one of replicas, and `ranks` is row-major in them.
// Axes of size 1 are dropped, and the rest are put in the order in which the ranks count up.
absl::StatusOr<Layout> MakeMeshLayout(const Grid& grid, const Dims& sizes,
                                      const std::vector<int>& ranks) {
  const int ndim = static_cast<int>(grid.edges.size());
  const Dims strides = ContiguousStrides(sizes);
  std::vector<int> kept;
  for (int axis = 0; axis <= ndim; ++axis) {
    if (sizes[axis] > 1 || (axis == ndim && kept.empty())) kept.push_back(axis);
  }
  if (kept.size() > 1) {
    std::ranges::stable_sort(kept, std::greater(), [&](int axis) { return ranks[strides[axis]]; });
  }
  std::vector<DeviceMesh::Axis> axes;
  std::vector<Placement> placements;
  for (const int axis : kept) {
    axes.push_back({kept.size() == 1 ? "rank"
                    : axis == ndim   ? "replica"
                                     : absl::StrCat("dim", axis),
                    sizes[axis]});
    placements.push_back(axis == ndim ? Placement(Replicate{})
                                      : ShardWithEdges(axis, grid.edges[axis], sizes[axis]));
  }
  std::vector<int> arranged = AxisOffsets(sizes, kept);
  for (int& offset : arranged) offset = ranks[offset];
  DT_ASSIGN_OR_RETURN(DeviceMesh mesh, DeviceMesh::Create(axes, std::move(arranged)));
  return Layout::Create(std::move(mesh), std::move(placements));
}

}  // namespace

absl::StatusOr<Layout> ToPlacements(const BoundLayout& bound) {
  const Layout& layout = bound.layout();
  if (layout.mesh_spec() != nullptr) return layout;
  if (const auto* chunks = std::get_if<ChunkSpec>(&layout.spec())) {
    return Layout::Create(layout.mesh(), {Shard{chunks->dim}});
  }
  if (NumElements(bound.shape()) == 0) return Layout::Create(layout.mesh(), {Shard{0}});
  DT_ASSIGN_OR_RETURN(const std::vector<Entry> entries, BoxesOf(bound));
  DT_ASSIGN_OR_RETURN(const Grid grid, Grid::Of(entries, bound.shape()));
  Dims sizes(bound.shape().size() + 1, grid.replicas);
  if (std::ssize(entries) % grid.replicas != 0 ||
      !grid.FindAxisSizes(0, std::ssize(entries) / grid.replicas, sizes)) {
    return Invalid("the ranks that hold nothing don't fill whole rows of a mesh");
  }
  // Cells come in row-major order, as do their places in the mesh.
  std::vector<int> ranks;
  auto cell = grid.ranks_at.begin();
  auto idle = grid.idle_ranks.begin();
  const Dims strides = ContiguousStrides(sizes);
  for (int64_t index = 0; index < std::ssize(entries); index += grid.replicas) {
    bool is_idle = false;
    for (size_t dim = 0; dim < grid.edges.size(); ++dim) {
      is_idle |= index / strides[dim] % sizes[dim] >= std::ssize(grid.edges[dim]) - 1;
    }
    const auto first =
        is_idle ? std::exchange(idle, idle + grid.replicas) : (cell++)->second.begin();
    ranks.insert(ranks.end(), first, first + grid.replicas);
  }
  return MakeMeshLayout(grid, sizes, ranks);
}

absl::StatusOr<Layout> ToChunkSpec(const BoundLayout& layout) {
  DT_ASSIGN_OR_RETURN(std::vector<Entry> entries, BoxesOf(layout));
  std::ranges::stable_sort(entries, {}, [](const Entry& entry) {
    return std::pair(entry.box.empty(), entry.box.offsets);
  });
  std::vector<int> ranks(entries.size());
  std::ranges::transform(entries, ranks.begin(), &Entry::rank);
  std::optional<int> best;
  for (int dim = static_cast<int>(layout.shape().size()) - 1; dim >= 0; --dim) {
    bool same_elements = true;
    bool same_shapes = true;
    for (int64_t index = 0; index < std::ssize(entries); ++index) {
      const Range part = ChunkPart(layout.shape()[dim], std::ssize(entries), index);
      Box chunk = Box::Whole(layout.shape());
      chunk.offsets[dim] = part.begin;
      chunk.sizes[dim] = part.size();
      same_elements &= chunk.empty() ? entries[index].box.empty() : chunk == entries[index].box;
      same_shapes &= chunk.sizes == entries[index].box.sizes;
    }
    if (same_elements && (same_shapes || !best)) best = dim;
  }
  if (!best) return Invalid("the ranks don't hold ceil-sized chunks of one dim");
  return Layout::Create(ChunkSpec{*best, std::move(ranks)});
}

absl::StatusOr<Layout> ToEnumerableSpec(const BoundLayout& layout) {
  DT_ASSIGN_OR_RETURN(std::vector<Entry> entries, BoxesOf(layout));
  DT_ASSIGN_OR_RETURN(Layout listed, Layout::Create(EnumerableSpec{std::move(entries)}));
  // With repeat, boxes may overlap in part.
  DT_RETURN_IF_ERROR(BoundLayout::Create(listed, layout.shape()).status());
  return listed;
}

absl::StatusOr<Layout> ToFlatSpec(const BoundLayout& layout) {
  DT_RETURN_IF_ERROR(CheckNoAddends(layout));
  const Dims strides = ContiguousStrides(layout.shape());
  std::vector<std::pair<Range, int>> runs;
  for (const int rank : layout.layout().ranks()) {
    // A rank that holds nothing stays behind the one before it.
    Range run = runs.empty() ? Range{} : Range{runs.back().first.end, runs.back().first.end};
    for (const Piece& piece : layout.Pieces(rank)) {
      Range span{0, 1};
      for (int dim = 0; dim < piece.box.ndim(); ++dim) {
        span = {span.begin + piece.box.offsets[dim] * strides[dim],
                span.end + (piece.box.end(dim) - 1) * strides[dim]};
      }
      if (span.size() != piece.box.volume() || (!run.empty() && span.begin != run.end)) {
        return Invalid("rank ", rank, " doesn't hold one run of the flattened tensor");
      }
      run = {run.empty() ? span.begin : run.begin, span.end};
    }
    runs.emplace_back(run, rank);
  }
  std::ranges::stable_sort(
      runs, {}, [](const auto& run) { return std::pair(run.first.begin, run.first.end); });
  FlatSpec spec;
  int64_t end = 0;
  for (const auto& [run, rank] : runs) {
    if (run.begin != std::exchange(end, run.end)) return Invalid("a flat spec can't have replicas");
    spec.ranks.push_back(rank);
    spec.offsets.push_back(run.begin);
  }
  return Layout::Create(std::move(spec));
}

}  // namespace dtensor
