#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <vector>

#include "absl/types/span.h"
#include "dtensor/mesh/hosts.h"
#include "dtensor/placement/bound_layout.h"
#include "dtensor/placement/internal/tiling.h"

namespace dtensor {

// A rank in a group.
struct Member {
  // Orders a group by host, then addend, then place in the mesh.
  int64_t key() const { return (int64_t{host} * kMaxRanks + addend) * kMaxRanks + index; }

  int rank;
  int host;
  int addend;
  // Its place in the mesh.
  int index;
};

// The members of a group that share a host, as positions in the group.
struct HostRun {
  int size() const { return end - begin; }
  bool Has(int position) const { return position >= begin && position < end; }

  int host;
  int begin;
  int end;
};

// The ranks that have one tile of a layout.
struct ReplicaGroup {
  int size() const { return static_cast<int>(members.size()); }
  const Member& operator[](int position) const { return members[position]; }

  // Positions in `members` and in `runs`, or -1.
  int Find(int64_t key) const {
    return Search(
        members, key, [](const Member& member) { return member.key(); },
        [](int64_t any) { return any & (kMaxRanks - 1); });
  }
  int FindRun(int host) const {
    return Search(runs, host, [](const HostRun& run) { return run.host; }, std::identity());
  }

  absl::Span<const Member> members;
  absl::Span<const HostRun> runs;
  // Numbers the groups of one side.
  int id = -1;

 private:
  // Most groups are evenly spaced in `place`, so that one guess finds an item or its gap.
  template <typename T, typename Key, typename KeyOf, typename Place>
  static int Search(absl::Span<const T> items, Key key, KeyOf key_of, Place place) {
    const Key front = key_of(items.front());
    if (key <= front || items.size() == 1) return key == front ? 0 : -1;
    if (key > key_of(items.back())) return -1;
    const auto first = static_cast<int>(place(front));
    const int step = static_cast<int>(place(key_of(items[1]))) - first,
              distance = static_cast<int>(place(key)) - first;
    const size_t guess = step > 1 ? distance / step : distance;
    if (guess < items.size() && key_of(items[guess]) <= key) {
      if (key_of(items[guess]) == key) return static_cast<int>(guess);
      if (key < key_of(items[guess + 1])) return -1;
    }
    const auto found = std::ranges::lower_bound(items, key, {}, key_of);
    return key_of(*found) == key ? static_cast<int>(found - items.begin()) : -1;
  }
};

// One layout of a plan, turned inside out: its tiles, and the group of each.
//
// Partial axes that both layouts keep split the ranks into lanes, which never talk to each other.
// A tile has one group per lane.
class Side {
 public:
  struct Options {
    const Hosts& hosts;
    const std::vector<int>& lane_axes;
    // Partial axes that aren't lanes.
    std::vector<int> addend_axes;
    // Also makes a group for each addend.
    bool group_per_addend = false;
  };

  Side(const BoundLayout& layout, const Options& options);

  const Tiling& tiles() const { return tiles_; }
  int lanes() const { return lanes_; }
  int addend_count() const { return addends_; }
  int largest_group() const { return largest_group_; }
  int group_count() const { return static_cast<int>(group_starts_.size()) - 1; }
  // In elements.
  int64_t LargestLocalTensor() const;
  // Of all groups, which are spans of it.
  const PooledVector<Member>& members() const { return members_; }
  const PooledVector<HostRun>& runs() const { return runs_; }

  ReplicaGroup GroupAt(int id) const {
    const GroupStart &start = group_starts_[id], &end = group_starts_[id + 1];
    return {.members = {&members_[start.member], static_cast<size_t>(end.member - start.member)},
            .runs = {&runs_[start.run], static_cast<size_t>(end.run - start.run)},
            .id = id};
  }
  int IdOf(int tile, int lane) const { return (tile * lanes_ + lane) * groups_per_lane_; }
  ReplicaGroup GroupOf(int tile, int lane) const { return GroupAt(IdOf(tile, lane)); }
  static int IdOfAddend(const ReplicaGroup& whole, int addend) { return whole.id + 1 + addend; }

  // -1 for a rank outside the layout.
  int64_t KeyOf(int rank) const {
    return rank < std::ssize(key_of_rank_) ? key_of_rank_[rank] : -1;
  }
  int LaneOf(int rank) const { return lanes_ > 1 ? lane_of_index_[KeyOf(rank) % kMaxRanks] : 0; }

 private:
  struct GroupStart {
    int member;
    int run;
  };

  void AddGroup(absl::Span<const Member> members);

  Tiling tiles_;
  int lanes_;
  int addends_;
  int groups_per_lane_;
  int largest_group_ = 1;
  PooledVector<int64_t> key_of_rank_;
  PooledVector<int> lane_of_index_;
  PooledVector<Member> members_;
  PooledVector<HostRun> runs_;
  PooledVector<GroupStart> group_starts_ = {{0, 0}};
};

}  // namespace dtensor
