#include "dtensor/redistribute/internal/host_reductions.h"

#include <algorithm>
#include <numeric>

namespace dtensor {
namespace {

// Calls visit(addend, first position, count) for each addend on one host.
template <typename Visit>
void ForEachAddend(const ReplicaGroup& group, const HostRun& run, Visit visit) {
  for (int first = run.begin, last = first; first < run.end; first = last) {
    while (last < run.end && group[last].addend == group[first].addend) ++last;
    visit(group[first].addend, first, last - first);
  }
}

template <typename T>
absl::Span<const T> Between(const PooledVector<T>& items, size_t begin, size_t end) {
  return {items.data() + begin, end - begin};
}

}  // namespace

HostReductions::HostReductions(const Side& source) {
  if (source.addend_count() == 1) return;
  starts_.reserve(source.group_count() + 1);
  for (auto* table : {&reducers_, &set_ranks_}) table->reserve(source.members().size());
  roles_.reserve(source.members().size());
  reducing_hosts_.reserve(source.runs().size());
  for (int id = 0; id < source.group_count(); ++id) {
    const ReplicaGroup group = source.GroupAt(id);
    const CoverStart start = starts_.back();
    roles_.resize(roles_.size() + group.size());
    if (std::ssize(group.runs) == group.size() && group.size() == source.addend_count()) {
      AddHostForEachAddend(group, start);
    } else {
      DivideIntoParts(group, source.addend_count());
      for (const HostRun& run : group.runs) AddHostIfWhole(group, run, start);
    }
    IndexByPart(start);
    starts_.push_back(
        {reducing_hosts_.size(), reducers_.size(), roles_.size(), part_starts_.size()});
  }
}

HostReductions::Cover HostReductions::CoverOf(const ReplicaGroup& group) const {
  const CoverStart& start = starts_[group.id];
  const CoverStart& end = starts_[group.id + 1];
  return {.reducing_hosts = Between(reducing_hosts_, start.reducing_host, end.reducing_host),
          .reducers = Between(reducers_, start.reducer, end.reducer),
          .roles = Between(roles_, start.role, end.role),
          .by_part = Between(by_part_, start.reducing_host, end.reducing_host),
          .part_starts = Between(part_starts_, start.part, end.part)};
}

// As along a mesh's outer axis. The general way comes to the same, in several times as long.
void HostReductions::AddHostForEachAddend(const ReplicaGroup& group, const CoverStart& start) {
  part_sizes_.assign(group.size(), 1);
  for (int at = 0; at < group.size(); ++at) {
    reducing_hosts_.emplace_back() = {.host = group[at].host,
                                      .part = at,
                                      .set_size = 1,
                                      .set_count = 1,
                                      .first_set_rank = static_cast<int>(set_ranks_.size()),
                                      .first_reducer = at,
                                      .reducer_count = 1};
    roles_[start.role + at].reducing_host = at;
    reducers_.push_back(at);
    set_ranks_.push_back(group[at].rank);
  }
}

void HostReductions::DivideIntoParts(const ReplicaGroup& group, int addends) {
  part_of_addend_.assign(addends, -1);
  part_sizes_.clear();
  // Each pass takes the hosts that add the most, and finds how much the best of the rest may add.
  for (int wanted = addends; wanted > 0;) {
    int next_best = 0;
    for (const HostRun& run : group.runs) {
      int fresh = 0;
      ForEachAddend(group, run,
                    [&](int addend, int, int) { fresh += part_of_addend_[addend] < 0 ? 1 : 0; });
      if (fresh < wanted) {
        next_best = std::max(next_best, fresh);
        continue;
      }
      ForEachAddend(group, run, [&](int addend, int, int) {
        if (part_of_addend_[addend] < 0) {
          part_of_addend_[addend] = static_cast<int>(part_sizes_.size());
        }
      });
      part_sizes_.push_back(fresh);
    }
    wanted = next_best;
  }
}

void HostReductions::AddHostIfWhole(const ReplicaGroup& group, const HostRun& run,
                                    const CoverStart& start) {
  // Only a host's last part can be whole on it: with one before that, it would have been taken
  // then.
  ReducingHost reducing_host{.host = run.host, .part = 0};
  for (int at = run.begin; at < run.end; ++at)
    reducing_host.part = std::max(reducing_host.part, part_of_addend_[group[at].addend]);
  const auto each_addend_of_part = [&](auto visit) {
    ForEachAddend(group, run, [&](int addend, int first, int count) {
      if (part_of_addend_[addend] == reducing_host.part) visit(first, count);
    });
  };
  each_addend_of_part([&](int, int count) {
    ++reducing_host.set_size;
    reducing_host.set_count = std::max(reducing_host.set_count, count);
    reducing_host.reducer_count += count;
  });
  if (reducing_host.set_size < part_sizes_[reducing_host.part]) return;

  reducing_host.first_reducer = static_cast<int>(reducers_.size() - start.reducer);
  reducing_host.first_set_rank = static_cast<int>(set_ranks_.size());
  set_ranks_.resize(set_ranks_.size() + reducing_host.set_count * reducing_host.set_size);
  int slot = 0;
  each_addend_of_part([&](int first, int count) {
    for (int replica = 0; replica < count; ++replica) {
      roles_[start.role + first + replica] = {
          static_cast<int>(reducing_hosts_.size() - start.reducing_host), replica, slot};
      reducers_.push_back(first + replica);
    }
    for (int addend_set = 0; addend_set < reducing_host.set_count; ++addend_set) {
      set_ranks_[reducing_host.first_set_rank + addend_set * reducing_host.set_size + slot] =
          group[first + addend_set % count].rank;
    }
    ++slot;
  });
  reducing_hosts_.push_back(reducing_host);
}

void HostReductions::IndexByPart(const CoverStart& start) {
  part_starts_.resize(start.part + part_sizes_.size() + 1);
  const absl::Span<int> part_starts = absl::MakeSpan(part_starts_).subspan(start.part);
  const absl::Span<ReducingHost> reducing_hosts =
      absl::MakeSpan(reducing_hosts_).subspan(start.reducing_host);
  for (ReducingHost& reducing_host : reducing_hosts)
    reducing_host.ordinal = part_starts[reducing_host.part + 1]++;
  std::partial_sum(part_starts.begin(), part_starts.end(), part_starts.begin());
  by_part_.resize(reducing_hosts_.size());
  for (int i = 0; i < std::ssize(reducing_hosts); ++i) {
    by_part_[start.reducing_host + part_starts[reducing_hosts[i].part] +
             reducing_hosts[i].ordinal] = i;
  }
}

}  // namespace dtensor
