#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "dtensor/collectives/internal/shm/loop_runner.h"
#include "dtensor/collectives/internal/shm/private_reader.h"
#include "dtensor/collectives/internal/shm/ring.h"
#include "dtensor/collectives/internal/shm/schedule.h"
#include "dtensor/collectives/internal/shm/waiter.h"
#include "dtensor/collectives/world.h"
#include "dtensor/tensor/internal/cpu/string_copy.h"

namespace dtensor::shm {

// Carries out phases for one rank, by the protocol described at Channel. The rank reads its pieces
// straight from its peers' tensors into its own. Its buffers are reused, so a repeated phase
// allocates nothing.
//
// Rings can't deadlock: each ring has one reader, which takes its sends in the order that they are
// written, and a rank fills all of its rings whenever it polls, whatever it is waiting for.
class PhaseRunner {
 public:
  PhaseRunner(const Membership& membership, Allocator& arena, const WorldOptions& options,
              OtherHosts* other_hosts);

  // `stream` says that the results are too large to stay in cache. Throws if it can't allocate.
  // `staged` has the packed elements of each source on another host, or null if they have been
  // written in place.
  absl::Status Run(const PhaseSchedule& phase, const BoundTensors& tensors, bool stream,
                   absl::Span<const std::byte* const> staged = {});
  // What RunAgain keeps between the runs of one phase on the same tensors.
  struct KeptLoops {
    struct Remote {
      // The peers', which the loops were set up from.
      std::vector<int64_t> descriptors;
      std::vector<cpu::StridedLoop> loops;
      int64_t bytes_piped = 0;
    };

    // So that a run allocates nothing.
    void Reserve(const PhaseSchedule& phase);

    std::vector<cpu::StridedLoop> local;
    Remote remote[2];
  };
  // As Run, for a phase that is_short. All of `staged` is the same each time, and none is null. Its
  // peers may use either.
  absl::Status RunAgain(const PhaseSchedule& phase, const BoundTensors& tensors, KeptLoops& kept,
                        absl::Span<const std::byte* const> staged);

  // Fails if a peer has begun `next`, which this rank has yet to run, as part of a different call.
  absl::Status CheckEarlyPosts(const PhaseSchedule& next, const BoundTensors& tensors);

  int threads() const { return loops_.threads(); }
  // Of the last phase run.
  int64_t bytes_piped() const { return bytes_piped_; }

 private:
  struct Link {
    uint32_t phase;
    // The peer's description of its next send to this rank.
    const int64_t* descriptor = nullptr;
    RingEnd inbound;
    // This rank's own.
    Channel::Terms terms;
    bool has_ring = false;
    bool reads_direct = false;
    bool reads_inline = false;
  };

  // The buffered sends to one peer.
  struct Outflow {
    int place;
    RingEnd ring;
    size_t send = 0;
    int64_t elements_done = 0;
  };

  // A position in a list of receives.
  struct Progress {
    size_t receive = 0;
    int64_t elements_done = 0;
  };

  struct RingSource {
    int operand;
    int place;
  };

  void Begin(const PhaseSchedule& phase, const BoundTensors& tensors, bool stream,
             absl::Span<const std::byte* const> staged);
  absl::Status Finish();
  void Post();
  // Returns whether any is outside the arena.
  bool DescribeSends(const PhaseSchedule::Peer& peer, int64_t*& descriptor, Channel::Terms& terms);
  bool FitsInline(const PhaseSchedule::Peer& peer) const;
  // Returns its descriptors.
  const int64_t* PackInline(const PhaseSchedule::Peer& peer, uint32_t phase);
  void SetUpPacking(const Exchange::Region& region, const RegionView& view, bool stream);
  // Two copies beat the kernel's one, if both ends run at once, and the writer needn't fetch the
  // ring's lines back from the reader's cache. String copies and streaming stores both spare it
  // that.
  bool PrefersRings() const { return !is_crowded_ && (stream_ || cpu::HasFastStringCopy()); }
  bool StreamsRings() const { return PrefersRings() && !cpu::HasFastStringCopy(); }
  bool AcceptsDirect(const PhaseSchedule::Peer& peer) const;
  // Each of these returns whether it got anything done.
  bool FillRing(Outflow& outflow);
  bool FillRings();
  bool CopyLocally();
  bool ReadFromRing(const PhaseSchedule::Receive& receive);
  void CopyNextLocally();

  // Polls until `find_blocker` finds none, doing other work in the meantime.
  template <typename FindBlocker>
  absl::Status Await(FindBlocker find_blocker);
  absl::Status AwaitPosts();
  absl::Status ReadFromPeers();
  absl::Status ReadDirectly(const PhaseSchedule::Receive& receive, int place);
  void SayDone();
  absl::Status AwaitReaders();
  absl::Status Mismatch(int peer);

  void SetUpLoop(const PhaseSchedule::Receive& receive, cpu::StridedLoop& loop);
  void SetUpLoops(const std::vector<PhaseSchedule::Receive>& receives,
                  std::vector<cpu::StridedLoop>& loops);
  bool AreDescribedAs(const std::vector<int64_t>& descriptors) const;
  // Returns false if a peer sends through a ring.
  bool SetUpAgain(KeptLoops::Remote& remote);
  void RunOrWeave(const cpu::StridedLoop& loop, const PhaseSchedule::Receive& receive, Range range);
  DType DTypeOf(const PhaseSchedule::Receive& receive) const {
    return (*tensors_)[receive.receive->region.slot].dtype();
  }
  Channel& To(int place) const { return segment_.channel(rank_, phase_->peers[place].rank); }
  const Channel& From(int place) const {
    return segment_.channel(phase_->peers[place].rank, rank_);
  }

  Segment& segment_;
  const int rank_;
  Allocator& arena_;
  const int64_t pipe_bytes_;
  const int64_t all_rings_bytes_;
  const int64_t inline_bytes_;
  const bool is_crowded_;
  Waiter waiter_;
  PrivateReader private_reader_;
  LoopRunner loops_;
  Storage descriptors_;
  int64_t descriptor_capacity_ = 0;
  // The last phase shared with each rank. Reading it back from the channel would cost a cache miss.
  std::vector<uint32_t> phase_numbers_;

  // The phase that is running.
  const PhaseSchedule* phase_ = nullptr;
  const BoundTensors* tensors_ = nullptr;
  bool stream_ = false;
  absl::Span<const std::byte* const> staged_;
  int64_t bytes_piped_ = 0;
  std::vector<Link> links_;
  std::vector<Outflow> outflows_;
  Storage rings_;
  Progress local_;
  int64_t elements_read_ = 0;
  std::vector<RingSource> ring_sources_;
  int starved_place_ = 0;
  cpu::StridedLoop remote_loop_;
  cpu::StridedLoop side_loop_;
};

}  // namespace dtensor::shm
