#pragma once

#include <vector>

#include "dtensor/collectives/internal/network/requests.h"
#include "dtensor/collectives/internal/network/schedule.h"

namespace dtensor::network {

// The part of one round that crosses hosts. Only bytes travel, so every dtype works. Its buffers
// are reused. Methods throw Error.
//
// Two ranks begin a phase by sending each other a header and, without waiting, their data. Each
// posts its receives only once the other's header has the right fingerprint, so the data of a
// different call never reaches a tensor.
//
// In a swap, the sends wait too, and are posted just before the receives. A large send asks for
// leave, and the answer shares a connection with the data. In any other order, one rank's answer
// can queue behind its data, and the two directions then take turns. It can queue behind data for
// another peer too, so a round with a swap may start together: all data waits for all headers.
//
// Swaps with several peers at once crowd some links while others idle. So they go pairwise, one at
// a time in order of the distance `rank ^ peer`, if the headers show that those peers all have the
// same distances: then each distance pairs them all up. Both ends of a swap have the same distance,
// so the nearest that is left can always go on, whatever each rank has chosen. If a peer is late,
// nothing is held back, since the links would idle meanwhile.
//
// A rank that gives up can't take back a send, and its caller may then overwrite the tensor that
// the network is still reading. So only large messages are sent in place, and an empty trailer
// follows once all of a phase's have left. Without the trailer, the receiver fails too.
class RemoteTransfers {
 public:
  RemoteTransfers(Network& network, const Membership& membership, StatusMessages& status_messages)
      : membership_(membership), requests_(network, membership, status_messages) {}

  // Packs, and starts the transfers. The arguments must last until Finish.
  void Begin(const Round& round, std::string_view description, const BoundTensors& tensors,
             Allocator& arena);
  // Returns the data of each source on another host, or null where it was received in place.
  absl::Span<const std::byte* const> Finish();

  // After a failure. Returns false if the network may still use the tensors or the round.
  bool Cancel();

 private:
  std::byte* PlaceOfSend(const Message& message) const;
  std::byte* PlaceOfReceive(const Message& message) const;
  void Place(Allocator& arena);
  void Pack(const Message& message, std::byte* buffer) const;
  void PostHeaders(int place, std::string_view description);
  void PostSend(int index, int place);
  // And the sends that waited.
  void PostReceives(int place);
  void Hold(int place);
  void PostNextHeld();
  void Release();
  void Advance(const Requests::Entry& done);
  void CheckHeader(int place) const;
  int PlaceOf(int rank) const;

  struct Buffer {
    std::byte* data;
    bool is_staged;
  };

  struct Headers {
    Header own;
    Header theirs;
  };

  const Membership& membership_;
  Requests requests_;
  Storage staging_;
  int64_t staging_bytes_ = 0;

  const Round* round_ = nullptr;
  const BoundTensors* tensors_ = nullptr;
  std::vector<Buffer> sends_;
  std::vector<Buffer> receives_;
  std::vector<const std::byte*> staged_;
  // By place in the round's peers.
  std::vector<Headers> headers_;
  std::vector<int> unsent_parts_;
  bool is_holding_ = false;
  // The places of peers whose headers have come, and that wait their turn.
  std::vector<int> held_;
  // Of all swaps.
  int unreceived_parts_ = 0;
};

}  // namespace dtensor::network
