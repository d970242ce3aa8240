#include "dtensor/dtensor/internal/float8_scale.h"

#include <algorithm>

#include "dtensor/base/hash.h"
#include "dtensor/base/internal/recent_cache.h"
#include "dtensor/base/status_util.h"

namespace dtensor {
namespace {

struct CachedScaleLayout {
  BoundLayout payload;
  Dims block;
  BoundLayout scale;
};

absl::StatusOr<BoundLayout> FollowingCuts(const BoundLayout& payload, DimsView block,
                                          bool cuts_blocks) {
  const DeviceMesh& mesh = payload.layout().mesh();
  MeshSpec spec =
      *Layout::Create(mesh, std::vector<Placement>(mesh.ndim(), Replicate{}))->mesh_spec();
  const MeshSpec* given = payload.layout().mesh_spec();
  for (int axis = 0; given != nullptr && !block.empty() && axis < mesh.ndim(); ++axis) {
    const auto* own = std::get_if<Shard>(&given->placements[axis]);
    if (own == nullptr || block[own->dim] == Float8Scale::kWholeDim ||
        (block[own->dim] > 1 && !cuts_blocks))
      continue;
    Shard shard = *own;
    for (std::vector<int64_t>* lengths : {&shard.sizes, &shard.sections, &shard.unit}) {
      for (int64_t& length : *lengths) length = CeilDiv(length, block[shard.dim]);
    }
    if (shard.unit == std::vector<int64_t>{1}) shard.unit.clear();
    spec.placements[axis] = shard;
    spec.order = given->order;
  }
  DT_ASSIGN_OR_RETURN(const Layout layout, Layout::Create(std::move(spec)));
  return BoundLayout::Create(layout, BlocksOf(Box::Whole(payload.shape()), block).sizes);
}

bool Covers(const BoundLayout& scale, const BoundLayout& payload, DimsView block) {
  return std::ranges::all_of(payload.layout().ranks(), [&](int rank) {
    const std::vector<Piece> scales = scale.Pieces(rank);
    return std::ranges::all_of(payload.Pieces(rank), [&](const Piece& piece) {
      const Box needed = BlocksOf(piece.box, block);
      return std::ranges::any_of(scales,
                                 [&](const Piece& held) { return held.box.Contains(needed); });
    });
  });
}

}  // namespace

Box BlocksOf(const Box& box, DimsView block) {
  Box blocks;
  for (int dim = 0; dim < std::ssize(block); ++dim) {
    const bool is_whole = block[dim] == Float8Scale::kWholeDim;
    blocks.offsets.push_back(is_whole ? 0 : box.offsets[dim] / block[dim]);
    blocks.sizes.push_back(is_whole ? 1 : CeilDiv(box.end(dim), block[dim]) - blocks.offsets[dim]);
  }
  return blocks;
}

BoundLayout ScaleLayout(World& world, const BoundLayout& payload, DimsView block) {
  auto& cache = world.Cache<RecentCache<CachedScaleLayout>>();
  const uint64_t hash = Hasher().Add(payload.hash()).Add(block).value();
  if (const auto* cached = cache.Find(hash);
      cached != nullptr && cached->payload == payload && cached->block == block) {
    return cached->scale;
  }
  absl::StatusOr<BoundLayout> scale = FollowingCuts(payload, block, /*cuts_blocks=*/true);
  if (!scale.ok() || !Covers(*scale, payload, block))
    scale = FollowingCuts(payload, block, /*cuts_blocks=*/false);
  return cache.Insert(hash, {payload, Dims(block.begin(), block.end()), OrThrow(std::move(scale))})
      ->scale;
}

const DTensor& DTensor::scale() const {
  if (!has_scale()) ThrowInvalid("this tensor has no scale; ToFloat8 makes one that has");
  AwaitArrival();
  return float8_->scale;
}

DType DTensor::original_dtype() const { return has_scale() ? float8_->original_dtype : dtype(); }

void DTensor::AwaitArrival() const {
  if (float8_->arrival != nullptr) OrThrow(float8_->arrival->Wait());
}

}  // namespace dtensor
