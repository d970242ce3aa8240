#include "dtensor/sync/internal/link_plan.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/sync/internal/protocol.h"

namespace dtensor::sync {
namespace {

using Move = LinkPlan::Move;
using Place = LinkPlan::Place;

class LinkPlanner {
 public:
  LinkPlanner(const Catalog& catalog, int rank, const std::vector<bool>& is_near,
              int64_t most_bytes)
      : catalog_(catalog),
        model_(catalog.model()),
        rank_(rank),
        is_near_(is_near),
        most_bytes_(most_bytes) {}

  absl::Status AddTarget(const Target& target, int index) {
    int64_t wanted = NumElements(target.shape);
    Range rows{0, 1};
    if (target.replicas.size() > 1)
      rows = target.ShareOf(std::ranges::find(target.replicas, rank_) - target.replicas.begin());
    if (rows.empty()) return absl::OkStatus();
    if (target.IsSharedOutByRows()) wanted = wanted / target.shape[0] * rows.size();
    written_ = 0;
    for (const Piece& piece : target.pieces) {
      Box box = piece.box;
      if (target.IsSharedOutByRows()) {
        box.offsets[0] += rows.begin - piece.local_offsets[0];
        box.sizes[0] = rows.size();
        box = Intersect(box, piece.box);
      }
      if (!box.empty()) AddBox(target.item, box, PlaceOf(piece, target, index).Of(box, piece.box));
    }
    // Pieces and tiles never overlap, so the count tells.
    if (written_ == wanted) return absl::OkStatus();
    return absl::InternalError(absl::StrCat("the plan writes ", written_, " of the ", wanted,
                                            " elements of tensor ", Quoted(target.item.name)));
  }

  LinkPlan plan;

 private:
  static Place PlaceOf(const Piece& piece, const Target& target, int index) {
    Place place{index, 0, target.strides};
    for (size_t dim = 0; dim < target.strides.size(); ++dim)
      place.start += piece.local_offsets[dim] * target.strides[dim];
    if (std::ssize(target.strides) == piece.box.ndim()) return place;
    // A flat layout.
    place.strides = ContiguousStrides(piece.box.sizes);
    for (int64_t& stride : place.strides) stride *= target.strides[0];
    return place;
  }

  void AddBox(const models::Item& item, const Box& box, const Place& to) {
    const BoxMap* map = item.values->map();
    if (map == nullptr)
      return Emit({.rank = Move::kComputed,
                   .read = Sized(box, item.type->dtype),
                   .to = to,
                   .offsets = box.offsets});
    map->ForEachPart(box, [&](const BoxMap::Part& part) {
      Place place = to.Of(part.box, box);
      if (part.source == BoxMap::kZeros)
        return Emit({.rank = Move::kZeros, .read = Sized(part.box, item.type->dtype), .to = place});
      place.strides = part.StridesIn(place.strides);
      if (part.source >= model_.sources) return AddQuantised(part, place, item.type->dtype);
      catalog_.ForEachRead(
          part.source, part.from, is_near_, rank_, [&](int rank, const Box& read_box, Read read) {
            // The elements travel in the narrowest dtype that they ever have.
            auto split = part.casts.begin();
            int64_t narrowest = SizeOf(read.dtype);
            for (auto cast = split; cast != part.casts.end(); ++cast) {
              if (SizeOf(*cast) < narrowest)
                std::tie(narrowest, split) = std::pair(SizeOf(*cast), cast + 1);
            }
            read.casts.assign(part.casts.begin(), split);
            Emit({rank, std::move(read), {split, part.casts.end()}, place.Of(read_box, part.from)});
          });
    });
  }

  static Read Sized(const Box& box, DType dtype) {
    return {.dtype = dtype, .sizes = box.sizes, .strides = Dims(box.ndim(), 0)};
  }

  void AddQuantised(const BoxMap::Part& part, const Place& to, DType dtype) {
    const int number = part.source - model_.sources;
    const models::Quantised& weight = model_.quantised[number / 2];
    if (number % 2 == 1) {
      Read read = Sized(part.from, DType::kF32);
      read.strides = ContiguousStrides(read.sizes);
      return Emit(
          {Move::kInverseScales, std::move(read), part.casts, to, GroupOf(weight, part.from)});
    }
    const int group = GroupOf(weight, models::BlocksOf(part.from, weight.blocks));
    ForEachWideRead(weight, part.from, [&](int rank, const Box& box, Read read) {
      if (rank == Move::kZeros)
        return Emit({.rank = rank, .read = Sized(box, dtype), .to = to.Of(box, part.from)});
      read.quantising->to = weight.to;
      Emit({rank, std::move(read), part.casts, to.Of(box, part.from), group});
    });
  }

  int GroupOf(const models::Quantised& weight, const Box& box) {
    const auto [known, is_new] =
        groups_.try_emplace({&weight, box.offsets, box.sizes}, plan.groups.size());
    if (!is_new) return known->second;
    plan.groups.push_back({&weight, box});
    ForEachWideRead(weight, models::ElementsOf(box, weight.blocks, weight.weight.shape),
                    [&](int rank, const Box& /*box*/, Read read) {
                      if (rank != Move::kZeros)
                        Emit({.rank = rank, .read = std::move(read), .group = known->second});
                    });
    return known->second;
  }

  // Reads of a box of the weight in f32, which have the weight's dims.
  void ForEachWideRead(const models::Quantised& weight, const Box& wanted,
                       absl::FunctionRef<void(int rank, const Box&, Read)> visit) const {
    weight.weight.values->map()->ForEachPart(wanted, [&](const BoxMap::Part& part) {
      if (part.source == BoxMap::kZeros) return visit(Move::kZeros, part.box, {});
      catalog_.ForEachRead(part.source, part.from, is_near_, rank_,
                           [&](int rank, const Box& from, Read read) {
                             const Box box = part.BoxOf(from);
                             const Dims strides = std::exchange(read.strides, Dims(box.ndim(), 0));
                             for (int dim = 0; dim < from.ndim(); ++dim) {
                               if (part.dims[dim] >= 0) read.strides[part.dims[dim]] = strides[dim];
                             }
                             read.sizes = box.sizes;
                             read.casts = part.casts;
                             read.quantising = {box.offsets, weight.blocks};
                             visit(rank, box, std::move(read));
                           });
    });
  }

  void Emit(Move move) {
    const bool is_amax = move.read.quantising && !move.read.quantising->to;
    std::vector<Move>& moves = is_amax ? plan.amax_moves : plan.moves;
    if (!is_amax) written_ += NumElements(move.read.sizes);
    int64_t most = most_bytes_ / SizeOf(move.read.result_dtype());
    if (most_bytes_ <= kLargestChunk && (move.read.converts() || !move.casts.empty()))
      most = std::min(most, Read::kMostConverted);
    if (NumElements(move.read.sizes) <= most) return moves.push_back(std::move(move));
    const Box whole = Box::Whole(move.read.sizes);
    ForEachSlab(whole.sizes, most, [&](const Box& slab) {
      Move& part = moves.emplace_back(move);
      part.read.start += models::DistanceTo(slab, whole, move.read.strides);
      part.read.sizes = slab.sizes;
      if (!is_amax) part.to = move.to.Of(slab, whole);
      Dims& offsets = part.read.quantising ? part.read.quantising->offsets : part.offsets;
      for (size_t dim = 0; dim < offsets.size(); ++dim) offsets[dim] += slab.offsets[dim];
    });
  }

  const Catalog& catalog_;
  const models::Model& model_;
  const int rank_;
  const std::vector<bool>& is_near_;
  const int64_t most_bytes_;
  std::map<std::tuple<const models::Quantised*, Dims, Dims>, int> groups_;
  int64_t written_ = 0;
};

}  // namespace

void ForEachSlab(DimsView sizes, int64_t most, absl::FunctionRef<void(const Box&)> visit) {
  const Box whole = Box::Whole(sizes);
  int64_t unit = 1;
  for (auto size = sizes.rbegin(); size != sizes.rend() && unit * *size <= most; ++size)
    unit *= *size;
  const int64_t step = most / unit * unit;
  for (int64_t at = 0; at < whole.volume(); at += step)
    ForEachBoxOfRange(whole, {at, std::min(at + step, whole.volume())}, visit);
}

absl::StatusOr<LinkPlan> LinkPlan::Create(const Catalog& catalog,
                                          const std::vector<Target>& targets, int rank,
                                          const std::vector<bool>& is_near, int64_t most_bytes) {
  LinkPlanner planner(catalog, rank, is_near, most_bytes);
  for (int index = 0; index < std::ssize(targets); ++index)
    DT_RETURN_IF_ERROR(planner.AddTarget(targets[index], index));
  return std::move(planner.plan);
}

}  // namespace dtensor::sync
