#include "dtensor/redistribute/sites.h"

#include <algorithm>
#include <numeric>

namespace dtensor {
namespace {

// Calls visit(addend, first position, count) for each addend on one host.
template <typename Visit>
void ForEachAddend(const Crew& crew, const HostRun& run, Visit visit) {
  for (int first = run.begin, last = first; first < run.end; first = last) {
    while (last < run.end && crew[last].addend == crew[first].addend) ++last;
    visit(crew[first].addend, first, last - first);
  }
}

template <typename T>
absl::Span<const T> Between(const std::vector<T>& items, size_t begin, size_t end) {
  return {items.data() + begin, end - begin};
}

}  // namespace

Sites::Sites(const Side& source) {
  for (int id = 0; source.addend_count() > 1 && id < source.crew_count(); ++id) {
    const Crew crew = source.CrewAt(id);
    const CoverStart start = starts_.back();
    roles_.resize(roles_.size() + crew.size());
    DivideIntoParts(crew, source.addend_count());
    for (const HostRun& run : crew.runs) AddSiteIfWhole(crew, run, start);
    IndexByPart(start);
    starts_.push_back({sites_.size(), servers_.size(), roles_.size(), part_starts_.size()});
  }
}

Sites::Cover Sites::CoverOf(const Crew& crew) const {
  const CoverStart& start = starts_[crew.id];
  const CoverStart& end = starts_[crew.id + 1];
  return {.sites = Between(sites_, start.site, end.site),
          .servers = Between(servers_, start.server, end.server),
          .roles = Between(roles_, start.role, end.role),
          .by_part = Between(by_part_, start.site, end.site),
          .part_starts = Between(part_starts_, start.part, end.part)};
}

void Sites::DivideIntoParts(const Crew& crew, int addends) {
  part_of_addend_.assign(addends, -1);
  part_sizes_.clear();
  // Each pass takes the hosts that add the most, and finds how much the best of the rest may add.
  for (int wanted = addends; wanted > 0;) {
    int next_best = 0;
    for (const HostRun& run : crew.runs) {
      int fresh = 0;
      ForEachAddend(crew, run,
                    [&](int addend, int, int) { fresh += part_of_addend_[addend] < 0 ? 1 : 0; });
      if (fresh < wanted) {
        next_best = std::max(next_best, fresh);
        continue;
      }
      ForEachAddend(crew, run, [&](int addend, int, int) {
        if (part_of_addend_[addend] < 0) {
          part_of_addend_[addend] = static_cast<int>(part_sizes_.size());
        }
      });
      part_sizes_.push_back(fresh);
    }
    wanted = next_best;
  }
}

void Sites::AddSiteIfWhole(const Crew& crew, const HostRun& run, const CoverStart& start) {
  // Only a host's last part can be whole on it: with one before that, it would have been taken
  // then.
  Site site{.host = run.host, .part = 0};
  ForEachAddend(crew, run, [&](int addend, int, int) {
    site.part = std::max(site.part, part_of_addend_[addend]);
  });
  const auto each_addend_of_part = [&](auto visit) {
    ForEachAddend(crew, run, [&](int addend, int first, int count) {
      if (part_of_addend_[addend] == site.part) visit(first, count);
    });
  };
  each_addend_of_part([&](int, int count) {
    ++site.team_size;
    site.team_count = std::max(site.team_count, count);
    site.server_count += count;
  });
  if (site.team_size < part_sizes_[site.part]) return;

  site.first_server = static_cast<int>(servers_.size() - start.server);
  site.first_team_rank = static_cast<int>(team_ranks_.size());
  team_ranks_.resize(team_ranks_.size() + site.team_count * site.team_size);
  int slot = 0;
  each_addend_of_part([&](int first, int count) {
    for (int replica = 0; replica < count; ++replica) {
      roles_[start.role + first + replica] = {static_cast<int>(sites_.size() - start.site), replica,
                                              slot};
      servers_.push_back(first + replica);
    }
    for (int team = 0; team < site.team_count; ++team) {
      team_ranks_[site.first_team_rank + team * site.team_size + slot] =
          crew[first + team % count].rank;
    }
    ++slot;
  });
  sites_.push_back(site);
}

void Sites::IndexByPart(const CoverStart& start) {
  part_starts_.resize(start.part + part_sizes_.size() + 1);
  const absl::Span<int> part_starts = absl::MakeSpan(part_starts_).subspan(start.part);
  const absl::Span<Site> sites = absl::MakeSpan(sites_).subspan(start.site);
  for (Site& site : sites) site.ordinal = part_starts[site.part + 1]++;
  std::partial_sum(part_starts.begin(), part_starts.end(), part_starts.begin());
  by_part_.resize(sites_.size());
  for (int i = 0; i < std::ssize(sites); ++i) {
    by_part_[start.site + part_starts[sites[i].part] + sites[i].ordinal] = i;
  }
}

}  // namespace dtensor
