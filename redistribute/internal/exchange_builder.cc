#include "dtensor/redistribute/internal/exchange_builder.h"

#include <algorithm>
#include <cassert>

namespace dtensor {
namespace {

using SlotId = Exchange::SlotId;

// `box` lies inside `piece`. In a packed slot, each piece's elements follow each other.
Exchange::Region RegionOf(SlotId slot, const Piece& piece, const Box& box, bool is_packed) {
  Exchange::Region region{slot, {piece.local_offsets, box.sizes}};
  if (is_packed) region.strides = ContiguousStrides(piece.box.sizes);
  for (int dim = 0; dim < box.ndim(); ++dim) {
    const int64_t inside = box.offsets[dim] - piece.box.offsets[dim];
    if (is_packed) {
      region.box.offsets[0] += inside * (*region.strides)[dim];
    } else {
      region.box.offsets[dim] += inside;
    }
  }
  return region;
}

// About the most elements that one rank sends, or receives, in one stage.
int64_t LoadOf(const Plan& plan) {
  int64_t largest_source = 0;
  for (const int rank : plan.from().layout().ranks()) {
    largest_source = std::max(largest_source, NumElements(plan.from().LocalShape(rank)));
  }
  int64_t largest_target = 0;
  double all_targets = 0;
  for (const int rank : plan.to().layout().ranks()) {
    const int64_t elements = NumElements(plan.to().LocalShape(rank));
    largest_target = std::max(largest_target, elements);
    all_targets += static_cast<double>(elements);
  }
  if (largest_target == 0) return 0;
  // The replicas of a result share the work of reducing it.
  const auto replicas =
      static_cast<int64_t>(all_targets / static_cast<double>(NumElements(plan.to().shape())));
  return std::max({largest_source, largest_target,
                   largest_target / std::max<int64_t>(replicas, 1) * plan.addend_count()});
}

}  // namespace

void ExchangeBuilder::Add(const Plan& plan, int64_t first_round,
                          std::optional<Exchange::Collective> collective) {
  current_ = {&plan, static_cast<int>(exchange_.inputs.size()), plan.from().Pieces(rank_),
              plan.to().Pieces(rank_)};
  exchange_.inputs.push_back({plan.dtype(), plan.from().LocalShape(rank_)});
  exchange_.outputs.push_back({plan.dtype(), plan.to().LocalShape(rank_)});
  if (round_bytes_ > 0) JoinWave(plan);
  if (collective) {
    current_->collective = static_cast<int>(exchange_.collectives.size());
    exchange_.collectives.push_back(*std::move(collective));
  }
  for (int64_t round = 0; round < plan.rounds(); ++round) {
    current_->scratch_pieces.clear();
    current_->last_received.reset();
    plan.ForEachTransferOf(rank_, round, [&](const Transfer& transfer) {
      AddTransfer(transfer, first_round + round);
    });
  }
  if (plan.identity_fill() &&
      current_->elements_written < NumElements(exchange_.outputs.back().shape)) {
    exchange_.fills.push_back({current_->slot, IdentityOf(*plan.identity_fill(), plan.dtype())});
  }
}

void ExchangeBuilder::Meet(absl::Span<const int> ranks, Stage stage) {
  phases_[{0, stage, 0}].meet.assign(ranks.begin(), ranks.end());
}

void ExchangeBuilder::AddTransfer(const Transfer& transfer, int64_t round) {
  const Plan& plan = *current_->plan;
  Exchange::Phase& phase = phases_[{round, transfer.stage, load_of_wave_.size() - 1}];
  if (transfer.to_rank != rank_) {
    phase.sends.push_back(
        {transfer.to_rank, Locate(transfer.from_place, transfer.box), current_->collective});
    return;
  }
  std::optional<Transfer>& last = current_->last_received;
  const bool adds_to_last =
      transfer.reduces() && last && last->stage == transfer.stage && last->box == transfer.box;
  std::optional<Exchange::Region> own;
  if (transfer.from_rank == rank_) own = Locate(transfer.from_place, transfer.box);
  if (!adds_to_last) {
    last = transfer;
    const bool to_target = transfer.to_place == Place::kTarget;
    Exchange::Receive& receive = phase.receives.emplace_back(
        to_target ? Locate(Place::kTarget, transfer.box) : AllocateScratch(transfer.box, round));
    if (to_target) current_->elements_written += transfer.box.volume();
    if (transfer.reduces()) receive.reduction = *plan.from().layout().reduction();
    // An avg is divided once, when its last addend is in.
    receive.divisor = transfer.stage == Stage::kReduce ? plan.addend_count() : 1;
    receive.collective = current_->collective;
  }
  phase.receives.back().sources.push_back(transfer.from_rank);
  if (own) phase.receives.back().own = std::move(own);
}

void ExchangeBuilder::JoinWave(const Plan& plan) {
  const auto [load, is_new] = load_of_pattern_.try_emplace(&plan.pattern());
  if (is_new) load->second = LoadOf(plan);
  const int64_t bytes = load->second * SizeOf(plan.dtype()) / plan.rounds();
  if (load_of_wave_.back() > 0 && load_of_wave_.back() + bytes > round_bytes_) {
    load_of_wave_.push_back(0);
  }
  load_of_wave_.back() += bytes;
}

Exchange ExchangeBuilder::Build(std::string description, uint64_t fingerprint) && {
  for (auto& [when, phase] : phases_) {
    phase.load_bytes = load_of_wave_[std::get<size_t>(when)];
    exchange_.phases.push_back(std::move(phase));
  }
  exchange_.description = std::move(description);
  exchange_.fingerprint = fingerprint;
  return std::move(exchange_);
}

Exchange::Region ExchangeBuilder::Locate(Place place, const Box& box) {
  const std::vector<Piece>& pieces = place == Place::kSource   ? current_->source_pieces
                                     : place == Place::kTarget ? current_->target_pieces
                                                               : current_->scratch_pieces;
  // From the back, since scratch is read soon after it is written.
  const auto piece = std::find_if(pieces.rbegin(), pieces.rend(),
                                  [&](const Piece& held) { return held.box.Contains(box); });
  assert(piece != pieces.rend());
  if (place == Place::kScratch) {
    return RegionOf({SlotId::kScratch, ScratchSlot()}, *piece, box, /*is_packed=*/true);
  }
  const SlotId slot{place == Place::kSource ? SlotId::kInput : SlotId::kOutput, current_->slot};
  return RegionOf(slot, *piece, box, /*is_packed=*/std::ssize(piece->local_offsets) != box.ndim());
}

Exchange::Region ExchangeBuilder::AllocateScratch(const Box& box, int64_t round) {
  scratch_bytes_by_round_.resize(std::max<size_t>(scratch_bytes_by_round_.size(), round + 1));
  const int64_t element_bytes = SizeOf(current_->plan->dtype());
  const int64_t offset = (scratch_bytes_by_round_[round] + element_bytes - 1) / element_bytes;
  scratch_bytes_by_round_[round] = (offset + box.volume()) * element_bytes;
  int64_t& slot_size = exchange_.scratch[ScratchSlot()].shape[0];
  slot_size = std::max(slot_size, offset + box.volume());
  current_->scratch_pieces.push_back({box, {offset}});
  return Locate(Place::kScratch, box);
}

int ExchangeBuilder::ScratchSlot() {
  const DType dtype = current_->plan->dtype();
  const auto index = std::ranges::find(exchange_.scratch, dtype, &Exchange::Slot::dtype) -
                     exchange_.scratch.begin();
  if (index == std::ssize(exchange_.scratch)) exchange_.scratch.push_back({dtype, {0}});
  return static_cast<int>(index);
}

}  // namespace dtensor
