#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "dtensor/collectives/internal/network/link_speed.h"
#include "dtensor/collectives/internal/network/requests.h"
#include "dtensor/collectives/internal/network/schedule.h"
#include "dtensor/collectives/internal/shm/phase_runner.h"
#include "dtensor/tensor/internal/cpu/strided_loop.h"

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
// Swaps with several peers at once crowd some slow links while others idle. So they go pairwise,
// one short slice at a time and in order of the distance `rank ^ peer`, if the headers show that
// those peers all have slow links and the same distances: then each distance pairs them all up.
// Both ends of a swap have the same distance, so the first slice that is left can always go on,
// whatever each rank has chosen. If a peer is late, nothing is held back, since the links would
// idle meanwhile. On a fast link the processor is the limit, and more messages would only slow it.
//
// Where data goes one way, a round's request for leave waits behind the round before, and a slow
// link then idles until the answer comes. So if either header tells of a slow link, the later
// rounds go in parts that are too short to need leave.
//
// A rank that gives up can't take back a send, and its caller may then overwrite the tensor that
// the network is still reading. So only large messages are sent in place, and an empty trailer
// follows once all of a phase's have left. Without the trailer, the receiver fails too.
class RemoteTransfers {
 public:
  RemoteTransfers(Network& network, const Membership& membership, StatusMessages& status_messages,
                  LinkSpeed& link_speed, shm::PhaseRunner& inside)
      : membership_(membership),
        inside_(inside),
        link_speed_(link_speed),
        requests_(network, membership, status_messages) {}

  // Packs, and starts the transfers. The arguments must last until Finish. `previous` has the round
  // before, and is null in the first of a phase.
  void Begin(const Round& round, std::string_view description, const BoundTensors& tensors,
             Allocator& arena, const RemoteTransfers* previous);
  // Returns the data of each source on another host, or null where it was received in place. It
  // calls `begin_next` once, when the links best bear a pause for packing.
  absl::Span<const std::byte* const> Finish(absl::FunctionRef<void()> begin_next);

  // What RunAgain keeps between the runs of one round on the same tensors.
  struct Kept {
    std::vector<cpu::StridedLoop> packing;
    // As Finish returns it.
    std::vector<const std::byte*> staged;
  };
  // These two are for a round of a schedule that is_short. Its peers may use Begin and Finish.
  Kept SetUp(const Round& round, const BoundTensors& tensors, Allocator& arena);
  void RunAgain(const Round& round, std::string_view description, const BoundTensors& tensors,
                const Kept& kept);

  // After a failure. Returns false if the network may still use the tensors or the round.
  bool Cancel();

 private:
  // The same part of each message to and from one peer.
  struct Slice {
    int place;
    int number;
  };

  std::byte* PlaceOfSend(const Message& message) const;
  std::byte* PlaceOfReceive(const Message& message) const;
  void Place(Allocator& arena);
  void Pack(const Message& message, std::byte* buffer) const;
  void PostHeaders(int place, std::string_view description);
  void PostSend(int index, int place, Range bytes);
  // And the sends that waited.
  void PostReceives(int place);
  void PostSlice(Slice slice);
  int64_t SliceBytes(int place) const;
  int64_t PartBytes(int place) const;
  int CountSlices(int place) const;
  void Hold(int place);
  void QueuePairwise();
  void PostQueued();
  void Release();
  void CountAsSent(int place);
  void Advance(const Requests::Entry& done);
  void CheckOwnHost();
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
  shm::PhaseRunner& inside_;
  LinkSpeed& link_speed_;
  Requests requests_;
  Storage staging_;
  int64_t staging_bytes_ = 0;

  const Round* round_ = nullptr;
  const BoundTensors* tensors_ = nullptr;
  std::vector<Buffer> sends_;
  std::vector<Buffer> receives_;
  std::vector<const std::byte*> staged_;
  // By place in the round's peers. They never move, since kept loops point into them.
  std::deque<Headers> headers_;
  // It counts a slice that is queued as one.
  std::vector<int> unsent_parts_;
  bool is_holding_ = false;
  // The places of peers whose headers have come, and that wait for the others'.
  std::vector<int> held_;
  int awaited_headers_ = 0;
  bool has_data_come_ = false;
  // When the last header came, if all the data came later.
  std::optional<LinkSpeed::Clock::time_point> timed_since_;
  // These three last for a phase.
  std::vector<int> slow_peers_;
  std::vector<int> sliced_peers_;
  bool goes_pairwise_ = false;
  // Those that wait their turn, the last first.
  std::vector<Slice> queued_;
  // Of all swaps.
  int unreceived_parts_ = 0;
};

}  // namespace dtensor::network
