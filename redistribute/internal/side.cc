#include "dtensor/redistribute/internal/side.h"

#include "dtensor/base/internal/vectors.h"
#include "dtensor/placement/internal/piece_source.h"

namespace dtensor {
namespace {

// Each rank's row-major position along `axes`, by its place in the mesh. Empty for no axes.
PooledVector<int> PositionsAlong(const DeviceMesh& mesh, const std::vector<int>& axes) {
  if (axes.empty()) return {};
  PooledVector<int> positions(mesh.size());
  const std::vector<int> along = AxisOffsets(mesh.shape(), axes);
  for (const int start : AxisOffsets(mesh.shape(), IndicesExcept(mesh.ndim(), axes))) {
    for (int position = 0; position < std::ssize(along); ++position) {
      positions[start + along[position]] = position;
    }
  }
  return positions;
}

bool HasOneRankForEachTile(const Tiling& tiles) {
  return tiles.size() > 0 &&
         tiles.replicas(tiles.size() - 1).end() - tiles.replicas(0).begin() == tiles.size();
}

}  // namespace

Side::Side(const BoundLayout& layout, const Options& options)
    : tiles_(layout.source().MakeTiling()) {
  const DeviceMesh& mesh = layout.layout().mesh();
  lane_of_index_ = PositionsAlong(mesh, options.lane_axes);
  const PooledVector<int> addend_of_index = PositionsAlong(mesh, options.addend_axes);
  lanes_ = lane_of_index_.empty() ? 1 : lane_of_index_.back() + 1;
  addends_ = addend_of_index.empty() ? 1 : addend_of_index.back() + 1;
  groups_per_lane_ = options.group_per_addend && addends_ > 1 ? 1 + addends_ : 1;

  const absl::Span<const int> ranks = mesh.ranks();
  const auto member_at = [&](int index) {
    return Member{ranks[index], options.hosts.HostOf(ranks[index]),
                  addends_ > 1 ? addend_of_index[index] : 0, index};
  };
  key_of_rank_.assign(1 + (mesh.is_consecutive() ? ranks.back() : std::ranges::max(ranks)), -1);
  for (int index = 0; index < std::ssize(ranks); ++index)
    key_of_rank_[ranks[index]] = member_at(index).key();
  if (HasOneRankForEachTile(tiles_) && lanes_ * addends_ == 1) {
    members_.resize(tiles_.size());
    runs_.resize(tiles_.size());
    group_starts_.resize(tiles_.size() + 1);
    for (int tile = 0; tile < tiles_.size(); ++tile) {
      const Member member = member_at(tiles_.replicas(tile)[0]);
      members_[tile] = member;
      runs_[tile] = {member.host, 0, 1};
      group_starts_[tile + 1] = {tile + 1, tile + 1};
    }
    return;
  }
  members_.reserve(size_t{groups_per_lane_ > 1 ? 2U : 1U} * mesh.size());
  // Pages that stay unused cost nothing, where growing would copy.
  runs_.reserve(members_.capacity());
  group_starts_.reserve(static_cast<size_t>(tiles_.size()) * lanes_ * groups_per_lane_ + 1);

  PooledVector<Member> sources;
  const auto by_lane = [&](const Member& member) {
    return std::pair(lanes_ > 1 ? lane_of_index_[member.index] : 0, member.key());
  };
  for (int tile = 0; tile < tiles_.size(); ++tile) {
    const absl::Span<const int> replicas = tiles_.replicas(tile);
    sources.resize(replicas.size());
    std::ranges::transform(replicas, sources.begin(), member_at);
    if (!std::ranges::is_sorted(sources, {}, by_lane)) std::ranges::sort(sources, {}, by_lane);
    const size_t lane_size = sources.size() / lanes_;
    for (int lane = 0; lane < lanes_; ++lane) {
      const absl::Span<Member> group(&sources[lane * lane_size], lane_size);
      AddGroup(group);
      if (groups_per_lane_ == 1) continue;
      if (!std::ranges::is_sorted(group, {}, &Member::addend))
        std::ranges::stable_sort(group, {}, &Member::addend);
      const size_t each = lane_size / addends_;
      for (int addend = 0; addend < addends_; ++addend)
        AddGroup(group.subspan(addend * each, each));
    }
  }
}

int64_t Side::LargestLocalTensor() const {
  PooledVector<int64_t> elements(key_of_rank_.size());
  for (int tile = 0; tile < tiles_.size(); ++tile) {
    const int64_t volume = tiles_.view(tile).volume();
    for (const int index : tiles_.replicas(tile)) elements[index] += volume;
  }
  return std::ranges::max(elements);
}

void Side::AddGroup(absl::Span<const Member> members) {
  const int size = static_cast<int>(members.size());
  for (int begin = 0, end = 0; begin < size; begin = end) {
    while (end < size && members[end].host == members[begin].host) ++end;
    runs_.emplace_back(members[begin].host, begin, end);
  }
  members_.insert(members_.end(), members.begin(), members.end());
  group_starts_.emplace_back(static_cast<int>(members_.size()), static_cast<int>(runs_.size()));
  largest_group_ = std::max(largest_group_, static_cast<int>(members.size()));
}

}  // namespace dtensor
