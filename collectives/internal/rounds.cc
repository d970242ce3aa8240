#include "dtensor/collectives/internal/rounds.h"

#include <algorithm>
#include <map>

namespace dtensor {
namespace {

using Region = Exchange::Region;

// Without a known load, each region is cut as if this many like it shared a round.
constexpr int64_t kAssumedRegions = 8;
// Past this, the list of rounds would take more memory than it saves.
constexpr int64_t kMostRounds = 1 << 14;

// `inner` counts from the region's first element.
Region PartOf(const Region& region, const Box& inner) {
  Region part{region.slot, {region.box.offsets, inner.sizes}, region.strides};
  for (int dim = 0; dim < inner.ndim(); ++dim) {
    if (region.strides) {
      part.box.offsets[0] += inner.offsets[dim] * (*region.strides)[dim];
    } else {
      part.box.offsets[dim] += inner.offsets[dim];
    }
  }
  return part;
}

// Collects one direction's messages.
class Bundler {
 public:
  void Add(int peer, int index, int source, int64_t bytes) {
    Message& message = bytes >= Message::kSmallestAlone
                           ? alone_.emplace_back(peer)
                           : bundles_.try_emplace(peer, peer).first->second;
    message.parts.push_back({index, source, AlignForStaging(message.bytes)});
    message.bytes = message.parts.back().offset + bytes;
  }

  std::vector<Message> Finish() && {
    for (auto& [peer, bundle] : bundles_) alone_.push_back(std::move(bundle));
    return std::move(alone_);
  }

 private:
  std::vector<Message> alone_;
  std::map<int, Message> bundles_;
};

void FindRepeatedSends(const Exchange::Phase& round, std::vector<Message>& sends) {
  const auto region_of = [&](const Message::Part& part) -> const Region& {
    return round.sends[part.index].region;
  };
  // By the slot and offsets of their first part.
  std::map<std::tuple<int, int, Dims>, int> firsts;
  for (int index = 0; index < std::ssize(sends); ++index) {
    const Region& region = region_of(sends[index].parts.front());
    const auto [first, is_new] =
        firsts.try_emplace({region.slot.role, region.slot.index, region.box.offsets}, index);
    if (!is_new && std::ranges::equal(sends[first->second].parts, sends[index].parts, {}, region_of,
                                      region_of)) {
      sends[index].same_as = first->second;
    }
  }
}

}  // namespace

int64_t CountRounds(int64_t bytes, int64_t round_bytes) {
  return std::min(CeilDiv(bytes, round_bytes), kMostRounds);
}

void ForEachBoxOfSlice(const Box& box, int64_t count, int64_t index,
                       absl::FunctionRef<void(const Box&)> visit) {
  if (box.empty()) return;
  if (count == 1) return visit(box);
  // With fewer rows per slice than this, the slices would be too unequal.
  constexpr int64_t kFewestRows = 4;
  int64_t rows = 1;
  for (int dim = 0; dim + 1 < box.ndim() && rows < kFewestRows * count; ++dim) {
    rows *= box.sizes[dim];
  }
  // A cut inside a row keeps the alignment of its start.
  const int64_t unit = rows >= kFewestRows * count ? box.volume() / rows : 16;
  const Range units = EvenPart(CeilDiv(box.volume(), unit), count, index);
  const Range elements{units.begin * unit, std::min(units.end * unit, box.volume())};
  if (!elements.empty()) ForEachBoxOfRange(box, elements, visit);
}

std::vector<Exchange::Phase> CutIntoRounds(const Exchange& exchange, const Exchange::Phase& phase,
                                           int64_t round_bytes) {
  std::vector<Exchange::Phase> rounds(1);
  const auto cut = [&](const Region& region, auto add) {
    const int64_t count = phase.load_bytes > 0 ? CountRounds(phase.load_bytes, round_bytes)
                                               : CountRounds(exchange.BytesOf(region),
                                                             CeilDiv(round_bytes, kAssumedRegions));
    for (int64_t index = 0; index < count; ++index) {
      ForEachBoxOfSlice(Box::Whole(region.box.sizes), count, index, [&](const Box& inner) {
        if (index >= std::ssize(rounds)) rounds.resize(index + 1);
        add(rounds[index], inner);
      });
    }
  };
  for (const Exchange::Send& send : phase.sends) {
    cut(send.region, [&](Exchange::Phase& round, const Box& inner) {
      round.sends.push_back({send.peer, PartOf(send.region, inner)});
    });
  }
  for (const Exchange::Receive& receive : phase.receives) {
    cut(receive.region, [&](Exchange::Phase& round, const Box& inner) {
      Exchange::Receive& part = round.receives.emplace_back(receive);
      part.region = PartOf(receive.region, inner);
      if (receive.own) part.own = PartOf(*receive.own, inner);
    });
  }
  return rounds;
}

Messages Messages::Of(const Exchange& exchange, const Exchange::Phase& round,
                      absl::FunctionRef<bool(int)> is_remote) {
  Bundler sends;
  for (int index = 0; index < std::ssize(round.sends); ++index) {
    const Exchange::Send& send = round.sends[index];
    if (is_remote(send.peer)) sends.Add(send.peer, index, 0, exchange.BytesOf(send.region));
  }
  Bundler receives;
  for (int index = 0; index < std::ssize(round.receives); ++index) {
    const Exchange::Receive& receive = round.receives[index];
    int remote = 0;
    for (const int source : receive.sources) {
      if (is_remote(source))
        receives.Add(source, index, remote++, exchange.BytesOf(receive.region));
    }
  }
  Messages messages{std::move(sends).Finish(), std::move(receives).Finish()};
  FindRepeatedSends(round, messages.sends);
  return messages;
}

}  // namespace dtensor
