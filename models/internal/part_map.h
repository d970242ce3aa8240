#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "dtensor/placement/bound_layout.h"
#include "dtensor/placement/internal/tiling.h"

namespace dtensor::models {

// Where a tensor's elements lie in its parts, which are the local tensors that files hold.
struct PartMap {
  // One copy of a tile: its place in a row-major part, in elements.
  struct Spot {
    int part;
    int64_t start;
    Dims strides;
  };

  // Calls visit(spot, overlap, element of the part at which the overlap starts) for each copy of
  // each tile that meets `box`. The copies of a tile follow each other.
  void ForEachSpot(const Box& box,
                   absl::FunctionRef<void(const Spot&, const Box&, int64_t)> visit) const;
  // Of two maps of one shape.
  bool HasSameTiles(const PartMap& other) const;

  // A tile's replicas are indices into `spots`.
  Tiling tiles;
  std::vector<Spot> spots;
  std::vector<Shape> part_shapes;
  // How many tiles lie side by side in the first row.
  int64_t columns = 1;
};

// Makes maps, and shares equal ones: most tensors of a model are cut like many others.
class PartMaps {
 public:
  // The parts are the layout's ranks, in the order of its mesh.
  std::shared_ptr<const PartMap> ForLayout(const BoundLayout& layout);
  std::shared_ptr<const PartMap> ForWhole(DimsView shape);
  // Each box is a part, and equal ones are replicas. A hole, an overlap, and a box outside the
  // shape are errors, in which `file_of(part)` names a part's file.
  absl::StatusOr<std::shared_ptr<const PartMap>> ForBoxes(
      DimsView shape, const std::vector<Box>& boxes, absl::FunctionRef<std::string(int)> file_of);

 private:
  std::multimap<uint64_t, std::pair<BoundLayout, std::shared_ptr<const PartMap>>> by_layout_;
  std::map<std::vector<int64_t>, std::shared_ptr<const PartMap>> by_boxes_;
};

}  // namespace dtensor::models
