#include "dtensor/collectives/internal/network/remote_transfers.h"

#include <algorithm>
#include <cstring>

#include "dtensor/tensor/internal/cpu/strided_loop.h"

namespace dtensor::network {
namespace {

std::byte* IfContiguous(const BoundTensors& tensors, const Exchange::Region& region) {
  const RegionView view(tensors, region);
  return IsContiguous(region.box.sizes, view.strides) ? view.data : nullptr;
}

bool IsOneLargeRegion(const Message& message) {
  return message.parts.size() == 1 && message.bytes >= Message::kSmallestAlone;
}

}  // namespace

void RemoteTransfers::Begin(const Round& round, std::string_view description,
                            const BoundTensors& tensors, Allocator& arena) {
  round_ = &round;
  tensors_ = &tensors;
  Place(arena);
  headers_.resize(round.peers.size());
  unsent_parts_.assign(round.peers.size(), 0);
  for (int place = 0; place < std::ssize(round.peers); ++place) {
    const Round::Peer& peer = round.peers[place];
    if (!round.begins_phase) {
      if (!peer.is_swap) PostReceives(place);
      continue;
    }
    auto& [own, theirs] = headers_[place];
    own.fingerprint = (peer.fingerprint + tensors.subject_hash()) | 1;
    CopyText(description, absl::MakeSpan(own.call));
    const auto bytes = static_cast<int64_t>(offsetof(Header, call) + std::strlen(own.call) + 1);
    requests_.Post({peer.rank, kHeaderTag, true, place}, &own, bytes);
    requests_.Post({peer.rank, kHeaderTag, false, place}, &theirs, sizeof(Header));
  }
  for (size_t index = 0; index < sends_.size(); ++index) {
    const Message& message = round.messages.sends[index];
    if (sends_[index].is_staged && message.same_as < 0) Pack(message, sends_[index].data);
    const int place = PlaceOf(message.peer);
    if (!round.peers[place].is_swap) PostSend(static_cast<int>(index), place);
  }
  for (int place = 0; !round.begins_phase && place < std::ssize(round.peers); ++place) {
    if (round.peers[place].is_swap) PostReceives(place);
  }
}

absl::Span<const std::byte* const> RemoteTransfers::Finish() {
  requests_.Finish([this](const Requests::Entry& done) { Advance(done); });
  return staged_;
}

bool RemoteTransfers::Cancel() {
  if (requests_.Cancel()) return true;
  KeepForever(std::make_shared<std::pair<Storage, std::vector<Headers>>>(std::move(staging_),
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

// Gives each message its memory: in a tensor where it can, and otherwise in the staging buffer.
void RemoteTransfers::Place(Allocator& arena) {
  const Messages& messages = round_->messages;
  int64_t needed = 0;
  const auto choose = [&](const Message& message, std::byte* in_place) {
    if (in_place == nullptr && message.same_as < 0) needed += AlignForStaging(message.bytes);
    return Buffer{in_place, in_place == nullptr};
  };
  sends_.clear();
  receives_.clear();
  for (const Message& send : messages.sends) sends_.push_back(choose(send, PlaceOfSend(send)));
  for (const Message& receive : messages.receives) {
    receives_.push_back(choose(receive, PlaceOfReceive(receive)));
  }
  if (needed > staging_bytes_) {
    staging_ = {};
    staging_ = OrThrow(arena.Allocate(needed));
    staging_bytes_ = needed;
  }

  std::byte* next = staging_.data();
  const auto stage = [&](const Message& message, Buffer& buffer) {
    if (!buffer.is_staged) return;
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

void RemoteTransfers::PostSend(int index, int place) {
  const Message& message = round_->messages.sends[index];
  // Headers keep two ranks within a phase of each other. Unpaced, the rounds of a long one could
  // pile up at the receiver, beyond its budget.
  unsent_parts_[place] +=
      requests_.Post({message.peer, kDataTag, true, place, !round_->begins_phase},
                     sends_[index].data, message.bytes);
}

void RemoteTransfers::PostReceives(int place) {
  const Round::Peer& peer = round_->peers[place];
  if (peer.is_swap) {
    for (const int index : peer.sends) PostSend(index, place);
  }
  for (const int index : peer.receives) {
    requests_.Post({peer.rank, kDataTag, false, place}, receives_[index].data,
                   round_->messages.receives[index].bytes);
  }
  if (peer.awaits_trailer) requests_.Post({peer.rank, kTrailerTag, false, place}, nullptr, 0);
}

void RemoteTransfers::Advance(const Requests::Entry& done) {
  const Round::Peer& peer = round_->peers[done.number];
  if (done.tag == kDataTag && done.is_send && --unsent_parts_[done.number] == 0 &&
      peer.sends_trailer) {
    requests_.Post({peer.rank, kTrailerTag, true, done.number}, nullptr, 0);
  }
  if (done.tag != kHeaderTag || done.is_send) return;
  const auto& [own, header] = headers_[done.number];
  if (header.fingerprint == own.fingerprint) return PostReceives(done.number);
  const RankInCall self = shm::CallOf(*membership_.segment, membership_.local_rank);
  membership_.segment->Poison(header.fingerprint == Header::kGoodbye
                                  ? FinishedEarlyError(peer.rank, self)
                                  : DifferentCallsError(self, {peer.rank, header.call}));
  throw Error(membership_.segment->status());
}

int RemoteTransfers::PlaceOf(int rank) const {
  return static_cast<int>(std::ranges::lower_bound(round_->peers, rank, {}, &Round::Peer::rank) -
                          round_->peers.begin());
}

}  // namespace dtensor::network
