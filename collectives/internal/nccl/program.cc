#include "dtensor/collectives/internal/nccl/program.h"

#include <algorithm>
#include <set>

#include "absl/algorithm/container.h"
#include "dtensor/base/internal/vectors.h"
#include "dtensor/collectives/internal/native_reductions.h"
#include "dtensor/collectives/internal/pairing.h"
#include "dtensor/collectives/internal/rounds.h"

namespace dtensor::nccl {
namespace {

using Collective = Exchange::Collective;
using Region = Exchange::Region;
using cuda::Strided;

bool IsInParts(const Collective& collective) {
  return collective.kind == Collective::kAllGather || collective.kind == Collective::kReduceScatter;
}

Strided Packed(Address address, DimsView sizes) {
  return {address.base, address.offset, ContiguousStrides(sizes)};
}

class Compiler {
 public:
  Compiler(const Exchange& exchange, const BoundTensors& tensors, int rank, const Comms& comms,
           const Trailers* trailers, int64_t round_bytes)
      : exchange_(exchange),
        tensors_(tensors),
        rank_(rank),
        comms_(comms),
        trailers_(trailers),
        round_bytes_(round_bytes) {}

  Program Compile() && {
    // By partition, so that a batch's collectives can share their launches.
    const std::vector<Collective>& collectives = exchange_.collectives;
    std::vector<int> order = Indices(collectives.size());
    std::ranges::stable_sort(order, {}, [&](size_t index) { return collectives[index].partition; });
    is_replaced_.resize(order.size());
    for (const size_t index : order) is_replaced_[index] = AddCollective(collectives[index]);
    CheckCollectives();
    for (const Exchange::Phase& phase : exchange_.phases) AddPhase(phase);
    EndStep();
    for (Program::Step& step : program_.steps) {
      step.pack.MoveTasksTo(program_.table);
      step.unpack.MoveTasksTo(program_.table);
    }
    return std::move(program_);
  }

 private:
  bool AddCollective(const Collective& collective) {
    const std::optional<int> comm = comms_.Find(collective);
    if (!comm || !NcclHas(exchange_, collective) || !HasEqualParts(collective)) return false;
    if (*comm != unchecked_comm_ || !Follows(unchecked_, collective)) CheckCollectives();
    unchecked_ = &collective;
    unchecked_comm_ = *comm;
    if (collective.kind == Collective::kBarrier) {
      BeginStep(*comm, /*continues_phase=*/false);
      const Address byte = Stage(1);
      step_.operations.push_back({Operation::kAllReduce, byte, byte, 1});
    } else {
      AddSlices(collective, *comm);
    }
    met_.insert(collective.group.begin(), collective.group.end());
    return true;
  }

  const Exchange::Slot& WholeOf(const Collective& collective) const {
    return exchange_.slot(collective.kind == Collective::kAllGather ? collective.to
                                                                    : collective.from);
  }

  // And they aren't empty, which NCCL would skip.
  bool HasEqualParts(const Collective& collective) const {
    if (collective.kind == Collective::kBarrier) return true;
    return NumElements(WholeOf(collective).shape) > 0 &&
           !(IsInParts(collective) && collective.parts.empty());
  }

  // One check serves a run of collectives on one communicator.
  void CheckCollectives() {
    if (std::exchange(unchecked_, nullptr) != nullptr && trailers_ != nullptr)
      AddCheck(trailers_->Among(unchecked_comm_, exchange_.fingerprint));
  }

  void AddCheck(std::optional<Trailers::Check> check) {
    if (!check) return;
    BeginStep(Comms::kWorld, /*continues_phase=*/false);
    if (program_.steps.empty()) program_.steps.emplace_back();
    program_.steps.back().checks.push_back(*std::move(check));
  }

  void AddSlices(const Collective& collective, int comm) {
    const Exchange::Slot& whole = WholeOf(collective);
    const int64_t bytes = NumElements(whole.shape) * SizeOf(whole.dtype);
    // In the order of the communicator's ranks.
    std::vector<Box> parts(collective.parts.size());
    for (size_t member = 0; member < parts.size(); ++member) {
      parts[RankIn(comm, collective.group[member])] = collective.parts[member];
    }
    // NCCL wants the parts side by side. If they are, only one call can use them in place.
    const int64_t slices = AreSideBySide(parts, whole.shape) ? 1 : CountRounds(bytes, round_bytes_);
    for (int64_t slice = 0; slice < slices; ++slice) {
      const bool joins_step = slices == 1 && Follows(last_, collective) && comm == step_.comm &&
                              grouped_bytes_ + bytes <= round_bytes_;
      if (!joins_step) BeginStep(comm, /*continues_phase=*/slice > 0);
      grouped_bytes_ += bytes;
      last_ = &collective;
      AddSlice(collective, parts, slices, slice);
    }
  }

  // All members must group their calls alike, so none of them may have another between the two.
  static bool Follows(const Collective* last, const Collective& collective) {
    return last != nullptr && last->partition == collective.partition &&
           (collective.partition != 0 || collective.from.index == last->from.index + 1);
  }

  void AddSlice(const Collective& collective, const std::vector<Box>& parts, int64_t slices,
                int64_t slice) {
    const auto regions_of = [&](Exchange::SlotId slot, bool is_in_parts) {
      std::vector<Region> regions;
      const Box whole = Box::Whole(exchange_.slot(slot).shape);
      for (const Box& box : is_in_parts ? absl::MakeConstSpan(parts) : absl::Span(&whole, 1)) {
        ForEachBoxOfSlice(box, slices, slice,
                          [&](const Box& cut) { regions.push_back({slot, cut}); });
      }
      return regions;
    };
    const bool gathers = collective.kind == Collective::kAllGather;
    const std::vector<Region> read =
        regions_of(collective.from, collective.kind == Collective::kReduceScatter);
    const std::vector<Region> written = regions_of(collective.to, gathers);
    const int64_t bytes = BytesOf(gathers ? read : written);
    if (bytes == 0) return;
    const DType dtype = exchange_.slot(collective.from).dtype;
    if (gathers) {
      step_.operations.push_back({Operation::kAllGather, Source(read), Target(written), bytes});
    } else if (collective.kind == Collective::kBroadcast) {
      const Address buffer = collective.root == rank_ ? Source(read) : Target(written);
      step_.operations.push_back({.kind = Operation::kBroadcast,
                                  .from = buffer,
                                  .to = buffer,
                                  .count = bytes,
                                  .peer = RankIn(step_.comm, collective.root)});
    } else {
      const int64_t divisor =
          collective.reduction == Reduction::kAvg ? std::ssize(collective.group) : 1;
      step_.operations.push_back(
          {IsInParts(collective) ? Operation::kReduceScatter : Operation::kAllReduce, Source(read),
           Target(written, divisor), bytes / SizeOf(dtype), dtype, collective.reduction});
    }
  }

  static bool AreSideBySide(const std::vector<Box>& parts, DimsView shape) {
    const Dims strides = ContiguousStrides(shape);
    for (int64_t index = 0; index < std::ssize(parts); ++index) {
      const int64_t start = absl::c_inner_product(parts[index].offsets, strides, int64_t{0});
      if (start != index * parts[0].volume() || !IsContiguous(parts[0].sizes, strides.data())) {
        return false;
      }
    }
    return true;
  }

  void AddPhase(Exchange::Phase phase) {
    const auto is_replaced = [&](const auto& transfer) {
      return static_cast<size_t>(transfer.collective) < is_replaced_.size() &&
             is_replaced_[transfer.collective];
    };
    std::erase_if(phase.sends, is_replaced);
    std::erase_if(phase.receives, is_replaced);
    std::erase_if(phase.meet, [&](int peer) { return peer == rank_ || met_.contains(peer); });
    std::optional<Trailers::Check> check;
    if (trailers_ != nullptr)
      check = trailers_->Between(FingerprintsByPeer(exchange_, phase, rank_));

    const auto is_empty = [](const auto& transfer) { return transfer.region.box.empty(); };
    std::erase_if(phase.sends, is_empty);
    std::erase_if(phase.receives, is_empty);
    std::set<int> only_met(phase.meet.begin(), phase.meet.end());
    for (const Exchange::Send& send : phase.sends) only_met.erase(send.peer);
    for (const Exchange::Receive& receive : phase.receives) {
      for (const int source : receive.sources) only_met.erase(source);
    }
    bool continues_phase = false;
    for (const Exchange::Phase& round : CutIntoRounds(exchange_, phase, round_bytes_)) {
      BeginStep(Comms::kWorld, std::exchange(continues_phase, true));
      for (const int peer : std::exchange(only_met, {})) {
        step_.operations.push_back(
            {.kind = Operation::kSend, .from = Stage(1), .count = 1, .peer = peer});
        step_.operations.push_back(
            {.kind = Operation::kReceive, .to = Stage(1), .count = 1, .peer = peer});
      }
      const Messages messages =
          Messages::Of(exchange_, round, [&](int peer) { return peer != rank_; });
      AddSends(round, messages.sends);
      AddReceives(round, messages.receives);
    }
    AddCheck(std::move(check));
  }

  void AddSends(const Exchange::Phase& round, const std::vector<Message>& messages) {
    std::vector<Address> addresses;
    for (const Message& message : messages) {
      if (message.same_as >= 0) {
        addresses.push_back(addresses[message.same_as]);
      } else if (message.parts.size() == 1) {
        addresses.push_back(Source({round.sends[message.parts[0].index].region}));
      } else {
        addresses.push_back(Stage(message.bytes));
        for (const Message::Part& part : message.parts) {
          Pack(round.sends[part.index].region, After(addresses.back(), part.offset));
        }
      }
      step_.operations.push_back({.kind = Operation::kSend,
                                  .from = addresses.back(),
                                  .count = message.bytes,
                                  .peer = message.peer});
    }
  }

  void AddReceives(const Exchange::Phase& round, const std::vector<Message>& messages) {
    // For each receive, where its sources on other ranks arrive, unless that is in place.
    std::vector<std::vector<Address>> staged(round.receives.size());
    for (const Message& message : messages) {
      const Exchange::Receive& first = round.receives[message.parts[0].index];
      const bool is_one_copy = message.parts.size() == 1 && first.sources.size() == 1;
      const Address address = is_one_copy ? Target({first.region}) : Stage(message.bytes);
      step_.operations.push_back({.kind = Operation::kReceive,
                                  .to = address,
                                  .count = message.bytes,
                                  .peer = message.peer});
      if (is_one_copy) continue;
      for (const Message::Part& part : message.parts) {
        staged[part.index].resize(round.receives[part.index].sources.size());
        staged[part.index][part.source] = After(address, part.offset);
      }
    }
    // Copies within this rank join a kernel that is launched anyway.
    const bool only_packs = step_.unpack.empty() && !step_.pack.empty() &&
                            std::ranges::all_of(staged, &std::vector<Address>::empty);
    for (size_t index = 0; index < round.receives.size(); ++index) {
      const Exchange::Receive& receive = round.receives[index];
      if (staged[index].empty() && !receive.own) continue;
      const DimsView sizes = receive.region.box.sizes;
      std::vector<Strided> operands = {Locate(receive.region)};
      auto next = staged[index].begin();
      for (const int source : receive.sources) {
        operands.push_back(source == rank_ ? Locate(*receive.own) : Packed(*next++, sizes));
      }
      const DType dtype = exchange_.slot(receive.region.slot).dtype;
      if (receive.sources.size() == 1) {
        (only_packs ? step_.pack : step_.unpack).Copy(dtype, sizes, operands[0], operands[1]);
      } else {
        step_.unpack.Reduce(dtype, sizes, operands, receive.reduction,
                            receive.divisor != 0 ? receive.divisor : std::ssize(receive.sources));
      }
    }
  }

  // Where NCCL reads `regions`, one after another: in place, or from where they are packed.
  Address Source(absl::Span<const Region> regions) {
    if (const std::optional<Address> in_place = InPlace(regions)) return *in_place;
    const Address buffer = Stage(BytesOf(regions));
    int64_t offset = 0;
    for (const Region& region : regions) {
      Pack(region, After(buffer, std::exchange(offset, offset + exchange_.BytesOf(region))));
    }
    return buffer;
  }

  // The same for what NCCL writes, which is then divided by `divisor`.
  Address Target(absl::Span<const Region> regions, int64_t divisor = 1) {
    const std::optional<Address> in_place = InPlace(regions);
    if (in_place && divisor == 1) return *in_place;
    const Address buffer = in_place ? *in_place : Stage(BytesOf(regions));
    int64_t offset = 0;
    for (const Region& region : regions) {
      const DType dtype = exchange_.slot(region.slot).dtype;
      const Strided arrived = Packed(After(buffer, offset), region.box.sizes);
      if (divisor == 1) {
        step_.unpack.Copy(dtype, region.box.sizes, Locate(region), arrived);
      } else {
        step_.unpack.Reduce(dtype, region.box.sizes, {Locate(region), arrived}, Reduction::kAvg,
                            divisor);
      }
      offset += exchange_.BytesOf(region);
    }
    return buffer;
  }

  // The regions are all of one slot.
  std::optional<Address> InPlace(absl::Span<const Region> regions) {
    const Strided first = Locate(regions.front());
    int64_t offset = first.offset;
    for (const Region& region : regions) {
      const Strided box = Locate(region);
      if (box.offset != offset || !IsContiguous(region.box.sizes, box.strides.data())) {
        return std::nullopt;
      }
      offset += exchange_.BytesOf(region);
    }
    return Address{first.base, first.offset};
  }

  void Pack(const Region& region, Address to) {
    step_.pack.Copy(exchange_.slot(region.slot).dtype, region.box.sizes,
                    Packed(to, region.box.sizes), Locate(region));
  }

  Strided Locate(const Region& region) {
    int base = Program::kStagingBuffers + region.slot.index;
    for (int role = 0; role < region.slot.role; ++role) base += tensors_.by_role[role].size();
    // The scratch tensors share their memory.
    if (region.slot.role != Exchange::SlotId::kInput) {
      touched_.insert(region.slot.role == Exchange::SlotId::kScratch ? -1 : base);
    }
    const RegionView view(tensors_, region);
    return {base, view.data - tensors_[region.slot].bytes(),
            Dims(view.strides, view.strides + region.box.ndim())};
  }

  Address Stage(int64_t bytes) {
    const int buffer = static_cast<int>(program_.steps.size() % Program::kStagingBuffers);
    const Address address{buffer, staged_bytes_};
    staged_bytes_ += AlignForStaging(bytes);
    program_.staging_bytes[buffer] = std::max(program_.staging_bytes[buffer], staged_bytes_);
    return address;
  }

  void BeginStep(int comm, bool continues_phase) {
    EndStep();
    step_ = {.comm = comm};
    phase_has_step_ &= continues_phase;
    staged_bytes_ = grouped_bytes_ = 0;
    last_ = nullptr;
  }

  void EndStep() {
    if (step_.operations.empty() && step_.pack.empty() && step_.unpack.empty()) return;
    step_.depends_on_previous = !phase_has_step_ && std::ranges::any_of(touched_, [&](int base) {
      return touched_before_.contains(base);
    });
    program_.steps.push_back(std::exchange(step_, {}));
    touched_before_ = std::exchange(touched_, {});
    phase_has_step_ = true;
  }

  static Address After(Address address, int64_t bytes) {
    return {address.base, address.offset + bytes};
  }

  int64_t BytesOf(absl::Span<const Region> regions) const {
    int64_t bytes = 0;
    for (const Region& region : regions) bytes += exchange_.BytesOf(region);
    return bytes;
  }

  int RankIn(int comm, int world_rank) const {
    const std::vector<int>& members = comms_.members(comm);
    return static_cast<int>(std::ranges::lower_bound(members, world_rank) - members.begin());
  }

  const Exchange& exchange_;
  const BoundTensors& tensors_;
  const int rank_;
  const Comms& comms_;
  const Trailers* const trailers_;
  const int64_t round_bytes_;
  Program program_;
  // By collective: whether NCCL's own runs in place of its sends and receives.
  std::vector<bool> is_replaced_;
  std::set<int> met_;
  // The last collective, until a check follows it.
  const Collective* unchecked_ = nullptr;
  int unchecked_comm_ = Comms::kWorld;

  Program::Step step_;
  int64_t staged_bytes_ = 0;
  // Of the collectives in this step.
  int64_t grouped_bytes_ = 0;
  const Collective* last_ = nullptr;
  // The outputs and scratch memory that this step, and the one before it, read or write. Steps of
  // one phase need no order.
  std::set<int> touched_;
  std::set<int> touched_before_;
  bool phase_has_step_ = false;
};

}  // namespace

Program Program::Compile(const Exchange& exchange, const BoundTensors& tensors, int rank,
                         const Comms& comms, const Trailers* trailers, int64_t round_bytes) {
  return Compiler(exchange, tensors, rank, comms, trailers, round_bytes).Compile();
}

bool NcclHas(const Exchange& exchange, const Collective& collective) {
  return collective.kind == Collective::kBarrier ||
         IsSoundNatively(collective, exchange.slot(collective.from).dtype);
}

}  // namespace dtensor::nccl
