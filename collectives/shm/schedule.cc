#include "dtensor/collectives/shm/schedule.h"

#include <unordered_map>

#include "dtensor/tensor/hash.h"

namespace dtensor::shm {
namespace {

PhaseSchedule Arrange(const Exchange& exchange, const Exchange::Phase& phase, int rank) {
  PhaseSchedule schedule;
  struct Traffic {
    int place;
    Hasher sent;
    Hasher received;
  };
  std::unordered_map<int, Traffic> traffic;
  const auto traffic_with = [&](int peer) -> Traffic& {
    const auto [entry, is_new] = traffic.try_emplace(peer, static_cast<int>(schedule.peers.size()));
    if (is_new) schedule.peers.push_back({peer});
    return entry->second;
  };
  const auto note = [&](Hasher& hasher, const Exchange::Region& region) {
    hasher.Add(exchange.slot(region.slot).dtype).Add(region.box.sizes);
  };

  for (const int peer : phase.meet) {
    if (peer != rank) traffic_with(peer);
  }
  for (const Exchange::Send& send : phase.sends) {
    Traffic& peer = traffic_with(send.peer);
    note(peer.sent, send.region);
    if (send.region.box.empty()) continue;
    schedule.peers[peer.place].sends.push_back(&send.region);
    schedule.descriptor_words += 1 + send.region.box.ndim();
  }
  for (const Exchange::Receive& receive : phase.receives) {
    PhaseSchedule::Receive arranged{.receive = &receive, .elements = receive.region.box.volume()};
    for (const int source : receive.sources) {
      if (source == rank) {
        arranged.sources.push_back(PhaseSchedule::kSelf);
        continue;
      }
      Traffic& peer = traffic_with(source);
      note(peer.received, receive.region);
      arranged.sources.push_back(peer.place);
      schedule.peers[peer.place].is_source |= arranged.elements > 0;
    }
    if (arranged.elements == 0) continue;
    const bool is_local = receive.own && receive.sources.size() == 1;
    (is_local ? schedule.local_receives : schedule.remote_receives).push_back(std::move(arranged));
  }
  for (PhaseSchedule::Peer& peer : schedule.peers) {
    const Traffic& both = traffic.at(peer.rank);
    const Hasher& upward = rank < peer.rank ? both.sent : both.received;
    const Hasher& downward = rank < peer.rank ? both.received : both.sent;
    peer.fingerprint =
        Hasher().Add(exchange.fingerprint).Add(upward.value()).Add(downward.value()).value();
  }
  return schedule;
}

}  // namespace

Schedule::Schedule(Exchange exchange, int rank) : PreparedExchange(std::move(exchange)) {
  for (const Exchange::Phase& phase : this->exchange().phases) {
    phases_.push_back(Arrange(this->exchange(), phase, rank));
    for (const Exchange::Receive& receive : phase.receives) {
      bytes_written_ +=
          receive.region.box.volume() * SizeOf(this->exchange().slot(receive.region.slot).dtype);
    }
  }
}

}  // namespace dtensor::shm
