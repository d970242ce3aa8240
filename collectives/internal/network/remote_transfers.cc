#include "dtensor/collectives/internal/network/remote_transfers.h"

#include <algorithm>
#include <cstring>
#include <ranges>

#include "dtensor/base/status_util.h"

namespace dtensor::network {
namespace {

// A socket's buffer takes this much at once.
constexpr int64_t kSliceBytes = 256 << 10;
// Over TCP, Open MPI sends this much without asking the receiver first.
constexpr int64_t kEagerBytes = 60 << 10;

std::byte* IfContiguous(const BoundTensors& tensors, const Exchange::Region& region) {
  const RegionView view(tensors, region);
  return IsContiguous(region.box.sizes, view.strides) ? view.data : nullptr;
}

bool IsOneLargeRegion(const Message& message) {
  return message.parts.size() == 1 && message.bytes >= Message::kSmallestAlone;
}

bool SendsWait(const Round& round, const Round::Peer& peer) {
  return peer.is_swap || round.starts_together;
}

// Headers keep two ranks within a phase of each other, and so does data that goes both ways.
// Otherwise the rounds of a long phase could pile up at the receiver, beyond its budget.
bool IsPaced(const Round& round, const Round::Peer& peer) {
  return !round.begins_phase && (peer.sends.empty() || peer.receives.empty());
}

}  // namespace

void RemoteTransfers::Begin(const Round& round, std::string_view description,
                            const BoundTensors& tensors, Allocator& arena,
                            const RemoteTransfers* previous) {
  round_ = &round;
  tensors_ = &tensors;
  Place(arena);
  unsent_parts_.assign(round.peers.size(), 0);
  is_holding_ = round.starts_together;
  held_.clear();
  awaited_headers_ = round.begins_phase ? static_cast<int>(round.peers.size()) : 0;
  has_data_come_ = false;
  timed_since_.reset();
  slow_peers_.clear();
  sliced_peers_.clear();
  if (previous != nullptr) {
    slow_peers_ = previous->slow_peers_;
    sliced_peers_ = previous->sliced_peers_;
  }
  goes_pairwise_ = previous != nullptr && previous->goes_pairwise_;
  unreceived_parts_ = 0;
  for (int place = 0; place < std::ssize(round.peers); ++place) {
    if (round.begins_phase) {
      if (const int index = round.peers[place].send_in_header; index >= 0)
        Pack(round.messages.sends[index], sends_[index].data);
      PostHeaders(place, description);
    } else if (!round.peers[place].is_swap) {
      PostReceives(place);
    }
  }
  for (int index = 0; index < std::ssize(sends_); ++index) {
    const Message& message = round.messages.sends[index];
    const int place = PlaceOf(message.peer);
    if (index == round.peers[place].send_in_header) continue;
    if (sends_[index].is_staged && message.same_as < 0) Pack(message, sends_[index].data);
    if (!SendsWait(round, round.peers[place])) PostSend(index, place, {0, message.bytes});
  }
  if (goes_pairwise_ && !round.pairwise.empty()) return QueuePairwise();
  for (int place = 0; !round.begins_phase && place < std::ssize(round.peers); ++place) {
    if (round.peers[place].is_swap) PostReceives(place);
  }
}

absl::Span<const std::byte* const> RemoteTransfers::Finish(absl::FunctionRef<void()> begin_next) {
  bool has_begun_next = false;
  const auto begin_next_once = [&] {
    if (!std::exchange(has_begun_next, true)) begin_next();
  };
  // A first round posts its receives only once the headers have come.
  if (!round_->begins_phase && queued_.empty()) begin_next_once();
  PostQueued();
  const auto advance = [&](const Requests::Entry& done) {
    Advance(done);
    // Messages pair up by their order, so none of the next round may pass a slice that is queued.
    const bool keeps_order = queued_.empty() || round_->next_swaps_alike;
    // The kernel now has a slice to send meanwhile.
    if (goes_pairwise_ && keeps_order && done.is_send && done.tag == kDataTag) begin_next_once();
  };
  requests_.Finish(advance, [this] {
    CheckOwnHost();
    Release();
  });
  if (timed_since_) {
    int64_t bytes = 0;
    for (const Message& message : round_->messages.receives) bytes += message.bytes;
    link_speed_.Observe(bytes, LinkSpeed::Clock::now() - *timed_since_);
  }
  begin_next_once();
  return staged_;
}

[[gnu::noinline]] RemoteTransfers::Kept RemoteTransfers::SetUp(const Round& round,
                                                               const BoundTensors& tensors,
                                                               Allocator& arena) {
  round_ = &round;
  tensors_ = &tensors;
  Place(arena);
  Kept kept{.staged = staged_};
  for (size_t index = 0; index < sends_.size(); ++index) {
    for (const Message::Part& part : round.messages.sends[index].parts) {
      const Exchange::Region& region = round.phase.sends[part.index].region;
      const RegionView view(tensors, region);
      cpu::StridedLoop& loop = kept.packing.emplace_back();
      loop.Reset(tensors[region.slot].dtype(), region.box.sizes, {});
      loop.AddOperand(sends_[index].data + part.offset, ContiguousStrides(region.box.sizes).data());
      loop.AddOperand(view.data, view.strides);
      loop.Prepare();
    }
  }
  return kept;
}

void RemoteTransfers::RunAgain(const Round& round, std::string_view description,
                               const BoundTensors& tensors, const Kept& kept) {
  round_ = &round;
  tensors_ = &tensors;
  for (const cpu::StridedLoop& loop : kept.packing) loop.RunAll();
  for (int place = 0; place < std::ssize(round.peers); ++place) PostHeaders(place, description);
  requests_.Finish(
      [this](const Requests::Entry& done) {
        if (!done.is_send) CheckHeader(done.number);
      },
      [this] { CheckOwnHost(); });
}

bool RemoteTransfers::Cancel() {
  if (requests_.Cancel()) return true;
  KeepForever(std::make_shared<std::pair<Storage, std::deque<Headers>>>(std::move(staging_),
                                                                        std::move(headers_)));
  staging_bytes_ = 0;
  return false;
}

std::byte* RemoteTransfers::PlaceOfSend(const Message& message) const {
  if (!IsOneLargeRegion(message)) return nullptr;
  return IfContiguous(*tensors_, round_->phase.sends[message.parts[0].index].region);
}

std::byte* RemoteTransfers::PlaceOfReceive(const Message& message) const {
  const Exchange::Receive& receive = round_->phase.receives[message.parts[0].index];
  if (!IsOneLargeRegion(message) || receive.sources.size() > 1) return nullptr;
  return IfContiguous(*tensors_, receive.region);
}

// Gives each message its memory: in a header or a tensor where it can, or else in staging.
void RemoteTransfers::Place(Allocator& arena) {
  if (round_->begins_phase && headers_.size() < round_->peers.size())
    headers_.resize(round_->peers.size());
  const Messages& messages = round_->messages;
  sends_.clear();
  receives_.clear();
  const auto choose = [](std::byte* in_place) { return Buffer{in_place, in_place == nullptr}; };
  for (const Message& send : messages.sends) sends_.push_back(choose(PlaceOfSend(send)));
  for (const Message& receive : messages.receives)
    receives_.push_back(choose(PlaceOfReceive(receive)));
  for (int place = 0; place < std::ssize(round_->peers); ++place) {
    const Round::Peer& peer = round_->peers[place];
    if (peer.send_in_header >= 0) sends_[peer.send_in_header].data = headers_[place].own.data();
    if (peer.receive_in_header >= 0)
      receives_[peer.receive_in_header].data = headers_[place].theirs.data();
  }

  int64_t needed = 0;
  const auto count = [&](const std::vector<Message>& all, const std::vector<Buffer>& buffers) {
    for (size_t index = 0; index < all.size(); ++index) {
      if (buffers[index].data == nullptr && all[index].same_as < 0)
        needed += AlignForStaging(all[index].bytes);
    }
  };
  count(messages.sends, sends_);
  count(messages.receives, receives_);
  if (needed > staging_bytes_) {
    staging_ = {};
    staging_ = OrThrow(arena.Allocate(needed));
    staging_bytes_ = needed;
  }

  std::byte* next = staging_.data();
  const auto stage = [&](const Message& message, Buffer& buffer) {
    if (buffer.data != nullptr) return;
    buffer.data = message.same_as >= 0 ? sends_[message.same_as].data
                                       : std::exchange(next, next + AlignForStaging(message.bytes));
  };
  for (size_t index = 0; index < sends_.size(); ++index)
    stage(messages.sends[index], sends_[index]);
  staged_.assign(round_->first_staged.back(), nullptr);
  for (size_t index = 0; index < receives_.size(); ++index) {
    stage(messages.receives[index], receives_[index]);
    if (!receives_[index].is_staged) continue;
    for (const Message::Part& part : messages.receives[index].parts) {
      staged_[round_->first_staged[part.index] + part.source] = receives_[index].data + part.offset;
    }
  }
}

void RemoteTransfers::Pack(const Message& message, std::byte* buffer) const {
  for (const Message::Part& part : message.parts) {
    const Exchange::Region& region = round_->phase.sends[part.index].region;
    const RegionView view(*tensors_, region);
    cpu::CopyStrided((*tensors_)[region.slot].dtype(), region.box.sizes, buffer + part.offset,
                     ContiguousStrides(region.box.sizes), view.data,
                     {view.strides, region.box.sizes.size()});
  }
}

void RemoteTransfers::PostHeaders(int place, std::string_view description) {
  const Round::Peer& peer = round_->peers[place];
  auto& [own, theirs] = headers_[place];
  own.fingerprint = (peer.fingerprint + tensors_->subject_hash()) | 1;
  own.data_bytes = peer.send_in_header < 0
                       ? 0
                       : static_cast<int16_t>(round_->messages.sends[peer.send_in_header].bytes);
  own.has_slow_link = link_speed_.is_slow();
  own.pairwise_hash = own.has_slow_link ? round_->pairwise_hash : 0;
  CopyText(description, {own.rest + own.data_bytes, Header::kMostCallBytes});
  const int64_t bytes = offsetof(Header, rest) + own.data_bytes + std::strlen(own.call()) + 1;
  requests_.Post({peer.rank, kHeaderTag, true, place}, &own, bytes);
  requests_.Post({peer.rank, kHeaderTag, false, place}, &theirs, sizeof(Header));
}

void RemoteTransfers::PostSend(int index, int place, Range bytes) {
  const Round::Peer& peer = round_->peers[place];
  unsent_parts_[place] +=
      requests_.Post({peer.rank, kDataTag, true, place, IsPaced(*round_, peer)},
                     sends_[index].data + bytes.begin, bytes.size(), PartBytes(place));
}

void RemoteTransfers::PostReceives(int place) {
  for (int number = 0, count = CountSlices(place); number < count; ++number)
    PostSlice({place, number});
}

void RemoteTransfers::PostSlice(Slice slice) {
  const Round::Peer& peer = round_->peers[slice.place];
  const int64_t most = SliceBytes(slice.place), begin = slice.number * most;
  const auto part_of = [&](const Message& message) {
    return Range{begin, begin + std::min(most, message.bytes - begin)};
  };
  for (const int index : peer.sends) {
    const Range part = part_of(round_->messages.sends[index]);
    if (SendsWait(*round_, peer) && part.end > begin) PostSend(index, slice.place, part);
  }
  for (const int index : peer.receives) {
    const Range part = part_of(round_->messages.receives[index]);
    if (part.end <= begin) continue;
    const int parts =
        requests_.Post({peer.rank, kDataTag, false, slice.place, IsPaced(*round_, peer)},
                       receives_[index].data + begin, part.size(), PartBytes(slice.place));
    if (peer.is_swap) unreceived_parts_ += parts;
  }
  if (peer.awaits_trailer && slice.number == 0)
    requests_.Post({peer.rank, kTrailerTag, false, slice.place}, nullptr, 0);
}

int64_t RemoteTransfers::SliceBytes(int place) const {
  const Round::Peer& peer = round_->peers[place];
  return peer.is_swap && std::ranges::count(sliced_peers_, peer.rank) > 0 ? kSliceBytes : INT64_MAX;
}

int64_t RemoteTransfers::PartBytes(int place) const {
  const Round::Peer& peer = round_->peers[place];
  const bool is_eager = IsPaced(*round_, peer) && std::ranges::count(slow_peers_, peer.rank) > 0;
  return is_eager ? kEagerBytes : Requests::kLargestPart;
}

int RemoteTransfers::CountSlices(int place) const {
  int64_t longest = 1;
  for (const int index : round_->peers[place].sends)
    longest = std::max(longest, round_->messages.sends[index].bytes);
  for (const int index : round_->peers[place].receives)
    longest = std::max(longest, round_->messages.receives[index].bytes);
  return static_cast<int>(1 + (longest - 1) / SliceBytes(place));
}

void RemoteTransfers::Hold(int place) {
  held_.push_back(place);
  if (held_.size() < round_->peers.size()) return;
  goes_pairwise_ = !round_->pairwise.empty() &&
                   std::ranges::all_of(round_->pairwise,
                                       [&](int swap) { return SliceBytes(swap) == kSliceBytes; });
  if (!goes_pairwise_) return Release();
  std::erase_if(held_, [&](int held) { return round_->peers[held].is_swap; });
  Release();
  QueuePairwise();
  PostQueued();
}

void RemoteTransfers::QueuePairwise() {
  for (const int place : std::views::reverse(round_->pairwise)) {
    const int count = CountSlices(place);
    unsent_parts_[place] += count;
    for (int number = count; number-- > 0;) queued_.push_back({place, number});
  }
}

void RemoteTransfers::PostQueued() {
  while (!queued_.empty() && unreceived_parts_ == 0) {
    const Slice slice = queued_.back();
    queued_.pop_back();
    PostSlice(slice);
    CountAsSent(slice.place);
  }
}

void RemoteTransfers::Release() {
  is_holding_ = false;
  for (const int place : std::views::reverse(held_)) PostReceives(place);
  held_.clear();
}

void RemoteTransfers::CountAsSent(int place) {
  const Round::Peer& peer = round_->peers[place];
  if (--unsent_parts_[place] == 0 && peer.sends_trailer)
    requests_.Post({peer.rank, kTrailerTag, true, place}, nullptr, 0);
}

void RemoteTransfers::Advance(const Requests::Entry& done) {
  const Round::Peer& peer = round_->peers[done.number];
  if (done.is_send) {
    if (done.tag == kDataTag) CountAsSent(done.number);
    return;
  }
  has_data_come_ |= done.tag == kDataTag;
  if (done.tag == kDataTag && peer.is_swap) {
    --unreceived_parts_;
    PostQueued();
  }
  if (done.tag != kHeaderTag) return;
  CheckHeader(done.number);
  if (--awaited_headers_ == 0 && !has_data_come_) timed_since_ = LinkSpeed::Clock::now();
  const auto& [own, theirs] = headers_[done.number];
  if (own.has_slow_link || theirs.has_slow_link) slow_peers_.push_back(peer.rank);
  if (own.pairwise_hash != 0 && own.pairwise_hash == theirs.pairwise_hash)
    sliced_peers_.push_back(peer.rank);
  if (is_holding_) return Hold(done.number);
  PostReceives(done.number);
}

// A peer may be late because it waits inside its host, in a different call. If so, a rank of this
// host may be waiting for this one in the same way.
void RemoteTransfers::CheckOwnHost() {
  OrThrow(inside_.CheckEarlyPosts(round_->inside, *tensors_));
}

void RemoteTransfers::CheckHeader(int place) const {
  const auto& [own, header] = headers_[place];
  if (header.fingerprint == own.fingerprint) return;
  const int peer = round_->peers[place].rank;
  const RankInCall self = shm::CallOf(*membership_.segment, membership_.local_rank);
  membership_.segment->Poison(header.fingerprint == Header::kGoodbye
                                  ? FinishedEarlyError(peer, self)
                                  : DifferentCallsError(self, {peer, header.call()}));
  throw Error(membership_.segment->status());
}

int RemoteTransfers::PlaceOf(int rank) const {
  return static_cast<int>(std::ranges::lower_bound(round_->peers, rank, {}, &Round::Peer::rank) -
                          round_->peers.begin());
}

}  // namespace dtensor::network
