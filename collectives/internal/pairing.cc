#include "dtensor/collectives/internal/pairing.h"

#include "absl/strings/str_cat.h"
#include "dtensor/base/hash.h"
#include "dtensor/base/text.h"

namespace dtensor {

std::map<int, uint64_t> FingerprintsByPeer(const Exchange& exchange, const Exchange::Phase& phase,
                                           int rank) {
  struct Traffic {
    Hasher upward;
    Hasher downward;
  };
  std::map<int, Traffic> traffic;
  const auto note = [&](int from, int to, const Exchange::Region& region) {
    Traffic& both = traffic[from == rank ? to : from];
    (from < to ? both.upward : both.downward)
        .Add(exchange.slot(region.slot).dtype)
        .Add(region.box.sizes);
  };
  for (const int peer : phase.meet) traffic.try_emplace(peer);
  for (const Exchange::Send& send : phase.sends) note(rank, send.peer, send.region);
  for (const Exchange::Receive& receive : phase.receives) {
    for (const int source : receive.sources) note(source, rank, receive.region);
  }
  traffic.erase(rank);

  std::map<int, uint64_t> fingerprints;
  const Hasher call = Hasher().Add(exchange.fingerprint).Add(phase.load_bytes);
  for (const auto& [peer, both] : traffic) {
    fingerprints[peer] = Hasher(call).Add(both.upward.value()).Add(both.downward.value()).value();
  }
  return fingerprints;
}

absl::Status DifferentCallsError(RankInCall a, RankInCall b) {
  if (a.rank > b.rank) std::swap(a, b);
  return absl::FailedPreconditionError(
      absl::StrCat("rank ", a.rank, " and rank ", b.rank, " made different calls: rank ", a.rank,
                   " is in ", a.call, ", but rank ", b.rank, " is in ", b.call));
}

absl::Status FinishedEarlyError(int finished, RankInCall waiting) {
  return absl::FailedPreconditionError(
      absl::StrCat("rank ", finished, " has finished without making the call that rank ",
                   waiting.rank, " is in (", waiting.call, "); ranks must make the same calls"));
}

absl::Status DeathError(int dead, RankInCall waiting) {
  return absl::UnavailableError(
      absl::StrCat("rank ", dead, " died while rank ", waiting.rank, " was in ", waiting.call));
}

std::vector<int> FollowWaits(int first, absl::FunctionRef<int(int)> awaited_by) {
  std::vector<int> chain;
  for (int rank = first; rank >= 0 && std::ranges::count(chain, rank) == 0; rank = awaited_by(rank))
    chain.push_back(rank);
  return chain;
}

int EndOfWaits(int awaited, absl::FunctionRef<int(int)> awaited_by) {
  int next = -1;
  const int last = FollowWaits(awaited, [&](int rank) { return next = awaited_by(rank); }).back();
  return next < 0 ? last : awaited;
}

absl::Status StallError(int stalled, int awaited, RankInCall waiting,
                        std::chrono::milliseconds timeout) {
  return absl::DeadlineExceededError(absl::StrCat(
      "rank ", stalled, " has stalled: rank ", waiting.rank, " waited ", FormatSeconds(timeout),
      " for rank ", awaited, " in ", waiting.call, "; raise the timeout if it is only slow"));
}

}  // namespace dtensor
