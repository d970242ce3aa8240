#pragma once

#include "absl/types/span.h"
#include "dtensor/redistribute/internal/side.h"

namespace dtensor {

// Where the addends of a Partial source can be reduced without leaving a host.
//
// A group's addends are divided into as few parts as a greedy cover finds, such that each part is
// whole on some host. Every host that has a whole part is a reducing host of it. With dp=2,tp=4:R,P
// and 4 ranks per host there is one part, with two reducing hosts; with P,P there are two parts,
// with one each. An addend set is one rank of a reducing host for each addend of its part.
class HostReductions {
 public:
  struct ReducingHost {
    int host;
    int part;
    // Its place among the reducing hosts of its part.
    int ordinal;
    int set_size;
    int set_count;
    int first_set_rank;
    // Its reducers, as a range of Cover::reducers.
    int first_reducer;
    int reducer_count;
  };

  // What a member does. One whose host is no reducing host, or whose addend is in another part, has
  // no reducing host.
  struct Role {
    int reducing_host = -1;
    int addend_set = 0;
    // Where its addend comes in an addend set.
    int slot = 0;
  };

  // An owner's reducing host among those of its part, and its place on that reducing host.
  struct OwnerPlace {
    int ordinal;
    int standing;

    friend auto operator<=>(const OwnerPlace&, const OwnerPlace&) = default;
  };

  // The reducing hosts of one group.
  struct Cover {
    int part_count() const { return static_cast<int>(part_starts.size()) - 1; }
    absl::Span<const int> ReducersOf(const ReducingHost& reducing_host) const {
      return reducers.subspan(reducing_host.first_reducer, reducing_host.reducer_count);
    }
    // One of the reducing hosts of `part`. Different ordinals spread over them.
    const ReducingHost& HostFor(int part, int ordinal) const {
      const int count = part_starts[part + 1] - part_starts[part];
      return reducing_hosts[by_part[part_starts[part] + (count == 1 ? 0 : ordinal % count)]];
    }

    // Who reduces `part` for an owner in `place`, as a position in the group: the reducer that
    // stands on its reducing host as the owner does on its own.
    int LeaderOf(int part, OwnerPlace place) const {
      const ReducingHost& reducing_host = HostFor(part, place.ordinal);
      const int count = reducing_host.reducer_count;
      return reducers[reducing_host.first_reducer +
                      (place.standing < count ? place.standing : place.standing % count)];
    }
    const ReducingHost& HostOf(int reducer) const {
      return reducing_hosts[roles[reducer].reducing_host];
    }
    OwnerPlace PlaceOf(int owner) const {
      const ReducingHost& home = HostOf(owner);
      return {home.ordinal, roles[owner].slot * home.set_count + roles[owner].addend_set};
    }

    // In the order of hosts.
    absl::Span<const ReducingHost> reducing_hosts;
    // Positions in the group of the members that have a reducing host.
    absl::Span<const int> reducers;
    // By position in the group.
    absl::Span<const Role> roles;
    absl::Span<const int> by_part;
    absl::Span<const int> part_starts;
  };

  // Empty unless `source` has several addends.
  explicit HostReductions(const Side& source);

  Cover CoverOf(const ReplicaGroup& group) const;
  absl::Span<const int> AddendSet(const ReducingHost& reducing_host, int addend_set) const {
    return {&set_ranks_[reducing_host.first_set_rank + addend_set * reducing_host.set_size],
            static_cast<size_t>(reducing_host.set_size)};
  }
  // Of all teams, which are spans of it.
  const PooledVector<int>& set_ranks() const { return set_ranks_; }

 private:
  struct CoverStart {
    size_t reducing_host = 0;
    size_t reducer = 0;
    size_t role = 0;
    size_t part = 0;
  };

  void AddHostForEachAddend(const ReplicaGroup& group, const CoverStart& start);
  void DivideIntoParts(const ReplicaGroup& group, int addends);
  void AddHostIfWhole(const ReplicaGroup& group, const HostRun& run, const CoverStart& start);
  void IndexByPart(const CoverStart& start);

  PooledVector<CoverStart> starts_ = {{}};
  PooledVector<ReducingHost> reducing_hosts_;
  PooledVector<int> reducers_;
  PooledVector<Role> roles_;
  PooledVector<int> by_part_;
  PooledVector<int> part_starts_;
  PooledVector<int> set_ranks_;

  // For the group being added.
  PooledVector<int> part_of_addend_;
  PooledVector<int> part_sizes_;
};

}  // namespace dtensor
