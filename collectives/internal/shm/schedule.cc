#include "dtensor/collectives/internal/shm/schedule.h"

#include <unordered_map>

#include "dtensor/collectives/internal/shm/private_reader.h"

namespace dtensor::shm {

namespace {

constexpr int64_t kMostShortBytes = 128 << 10;

void FindLongCopies(const Exchange& exchange, PhaseSchedule& schedule) {
  std::vector<bool> has_others(schedule.peers.size());
  for (const PhaseSchedule::Receive& receive : schedule.remote_receives) {
    const Exchange::Region& region = receive.receive->region;
    const bool is_long_copy =
        receive.sources.size() == 1 && exchange.BytesOf(region) >= PrivateReader::kLeastBytes;
    for (const int place : receive.sources) {
      if (place < 0) continue;
      if (!is_long_copy) has_others[place] = true;
      std::vector<const Exchange::Region*>& copies = schedule.peers[place].long_copies;
      has_others[place] ? copies.clear() : copies.push_back(&region);
    }
  }
}

}  // namespace

PhaseSchedule PhaseSchedule::Of(const Exchange& exchange, const Exchange::Phase& phase,
                                int world_rank, absl::Span<const int> local_ranks,
                                const std::map<int, uint64_t>& fingerprints) {
  PhaseSchedule schedule;
  std::unordered_map<int, int> places;
  const auto place_of = [&](int peer) {
    const auto [entry, is_new] = places.try_emplace(peer, static_cast<int>(schedule.peers.size()));
    if (is_new) schedule.peers.push_back({local_ranks[peer]});
    return entry->second;
  };
  for (const auto& [peer, fingerprint] : fingerprints) {
    if (local_ranks[peer] < 0) continue;
    const int place = place_of(peer);
    schedule.peers[place].fingerprint = fingerprint;
  }
  for (const Exchange::Send& send : phase.sends) {
    if (local_ranks[send.peer] < 0 || send.region.box.empty()) continue;
    const int place = place_of(send.peer);
    PhaseSchedule::Peer& peer = schedule.peers[place];
    const int64_t bytes = exchange.BytesOf(send.region);
    peer.sends.push_back(&send.region);
    peer.sends_are_long &= bytes >= PrivateReader::kLeastBytes;
    peer.packed_bytes += InWholeLines(bytes);
    peer.descriptor_words += 1 + send.region.box.ndim();
    schedule.descriptor_words += 1 + send.region.box.ndim();
  }
  int next_staged = kFirstStaged;
  int64_t bytes_read = 0;
  for (const Exchange::Receive& receive : phase.receives) {
    if (receive.region.box.empty()) continue;
    Receive arranged{.receive = &receive, .elements = receive.region.box.volume()};
    bytes_read += exchange.BytesOf(receive.region) * std::ssize(receive.sources);
    bool reads_peer = false;
    for (const int source : receive.sources) {
      if (source == world_rank || local_ranks[source] < 0) {
        arranged.sources.push_back(source == world_rank ? kSelf : next_staged--);
        continue;
      }
      arranged.sources.push_back(place_of(source));
      schedule.peers[arranged.sources.back()].is_source = reads_peer = true;
      schedule.peers[arranged.sources.back()].their_descriptor_words +=
          1 + receive.region.box.ndim();
      schedule.peers[arranged.sources.back()].their_bytes += exchange.BytesOf(receive.region);
    }
    (reads_peer ? schedule.remote_receives : schedule.local_receives)
        .push_back(std::move(arranged));
  }
  schedule.is_short = bytes_read <= kMostShortBytes;
  FindLongCopies(exchange, schedule);
  return schedule;
}

bool ShouldStream(const Exchange& exchange) {
  int64_t bytes = 0;
  for (const Exchange::Phase& phase : exchange.phases) {
    for (const Exchange::Receive& receive : phase.receives)
      bytes += exchange.BytesOf(receive.region);
  }
  return bytes >= 8 << 20;
}

}  // namespace dtensor::shm
