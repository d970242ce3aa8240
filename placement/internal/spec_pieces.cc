// Pieces of the sharding specs: chunk, enumerable and flat.

#include <algorithm>
#include <tuple>

#include "absl/strings/str_join.h"
#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/status_util.h"
#include "dtensor/placement/flat_offsets.h"
#include "dtensor/placement/internal/piece_source.h"

namespace dtensor {
namespace {

class EnumerablePieces final : public PieceSource {
 public:
  explicit EnumerablePieces(Layout layout) : layout_(std::move(layout)) {}

  absl::Status Check(DimsView shape) const {
    for (const auto& [rank, box] : shards()) {
      if (!box.FitsIn(shape)) {
        return Invalid("the shard of rank ", rank, ", with offsets [",
                       absl::StrJoin(box.offsets, ", "), "] and sizes [",
                       absl::StrJoin(box.sizes, ", "), "], doesn't fit in shape ",
                       ShapeToString(shape), "; keep it inside, with one offset and size per dim");
      }
    }
    const Tiling tiling = MakeTiling();
    if (const auto overlap = tiling.FindOverlap()) {
      const auto describe = [&](int tile) {
        const auto& [rank, box] = shards()[tiling.replicas(tile).front()];
        return absl::StrCat("rank ", rank, ", ", box.ToString(), ",");
      };
      return Invalid("the shard of ", describe(overlap->first), " and that of ",
                     describe(overlap->second), " overlap; make them equal or disjoint");
    }
    if (const std::optional<Dims> hole = tiling.FindHole(Box::Whole(shape))) {
      return Invalid("the shards leave a hole at index [", absl::StrJoin(*hole, ", "),
                     "] of shape ", ShapeToString(shape), "; cover every element");
    }
    return absl::OkStatus();
  }

  Shape LocalShape(int index) const override { return shards()[index].box.sizes; }

  std::vector<Piece> Pieces(int index) const override {
    const Box& box = shards()[index].box;
    if (box.empty()) return {};
    return {{box, Dims(box.ndim(), 0)}};
  }

  Tiling MakeTiling() const override {
    std::vector<int> order = Indices(shards().size());
    const auto box_of = [&](int index) -> const Box& { return shards()[index].box; };
    const auto key = [&](int index) {
      return std::tie(box_of(index).offsets, box_of(index).sizes);
    };
    if (!std::ranges::is_sorted(order, {}, key)) std::ranges::stable_sort(order, {}, key);
    Tiling tiling;
    for (size_t first = 0, last = 0; first < order.size(); first = last) {
      const Box& box = box_of(order[first]);
      while (last < order.size() && box_of(order[last]) == box) ++last;
      if (!box.empty()) tiling.Add(box, {&order[first], last - first}, tiling.size());
    }
    return tiling;
  }

 private:
  const std::vector<EnumerableSpec::Entry>& shards() const {
    return std::get<EnumerableSpec>(layout_.spec()).shards;
  }

  const Layout layout_;
};

class FlatPieces final : public PieceSource {
 public:
  FlatPieces(std::vector<int64_t> offsets, DimsView shape)
      : edges_(std::move(offsets)), whole_(Box::Whole(shape)) {
    edges_.push_back(whole_.volume());
  }

  Shape LocalShape(int index) const override { return {RangeOf(index).size()}; }

  std::vector<Piece> Pieces(int index) const override {
    std::vector<Piece> pieces;
    int64_t offset = 0;
    ForEachBoxOfRange(whole_, RangeOf(index), [&](const Box& box) {
      pieces.push_back({box, {offset}});
      offset += box.volume();
    });
    return pieces;
  }

  Tiling MakeTiling() const override {
    Tiling tiling;
    for (int index = 0; index + 1 < std::ssize(edges_); ++index) {
      ForEachBoxOfRange(whole_, RangeOf(index),
                        [&](const Box& box) { tiling.Add(box, {index}, index); });
    }
    return tiling;
  }

 private:
  Range RangeOf(int index) const { return {edges_[index], edges_[index + 1]}; }

  std::vector<int64_t> edges_;
  const Box whole_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<const PieceSource>> MakePieceSource(const Layout& layout,
                                                                   DimsView shape) {
  if (const auto* chunks = std::get_if<ChunkSpec>(&layout.spec())) {
    DT_ASSIGN_OR_RETURN(const Layout on_mesh, Layout::Create(layout.mesh(), {Shard{chunks->dim}}));
    return MakeMeshPieceSource(on_mesh, shape);
  }
  if (const auto* flat = std::get_if<FlatSpec>(&layout.spec())) {
    DT_ASSIGN_OR_RETURN(std::vector<int64_t> offsets, FlatOffsets(*flat, NumElements(shape)));
    return std::make_unique<const FlatPieces>(std::move(offsets), shape);
  }
  if (layout.mesh_spec() != nullptr) return MakeMeshPieceSource(layout, shape);
  auto source = std::make_unique<const EnumerablePieces>(layout);
  DT_RETURN_IF_ERROR(source->Check(shape));
  return source;
}

}  // namespace dtensor
