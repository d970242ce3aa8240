#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "dtensor/collectives/shm/pipe.h"
#include "dtensor/collectives/shm/schedule.h"
#include "dtensor/collectives/shm/waiter.h"
#include "dtensor/collectives/world.h"
#include "dtensor/tensor/cpu/strided_loop.h"
#include "dtensor/tensor/cpu/thread_pool.h"

namespace dtensor::shm {

// Carries out phases for one rank, by the protocol described at Channel. The rank reads its pieces
// straight from its peers' tensors into its own. Its buffers are reused, so a repeated phase
// allocates nothing.
//
// Pipes can't deadlock: each ring has one reader, which takes its sends in the order that they are
// written, and a rank fills all of its rings whenever it polls, whatever it is waiting for.
class PhaseRunner {
 public:
  PhaseRunner(const Seat& seat, Allocator& arena, const WorldOptions& options,
              OtherHosts* other_hosts);

  // `stream` says that the results are too large to stay in cache. Throws if it can't allocate.
  // `staged` has the packed elements of each source on another host, or null if they have been
  // written in place.
  absl::Status Run(const PhaseSchedule& phase, const BoundTensors& tensors, bool stream,
                   absl::Span<const std::byte* const> staged = {});
  int threads() const { return threads_.size(); }
  // Of the last phase run.
  int64_t bytes_piped() const { return bytes_piped_; }

 private:
  static constexpr int64_t kPiped = -1;

  struct Link {
    uint32_t phase;
    // The peer's description of its next send to this rank.
    const int64_t* descriptor = nullptr;
    PipeEnd inbound;
  };

  // The piped sends to one peer.
  struct Outflow {
    int place;
    PipeEnd pipe;
    size_t send = 0;
    int64_t elements_done = 0;
  };

  // A position in a list of receives.
  struct Progress {
    size_t receive = 0;
    int64_t elements_done = 0;
  };

  struct PipedSource {
    int operand;
    int place;
  };

  struct WovenLoop {
    cpu::StridedLoop loop;
    int64_t elements;
  };

  void Post();
  void DescribeSends(const PhaseSchedule::Peer& peer, int64_t*& descriptor, bool& any_piped);
  // Each of these returns whether it got anything done.
  bool FillPipe(Outflow& outflow);
  bool FillPipes();
  bool CopyLocally();
  bool ReadPipedPart(const PhaseSchedule::Receive& receive);

  // Polls until `find_blocker` finds none, doing other work in the meantime.
  template <typename FindBlocker>
  absl::Status Await(FindBlocker find_blocker);
  absl::Status AwaitPosts();
  absl::Status ReadFromPeers();
  absl::Status AwaitReaders();
  absl::Status Mismatch(int peer);

  void SetUpLoop(const PhaseSchedule::Receive& receive, cpu::StridedLoop& loop);
  void RunLoop(const cpu::StridedLoop& loop, Range range, DType dtype);
  // Large receives that each write a part of the same cache lines are put aside, and run by turns.
  bool Weave(const cpu::StridedLoop& loop, const PhaseSchedule::Receive& receive);
  void RunWoven();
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
  const int64_t all_pipes_bytes_;
  Waiter waiter_;
  cpu::ThreadPool threads_;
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
  std::vector<PipedSource> piped_sources_;
  int starved_place_ = 0;
  cpu::StridedLoop remote_loop_;
  cpu::StridedLoop side_loop_;
  std::vector<WovenLoop> woven_;
  int64_t woven_bytes_ = 0;
};

}  // namespace dtensor::shm
