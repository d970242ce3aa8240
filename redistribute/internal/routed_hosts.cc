#include "dtensor/redistribute/internal/routed_hosts.h"

#include <algorithm>

namespace dtensor {
namespace {

bool EveryRankHasOwnHost(const BoundLayout& from, const BoundLayout& to, const Hosts& hosts) {
  if (hosts.ranks_per_host() == 0 && hosts.list().empty()) return false;
  std::vector<int> rank_on_host;
  for (const BoundLayout* layout : {&from, &to}) {
    for (const int rank : layout->layout().ranks()) {
      const size_t host = hosts.HostOf(rank);
      if (host >= rank_on_host.size()) rank_on_host.resize(host + 1, -1);
      if (rank_on_host[host] >= 0 && rank_on_host[host] != rank) return false;
      rank_on_host[host] = rank;
    }
  }
  return true;
}

bool HasOneHost(const BoundLayout& from, const BoundLayout& to, const Hosts& hosts) {
  if (hosts.ranks_per_host() == 0 && hosts.list().empty()) return true;
  const int first_host = hosts.HostOf(from.layout().ranks().front());
  const auto is_on_first_host = [&](int rank) { return hosts.HostOf(rank) == first_host; };
  return std::ranges::all_of(from.layout().ranks(), is_on_first_host) &&
         std::ranges::all_of(to.layout().ranks(), is_on_first_host);
}

}  // namespace

RoutedHosts::RoutedHosts(const BoundLayout& from, const BoundLayout& to, const Hosts& real)
    : every_rank_has_own_host(EveryRankHasOwnHost(from, to, real)),
      hosts(every_rank_has_own_host ? Hosts() : real),
      has_one_host(HasOneHost(from, to, hosts)) {}

}  // namespace dtensor
