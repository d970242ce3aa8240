#include "dtensor/collectives/internal/network/schedule.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "dtensor/collectives/internal/pairing.h"

namespace dtensor::network {
namespace {

// Over TCP, a network sends less than this without asking the receiver first.
constexpr int64_t kLeastSwappedBytes = 64 << 10;

int64_t BytesOf(const std::vector<Message>& messages, const std::vector<int>& chosen) {
  int64_t bytes = 0;
  for (const int index : chosen) bytes += messages[index].bytes;
  return bytes;
}

int MoveToHeader(const std::vector<Message>& messages, std::vector<int>& chosen) {
  if (chosen.empty() || messages[chosen.front()].bytes > Header::kMostDataBytes) return -1;
  const int first = chosen.front();
  chosen.erase(chosen.begin());
  return first;
}

void ListPeers(const std::map<int, uint64_t>& fingerprints, absl::FunctionRef<bool(int)> is_remote,
               Round& round) {
  std::map<int, Round::Peer> peers;
  const auto peer = [&](int rank) -> Round::Peer& {
    return peers.try_emplace(rank, rank).first->second;
  };
  for (const auto& [rank, fingerprint] : fingerprints) {
    if (is_remote(rank)) peer(rank).fingerprint = fingerprint;
  }
  for (int index = 0; index < std::ssize(round.messages.sends); ++index) {
    const Message& message = round.messages.sends[index];
    peer(message.peer).sends.push_back(index);
    peer(message.peer).sends_trailer |= message.bytes >= Message::kSmallestAlone;
  }
  for (int index = 0; index < std::ssize(round.messages.receives); ++index) {
    const Message& message = round.messages.receives[index];
    peer(message.peer).receives.push_back(index);
    peer(message.peer).awaits_trailer |= message.bytes >= Message::kSmallestAlone;
  }
  for (auto& [rank, listed] : peers) {
    if (round.begins_phase) {
      listed.send_in_header = MoveToHeader(round.messages.sends, listed.sends);
      listed.receive_in_header = MoveToHeader(round.messages.receives, listed.receives);
    }
    listed.is_swap = BytesOf(round.messages.sends, listed.sends) >= kLeastSwappedBytes &&
                     BytesOf(round.messages.receives, listed.receives) >= kLeastSwappedBytes;
    round.peers.push_back(std::move(listed));
  }
}

void ListPairwiseSwaps(int rank, Round& round) {
  std::map<int, int> place_by_distance;
  std::set<int64_t> sizes;
  for (int place = 0; place < std::ssize(round.peers); ++place) {
    const Round::Peer& peer = round.peers[place];
    if (!peer.is_swap) continue;
    place_by_distance[peer.rank ^ rank] = place;
    sizes.insert({BytesOf(round.messages.sends, peer.sends),
                  BytesOf(round.messages.receives, peer.receives)});
  }
  // A link would idle while the other direction, or another pair, ends a longer transfer.
  if (place_by_distance.size() < 2 || *sizes.rbegin() > *sizes.begin() * 9 / 8) return;
  for (const auto& [distance, place] : place_by_distance) {
    round.pairwise.push_back(place);
    round.pairwise_hash = round.pairwise_hash * 1'000'003 + distance;
  }
}

// One trailer vouches for all of a phase's earlier sends, and would queue behind the next round's.
void KeepLastTrailers(std::deque<Round>& rounds) {
  std::set<int> sent, awaited;
  for (Round& round : std::views::reverse(rounds)) {
    for (Round::Peer& peer : round.peers) {
      peer.sends_trailer = peer.sends_trailer && sent.insert(peer.rank).second;
      peer.awaits_trailer = peer.awaits_trailer && awaited.insert(peer.rank).second;
    }
    if (round.begins_phase) sent = awaited = {};
  }
}

bool SwapAlike(const Round& a, const Round& b) {
  return std::ranges::equal(
      a.pairwise, b.pairwise, {}, [&](int place) { return a.peers[place].rank; },
      [&](int place) { return b.peers[place].rank; });
}

bool IsShort(const Round& round) {
  return round.begins_phase && round.inside.is_short &&
         std::ranges::all_of(round.peers, [](const Round::Peer& peer) {
           return peer.sends.empty() && peer.receives.empty();
         });
}

}  // namespace

Schedule::Schedule(Exchange exchange, int rank, absl::Span<const int> local_ranks,
                   int64_t round_bytes)
    : PreparedExchange(std::move(exchange)) {
  const Exchange& kept = this->exchange();
  const auto is_remote = [&](int peer) { return local_ranks[peer] < 0; };
  for (const Exchange::Phase& phase : kept.phases) {
    // They cover the whole phase, so its later rounds need none.
    std::map<int, uint64_t> fingerprints = FingerprintsByPeer(kept, phase, rank);
    bool is_first = true;
    for (Exchange::Phase& part : CutIntoRounds(kept, phase, round_bytes)) {
      Round& round = rounds.emplace_back(std::move(part), std::exchange(is_first, false));
      round.messages = Messages::Of(kept, round.phase, is_remote);
      ListPeers(fingerprints, is_remote, round);
      round.first_staged.push_back(0);
      for (const Exchange::Receive& receive : round.phase.receives) {
        round.first_staged.push_back(round.first_staged.back() +
                                     std::ranges::count_if(receive.sources, is_remote));
      }
      round.inside = shm::PhaseSchedule::Of(kept, round.phase, rank, local_ranks, fingerprints);
      ListPairwiseSwaps(rank, round);
      round.starts_together = round.begins_phase && !round.pairwise.empty();
      if (!round.begins_phase) {
        Round& previous = rounds[rounds.size() - 2];
        previous.next_swaps_alike = SwapAlike(previous, round);
      }
      fingerprints.clear();
    }
    // The rounds of a longer phase overlap, which hides a late answer.
    if (Round& last = rounds.back(); last.begins_phase)
      last.starts_together = std::ranges::any_of(last.peers, &Round::Peer::is_swap);
  }
  KeepLastTrailers(rounds);
  is_short = std::ranges::all_of(rounds, IsShort) &&
             std::ranges::all_of(kept.scratch, [](const Exchange::Slot& slot) {
               return slot.shape[0] * SizeOf(slot.dtype) <= kMostShortScratchBytes;
             });
  streams = shm::ShouldStream(kept);
  bytes_received = kept.BytesReceived(rank, [](int) { return true; });
  cross_host_bytes = kept.BytesReceived(rank, is_remote);
}

}  // namespace dtensor::network
