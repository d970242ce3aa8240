#include "dtensor/mesh/hosts.h"

#include <algorithm>
#include <unordered_map>

#include "dtensor/base/status_util.h"
#include "dtensor/mesh/device_mesh.h"

namespace dtensor {

absl::StatusOr<Hosts> Hosts::WithRanksPerHost(int64_t ranks_per_host) {
  if (ranks_per_host < 1) {
    return Invalid("a host can't have ", ranks_per_host, " ranks; use 1 or more");
  }
  Hosts hosts;
  hosts.ranks_per_host_ = static_cast<int>(std::min<int64_t>(ranks_per_host, kMaxRanks));
  return hosts;
}

absl::StatusOr<Hosts> Hosts::FromList(absl::Span<const int> host_of_rank) {
  if (host_of_rank.empty()) return Invalid("the list of hosts is empty; give one for each rank");
  std::unordered_map<int, int> numbers;
  std::vector<int> list;
  for (const int host : host_of_rank) {
    list.push_back(numbers.try_emplace(host, numbers.size()).first->second);
  }
  Hosts hosts;
  hosts.list_ = std::make_shared<const std::vector<int>>(std::move(list));
  return hosts;
}

std::vector<std::vector<int>> Hosts::Partition(absl::Span<const int> ranks) const {
  std::unordered_map<int, size_t> group_of_host;
  std::vector<std::vector<int>> groups;
  for (const int rank : ranks) {
    const auto [entry, is_new] = group_of_host.try_emplace(HostOf(rank), groups.size());
    if (is_new) groups.emplace_back();
    groups[entry->second].push_back(rank);
  }
  return groups;
}

}  // namespace dtensor
