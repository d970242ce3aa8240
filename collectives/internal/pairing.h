#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "dtensor/collectives/exchange.h"

// How two ranks find out whether they are in the same call, and what every backend says if not.
namespace dtensor {

// For each rank that `rank` has dealings with in `phase`: a hash of the call, and of the sizes that
// pass between the two. Both compute the same value if, and only if, their calls agree.
std::map<int, uint64_t> FingerprintsByPeer(const Exchange& exchange, const Exchange::Phase& phase,
                                           int rank);

struct RankInCall {
  int rank;
  std::string_view call;
};

absl::Status DifferentCallsError(RankInCall a, RankInCall b);
absl::Status FinishedEarlyError(int finished, RankInCall waiting);
absl::Status DeathError(int dead, RankInCall waiting);
// Who waits for whom, from `first` up to a rank that isn't waiting, for which `awaited_by` gives
// -1, or up to the last before a rank is met again.
std::vector<int> FollowWaits(int first, absl::FunctionRef<int(int)> awaited_by);
// The cause of a stall: the end of those waits from `awaited`, or that itself if they have no end.
int EndOfWaits(int awaited, absl::FunctionRef<int(int)> awaited_by);

// `stalled` is at the end of the line of waits that begins with `waiting` and `awaited`.
absl::Status StallError(int stalled, int awaited, RankInCall waiting,
                        std::chrono::milliseconds timeout);

}  // namespace dtensor
