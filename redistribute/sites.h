#pragma once

#include <vector>

#include "absl/types/span.h"
#include "dtensor/redistribute/side.h"

namespace dtensor {

// Where the addends of a Partial source can be reduced without leaving a host.
//
// A crew's addends are divided into as few parts as a greedy cover finds, such that each part is
// whole on some host. Every host that has a whole part is a site of it. With dp=2,tp=4:R,P and
// 4 ranks per host there is one part, with two sites; with P,P there are two parts, with one each.
// A team is one rank of a site for each addend of its part.
class Sites {
 public:
  struct Site {
    int host;
    int part;
    // Its place among the sites of its part.
    int ordinal;
    int team_size;
    int team_count;
    int first_team_rank;
    // Its servers, as a range of Cover::servers.
    int first_server;
    int server_count;
  };

  // What a member does. One whose host is no site, or whose addend is in another part, has no site.
  struct Role {
    int site = -1;
    int team = 0;
    // Where its addend comes in a team.
    int slot = 0;
  };

  // An owner's site among those of its part, and its place on that site.
  struct Seat {
    int ordinal;
    int standing;

    friend auto operator<=>(const Seat&, const Seat&) = default;
  };

  // The sites of one crew.
  struct Cover {
    int part_count() const { return static_cast<int>(part_starts.size()) - 1; }
    absl::Span<const int> ServersOf(const Site& site) const {
      return servers.subspan(site.first_server, site.server_count);
    }
    // One of the sites of `part`. Different ordinals spread over them.
    const Site& SiteOf(int part, int ordinal) const {
      const int count = part_starts[part + 1] - part_starts[part];
      return sites[by_part[part_starts[part] + (count == 1 ? 0 : ordinal % count)]];
    }

    // Who reduces `part` for an owner in `seat`, as a position in the crew: the server that stands
    // on its site as the owner does on its own.
    int LeaderOf(int part, Seat seat) const {
      const Site& site = SiteOf(part, seat.ordinal);
      return servers[site.first_server + seat.standing % site.server_count];
    }
    Seat SeatOf(int owner) const {
      const Site& home = sites[roles[owner].site];
      return {home.ordinal, roles[owner].slot * home.team_count + roles[owner].team};
    }

    // In the order of hosts.
    absl::Span<const Site> sites;
    // Positions in the crew of the members that have a site.
    absl::Span<const int> servers;
    // By position in the crew.
    absl::Span<const Role> roles;
    absl::Span<const int> by_part;
    absl::Span<const int> part_starts;
  };

  // Empty unless `source` has several addends.
  explicit Sites(const Side& source);

  Cover CoverOf(const Crew& crew) const;
  absl::Span<const int> Team(const Site& site, int team) const {
    return {&team_ranks_[site.first_team_rank + team * site.team_size],
            static_cast<size_t>(site.team_size)};
  }
  // Of all teams, which are spans of it.
  const std::vector<int>& team_ranks() const { return team_ranks_; }

 private:
  struct CoverStart {
    size_t site = 0;
    size_t server = 0;
    size_t role = 0;
    size_t part = 0;
  };

  void DivideIntoParts(const Crew& crew, int addends);
  void AddSiteIfWhole(const Crew& crew, const HostRun& run, const CoverStart& start);
  void IndexByPart(const CoverStart& start);

  std::vector<CoverStart> starts_ = {{}};
  std::vector<Site> sites_;
  std::vector<int> servers_;
  std::vector<Role> roles_;
  std::vector<int> by_part_;
  std::vector<int> part_starts_;
  std::vector<int> team_ranks_;

  // For the crew being added.
  std::vector<int> part_of_addend_;
  std::vector<int> part_sizes_;
};

}  // namespace dtensor
