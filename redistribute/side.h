#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "absl/types/span.h"
#include "dtensor/mesh/hosts.h"
#include "dtensor/placement/bound_layout.h"
#include "dtensor/placement/tiling.h"

namespace dtensor {

// A rank in a crew.
struct Member {
  // Orders a crew by host, then addend, then place in the mesh.
  int64_t key;
  int rank;
  int host;
  int addend;
};

// The members of a crew that share a host, as positions in the crew.
struct HostRun {
  int size() const { return end - begin; }

  int host;
  int begin;
  int end;
};

// The ranks that hold one tile, or want it.
struct Crew {
  int size() const { return static_cast<int>(members.size()); }
  const Member& operator[](int position) const { return members[position]; }

  // Positions in `members` and in `runs`, or -1.
  int Find(int64_t key) const { return Search(members, key, &Member::key); }
  int FindRun(int host) const { return Search(runs, host, &HostRun::host); }

  absl::Span<const Member> members;
  absl::Span<const HostRun> runs;
  // Numbers the crews of one side.
  int id = -1;

 private:
  template <typename T, typename Key>
  static int Search(absl::Span<const T> items, Key key, Key T::* field) {
    const auto found = std::ranges::lower_bound(items, key, {}, field);
    return found != items.end() && (*found).*field == key ? static_cast<int>(found - items.begin())
                                                          : -1;
  }
};

// One layout of a plan, turned inside out: its tiles, and the crew of each.
//
// Partial axes that both layouts keep split the ranks into lanes, which never talk to each other.
// A tile has one crew per lane.
class Side {
 public:
  struct Options {
    const Hosts& hosts;
    const std::vector<int>& lane_axes;
    // Partial axes that aren't lanes.
    std::vector<int> addend_axes;
    // Also makes a crew for each addend.
    bool crew_per_addend = false;
  };

  Side(const BoundLayout& layout, const Options& options);

  const Tiling& tiles() const { return tiles_; }
  int lanes() const { return lanes_; }
  int addend_count() const { return addends_; }
  int largest_crew() const { return largest_crew_; }
  int crew_count() const { return static_cast<int>(crew_starts_.size()) - 1; }
  // Of all crews, which are spans of it.
  const std::vector<Member>& members() const { return members_; }
  const std::vector<HostRun>& runs() const { return runs_; }

  Crew CrewAt(int id) const;
  Crew CrewOf(int tile, int lane) const { return CrewAt((tile * lanes_ + lane) * crews_per_lane_); }
  Crew AddendOf(const Crew& whole, int addend) const { return CrewAt(whole.id + 1 + addend); }

  // -1 for a rank outside the layout.
  int64_t KeyOf(int rank) const {
    return rank < std::ssize(key_of_rank_) ? key_of_rank_[rank] : -1;
  }
  int LaneOf(int rank) const { return lane_of_index_[IndexOf(KeyOf(rank))]; }
  static int IndexOf(int64_t key) { return static_cast<int>(key % kMaxRanks); }

 private:
  struct CrewStart {
    int member;
    int run;
  };

  void AddCrew(absl::Span<const Member> members);

  Tiling tiles_;
  int lanes_;
  int addends_;
  int crews_per_lane_;
  int largest_crew_ = 1;
  std::vector<int64_t> key_of_rank_;
  std::vector<int> lane_of_index_;
  std::vector<Member> members_;
  std::vector<HostRun> runs_;
  std::vector<CrewStart> crew_starts_ = {{0, 0}};
};

}  // namespace dtensor
