#include "dtensor/collectives/internal/shm/phase_runner.h"

#include <algorithm>

#include "dtensor/base/status_util.h"

namespace dtensor::shm {
namespace {

constexpr int64_t kWordBytes = sizeof(int64_t);
constexpr int64_t kSmallestRing = 4 * RingEnd::kAlignment;
constexpr int64_t kLargestRing = int64_t{1} << 28;
// What the kernel copies between two looks at the rings.
constexpr int64_t kDirectStepBytes = 4 << 20;

void AddOperand(const RegionView& view, cpu::StridedLoop& loop) {
  loop.AddOperand(view.data, view.strides);
}

// The lines of an inline message are in the other core's cache. This has the first ones come at
// once, while the loop that uses them is set up. Asking for more only delays that loop.
template <bool kForWriting>
#if defined(__x86_64__)
[[gnu::target("prfchw")]]
#endif
void Prefetch(const void* data, int64_t bytes) {
  for (int64_t at = 0; at < std::min<int64_t>(bytes, 2048); at += 64)
    __builtin_prefetch(static_cast<const char*>(data) + at, kForWriting);
}

// A line that is not written stays in the reader's cache from the last call.
void StoreIfChanged(int64_t& word, int64_t value) {
  if (word != value) word = value;
}

}  // namespace

PhaseRunner::PhaseRunner(const Membership& membership, Allocator& arena,
                         const WorldOptions& options, OtherHosts* other_hosts)
    : segment_(*membership.segment),
      rank_(membership.local_rank),
      arena_(arena),
      pipe_bytes_(std::clamp(options.pipe_bytes, kSmallestRing, kLargestRing)),
      all_rings_bytes_(std::min(8 * pipe_bytes_, options.memory_budget / 4)),
      inline_bytes_(std::min(segment_.inline_bytes(), pipe_bytes_)),
      is_crowded_(membership.cores.ranks > membership.cores.cores),
      waiter_(membership, other_hosts),
      private_reader_(membership, options.reads_private_memory),
      loops_(options.compute_threads > 0
                 ? options.compute_threads
                 : std::max(1, membership.cores.cores / membership.cores.ranks)),
      phase_numbers_(segment_.size()) {}

void PhaseRunner::Begin(const PhaseSchedule& phase, const BoundTensors& tensors, bool stream,
                        absl::Span<const std::byte* const> staged) {
  phase_ = &phase;
  tensors_ = &tensors;
  stream_ = stream;
  staged_ = staged;
  bytes_piped_ = 0;
  local_ = {};
  loops_.DropWoven();
  Post();
}

[[gnu::flatten]] absl::Status PhaseRunner::Run(const PhaseSchedule& phase,
                                               const BoundTensors& tensors, bool stream,
                                               absl::Span<const std::byte* const> staged) {
  Begin(phase, tensors, stream, staged);
  // A source that is in this core's cache leaves it once a peer has read it.
  while (!stream && outflows_.empty() && CopyLocally()) {
  }
  DT_RETURN_IF_ERROR(AwaitPosts());
  DT_RETURN_IF_ERROR(ReadFromPeers());
  return Finish();
}

absl::Status PhaseRunner::Finish() {
  DT_RETURN_IF_ERROR(AwaitReaders());
  waiter_.WakePeers();
  while (CopyLocally()) {
  }
  loops_.RunWoven();
  if (rings_) rings_ = {};
  // A peer that gave up has poisoned the world before reusing its tensors, so this check, which
  // follows the reads, proves that they were sound.
  return segment_.status();
}

void PhaseRunner::KeptLoops::Reserve(const PhaseSchedule& phase) {
  int64_t words = 0;
  for (const PhaseSchedule::Peer& peer : phase.peers) words += peer.their_descriptor_words;
  local.reserve(phase.local_receives.size());
  for (Remote& each : remote) {
    each.descriptors.reserve(words);
    each.loops.reserve(phase.remote_receives.size());
  }
}

[[gnu::flatten]] absl::Status PhaseRunner::RunAgain(const PhaseSchedule& phase,
                                                    const BoundTensors& tensors, KeptLoops& kept,
                                                    absl::Span<const std::byte* const> staged) {
  if (phase.peers.empty() && kept.local.size() == phase.local_receives.size()) {
    bytes_piped_ = 0;
    for (const cpu::StridedLoop& loop : kept.local) loop.RunAll();
    return segment_.status();
  }
  Begin(phase, tensors, /*stream=*/false, staged);
  if (kept.local.size() != phase.local_receives.size())
    SetUpLoops(phase.local_receives, kept.local);
  for (const cpu::StridedLoop& loop : kept.local) loop.RunAll();
  local_.receive = kept.local.size();
  DT_RETURN_IF_ERROR(AwaitPosts());
  // Inline messages take two places in turn.
  KeptLoops::Remote& remote = kept.remote[links_.empty() ? 0 : links_[0].phase % 2];
  if (!AreDescribedAs(remote.descriptors) && !SetUpAgain(remote)) {
    DT_RETURN_IF_ERROR(ReadFromPeers());
    return Finish();
  }
  DT_RETURN_IF_ERROR(segment_.status());
  for (const cpu::StridedLoop& loop : remote.loops) loop.RunAll();
  bytes_piped_ = remote.bytes_piped;
  SayDone();
  return Finish();
}

bool PhaseRunner::AreDescribedAs(const std::vector<int64_t>& descriptors) const {
  if (descriptors.empty()) return false;
  const int64_t* kept = descriptors.data();
  for (size_t place = 0; place < links_.size(); ++place) {
    for (int64_t word = 0; word < phase_->peers[place].their_descriptor_words; ++word) {
      if (links_[place].descriptor[word] != *kept++) return false;
    }
  }
  return true;
}

[[gnu::noinline]] bool PhaseRunner::SetUpAgain(KeptLoops::Remote& remote) {
  remote.descriptors.clear();
  if (std::ranges::any_of(links_, &Link::has_ring)) return false;
  for (size_t place = 0; place < links_.size(); ++place) {
    const int64_t* words = links_[place].descriptor;
    remote.descriptors.insert(remote.descriptors.end(), words,
                              words + phase_->peers[place].their_descriptor_words);
  }
  SetUpLoops(phase_->remote_receives, remote.loops);
  remote.bytes_piped = bytes_piped_;
  return true;
}

[[gnu::noinline]] void PhaseRunner::SetUpLoops(const std::vector<PhaseSchedule::Receive>& receives,
                                               std::vector<cpu::StridedLoop>& loops) {
  loops.resize(receives.size());
  for (size_t index = 0; index < receives.size(); ++index) SetUpLoop(receives[index], loops[index]);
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
    Link& link = links_[place];
    link.phase = ++phase_numbers_[peer.rank];
    link.terms = {.is_inline = FitsInline(peer), .accepts_direct = AcceptsDirect(peer)};
    link.descriptor = link.terms.is_inline ? PackInline(peer, link.phase) : descriptor;
    if (!link.terms.is_inline && DescribeSends(peer, descriptor, link.terms))
      outflows_.push_back({place});
  }

  int64_t ring_bytes = 0;
  if (!outflows_.empty()) {
    ring_bytes = std::clamp(all_rings_bytes_ / std::ssize(outflows_), kSmallestRing, pipe_bytes_) /
                 kSmallestRing * kSmallestRing;
    rings_ = OrThrow(arena_.Allocate(ring_bytes * std::ssize(outflows_)));
  }
  auto outflow = outflows_.begin();
  for (int place = 0; place < peers; ++place) {
    const PhaseSchedule::Peer& peer = phase_->peers[place];
    Link& link = links_[place];
    Channel& channel = To(place);
    Channel::Post post{.fingerprint = peer.fingerprint + tensors_->subject_hash()};
    if (!peer.sends.empty()) {
      post.descriptors = segment_.OffsetOf(reinterpret_cast<const std::byte*>(link.descriptor));
    }
    if (outflow != outflows_.end() && outflow->place == place) {
      std::byte* ring = rings_.data() + (outflow - outflows_.begin()) * ring_bytes;
      post.ring = segment_.OffsetOf(ring);
      link.terms.ring_bytes = ring_bytes;
      (outflow++)->ring = RingEnd(ring, ring_bytes, channel.written);
    }
    channel.posts[link.phase % 2] = post;
    channel.terms[link.phase % 2] = link.terms;
    // Phases that need no `done` must not leave it behind for so long that the numbers wrap.
    channel.done.store(link.phase - 1, std::memory_order_release);
    channel.posted.store(link.phase, std::memory_order_release);
    waiter_.WakeLater(peer.rank);
  }
  if (!phase_->is_short || !outflows_.empty()) waiter_.WakePeers();
}

bool PhaseRunner::DescribeSends(const PhaseSchedule::Peer& peer, int64_t*& descriptor,
                                Channel::Terms& terms) {
  bool any_private = false, may_offer = peer.sends_are_long && !PrefersRings();
  for (const Exchange::Region* region : peer.sends) {
    const RegionView view(*tensors_, *region);
    const bool in_place = segment_.Contains(view.data);
    if (!in_place) {
      any_private = true;
      may_offer = may_offer && IsContiguous(region->box.sizes, view.strides) &&
                  private_reader_.MayOffer(view.data);
    }
    StoreIfChanged(*descriptor++, in_place ? segment_.OffsetOf(view.data)
                                           : ~reinterpret_cast<intptr_t>(view.data));
    for (int dim = 0; dim < region->box.ndim(); ++dim) {
      StoreIfChanged(*descriptor++, view.strides[dim]);
    }
  }
  terms.offers_direct = any_private && may_offer;
  return any_private;
}

bool PhaseRunner::FitsInline(const PhaseSchedule::Peer& peer) const {
  return peer.packed_bytes + InWholeLines(peer.descriptor_words * kWordBytes) <= inline_bytes_ &&
         std::ranges::any_of(peer.sends, [&](const Exchange::Region* region) {
           return !segment_.Contains((*tensors_)[region->slot].bytes());
         });
}

const int64_t* PhaseRunner::PackInline(const PhaseSchedule::Peer& peer, uint32_t phase) {
  std::byte* packed = segment_.InlineMessage(rank_, peer.rank, phase);
  auto* const descriptors = reinterpret_cast<int64_t*>(packed);
  int64_t* descriptor = descriptors;
  packed += InWholeLines(peer.descriptor_words * kWordBytes);
  for (const Exchange::Region* region : peer.sends) {
    const RegionView view(*tensors_, *region);
    if (!IsContiguous(region->box.sizes, view.strides))
      Prefetch<true>(packed, region->box.volume() * SizeOf((*tensors_)[region->slot].dtype()));
    SetUpPacking(*region, view, /*stream=*/false);
    side_loop_.PackForPeer({0, region->box.volume()}, packed);
    StoreIfChanged(*descriptor++, segment_.OffsetOf(packed));
    int64_t elements = 1;
    for (int dim = region->box.ndim(); dim-- > 0; elements *= region->box.sizes[dim])
      StoreIfChanged(descriptor[dim], elements);
    descriptor += region->box.ndim();
    packed += InWholeLines(elements * SizeOf((*tensors_)[region->slot].dtype()));
  }
  return descriptors;
}

void PhaseRunner::SetUpPacking(const Exchange::Region& region, const RegionView& view,
                               bool stream) {
  side_loop_.Reset((*tensors_)[region.slot].dtype(), region.box.sizes, {.stream = stream});
  side_loop_.AddPackedOperand();
  AddOperand(view, side_loop_);
  side_loop_.Prepare();
}

bool PhaseRunner::AcceptsDirect(const PhaseSchedule::Peer& peer) const {
  return !peer.long_copies.empty() && private_reader_.CanRead(peer.rank) &&
         std::ranges::all_of(peer.long_copies, [&](const Exchange::Region* region) {
           return IsContiguous(region->box.sizes, RegionView(*tensors_, *region).strides);
         });
}

[[gnu::noinline]] bool PhaseRunner::FillRing(Outflow& outflow) {
  const auto& sends = phase_->peers[outflow.place].sends;
  if (const Link& link = links_[outflow.place];
      link.terms.offers_direct && outflow.send < sends.size()) {
    const Channel& answer = From(outflow.place);
    if (answer.posted == link.phase - 1 || answer.terms[link.phase % 2].accepts_direct)
      return false;
  }
  for (; outflow.send < sends.size(); ++outflow.send) {
    const Exchange::Region& region = *sends[outflow.send];
    const RegionView view(*tensors_, region);
    if (segment_.Contains(view.data)) continue;
    const DType dtype = (*tensors_)[region.slot].dtype();
    const int64_t left = region.box.volume() - outflow.elements_done;
    const int64_t count =
        std::min(left, outflow.ring.Writable(From(outflow.place).consumed) / SizeOf(dtype));
    if (count == 0) return false;
    SetUpPacking(region, view, StreamsRings());
    side_loop_.PackForPeer({outflow.elements_done, outflow.elements_done + count},
                           outflow.ring.address());
    outflow.ring.Advance(count * SizeOf(dtype), count == left);
    outflow.elements_done = count == left ? 0 : outflow.elements_done + count;
    if (count == left) ++outflow.send;
    To(outflow.place).written = outflow.ring.position();
    segment_.Wake(phase_->peers[outflow.place].rank);
    return true;
  }
  return false;
}

bool PhaseRunner::FillRings() {
  bool filled = false;
  for (Outflow& outflow : outflows_) filled |= FillRing(outflow);
  return filled;
}

bool PhaseRunner::CopyLocally() {
  if (local_.receive == phase_->local_receives.size()) return false;
  CopyNextLocally();
  return true;
}

[[gnu::noinline, gnu::flatten]] void PhaseRunner::CopyNextLocally() {
  const PhaseSchedule::Receive& receive = phase_->local_receives[local_.receive];
  if (const int staged = PhaseSchedule::kFirstStaged - receive.sources.front();
      staged >= 0 && staged_[staged] == nullptr) {
    ++local_.receive;
    return;
  }
  const DType dtype = DTypeOf(receive);
  const int64_t end = outflows_.empty()
                          ? receive.elements
                          : std::min(receive.elements,
                                     local_.elements_done + LoopRunner::kTaskBytes / SizeOf(dtype));
  SetUpLoop(receive, side_loop_);
  RunOrWeave(side_loop_, receive, {local_.elements_done, end});
  local_ = end == receive.elements ? Progress{local_.receive + 1} : Progress{local_.receive, end};
}

template <typename FindBlocker>
absl::Status PhaseRunner::Await(FindBlocker find_blocker) {
  while (true) {
    const bool filled = FillRings();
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
    if (post.fingerprint != peer.fingerprint + tensors_->subject_hash()) return Mismatch(peer.rank);
    link.descriptor = reinterpret_cast<const int64_t*>(segment_.At(post.descriptors));
    const Channel::Terms terms = channel.terms[link.phase % 2];
    link.reads_inline = terms.is_inline;
    if (terms.is_inline) {
      Prefetch<false>(
          segment_.At(post.descriptors) + InWholeLines(peer.their_descriptor_words * kWordBytes),
          peer.their_bytes);
    }
    link.reads_direct = terms.offers_direct && link.terms.accepts_direct;
    if (terms.offers_direct && !peer.long_copies.empty()) private_reader_.Try(peer.rank);
    link.has_ring = post.ring != 0;
    if (link.has_ring) {
      link.inbound = RingEnd(segment_.At(post.ring), terms.ring_bytes, To(place).consumed);
    }
  }
  return absl::OkStatus();
}

absl::Status PhaseRunner::CheckEarlyPosts(const PhaseSchedule& next, const BoundTensors& tensors) {
  for (const PhaseSchedule::Peer& peer : next.peers) {
    const Channel& channel = segment_.channel(peer.rank, rank_);
    const uint32_t phase = phase_numbers_[peer.rank] + 1;
    if (channel.posted == phase &&
        channel.posts[phase % 2].fingerprint != peer.fingerprint + tensors.subject_hash())
      return Mismatch(peer.rank);
  }
  return absl::OkStatus();
}

absl::Status PhaseRunner::Mismatch(int peer) {
  segment_.Poison(DifferentCallsError(CallOf(segment_, rank_), CallOf(segment_, peer)));
  return segment_.status();
}

[[gnu::noinline, gnu::flatten]] absl::Status PhaseRunner::ReadFromPeers() {
  for (const PhaseSchedule::Receive& receive : phase_->remote_receives) {
    if (const int place = receive.sources.front();
        place >= 0 && links_[place].reads_direct && links_[place].descriptor[0] < 0) {
      DT_RETURN_IF_ERROR(ReadDirectly(receive, place));
      continue;
    }
    ring_sources_.clear();
    SetUpLoop(receive, remote_loop_);
    // A peer that has given up may have reused its descriptors, so don't follow them.
    DT_RETURN_IF_ERROR(segment_.status());
    if (ring_sources_.empty()) RunOrWeave(remote_loop_, receive, {0, receive.elements});
    for (elements_read_ = 0; !ring_sources_.empty() && elements_read_ < receive.elements;) {
      DT_RETURN_IF_ERROR(Await([&] {
        return ReadFromRing(receive)
                   ? std::nullopt
                   : std::optional(Blocker{phase_->peers[starved_place_].rank, Blocker::kRing});
      }));
    }
  }
  while (loops_.has_woven() && CopyLocally()) {
  }
  loops_.RunWoven();
  SayDone();
  return absl::OkStatus();
}

void PhaseRunner::SayDone() {
  for (int place = 0; place < std::ssize(links_); ++place) {
    if (!phase_->peers[place].is_source || links_[place].reads_inline) continue;
    To(place).done.store(links_[place].phase, std::memory_order_release);
    waiter_.WakeLater(phase_->peers[place].rank);
  }
  if (!phase_->is_short) waiter_.WakePeers();
}

absl::Status PhaseRunner::ReadDirectly(const PhaseSchedule::Receive& receive, int place) {
  const Exchange::Region& region = receive.receive->region;
  const auto from = static_cast<uintptr_t>(~links_[place].descriptor[0]);
  links_[place].descriptor += 1 + region.box.ndim();
  std::byte* to = RegionView(*tensors_, region).data;
  const int64_t bytes = receive.elements * SizeOf(DTypeOf(receive));
  for (int64_t at = 0; at < bytes; at += kDirectStepBytes) {
    DT_RETURN_IF_ERROR(private_reader_.Read(phase_->peers[place].rank, to + at, from + at,
                                            std::min(kDirectStepBytes, bytes - at)));
    FillRings();
  }
  return absl::OkStatus();
}

bool PhaseRunner::ReadFromRing(const PhaseSchedule::Receive& receive) {
  const int64_t element_bytes = SizeOf(DTypeOf(receive));
  int64_t count = receive.elements - elements_read_;
  for (const auto [operand, place] : ring_sources_) {
    const RingEnd& ring = links_[place].inbound;
    count = std::min(count, ring.Readable(From(place).written) / element_bytes);
    starved_place_ = place;
    if (count == 0) return false;
    remote_loop_.MovePacked(operand, elements_read_, ring.address());
  }
  remote_loop_.Run({elements_read_, elements_read_ + count});
  elements_read_ += count;
  for (const auto [operand, place] : ring_sources_) {
    links_[place].inbound.Advance(count * element_bytes, elements_read_ == receive.elements);
    To(place).consumed = links_[place].inbound.position();
    segment_.Wake(phase_->peers[place].rank);
  }
  return true;
}

absl::Status PhaseRunner::AwaitReaders() {
  for (int place = 0; place < std::ssize(links_); ++place) {
    const PhaseSchedule::Peer& peer = phase_->peers[place];
    if (peer.sends.empty() || links_[place].terms.is_inline) continue;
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
    if (descriptor[0] < 0 || links_[place].reads_inline)
      bytes_piped_ += arranged.elements * SizeOf(DTypeOf(arranged));
    if (descriptor[0] < 0) {
      ring_sources_.push_back({source + 1, place});
      loop.AddPackedOperand();
    } else {
      loop.AddOperand(segment_.At(descriptor[0]), descriptor + 1);
    }
  }
  loop.Prepare();
}

void PhaseRunner::RunOrWeave(const cpu::StridedLoop& loop, const PhaseSchedule::Receive& receive,
                             Range range) {
  const DType dtype = DTypeOf(receive);
  if (!outflows_.empty() || !loops_.Weave(loop, receive.elements, dtype))
    loops_.Run(loop, range, dtype);
}

}  // namespace dtensor::shm
