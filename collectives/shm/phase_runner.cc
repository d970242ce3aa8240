#include "dtensor/collectives/shm/phase_runner.h"

#include <algorithm>

#include "dtensor/tensor/status_util.h"

namespace dtensor::shm {
namespace {

constexpr int64_t kSmallestRing = 4 * PipeEnd::kAlignment;
constexpr int64_t kLargestRing = int64_t{1} << 30;
// Less than this isn't worth waking a thread for, and more would leave pipes unattended.
constexpr int64_t kTaskBytes = 256 << 10;

// What all the woven loops write in one turn. It stays in the nearest cache.
constexpr int64_t kTurnBytes = 16 << 10;

void AddOperand(const RegionView& view, cpu::StridedLoop& loop) {
  loop.AddOperand(view.data, view.strides);
}

// A line that is not written stays in the reader's cache from the last call.
void StoreIfChanged(int64_t& word, int64_t value) {
  if (word != value) word = value;
}

}  // namespace

PhaseRunner::PhaseRunner(const Seat& seat, Allocator& arena, const WorldOptions& options,
                         OtherHosts* other_hosts)
    : segment_(*seat.segment),
      rank_(seat.local_rank),
      arena_(arena),
      pipe_bytes_(std::clamp(options.pipe_bytes, kSmallestRing, kLargestRing)),
      all_pipes_bytes_(std::min(8 * pipe_bytes_, options.memory_budget / 4)),
      waiter_(seat, options.timeout, other_hosts),
      threads_(options.compute_threads > 0 ? options.compute_threads
                                           : std::max(1, seat.cores.cores / seat.cores.ranks)),
      phase_numbers_(segment_.size()) {}

absl::Status PhaseRunner::Run(const PhaseSchedule& phase, const BoundTensors& tensors, bool stream,
                              absl::Span<const std::byte* const> staged) {
  phase_ = &phase;
  tensors_ = &tensors;
  stream_ = stream;
  staged_ = staged;
  bytes_piped_ = 0;
  local_ = {};
  woven_.clear();
  woven_bytes_ = 0;
  Post();
  DT_RETURN_IF_ERROR(AwaitPosts());
  DT_RETURN_IF_ERROR(ReadFromPeers());
  DT_RETURN_IF_ERROR(AwaitReaders());
  while (CopyLocally()) {
  }
  RunWoven();
  rings_ = {};
  // A peer that gave up has poisoned the world before reusing its tensors, so this check, which
  // follows the reads, proves that they were sound.
  return segment_.status();
}

[[gnu::flatten]] void PhaseRunner::Post() {
  if (phase_->descriptor_words > descriptor_capacity_) {
    descriptors_ = OrThrow(arena_.Allocate(2 * phase_->descriptor_words * sizeof(int64_t)));
    descriptor_capacity_ = 2 * phase_->descriptor_words;
  }
  const int peers = static_cast<int>(phase_->peers.size());
  links_.resize(peers);
  outflows_.clear();
  auto* descriptor = reinterpret_cast<int64_t*>(descriptors_.data());
  for (int place = 0; place < peers; ++place) {
    const PhaseSchedule::Peer& peer = phase_->peers[place];
    links_[place].phase = ++phase_numbers_[peer.rank];
    links_[place].descriptor = descriptor;
    bool any_piped = false;
    DescribeSends(peer, descriptor, any_piped);
    if (any_piped) outflows_.push_back({place});
  }

  int64_t ring_bytes = 0;
  if (!outflows_.empty()) {
    ring_bytes = std::clamp(all_pipes_bytes_ / std::ssize(outflows_), kSmallestRing, pipe_bytes_) /
                 kSmallestRing * kSmallestRing;
    rings_ = OrThrow(arena_.Allocate(ring_bytes * std::ssize(outflows_)));
  }
  auto outflow = outflows_.begin();
  for (int place = 0; place < peers; ++place) {
    const PhaseSchedule::Peer& peer = phase_->peers[place];
    const Link& link = links_[place];
    Channel& channel = To(place);
    Channel::Post post{.fingerprint = peer.fingerprint};
    if (!peer.sends.empty()) {
      post.descriptors = segment_.OffsetOf(reinterpret_cast<const std::byte*>(link.descriptor));
    }
    if (outflow != outflows_.end() && outflow->place == place) {
      std::byte* ring = rings_.data() + (outflow - outflows_.begin()) * ring_bytes;
      post.ring = segment_.OffsetOf(ring);
      (outflow++)->pipe = PipeEnd(ring, ring_bytes, channel.written);
    }
    channel.posts[link.phase % 2] = post;
    channel.ring_bytes[link.phase % 2] = static_cast<int32_t>(post.ring != 0 ? ring_bytes : 0);
    channel.posted = link.phase;
    segment_.Wake(peer.rank);
  }
}

void PhaseRunner::DescribeSends(const PhaseSchedule::Peer& peer, int64_t*& descriptor,
                                bool& any_piped) {
  for (const Exchange::Region* region : peer.sends) {
    const RegionView view(*tensors_, *region);
    const bool in_place = segment_.Contains(view.data);
    any_piped |= !in_place;
    StoreIfChanged(*descriptor++, in_place ? segment_.OffsetOf(view.data) : kPiped);
    for (int dim = 0; dim < region->box.ndim(); ++dim) {
      StoreIfChanged(*descriptor++, view.strides[dim]);
    }
  }
}

bool PhaseRunner::FillPipe(Outflow& outflow) {
  const auto& sends = phase_->peers[outflow.place].sends;
  for (; outflow.send < sends.size(); ++outflow.send) {
    const Exchange::Region& region = *sends[outflow.send];
    const RegionView view(*tensors_, region);
    if (segment_.Contains(view.data)) continue;
    const DType dtype = (*tensors_)[region.slot].dtype();
    const int64_t left = region.box.volume() - outflow.elements_done;
    const int64_t count =
        std::min(left, outflow.pipe.Writable(From(outflow.place).consumed) / SizeOf(dtype));
    if (count == 0) return false;
    side_loop_.Reset(dtype, region.box.sizes, {});
    side_loop_.AddPackedOperand();
    AddOperand(view, side_loop_);
    side_loop_.Prepare();
    side_loop_.MovePacked(0, outflow.elements_done, outflow.pipe.address());
    side_loop_.Run({outflow.elements_done, outflow.elements_done + count});
    outflow.pipe.Advance(count * SizeOf(dtype), count == left);
    outflow.elements_done = count == left ? 0 : outflow.elements_done + count;
    if (count == left) ++outflow.send;
    To(outflow.place).written = outflow.pipe.position();
    segment_.Wake(phase_->peers[outflow.place].rank);

    return true;
  }
  return false;
}

bool PhaseRunner::FillPipes() {
  bool filled = false;
  for (Outflow& outflow : outflows_) filled |= FillPipe(outflow);
  return filled;
}

bool PhaseRunner::CopyLocally() {
  if (local_.receive == phase_->local_receives.size()) return false;
  const PhaseSchedule::Receive& receive = phase_->local_receives[local_.receive];
  if (const int staged = PhaseSchedule::kFirstStaged - receive.sources.front();
      staged >= 0 && staged_[staged] == nullptr) {
    ++local_.receive;
    return true;
  }
  const DType dtype = DTypeOf(receive);
  const int64_t end =
      outflows_.empty()
          ? receive.elements
          : std::min(receive.elements, local_.elements_done + kTaskBytes / SizeOf(dtype));
  SetUpLoop(receive, side_loop_);
  if (!Weave(side_loop_, receive)) RunLoop(side_loop_, {local_.elements_done, end}, dtype);
  local_ = end == receive.elements ? Progress{local_.receive + 1} : Progress{local_.receive, end};
  return true;
}

template <typename FindBlocker>
absl::Status PhaseRunner::Await(FindBlocker find_blocker) {
  while (true) {
    const bool filled = FillPipes();
    const std::optional<Blocker> blocker = find_blocker();
    if (!blocker) break;
    if (filled || CopyLocally()) {
      waiter_.Reset();
    } else {
      DT_RETURN_IF_ERROR(waiter_.Pause(*blocker));
    }
  }
  waiter_.Reset();
  return absl::OkStatus();
}

absl::Status PhaseRunner::AwaitPosts() {
  for (int place = 0; place < std::ssize(links_); ++place) {
    const PhaseSchedule::Peer& peer = phase_->peers[place];
    const Channel& channel = From(place);
    Link& link = links_[place];
    DT_RETURN_IF_ERROR(Await([&] {
      return channel.posted != link.phase - 1 ? std::nullopt
                                              : std::optional(Blocker{peer.rank, Blocker::kPost});
    }));
    const Channel::Post& post = channel.posts[link.phase % 2];
    if (post.fingerprint != peer.fingerprint) return Mismatch(peer.rank);
    link.descriptor = reinterpret_cast<const int64_t*>(segment_.At(post.descriptors));
    if (post.ring != 0) {
      link.inbound =
          PipeEnd(segment_.At(post.ring), channel.ring_bytes[link.phase % 2], To(place).consumed);
    }
  }
  return absl::OkStatus();
}

absl::Status PhaseRunner::Mismatch(int peer) {
  segment_.Poison(DifferentCallsError(CallOf(segment_, rank_), CallOf(segment_, peer)));
  return segment_.status();
}

absl::Status PhaseRunner::ReadFromPeers() {
  for (const PhaseSchedule::Receive& receive : phase_->remote_receives) {
    piped_sources_.clear();
    SetUpLoop(receive, remote_loop_);
    // A peer that has given up may have reused its descriptors, so don't follow them.
    DT_RETURN_IF_ERROR(segment_.status());
    if (piped_sources_.empty() && !Weave(remote_loop_, receive))
      RunLoop(remote_loop_, {0, receive.elements}, DTypeOf(receive));
    for (elements_read_ = 0; !piped_sources_.empty() && elements_read_ < receive.elements;) {
      DT_RETURN_IF_ERROR(Await([&] {
        return ReadPipedPart(receive)
                   ? std::nullopt
                   : std::optional(Blocker{phase_->peers[starved_place_].rank, Blocker::kPipe});
      }));
    }
    bytes_piped_ += receive.elements * SizeOf(DTypeOf(receive)) * std::ssize(piped_sources_);
  }
  while (!woven_.empty() && CopyLocally()) {
  }
  RunWoven();
  for (int place = 0; place < std::ssize(links_); ++place) {
    if (!phase_->peers[place].is_source) continue;
    To(place).done = links_[place].phase;
    segment_.Wake(phase_->peers[place].rank);
  }
  return absl::OkStatus();
}

bool PhaseRunner::ReadPipedPart(const PhaseSchedule::Receive& receive) {
  const int64_t element_bytes = SizeOf(DTypeOf(receive));
  int64_t count = receive.elements - elements_read_;
  for (const auto [operand, place] : piped_sources_) {
    const PipeEnd& pipe = links_[place].inbound;
    count = std::min(count, pipe.Readable(From(place).written) / element_bytes);
    starved_place_ = place;
    if (count == 0) return false;
    remote_loop_.MovePacked(operand, elements_read_, pipe.address());
  }
  remote_loop_.Run({elements_read_, elements_read_ + count});
  elements_read_ += count;
  for (const auto [operand, place] : piped_sources_) {
    links_[place].inbound.Advance(count * element_bytes, elements_read_ == receive.elements);
    To(place).consumed = links_[place].inbound.position();
    segment_.Wake(phase_->peers[place].rank);
  }
  return true;
}

absl::Status PhaseRunner::AwaitReaders() {
  for (int place = 0; place < std::ssize(links_); ++place) {
    const PhaseSchedule::Peer& peer = phase_->peers[place];
    if (peer.sends.empty()) continue;
    DT_RETURN_IF_ERROR(Await([&] {
      return From(place).done == links_[place].phase
                 ? std::nullopt
                 : std::optional(Blocker{peer.rank, Blocker::kDone});
    }));
  }
  return absl::OkStatus();
}

[[gnu::flatten]] void PhaseRunner::SetUpLoop(const PhaseSchedule::Receive& arranged,
                                             cpu::StridedLoop& loop) {
  const Exchange::Receive& receive = *arranged.receive;
  const int64_t sources = std::ssize(receive.sources);
  loop.Reset(DTypeOf(arranged), receive.region.box.sizes,
             {.reduction = receive.reduction,
              .divisor = receive.divisor != 0 ? receive.divisor : sources,
              .stream = stream_});
  AddOperand(RegionView(*tensors_, receive.region), loop);
  for (int source = 0; source < sources; ++source) {
    const int place = arranged.sources[source];
    if (place == PhaseSchedule::kSelf) {
      AddOperand(RegionView(*tensors_, *receive.own), loop);
      continue;
    }
    if (place <= PhaseSchedule::kFirstStaged) {
      loop.AddOperand(staged_[PhaseSchedule::kFirstStaged - place],
                      ContiguousStrides(receive.region.box.sizes).data());
      continue;
    }
    const int64_t* descriptor = links_[place].descriptor;
    links_[place].descriptor += 1 + receive.region.box.ndim();
    if (descriptor[0] == kPiped) {
      piped_sources_.push_back({source + 1, place});
      loop.AddPackedOperand();
    } else {
      loop.AddOperand(segment_.At(descriptor[0]), descriptor + 1);
    }
  }
  loop.Prepare();
}

void PhaseRunner::RunLoop(const cpu::StridedLoop& loop, Range range, DType dtype) {
  const int64_t tasks =
      std::min<int64_t>(threads_.size(), range.size() * SizeOf(dtype) / kTaskBytes);
  if (tasks <= 1) return loop.Run(range);
  threads_.ParallelFor(tasks, [&](int64_t task) {
    const Range part = EvenPart(range.size(), tasks, task);
    loop.Run({range.begin + part.begin, range.begin + part.end});
  });
}

bool PhaseRunner::Weave(const cpu::StridedLoop& loop, const PhaseSchedule::Receive& receive) {
  const int64_t bytes = receive.elements * SizeOf(DTypeOf(receive));
  if (bytes < kTaskBytes || !outflows_.empty() || !loop.leaves_gaps_in_lines()) return false;
  woven_.push_back({loop, receive.elements});
  woven_bytes_ += bytes;
  return true;
}

void PhaseRunner::RunWoven() {
  if (woven_.empty()) return;
  const int64_t turns = woven_bytes_ / std::max<int64_t>(kTurnBytes, std::ssize(woven_) << 10);
  threads_.ParallelFor(threads_.size(), [&](int64_t thread) {
    const Range own = EvenPart(turns, threads_.size(), thread);
    for (int64_t turn = own.begin; turn < own.end; ++turn) {
      for (const auto& [loop, elements] : woven_) loop.Run(EvenPart(elements, turns, turn));
    }
  });
  woven_.clear();
  woven_bytes_ = 0;
}

}  // namespace dtensor::shm
