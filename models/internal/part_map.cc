#include "dtensor/models/internal/part_map.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "dtensor/base/status_util.h"
#include "dtensor/models/internal/values.h"
#include "dtensor/placement/internal/piece_source.h"

namespace dtensor::models {
namespace {

void AddTile(PartMap& map, const Box& box, std::vector<PartMap::Spot> spots, int turn) {
  std::vector<int> replicas;
  for (PartMap::Spot& spot : spots) {
    replicas.push_back(static_cast<int>(map.spots.size()));
    map.spots.push_back(std::move(spot));
  }
  if (map.tiles.size() > 0 && box.offsets[0] == 0) ++map.columns;
  map.tiles.Add(box, replicas, turn);
}

PartMap::Spot SpotInPiece(int part, const Box& tile, const Piece& piece, const Shape& local_shape) {
  const bool is_flat = std::ssize(local_shape) != tile.ndim();
  const Dims local_strides = ContiguousStrides(local_shape);
  PartMap::Spot spot{part, 0, is_flat ? ContiguousStrides(piece.box.sizes) : local_strides};
  for (size_t dim = 0; dim < local_shape.size(); ++dim) {
    spot.start += piece.local_offsets[dim] * local_strides[dim];
  }
  spot.start += DistanceTo(tile, piece.box, spot.strides);
  return spot;
}

absl::Status CheckTilesCover(const PartMap& map, DimsView shape,
                             absl::FunctionRef<std::string(int)> file_of) {
  const auto describe = [&](int tile) {
    return absl::StrCat(map.tiles.box(tile).ToString(), " in ",
                        file_of(map.spots[map.tiles.replicas(tile).front()].part));
  };
  if (const auto overlap = map.tiles.FindOverlap()) {
    return absl::DataLossError(absl::StrCat("its chunks overlap: ", describe(overlap->first),
                                            " and ", describe(overlap->second)));
  }
  if (const auto hole = map.tiles.FindHole(Box::Whole(shape))) {
    return absl::DataLossError(
        absl::StrCat("it has a hole: no chunk holds [", absl::StrJoin(*hole, ", "), "] of ",
                     ShapeToString(shape), map.tiles.size() > 0 ? ", beside " + describe(0) : "",
                     "; a file may be missing"));
  }
  return absl::OkStatus();
}

}  // namespace

void PartMap::ForEachSpot(const Box& box,
                          absl::FunctionRef<void(const Spot&, const Box&, int64_t)> visit) const {
  tiles.ForEachOverlap(box, [&](int tile, int64_t /*volume*/) {
    const Box held = tiles.box(tile), overlap = Intersect(held, box);
    for (const int replica : tiles.replicas(tile)) {
      const Spot& spot = spots[replica];
      visit(spot, overlap, spot.start + DistanceTo(overlap, held, spot.strides));
    }
  });
}

bool PartMap::HasSameTiles(const PartMap& other) const {
  bool is_same = tiles.size() == other.tiles.size();
  for (int tile = 0; tile < tiles.size() && is_same; ++tile) {
    other.tiles.ForEachOverlap(tiles.view(tile), [&](int met, int64_t /*volume*/) {
      is_same &= other.tiles.box(met) == tiles.box(tile);
    });
  }
  return is_same;
}

std::shared_ptr<const PartMap> PartMaps::ForLayout(const BoundLayout& layout) {
  for (auto [known, end] = by_layout_.equal_range(layout.hash()); known != end; ++known) {
    if (known->second.first == layout) return known->second.second;
  }
  auto map = std::make_shared<PartMap>();
  std::vector<std::vector<Piece>> pieces;
  std::vector<Tiling> piece_index;
  for (const int rank : layout.layout().ranks()) {
    map->part_shapes.push_back(layout.LocalShape(rank));
    Tiling& index = piece_index.emplace_back();
    for (const Piece& piece : pieces.emplace_back(layout.Pieces(rank))) index.Add(piece.box, {}, 0);
  }
  const Tiling tiling = layout.source().MakeTiling();
  for (int tile = 0; tile < tiling.size(); ++tile) {
    const Box box = tiling.box(tile);
    std::vector<PartMap::Spot> spots;
    for (const int part : tiling.replicas(tile)) {
      piece_index[part].ForEachOverlap(box, [&](int piece, int64_t /*volume*/) {
        spots.push_back(SpotInPiece(part, box, pieces[part][piece], map->part_shapes[part]));
      });
    }
    std::ranges::sort(spots, {}, &PartMap::Spot::part);
    AddTile(*map, box, std::move(spots), tiling.turn(tile));
  }
  by_layout_.emplace(layout.hash(), std::pair(layout, map));
  return map;
}

std::shared_ptr<const PartMap> PartMaps::ForWhole(DimsView shape) {
  return *ForBoxes(shape, {Box::Whole(shape)}, [](int /*part*/) { return std::string(); });
}

absl::StatusOr<std::shared_ptr<const PartMap>> PartMaps::ForBoxes(
    DimsView shape, const std::vector<Box>& boxes, absl::FunctionRef<std::string(int)> file_of) {
  std::vector<int64_t> key = {std::ssize(shape), std::ssize(boxes)};
  key.insert(key.end(), shape.begin(), shape.end());
  for (int part = 0; part < std::ssize(boxes); ++part) {
    const Box& box = boxes[part];
    if (box.offsets.size() != box.sizes.size() || !box.FitsIn(shape)) {
      return absl::DataLossError(absl::StrCat(
          "its chunk of ", ShapeToString(box.sizes), " at [", absl::StrJoin(box.offsets, ", "),
          "] in ", file_of(part), " is outside its shape, ", ShapeToString(shape)));
    }
    key.insert(key.end(), box.offsets.begin(), box.offsets.end());
    key.insert(key.end(), box.sizes.begin(), box.sizes.end());
  }
  if (const auto known = by_boxes_.find(key); known != by_boxes_.end()) return known->second;

  auto map = std::make_shared<PartMap>();
  std::map<std::pair<Dims, Dims>, std::vector<PartMap::Spot>> replicas;
  for (int part = 0; part < std::ssize(boxes); ++part) {
    const Box& box = boxes[part];
    map->part_shapes.push_back(box.sizes);
    if (box.empty()) continue;
    replicas[{box.offsets, box.sizes}].push_back({part, 0, ContiguousStrides(box.sizes)});
  }
  for (auto& [box, spots] : replicas) {
    AddTile(*map, {box.first, box.second}, std::move(spots), map->tiles.size());
  }
  DT_RETURN_IF_ERROR(CheckTilesCover(*map, shape, file_of));
  return by_boxes_[std::move(key)] = map;
}

}  // namespace dtensor::models
