#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/placement/bound_layout.h"
#include "dtensor/placement/internal/cut.h"
#include "dtensor/placement/internal/tiling.h"

namespace dtensor {

// The arithmetic of one kind of layout on one shape. Ranks are given by their position in the
// layout's mesh.
class PieceSource {
 public:
  virtual ~PieceSource() = default;

  virtual Shape LocalShape(int index) const = 0;
  virtual std::vector<Piece> Pieces(int index) const = 0;
  // The inverse: who holds each element. Takes time and memory in proportion to the ranks.
  virtual Tiling MakeTiling() const = 0;
};

// The dims of `layout` must be in range and not negative.
absl::StatusOr<std::unique_ptr<const PieceSource>> MakePieceSource(const Layout& layout,
                                                                   DimsView shape);
absl::StatusOr<std::unique_ptr<const PieceSource>> MakeMeshPieceSource(const Layout& layout,
                                                                       DimsView shape);

// The cuts of tensor dim `dim`, in order. They refer to `spec`.
std::vector<Cut> CutsOfDim(const MeshSpec& spec, int dim);

}  // namespace dtensor
