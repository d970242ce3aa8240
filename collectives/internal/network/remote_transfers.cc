#include "dtensor/collectives/internal/network/remote_transfers.h"

#include <algorithm>
#include <cstring>
#include <functional>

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

bool SendsWait(const Round& round, const Round::Peer& peer) {
  return peer.is_swap || round.starts_together;
}

}  // namespace

void RemoteTransfers::Begin(const Round& round, std::string_view description,
                            const BoundTensors& tensors, Allocator& arena) {
  round_ = &round;
  tensors_ = &tensors;
  if (round.begins_phase && headers_.size() < round.peers.size())
    headers_.resize(round.peers.size());
  Place(arena);
  unsent_parts_.assign(round.peers.size(), 0);
  is_holding_ = round.starts_together;
  held_.clear();
  unreceived_parts_ = 0;
  for (int place = 0; place < std::ssize(round.peers); ++place) {
    if (round.begins_phase) {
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
    if (!SendsWait(round, round.peers[place])) PostSend(index, place);
  }
  for (int place = 0; !round.begins_phase && place < std::ssize(round.peers); ++place) {
    if (round.peers[place].is_swap) PostReceives(place);
  }
}

absl::Span<const std::byte* const> RemoteTransfers::Finish() {
  requests_.Finish([this](const Requests::Entry& done) { Advance(done); }, [this] { Release(); });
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

// Gives each message its memory: in a header or a tensor where it can, or else in staging.
void RemoteTransfers::Place(Allocator& arena) {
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
  own.data_bytes = 0;
  own.pairwise_hash = round_->pairwise_hash;
  if (peer.send_in_header >= 0) {
    const Message& message = round_->messages.sends[peer.send_in_header];
    Pack(message, own.data());
    own.data_bytes = static_cast<int32_t>(message.bytes);
  }
  CopyText(description, {own.rest + own.data_bytes, Header::kMostCallBytes});
  const int64_t bytes = offsetof(Header, rest) + own.data_bytes + std::strlen(own.call()) + 1;
  requests_.Post({peer.rank, kHeaderTag, true, place}, &own, bytes);
  requests_.Post({peer.rank, kHeaderTag, false, place}, &theirs, sizeof(Header));
}

void RemoteTransfers::PostSend(int index, int place) {
  const Message& message = round_->messages.sends[index];
  // Headers keep two ranks within a phase of each other, and so does data that goes both ways.
  // Otherwise the rounds of a long phase could pile up at the receiver, beyond its budget.
  const bool is_paced = !round_->begins_phase && round_->peers[place].receives.empty();
  unsent_parts_[place] += requests_.Post({message.peer, kDataTag, true, place, is_paced},
                                         sends_[index].data, message.bytes);
}

void RemoteTransfers::PostReceives(int place) {
  const Round::Peer& peer = round_->peers[place];
  if (SendsWait(*round_, peer)) {
    for (const int index : peer.sends) PostSend(index, place);
  }
  const bool is_paced = !round_->begins_phase && peer.sends.empty();
  for (const int index : peer.receives) {
    const int parts = requests_.Post({peer.rank, kDataTag, false, place, is_paced},
                                     receives_[index].data, round_->messages.receives[index].bytes);
    if (peer.is_swap) unreceived_parts_ += parts;
  }
  if (peer.awaits_trailer) requests_.Post({peer.rank, kTrailerTag, false, place}, nullptr, 0);
}

void RemoteTransfers::Hold(int place) {
  held_.push_back(place);
  if (held_.size() < round_->peers.size()) return;
  const auto is_swap = [&](int held) { return round_->peers[held].is_swap; };
  for (const int held : held_) {
    if (!is_swap(held)) PostReceives(held);
  }
  std::erase_if(held_, std::not_fn(is_swap));
  const auto agrees = [&](int held) {
    return headers_[held].theirs.pairwise_hash == round_->pairwise_hash;
  };
  if (round_->pairwise.empty() || !std::ranges::all_of(held_, agrees)) return Release();
  held_.assign(round_->pairwise.rbegin(), round_->pairwise.rend());
  PostNextHeld();
}

void RemoteTransfers::PostNextHeld() {
  if (held_.empty()) return;
  PostReceives(held_.back());
  held_.pop_back();
}

void RemoteTransfers::Release() {
  is_holding_ = false;
  while (!held_.empty()) PostNextHeld();
}

void RemoteTransfers::Advance(const Requests::Entry& done) {
  const Round::Peer& peer = round_->peers[done.number];
  if (done.tag == kDataTag && done.is_send && --unsent_parts_[done.number] == 0 &&
      peer.sends_trailer) {
    requests_.Post({peer.rank, kTrailerTag, true, done.number}, nullptr, 0);
  }
  if (done.is_send) return;
  if (done.tag == kDataTag && peer.is_swap && --unreceived_parts_ == 0) PostNextHeld();
  if (done.tag != kHeaderTag) return;
  CheckHeader(done.number);
  if (is_holding_) return Hold(done.number);
  PostReceives(done.number);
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
