#include "dtensor/placement/layout.h"

#include <algorithm>
#include <ostream>

#include "absl/strings/str_join.h"
#include "dtensor/base/hash.h"
#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/placement/internal/cut.h"
#include "dtensor/placement/internal/layout_json.h"

namespace dtensor {

struct Layout::Data {
  Spec spec;
  DeviceMesh mesh;
  uint64_t hash;
};

namespace {

absl::StatusOr<DeviceMesh> LineOf(std::vector<int> ranks) {
  DT_RETURN_IF_ERROR(CheckRanks(ranks));
  const int64_t size = std::ssize(ranks);
  return DeviceMesh::Create({{"rank", size}}, std::move(ranks));
}

// Each overload checks what can be checked without a shape, adds the spec to `hasher`, and returns
// its mesh.
absl::StatusOr<DeviceMesh> Check(const MeshSpec& spec, Hasher& hasher) {
  const DeviceMesh& mesh = spec.mesh;
  if (std::ssize(spec.placements) != mesh.ndim()) {
    return Invalid("the mesh has ", Counted(mesh.ndim(), "axis", "axes"), " (",
                   absl::StrJoin(mesh.names(), ", "), ") but the layout has ",
                   Counted(std::ssize(spec.placements), "placement"),
                   "; give one per axis, with R for an axis that replicates");
  }
  if (!std::ranges::is_permutation(spec.order, Indices(mesh.ndim()))) {
    return Invalid("the cut order must name each of the axes ", absl::StrJoin(mesh.names(), ", "),
                   " once");
  }
  hasher.Add(mesh.shape()).Add(spec.order);
  const Partial* earlier = nullptr;
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    hasher.Add(spec.placements[axis].index());
    if (const auto* shard = std::get_if<Shard>(&spec.placements[axis])) {
      DT_RETURN_IF_ERROR(WithContext(Cut(axis, mesh.shape()[axis], *shard).CheckOptions(),
                                     "axis " + mesh.names()[axis]));
      hasher.Add(shard->dim)
          .Add(shard->split)
          .Add(shard->sizes)
          .Add(shard->sections)
          .Add(shard->unit);
      for (const bool repeat : shard->repeat) hasher.Add(repeat);
    } else if (const auto* partial = std::get_if<Partial>(&spec.placements[axis])) {
      if (earlier != nullptr && *earlier != *partial) {
        return Invalid("the layout mixes the reductions ", ToString(earlier->reduction), " and ",
                       ToString(partial->reduction), "; use one for all its Partial axes");
      }
      earlier = partial;
      hasher.Add(partial->reduction);
    }
  }
  return mesh;
}

absl::StatusOr<DeviceMesh> Check(const ChunkSpec& spec, Hasher& hasher) {
  hasher.Add(spec.dim);
  return LineOf(spec.ranks);
}

absl::StatusOr<DeviceMesh> Check(const EnumerableSpec& spec, Hasher& hasher) {
  std::vector<int> ranks;
  for (const auto& [rank, box] : spec.shards) {
    if (box.offsets.size() != box.sizes.size()) {
      return Invalid("the shard of rank ", rank, " has ",
                     Counted(std::ssize(box.offsets), "offset"), " and ",
                     Counted(box.ndim(), "size"), "; give one of each per dim");
    }
    ranks.push_back(rank);
    hasher.Add(box.offsets).Add(box.sizes);
  }
  return LineOf(std::move(ranks));
}

absl::StatusOr<DeviceMesh> Check(const FlatSpec& spec, Hasher& hasher) {
  if (!spec.offsets.empty()) {
    if (spec.offsets.size() != spec.ranks.size()) {
      return Invalid("the flat spec has ", Counted(std::ssize(spec.offsets), "offset"), " for ",
                     Counted(std::ssize(spec.ranks), "rank"), "; give each rank's first element");
    }
    if (spec.offsets.front() != 0 || !std::ranges::is_sorted(spec.offsets)) {
      return Invalid("flat offsets must start at 0 and never decrease");
    }
  }
  hasher.Add(spec.offsets);
  return LineOf(spec.ranks);
}

}  // namespace

absl::StatusOr<Layout> Layout::Create(DeviceMesh mesh, std::vector<Placement> placements,
                                      const std::vector<std::string>& order) {
  std::vector<int> axes = order.empty() ? Indices(mesh.ndim()) : std::vector<int>();
  for (const std::string& name : order) {
    DT_ASSIGN_OR_RETURN(axes.emplace_back(), WithContext(mesh.FindAxis(name), "cut order"));
  }
  return Create(MeshSpec{std::move(mesh), std::move(placements), std::move(axes)});
}

absl::StatusOr<Layout> Layout::Create(Spec spec) {
  Hasher hasher;
  DT_ASSIGN_OR_RETURN(DeviceMesh mesh,
                      std::visit([&](const auto& kind) { return Check(kind, hasher); }, spec));
  hasher.Add(spec.index())
      .AddBytes({reinterpret_cast<const char*>(mesh.ranks().data()), mesh.size() * sizeof(int)});
  return Layout(
      std::make_shared<const Data>(Data{std::move(spec), std::move(mesh), hasher.value()}));
}

absl::StatusOr<Layout> Layout::Replicated(std::vector<int> ranks) {
  DT_ASSIGN_OR_RETURN(DeviceMesh mesh, LineOf(std::move(ranks)));
  return Create(std::move(mesh), {Replicate{}});
}

absl::StatusOr<Layout> Layout::Parse(std::string_view text) {
  if (LooksLikeJson(text)) {
    DT_ASSIGN_OR_RETURN(const JsonValue json, JsonValue::Parse(text));
    return ReadLayout(json);
  }
  const size_t colon = text.find(':');
  if (colon == std::string_view::npos) {
    return Invalid("can't read layout ", Quoted(text),
                   "; write MESH:PLACEMENTS, like dp=2,tp=4:S(0),R");
  }
  DT_ASSIGN_OR_RETURN(DeviceMesh mesh, DeviceMesh::Parse(text.substr(0, colon)));
  DT_ASSIGN_OR_RETURN(std::vector<Placement> placements, ParsePlacements(text.substr(colon + 1)));
  return Create(std::move(mesh), std::move(placements));
}

const Layout::Spec& Layout::spec() const { return data_->spec; }
const DeviceMesh& Layout::mesh() const { return data_->mesh; }
uint64_t Layout::hash() const { return data_->hash; }

std::optional<Reduction> Layout::reduction() const {
  if (const MeshSpec* on_mesh = mesh_spec()) {
    for (const Placement& placement : on_mesh->placements) {
      if (const auto* partial = std::get_if<Partial>(&placement)) return partial->reduction;
    }
  }
  return std::nullopt;
}

int Layout::AddendOf(int rank) const {
  const std::optional<Dims> coordinates = mesh().CoordinatesOf(rank);
  if (!coordinates) return 0;
  int64_t addend = 0;
  for (const int axis : AxesOf<Partial>()) {
    addend = addend * mesh().shape()[axis] + (*coordinates)[axis];
  }
  return static_cast<int>(addend);
}

int Layout::addend_count() const { return AddendOf(ranks().back()) + 1; }

std::string Layout::ToString() const {
  const MeshSpec* on_mesh = mesh_spec();
  if (on_mesh == nullptr || !std::ranges::is_sorted(on_mesh->order)) return ToJson();
  std::vector<std::string> parts;
  for (const Placement& placement : on_mesh->placements) {
    const auto* shard = std::get_if<Shard>(&placement);
    if (shard != nullptr && !shard->is_plain()) return ToJson();
    parts.push_back(dtensor::ToString(placement));
  }
  return absl::StrCat(mesh().ToString(), ":", absl::StrJoin(parts, ","));
}

std::string Layout::ToJson() const {
  JsonWriter json;
  WriteLayout(*this, json);
  return json.text();
}

std::ostream& operator<<(std::ostream& out, const Layout& layout) {
  return out << layout.ToString();
}

}  // namespace dtensor
