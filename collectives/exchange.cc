#include "dtensor/collectives/exchange.h"

#include <algorithm>

#include "dtensor/base/status_util.h"

namespace dtensor {
namespace {

using Role = Exchange::SlotId::Role;

bool StridedRegionFits(const Exchange::Region& region, DimsView shape) {
  const Box& box = region.box;
  if (shape.size() != 1 || box.offsets.size() != 1 || region.strides->size() != box.sizes.size() ||
      box.offsets[0] < 0 || !CheckShape(box.sizes).ok()) {
    return false;
  }
  int64_t last = box.offsets[0];
  for (int dim = 0; dim < box.ndim(); ++dim) {
    int64_t reach = 0;
    if ((*region.strides)[dim] < 0 ||
        __builtin_mul_overflow(box.sizes[dim] - 1, (*region.strides)[dim], &reach) ||
        __builtin_add_overflow(last, reach, &last)) {
      return false;
    }
  }
  return box.empty() || last < shape[0];
}

absl::Status CheckSlot(const Exchange& exchange, Exchange::SlotId slot) {
  const size_t counts[] = {exchange.inputs.size(), exchange.outputs.size(),
                           exchange.scratch.size()};
  if (static_cast<size_t>(slot.index) < counts[slot.role]) return absl::OkStatus();
  return Invalid("a region names slot ", slot.index, ", which doesn't exist");
}

absl::Status CheckRegion(const Exchange& exchange, const Exchange::Region& region) {
  DT_RETURN_IF_ERROR(CheckSlot(exchange, region.slot));
  const Shape& shape = exchange.slot(region.slot).shape;
  if (region.strides ? StridedRegionFits(region, shape) : region.box.FitsIn(shape)) {
    return absl::OkStatus();
  }
  return Invalid("a region lies outside its tensor of shape ", ShapeToString(shape));
}

absl::Status CheckPeer(int peer, int world_size) {
  if (peer >= 0 && peer < world_size) return absl::OkStatus();
  return Invalid("rank ", peer, " is outside the world of ", world_size, " ranks");
}

absl::Status CheckReceive(const Exchange& exchange, const Exchange::Receive& receive, int rank,
                          int world_size) {
  DT_RETURN_IF_ERROR(CheckRegion(exchange, receive.region));
  if (receive.region.slot.role == Role::kInput) return Invalid("a receive writes to an input");
  if (receive.sources.empty()) return Invalid("a receive has no source");
  for (const int source : receive.sources) DT_RETURN_IF_ERROR(CheckPeer(source, world_size));
  if (receive.sources.size() > 1) {
    auto sorted = receive.sources;
    std::ranges::sort(sorted);
    if (std::ranges::adjacent_find(sorted) != sorted.end()) {
      return Invalid("a receive names a source twice");
    }
  }
  const DType dtype = exchange.slot(receive.region.slot).dtype;
  DT_RETURN_IF_ERROR(CheckReduction(receive.reduction, dtype));
  if ((std::ranges::count(receive.sources, rank) == 1) != receive.own.has_value()) {
    return Invalid("a receive needs its own region exactly when this rank is one of its sources");
  }
  if (!receive.own) return absl::OkStatus();
  DT_RETURN_IF_ERROR(CheckRegion(exchange, *receive.own));
  if (receive.own->box.sizes != receive.region.box.sizes ||
      exchange.slot(receive.own->slot).dtype != dtype) {
    return Invalid("a receive and its own source differ in sizes or dtype");
  }
  return absl::OkStatus();
}

absl::Status CheckCollective(const Exchange& exchange, const Exchange::Collective& collective,
                             int rank, int world_size) {
  for (const int member : collective.group) DT_RETURN_IF_ERROR(CheckPeer(member, world_size));
  if (std::ranges::count(collective.group, rank) != 1) {
    return Invalid("a collective's group must name this rank once");
  }
  if (collective.kind == Exchange::Collective::kBarrier) return absl::OkStatus();
  DT_RETURN_IF_ERROR(CheckSlot(exchange, collective.from));
  DT_RETURN_IF_ERROR(CheckSlot(exchange, collective.to));
  if (!collective.parts.empty() && collective.parts.size() != collective.group.size()) {
    return Invalid("a collective needs one part per member");
  }
  const bool gathers = collective.kind == Exchange::Collective::kAllGather;
  for (const Box& part : collective.parts) {
    DT_RETURN_IF_ERROR(CheckRegion(exchange, {gathers ? collective.to : collective.from, part}));
    if (part.sizes != exchange.slot(gathers ? collective.from : collective.to).shape) {
      return Invalid("a collective's parts differ in shape from a member's tensor");
    }
  }
  return absl::OkStatus();
}

}  // namespace

int64_t Exchange::BytesReceived(int rank, absl::FunctionRef<bool(int)> counts) const {
  int64_t bytes = 0;
  for (const Phase& phase : phases) {
    for (const Receive& receive : phase.receives) {
      for (const int source : receive.sources) {
        if (source != rank && counts(source)) bytes += BytesOf(receive.region);
      }
    }
  }
  return bytes;
}

absl::Status Exchange::Check(int rank, int world_size) const {
  for (const Slot& temporary : scratch) {
    DT_RETURN_IF_ERROR(CheckShape(temporary.shape, temporary.dtype));
    if (temporary.shape.size() != 1) return Invalid("a scratch tensor is not 1-D");
  }
  for (const Fill& fill : fills) {
    if (static_cast<size_t>(fill.output) >= outputs.size()) {
      return Invalid("a fill names no output");
    }
  }
  for (const Collective& collective : collectives) {
    DT_RETURN_IF_ERROR(CheckCollective(*this, collective, rank, world_size));
  }
  for (const Phase& phase : phases) {
    for (const int peer : phase.meet) DT_RETURN_IF_ERROR(CheckPeer(peer, world_size));
    for (const Send& send : phase.sends) {
      DT_RETURN_IF_ERROR(CheckPeer(send.peer, world_size));
      if (send.peer == rank) {
        return Invalid("rank ", rank, " can't send to itself; copy the tensor instead");
      }
      DT_RETURN_IF_ERROR(CheckRegion(*this, send.region));
    }
    for (const Receive& receive : phase.receives) {
      DT_RETURN_IF_ERROR(CheckReceive(*this, receive, rank, world_size));
    }
  }
  return absl::OkStatus();
}

}  // namespace dtensor
