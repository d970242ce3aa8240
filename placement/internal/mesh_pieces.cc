// Pieces of a mesh with placements. Each dim is cut on its own, and pieces are their product.

#include <algorithm>
#include <set>

#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/status_util.h"
#include "dtensor/placement/internal/piece_source.h"

namespace dtensor {
namespace {

// Steps `index` through all values below `limits` in row-major order. False after the last.
bool Advance(Dims& index, const Dims& limits) {
  for (size_t dim = index.size(); dim-- > 0;) {
    if (++index[dim] < limits[dim]) return true;
    index[dim] = 0;
  }
  return false;
}

// A run of one dim, and the distance in the mesh's ranks to a replica from coordinate 0.
struct HeldRun {
  Range run;
  int offset;
};

// Splits runs wherever another one starts or ends, so that any two are equal or disjoint, and sorts
// them. Only `repeat` under a second cut makes runs that partly overlap.
void SeparateRuns(PooledVector<HeldRun>& runs) {
  const auto misplaced = [](const HeldRun& a, const HeldRun& b) {
    return a.run.end > b.run.begin && a.run != b.run;
  };
  if (std::ranges::adjacent_find(runs, misplaced) == runs.end()) return;
  const auto begin = [](const HeldRun& held) { return held.run.begin; };
  std::ranges::stable_sort(runs, {}, begin);
  if (std::ranges::adjacent_find(runs, misplaced) == runs.end()) return;

  std::set<int64_t> edges;
  for (const HeldRun& held : runs) edges.insert({held.run.begin, held.run.end});
  PooledVector<HeldRun> separate;
  for (const HeldRun& held : runs) {
    for (auto edge = edges.find(held.run.begin); *edge < held.run.end; ++edge) {
      separate.push_back({{*edge, *std::next(edge)}, held.offset});
    }
  }
  std::ranges::stable_sort(separate, {}, begin);
  runs = std::move(separate);
}

class MeshPieces final : public PieceSource {
 public:
  MeshPieces(Layout layout, DimsView shape)
      : layout_(std::move(layout)),
        shape_(shape.begin(), shape.end()),
        mesh_strides_(ContiguousStrides(layout_.mesh().shape())) {
    for (int dim = 0; dim < ndim(); ++dim) cuts_.push_back(CutsOfDim(*layout_.mesh_spec(), dim));
  }

  // Checks every cut against each length that the cuts before it can leave.
  absl::Status Check() const {
    for (int dim = 0; dim < ndim(); ++dim) {
      std::set<int64_t> lengths = {shape_[dim]};
      for (auto cut = cuts_[dim].begin();
           std::any_of(cut, cuts_[dim].end(), std::mem_fn(&Cut::is_picky)); ++cut) {
        std::set<int64_t> left;
        for (const int64_t length : lengths) {
          DT_RETURN_IF_ERROR(
              WithContext(cut->CheckLength(length),
                          absl::StrCat("axis ", layout_.mesh().names()[cut->axis], " on dim ", dim,
                                       " of shape ", ShapeToString(shape_))));
          for (int64_t i = 0; i < cut->parts; ++i) {
            left.insert(TotalLength(cut->Apply(WholeDim(length), i)));
          }
        }
        lengths = std::move(left);
      }
    }
    return absl::OkStatus();
  }

  Shape LocalShape(int index) const override {
    Shape local(ndim());
    for (int dim = 0; dim < ndim(); ++dim) local[dim] = TotalLength(Held(dim, index));
    return local;
  }

  std::vector<Piece> Pieces(int index) const override {
    absl::InlinedVector<Segments, 4> held;
    Dims counts;
    for (int dim = 0; dim < ndim(); ++dim) {
      counts.push_back(std::ssize(held.emplace_back(Held(dim, index))));
    }
    std::vector<Piece> pieces;
    if (NumElements(counts) == 0) return pieces;
    Dims choice(ndim(), 0);
    do {
      Piece& piece = pieces.emplace_back();
      const Piece* previous = pieces.size() > 1 ? &piece - 1 : nullptr;
      for (int dim = 0; dim < ndim(); ++dim) {
        piece.box.offsets.push_back(held[dim][choice[dim]].begin);
        piece.box.sizes.push_back(held[dim][choice[dim]].size());
        // Along each dim, a piece starts over, stays with the one before, or follows it.
        int64_t offset = choice[dim] == 0 ? 0 : previous->local_offsets[dim];
        if (choice[dim] > 0 && previous->box.offsets[dim] != piece.box.offsets[dim])
          offset += previous->box.sizes[dim];
        piece.local_offsets.push_back(offset);
      }
    } while (Advance(choice, counts));
    return pieces;
  }

  Tiling MakeTiling() const override {
    if (NumElements(shape_) == 0) return {};
    const std::vector<int> uncut_axes =
        IndicesExcept(layout_.mesh().ndim(), layout_.AxesOf<Shard>());
    return Tiling::Grid(VectorOf(Indices(ndim()), [&](int dim) { return RunsOf(dim); }),
                        AxisOffsets(layout_.mesh().shape(), uncut_axes));
  }

 private:
  int ndim() const { return static_cast<int>(shape_.size()); }

  Segments Held(int dim, int index) const {
    Segments held = WholeDim(shape_[dim]);
    for (const Cut& cut : cuts_[dim]) {
      held = cut.Apply(held, index / mesh_strides_[cut.axis] % cut.parts);
    }
    return held;
  }

  Tiling::Runs RunsOf(int dim) const {
    int64_t parts = 1;
    for (const Cut& cut : cuts_[dim]) parts *= cut.parts;
    PooledVector<HeldRun> held;
    held.reserve(parts);
    CollectRuns(cuts_[dim], WholeDim(shape_[dim]), 0, held);
    SeparateRuns(held);
    Tiling::Runs runs{PooledVector<Range>(held.size()), PooledVector<int>(held.size() + 1),
                      PooledVector<int>(held.size())};
    size_t count = 0;
    for (int i = 0; i < std::ssize(held); ++i) {
      runs.offsets[i] = held[i].offset;
      if (i > 0 && held[i].run == held[i - 1].run) continue;
      runs.ranges[count] = held[i].run;
      runs.starts[count++] = i;
    }
    runs.ranges.resize(count);
    runs.starts[count] = static_cast<int>(held.size());
    return runs;
  }

  void CollectRuns(absl::Span<const Cut> cuts, const Segments& held, int offset,
                   PooledVector<HeldRun>& runs) const {
    if (cuts.empty()) {
      for (const Range& run : held) runs.push_back({run, offset});
      return;
    }
    const Cut& cut = cuts.front();
    if (cuts.size() == 1 && held.size() == 1 && cut.is_plain()) {
      const int64_t size = CeilDiv(held[0].size(), cut.parts);
      for (Range rest = held[0]; !rest.empty();
           offset += static_cast<int>(mesh_strides_[cut.axis])) {
        const int64_t taken = std::min(size, rest.size());
        runs.emplace_back(Range{rest.begin, rest.begin + taken}, offset);
        rest.begin += taken;
      }
      return;
    }
    for (int i = 0; i < cut.parts; ++i) {
      CollectRuns(cuts.subspan(1), cut.Apply(held, i),
                  offset + i * static_cast<int>(mesh_strides_[cut.axis]), runs);
    }
  }

  const Layout layout_;
  const Shape shape_;
  const Dims mesh_strides_;
  std::vector<std::vector<Cut>> cuts_;
};

}  // namespace

std::vector<Cut> CutsOfDim(const MeshSpec& spec, int dim) {
  std::vector<Cut> cuts;
  for (const int axis : spec.order) {
    const auto* shard = std::get_if<Shard>(&spec.placements[axis]);
    if (shard != nullptr && shard->dim == dim) {
      cuts.emplace_back(axis, spec.mesh.shape()[axis], *shard);
    }
  }
  return cuts;
}

absl::StatusOr<std::unique_ptr<const PieceSource>> MakeMeshPieceSource(const Layout& layout,
                                                                       DimsView shape) {
  auto source = std::make_unique<const MeshPieces>(layout, shape);
  DT_RETURN_IF_ERROR(source->Check());
  return source;
}

}  // namespace dtensor
