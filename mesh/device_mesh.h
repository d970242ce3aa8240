#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dtensor/tensor/shape.h"

#pragma GCC visibility push(default)

namespace dtensor {

// Ranks are numbered from 0 to kMaxRanks - 1.
inline constexpr int kMaxRanks = 1 << 20;

// Internal. Refuses an empty list, a rank out of range and a repeated rank.
absl::Status CheckRanks(absl::Span<const int> ranks);

// World ranks arranged on named axes. An immutable value that is cheap to copy, and needs no
// running rank. Axis names match in any letter case.
class DeviceMesh {
 public:
  struct Axis {
    std::string name;
    int64_t size;
  };

  // `ranks` is in row-major order, and is 0, 1, 2 and so on if left out.
  static absl::StatusOr<DeviceMesh> Create(const std::vector<Axis>& axes,
                                           std::vector<int> ranks = {});
  // "dp=2,tp=4", or "tp=3@2" for ranks from 2.
  static absl::StatusOr<DeviceMesh> Parse(std::string_view text);

  int ndim() const;
  const std::vector<std::string>& names() const;
  const Shape& shape() const;
  // In row-major order.
  const std::vector<int>& ranks() const;
  int size() const { return static_cast<int>(ranks().size()); }
  // Whether the ranks count up one by one, so that short text can describe the mesh.
  bool is_consecutive() const;

  // Its position among the axes.
  absl::StatusOr<int> FindAxis(std::string_view name) const;
  // The position of `rank` in ranks(), if it is in the mesh.
  std::optional<int> IndexOf(int rank) const;
  bool Contains(int rank) const { return IndexOf(rank).has_value(); }
  // One per axis. Empty for a rank outside the mesh.
  std::optional<Dims> CoordinatesOf(int rank) const;
  absl::StatusOr<int> RankAt(DimsView coordinates) const;

  // The mesh through `rank` that has only `axes`, in the order given.
  absl::StatusOr<DeviceMesh> SubMesh(const std::vector<std::string>& axes, int rank) const;
  // The ranks of that sub-mesh, as a group for collectives.
  absl::StatusOr<std::vector<int>> Group(const std::vector<std::string>& axes, int rank) const;
  // The same for axes given by number. The mesh must have them, and `rank`.
  std::vector<int> GroupAlong(absl::Span<const int> axes, int rank) const;
  // Joins `axes`, the first given outermost, into one axis that stands where the earliest stood.
  absl::StatusOr<DeviceMesh> Flatten(const std::vector<std::string>& axes, std::string name) const;

  // Whether the two have the same ranks in the same places, whatever their axes are called.
  bool SameArrangement(const DeviceMesh& other) const;
  friend bool operator==(const DeviceMesh& a, const DeviceMesh& b);

  // What Parse reads. Other rank orders follow in brackets: "tp=3@[2,0,1]".
  std::string ToString() const;

 private:
  struct Data;
  explicit DeviceMesh(std::shared_ptr<const Data> data) : data_(std::move(data)) {}

  absl::StatusOr<std::vector<int>> FindAxes(const std::vector<std::string>& names) const;

  std::shared_ptr<const Data> data_;
};

// Declared here too, since a friend alone is not exported.
bool operator==(const DeviceMesh& a, const DeviceMesh& b);

// Internal. How far apart in ranks() the ranks are that differ only along `axes`, walked in
// row-major order: 0, 4 for axis 0 of a 2x4 mesh.
std::vector<int> AxisOffsets(DimsView mesh_shape, absl::Span<const int> axes);

}  // namespace dtensor

#pragma GCC visibility pop
