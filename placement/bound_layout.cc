#include "dtensor/placement/bound_layout.h"

#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/placement/internal/piece_source.h"

namespace dtensor {

struct BoundLayout::Data {
  Layout layout;
  Shape shape;
  std::unique_ptr<const PieceSource> source;
  uint64_t hash;
};

namespace {

absl::StatusOr<Layout> CountDimsFromFront(const Layout& layout, DimsView shape) {
  Layout::Spec spec = layout.spec();
  bool changed = false;
  const auto resolve = [&](int& dim) -> absl::Status {
    changed |= dim < 0;
    DT_ASSIGN_OR_RETURN(dim, ResolveDim(dim, shape));
    return absl::OkStatus();
  };
  if (auto* chunks = std::get_if<ChunkSpec>(&spec)) DT_RETURN_IF_ERROR(resolve(chunks->dim));
  if (auto* on_mesh = std::get_if<MeshSpec>(&spec)) {
    for (Placement& placement : on_mesh->placements) {
      if (auto* shard = std::get_if<Shard>(&placement)) {
        DT_RETURN_IF_ERROR(WithContext(resolve(shard->dim),
                                       shape.empty() ? "use R or P, not a shard" : "can't shard"));
      }
    }
  }
  return changed ? Layout::Create(std::move(spec)) : layout;
}

}  // namespace

absl::StatusOr<BoundLayout> BoundLayout::Create(const Layout& layout, DimsView shape) {
  DT_RETURN_IF_ERROR(CheckShape(shape));
  DT_ASSIGN_OR_RETURN(Layout resolved, CountDimsFromFront(layout, shape));
  DT_ASSIGN_OR_RETURN(auto source, MakePieceSource(resolved, shape));
  const uint64_t hash = Hasher().Add(resolved.hash()).Add(shape).value();
  return BoundLayout(std::make_shared<const Data>(
      Data{std::move(resolved), Shape(shape.begin(), shape.end()), std::move(source), hash}));
}

const Layout& BoundLayout::layout() const { return data_->layout; }
const Shape& BoundLayout::shape() const { return data_->shape; }
uint64_t BoundLayout::hash() const { return data_->hash; }
const PieceSource& BoundLayout::source() const { return *data_->source; }

Shape BoundLayout::LocalShape(int rank) const {
  const std::optional<int> index = layout().mesh().IndexOf(rank);
  return index ? source().LocalShape(*index) : Shape{0};
}

void BoundLayout::ForEachTile(
    absl::FunctionRef<void(const Box&, absl::Span<const int> ranks)> visit) const {
  const Tiling tiling = source().MakeTiling();
  std::vector<int> ranks;
  for (int tile = 0; tile < tiling.size(); ++tile) {
    ranks.clear();
    for (const int index : tiling.replicas(tile)) ranks.push_back(layout().ranks()[index]);
    visit(tiling.box(tile), ranks);
  }
}

std::vector<Piece> BoundLayout::Pieces(int rank) const {
  const std::optional<int> index = layout().mesh().IndexOf(rank);
  return index ? source().Pieces(*index) : std::vector<Piece>();
}

}  // namespace dtensor
