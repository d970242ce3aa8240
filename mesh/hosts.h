#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"

#pragma GCC visibility push(default)

namespace dtensor {

// Which ranks share a host. An immutable value that is cheap to copy.
class Hosts {
 public:
  // Every rank on one host.
  Hosts() = default;
  // Ranks 0 to n - 1 on the first host, the next n on the second, and so on.
  static absl::StatusOr<Hosts> WithRanksPerHost(int64_t ranks_per_host);
  // Rank r is on host `host_of_rank[r]`. Any numbers may name the hosts.
  static absl::StatusOr<Hosts> FromList(absl::Span<const int> host_of_rank);

  // Hosts are numbered from 0, in the order of their first ranks. `rank` must be covered.
  int HostOf(int rank) const {
    if (list_ != nullptr) return (*list_)[rank];
    return ranks_per_host_ == 0 ? 0 : rank / ranks_per_host_;
  }
  bool Covers(int rank) const { return list_ == nullptr || rank < std::ssize(*list_); }

  // `ranks` in groups that share a host, such as a mesh's. Hosts and ranks keep their order.
  std::vector<std::vector<int>> Partition(absl::Span<const int> ranks) const;

  // 0 unless made by WithRanksPerHost.
  int ranks_per_host() const { return ranks_per_host_; }
  // Empty unless made by FromList.
  absl::Span<const int> list() const {
    return list_ != nullptr ? absl::Span<const int>(*list_) : absl::Span<const int>();
  }

 private:
  int ranks_per_host_ = 0;
  std::shared_ptr<const std::vector<int>> list_;
};

}  // namespace dtensor

#pragma GCC visibility pop
