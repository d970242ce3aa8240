#include "dtensor/mesh/device_mesh.h"

#include <algorithm>
#include <unordered_map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "dtensor/base/hash.h"
#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/tensor/box.h"

namespace dtensor {

struct DeviceMesh::Data {
  // An equal one that this thread has made, if it is still in use. A file names its few meshes
  // again for each tensor, and a mesh takes memory for each rank.
  static std::shared_ptr<const Data> Shared(std::shared_ptr<const Data> data) {
    constexpr size_t kFewestRanksShared = 64;
    if (data->ranks.size() < kFewestRanksShared) return data;
    thread_local std::unordered_map<uint64_t, std::weak_ptr<const Data>> made;
    thread_local size_t next_sweep = 0;
    if (made.size() >= next_sweep) {
      std::erase_if(made, [](const auto& entry) { return entry.second.expired(); });
      next_sweep = 2 * made.size() + 64;
    }
    Hasher hasher;
    for (const std::string& name : data->names) hasher.AddBytes(name);
    hasher.Add(data->shape)
        .AddBytes(
            {reinterpret_cast<const char*>(data->ranks.data()), data->ranks.size() * sizeof(int)});
    std::weak_ptr<const Data>& known = made[hasher.value()];
    if (std::shared_ptr<const Data> same = known.lock(); same != nullptr && *same == *data)
      return same;
    known = data;
    return data;
  }
  friend bool operator==(const Data&, const Data&) = default;

  std::vector<std::string> names;
  Shape shape;
  std::vector<int> ranks;
  // Positions in `ranks`, sorted by rank. Empty when the ranks are consecutive.
  std::vector<int> by_rank;
};

namespace {

absl::Status CheckRank(int64_t rank) {
  if (rank >= 0 && rank < kMaxRanks) return absl::OkStatus();
  return Invalid("rank ", rank, " is out of range; use ranks from 0 to ", kMaxRanks - 1);
}

absl::Status CheckAxis(const DeviceMesh::Axis& axis, absl::Span<const std::string> earlier) {
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.' || (c & 0x80) != 0;
  };
  // Text that starts with a byte-order mark is taken for JSON.
  if (axis.name.empty() || absl::StrContains(axis.name, "\xef\xbb\xbf") ||
      !std::ranges::all_of(axis.name, is_plain) || Escaped(axis.name) != axis.name) {
    return Invalid(Quoted(axis.name), " can't name a mesh axis; use letters, digits and _");
  }
  for (const std::string& name : earlier) {
    if (absl::EqualsIgnoreCase(name, axis.name)) {
      return Invalid("axis name ", Quoted(axis.name), " is repeated; give each axis its own name");
    }
  }
  if (axis.size >= 1) return absl::OkStatus();
  return Invalid("axis ", Quoted(axis.name), " has size ", axis.size, "; use 1 or more");
}

absl::StatusOr<int> CountRanks(const std::vector<DeviceMesh::Axis>& axes) {
  int64_t count = 1;
  for (const DeviceMesh::Axis& axis : axes) {
    if (__builtin_mul_overflow(count, std::max<int64_t>(axis.size, 1), &count) ||
        count > kMaxRanks) {
      return Invalid("the mesh's size overflows the limit of ", kMaxRanks,
                     " ranks; use smaller axes");
    }
  }
  return static_cast<int>(count);
}

// Reads what follows the @ of a mesh: its first rank, or all of them in brackets.
absl::StatusOr<std::vector<int>> ParseRanks(std::string_view text, int count) {
  std::vector<int> ranks;
  text = absl::StripAsciiWhitespace(text);
  const bool listed = text.starts_with('[') && text.ends_with(']');
  if (listed) text = text.substr(1, text.size() - 2);
  for (const std::string_view part : absl::StrSplit(text, absl::MaxSplits(',', listed ? -1 : 0))) {
    DT_ASSIGN_OR_RETURN(const int64_t rank, ParseInteger(part, "the rank after @"));
    DT_RETURN_IF_ERROR(CheckRank(rank));
    ranks.push_back(static_cast<int>(rank));
  }
  while (!listed && std::ssize(ranks) < count) ranks.push_back(ranks.back() + 1);
  return ranks;
}

}  // namespace

absl::Status CheckRanks(absl::Span<const int> ranks) {
  if (ranks.empty()) return Invalid("the list of ranks is empty; name at least one");
  for (const int rank : ranks) DT_RETURN_IF_ERROR(CheckRank(rank));
  if (std::ranges::adjacent_find(ranks, std::greater_equal()) == ranks.end()) {
    return absl::OkStatus();
  }
  std::vector<int> sorted(ranks.begin(), ranks.end());
  std::ranges::sort(sorted);
  const auto repeated = std::ranges::adjacent_find(sorted);
  if (repeated == sorted.end()) return absl::OkStatus();
  return Invalid("rank ", *repeated, " is repeated; list each rank once");
}

absl::StatusOr<DeviceMesh> DeviceMesh::Create(const std::vector<Axis>& axes,
                                              std::vector<int> ranks) {
  if (axes.empty() || axes.size() > kMaxDims) {
    return Invalid("a mesh has ", axes.size(), " axes; give it 1 to ", kMaxDims,
                   ", like dp=2,tp=4");
  }
  auto data = std::make_shared<Data>();
  for (const Axis& axis : axes) {
    DT_RETURN_IF_ERROR(CheckAxis(axis, data->names));
    data->names.push_back(axis.name);
    data->shape.push_back(axis.size);
  }
  DT_ASSIGN_OR_RETURN(const int count, CountRanks(axes));
  if (ranks.empty()) ranks = Indices(count);
  if (std::ssize(ranks) != count) {
    return Invalid("a mesh of shape ", ShapeToString(data->shape), " has ", Counted(count, "rank"),
                   ", but the list has ", ranks.size(), "; list exactly ", count);
  }
  DT_RETURN_IF_ERROR(CheckRanks(ranks));
  if (std::ranges::adjacent_find(ranks, [](int a, int b) { return b != a + 1; }) != ranks.end()) {
    data->by_rank = Indices(count);
    std::ranges::sort(data->by_rank, {}, [&](int index) { return ranks[index]; });
  }
  data->ranks = std::move(ranks);
  return DeviceMesh(Data::Shared(std::move(data)));
}

absl::StatusOr<DeviceMesh> DeviceMesh::Parse(std::string_view text) {
  const size_t at = text.find('@');
  std::vector<Axis> axes;
  for (const std::string_view part : absl::StrSplit(text.substr(0, at), ',')) {
    const size_t equals = part.find('=');
    if (equals == std::string_view::npos) {
      return Invalid("can't read mesh ", Quoted(text),
                     "; write NAME=SIZE for each axis, like dp=2,tp=4");
    }
    const std::string name(absl::StripAsciiWhitespace(part.substr(0, equals)));
    DT_ASSIGN_OR_RETURN(const int64_t size,
                        ParseInteger(part.substr(equals + 1), "the size of axis " + Quoted(name)));
    axes.push_back({name, size});
  }
  if (at == std::string_view::npos) return Create(axes);
  DT_ASSIGN_OR_RETURN(const int count, CountRanks(axes));
  DT_ASSIGN_OR_RETURN(std::vector<int> ranks, ParseRanks(text.substr(at + 1), count));
  return Create(axes, std::move(ranks));
}

int DeviceMesh::ndim() const { return static_cast<int>(data_->shape.size()); }
const std::vector<std::string>& DeviceMesh::names() const { return data_->names; }
const Shape& DeviceMesh::shape() const { return data_->shape; }
const std::vector<int>& DeviceMesh::ranks() const { return data_->ranks; }
bool DeviceMesh::is_consecutive() const { return data_->by_rank.empty(); }

absl::StatusOr<int> DeviceMesh::FindAxis(std::string_view name) const {
  for (int axis = 0; axis < ndim(); ++axis) {
    if (absl::EqualsIgnoreCase(names()[axis], name)) return axis;
  }
  return Invalid("the mesh has no axis ", Quoted(name), "; use one of ",
                 absl::StrJoin(names(), ", "));
}

std::optional<int> DeviceMesh::IndexOf(int rank) const {
  const std::vector<int>& all = ranks();
  if (is_consecutive()) {
    if (rank < all.front() || rank > all.back()) return std::nullopt;
    return rank - all.front();
  }
  const auto found =
      std::ranges::lower_bound(data_->by_rank, rank, {}, [&](int index) { return all[index]; });
  if (found == data_->by_rank.end() || all[*found] != rank) return std::nullopt;
  return *found;
}

std::optional<Dims> DeviceMesh::CoordinatesOf(int rank) const {
  const std::optional<int> index = IndexOf(rank);
  return index ? std::optional(Box::Whole(shape()).IndexAt(*index)) : std::nullopt;
}

absl::StatusOr<int> DeviceMesh::RankAt(DimsView coordinates) const {
  bool inside = std::ssize(coordinates) == ndim();
  int64_t index = 0;
  for (int axis = 0; inside && axis < ndim(); ++axis) {
    inside = coordinates[axis] >= 0 && coordinates[axis] < shape()[axis];
    if (inside) index = index * shape()[axis] + coordinates[axis];
  }
  if (inside) return ranks()[index];
  return Invalid("coordinates (", absl::StrJoin(coordinates, ", "), ") are outside mesh ",
                 ToString());
}

absl::StatusOr<DeviceMesh> DeviceMesh::SubMesh(const std::vector<std::string>& axes,
                                               int rank) const {
  DT_ASSIGN_OR_RETURN(const std::vector<int> kept, FindAxes(axes));
  DT_ASSIGN_OR_RETURN(std::vector<int> group, Group(axes, rank));
  return Create(VectorOf(kept, [&](int axis) { return Axis{names()[axis], shape()[axis]}; }),
                std::move(group));
}

absl::StatusOr<std::vector<int>> DeviceMesh::Group(const std::vector<std::string>& axes,
                                                   int rank) const {
  DT_ASSIGN_OR_RETURN(const std::vector<int> kept, FindAxes(axes));
  if (!Contains(rank)) return Invalid("rank ", rank, " is not in mesh ", ToString());
  return GroupAlong(kept, rank);
}

std::vector<int> DeviceMesh::GroupAlong(absl::Span<const int> axes, int rank) const {
  const Dims strides = ContiguousStrides(shape());
  int64_t first = *IndexOf(rank);
  for (const int axis : axes) first -= first / strides[axis] % shape()[axis] * strides[axis];
  return VectorOf(AxisOffsets(shape(), axes), [&](int offset) { return ranks()[first + offset]; });
}

absl::StatusOr<DeviceMesh> DeviceMesh::Flatten(const std::vector<std::string>& axes,
                                               std::string name) const {
  DT_ASSIGN_OR_RETURN(const std::vector<int> joined, FindAxes(axes));
  if (joined.empty()) return Invalid("there are no axes to flatten; name at least one");
  Axis flat{std::move(name), 1};
  for (const int axis : joined) flat.size *= shape()[axis];
  std::vector<Axis> new_axes;
  std::vector<int> walked;
  for (int axis = 0; axis < ndim(); ++axis) {
    if (axis == std::ranges::min(joined)) {
      new_axes.push_back(flat);
      walked.insert(walked.end(), joined.begin(), joined.end());
    } else if (std::ranges::find(joined, axis) == joined.end()) {
      new_axes.push_back({names()[axis], shape()[axis]});
      walked.push_back(axis);
    }
  }
  return Create(new_axes, GroupAlong(walked, ranks().front()));
}

bool DeviceMesh::SameArrangement(const DeviceMesh& other) const {
  return data_ == other.data_ || (shape() == other.shape() && ranks() == other.ranks());
}

bool operator==(const DeviceMesh& a, const DeviceMesh& b) {
  return a.SameArrangement(b) && a.names() == b.names();
}

std::string DeviceMesh::ToString() const {
  std::string text;
  for (int axis = 0; axis < ndim(); ++axis) {
    absl::StrAppend(&text, axis > 0 ? "," : "", names()[axis], "=", shape()[axis]);
  }
  if (!is_consecutive()) return absl::StrCat(text, "@[", absl::StrJoin(ranks(), ","), "]");
  return ranks().front() == 0 ? text : absl::StrCat(text, "@", ranks().front());
}

absl::StatusOr<std::vector<int>> DeviceMesh::FindAxes(const std::vector<std::string>& names) const {
  std::vector<int> axes;
  for (const std::string& name : names) {
    DT_ASSIGN_OR_RETURN(const int axis, FindAxis(name));
    if (std::ranges::find(axes, axis) != axes.end()) {
      return Invalid("axis name ", Quoted(name), " is repeated; name each axis once");
    }
    axes.push_back(axis);
  }
  return axes;
}

std::vector<int> AxisOffsets(DimsView mesh_shape, absl::Span<const int> axes) {
  const Dims strides = ContiguousStrides(mesh_shape);
  std::vector<int> offsets = {0};
  for (const int axis : axes) {
    std::vector<int> finer;
    finer.reserve(offsets.size() * mesh_shape[axis]);
    for (const int offset : offsets) {
      for (int64_t i = 0; i < mesh_shape[axis]; ++i) {
        finer.push_back(static_cast<int>(offset + i * strides[axis]));
      }
    }
    offsets = std::move(finer);
  }
  return offsets;
}

}  // namespace dtensor
