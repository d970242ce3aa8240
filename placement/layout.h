#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/mesh/device_mesh.h"
#include "dtensor/placement/placement.h"
#include "dtensor/tensor/box.h"

#pragma GCC visibility push(default)

namespace dtensor {

// One placement per mesh axis.
struct MeshSpec {
  DeviceMesh mesh;
  std::vector<Placement> placements;
  // Every axis, in the order that they cut. A later one cuts what the earlier ones left.
  std::vector<int> order;

  friend bool operator==(const MeshSpec&, const MeshSpec&) = default;
};

// Ceil-sized chunks of one dim, one per rank.
struct ChunkSpec {
  int dim = 0;
  std::vector<int> ranks;

  friend bool operator==(const ChunkSpec&, const ChunkSpec&) = default;
};

// One box per rank. Equal boxes are replicas; otherwise the boxes tile the tensor.
struct EnumerableSpec {
  struct Entry {
    int rank;
    Box box;

    friend bool operator==(const Entry&, const Entry&) = default;
  };
  std::vector<Entry> shards;

  friend bool operator==(const EnumerableSpec&, const EnumerableSpec&) = default;
};

// The row-major flattened tensor, cut into 1-D local tensors.
struct FlatSpec {
  std::vector<int> ranks;
  // Where each rank's elements start. Ceil-sized chunks if empty.
  std::vector<int64_t> offsets = {};

  friend bool operator==(const FlatSpec&, const FlatSpec&) = default;
};

// Who holds what, for a tensor of any shape that fits. An immutable value that is cheap to copy.
// BoundLayout applies it to a shape.
class Layout {
 public:
  using Spec = std::variant<MeshSpec, ChunkSpec, EnumerableSpec, FlatSpec>;

  // `order` names the axes in the order that they cut; the default is the mesh's.
  static absl::StatusOr<Layout> Create(DeviceMesh mesh, std::vector<Placement> placements,
                                       const std::vector<std::string>& order = {});
  static absl::StatusOr<Layout> Create(Spec spec);
  // The whole tensor on each of `ranks`.
  static absl::StatusOr<Layout> Replicated(std::vector<int> ranks);
  // Short text, like "dp=2,tp=4:S(0),R", or JSON.
  static absl::StatusOr<Layout> Parse(std::string_view text);

  const Spec& spec() const;
  // Null unless the layout is a mesh with placements.
  const MeshSpec* mesh_spec() const { return std::get_if<MeshSpec>(&spec()); }
  // The layout's mesh. For a sharding spec, its ranks on one axis, "rank".
  const DeviceMesh& mesh() const;
  const std::vector<int>& ranks() const { return mesh().ranks(); }
  // The reduction of its Partial placements, if it has any.
  std::optional<Reduction> reduction() const;
  // The axes whose placement is a `Kind`: Shard, Replicate or Partial. A sharding spec has none.
  template <typename Kind>
  std::vector<int> AxesOf() const {
    std::vector<int> axes;
    for (int axis = 0; mesh_spec() != nullptr && axis < mesh().ndim(); ++axis) {
      if (std::holds_alternative<Kind>(mesh_spec()->placements[axis])) axes.push_back(axis);
    }
    return axes;
  }
  // Which addend `rank` holds: its row-major position along the Partial axes, or else 0.
  int AddendOf(int rank) const;
  int addend_count() const;

  // The same in every process. Axis names don't count.
  uint64_t hash() const;
  friend bool operator==(const Layout& a, const Layout& b) {
    return a.data_ == b.data_ || (a.hash() == b.hash() && a.spec() == b.spec());
  }

  // Short text where that can express the layout, and otherwise one line of JSON. Parse reads both.
  std::string ToString() const;
  std::string ToJson() const;
  friend std::ostream& operator<<(std::ostream& out, const Layout& layout);

 private:
  struct Data;
  explicit Layout(std::shared_ptr<const Data> data) : data_(std::move(data)) {}

  std::shared_ptr<const Data> data_;
};

// Declared here too, since a friend alone is not exported.
std::ostream& operator<<(std::ostream& out, const Layout& layout);

}  // namespace dtensor

#pragma GCC visibility pop
