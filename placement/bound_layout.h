#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "dtensor/placement/layout.h"
#include "dtensor/tensor/box.h"

namespace dtensor {

// A box of the global tensor, and where it starts in one rank's local tensor. In a flat layout
// `local_offsets` has one entry, and the piece's elements follow each other from there.
struct Piece {
  Box box;
  Dims local_offsets;

  friend bool operator==(const Piece&, const Piece&) = default;
};

class PieceSource;

#pragma GCC visibility push(default)

// A layout applied to a shape, which answers the one question that everything else asks: which
// pieces does a rank hold? An immutable value that is cheap to copy.
class BoundLayout {
 public:
  // Fails if the layout doesn't fit: a dim out of range, sizes that don't add up, a hole.
  static absl::StatusOr<BoundLayout> Create(const Layout& layout, DimsView shape);

  // With every dim counted from the front.
  const Layout& layout() const;
  const Shape& shape() const;

  // A rank outside the layout has shape [0]. An empty shard has its true shape.
  Shape LocalShape(int rank) const;
  // They tile the rank's local tensor, in row-major order. None is empty.
  std::vector<Piece> Pieces(int rank) const;

  // Visits boxes that cover the tensor once, each with the ranks that have it, or an addend of it.
  void ForEachTile(absl::FunctionRef<void(const Box&, absl::Span<const int> ranks)> visit) const;

  // The same in every process.
  uint64_t hash() const;
  friend bool operator==(const BoundLayout& a, const BoundLayout& b) {
    return a.data_ == b.data_ || (a.shape() == b.shape() && a.layout() == b.layout());
  }

  // Internal.
  const PieceSource& source() const;

 private:
  struct Data;
  explicit BoundLayout(std::shared_ptr<const Data> data) : data_(std::move(data)) {}

  std::shared_ptr<const Data> data_;
};

}  // namespace dtensor

#pragma GCC visibility pop
