#include "dtensor/redistribute/rank_plan.h"

#include <algorithm>

#include "dtensor/base/status_util.h"
#include "dtensor/collectives/internal/native_reductions.h"
#include "dtensor/collectives/internal/rounds.h"
#include "dtensor/redistribute/batch.h"
#include "dtensor/redistribute/internal/exchange_builder.h"
#include "dtensor/redistribute/internal/native_collectives.h"

namespace dtensor {
namespace {

RankPlan::Round AsMessages(const Exchange& exchange, const Exchange::Phase& part, int rank) {
  const Messages messages = Messages::Of(exchange, part, [&](int peer) { return peer != rank; });
  RankPlan::Round round;
  for (const Message& message : messages.sends) {
    RankPlan::Send& send = round.sends.emplace_back(message.peer, message.bytes);
    for (const Message::Part& one : message.parts)
      send.parts.push_back({part.sends[one.index].region, one.offset});
  }
  for (const Exchange::Receive& receive : part.receives) {
    round.writes.push_back({receive.region, std::vector<RankPlan::Operand>(receive.sources.size()),
                            receive.own, receive.reduction, receive.divisor});
  }
  for (const Message& message : messages.receives) {
    for (const Message::Part& one : message.parts) {
      const auto& sources = part.receives[one.index].sources;
      const auto own = std::ranges::find(sources, rank) - sources.begin();
      round.writes[one.index].operands[one.source + (one.source >= own ? 1 : 0)] = {
          static_cast<int>(round.receives.size()), one.offset};
    }
    round.receives.push_back({message.peer, message.bytes});
  }
  return round;
}

// The collective, if another library can be trusted with it.
std::optional<Exchange::Collective> ForLibrary(std::optional<Exchange::Collective> collective,
                                               DType dtype) {
  using enum Exchange::Collective::Kind;
  if (!collective || !IsSoundNatively(*collective, dtype)) return std::nullopt;
  // Added as bytes, two trues make 2.
  if (dtype == DType::kBool && collective->kind != kAllGather) return std::nullopt;
  if (collective->kind != kAllReduce && collective->parts.empty()) return std::nullopt;
  return collective;
}

}  // namespace

absl::StatusOr<RankPlan> RankPlan::Create(absl::Span<const Plan> plans, int rank,
                                          const Options& options) {
  if (rank < 0) return Invalid("the rank is ", rank, "; ranks count from 0");
  const int64_t budget = (plans.empty() ? PlanOptions() : plans.front().options()).memory_budget;
  const int world_size = options.world_size_for_collectives;
  const RoundSchedule schedule = RoundSchedule::Of(plans);
  ExchangeBuilder builder(rank, RoundBytesFor(budget));
  for (int i = 0; i < std::ssize(plans); ++i) {
    if (plans[i].options().memory_budget != budget)
      return Invalid("plans 0 and ", i, " have different memory budgets; give them the same");
    builder.Add(plans[i], schedule.first_round[i],
                world_size > 0
                    ? ForLibrary(AsCollective(plans[i], rank, world_size, i), plans[i].dtype())
                    : std::nullopt);
  }
  Exchange exchange = std::move(builder).Build("", 0);
  RankPlan result{exchange.inputs, exchange.outputs, exchange.scratch, exchange.fills,
                  exchange.collectives};
  for (Exchange::Phase& phase : exchange.phases) {
    const auto is_native = [](const auto& transfer) { return transfer.collective >= 0; };
    std::erase_if(phase.sends, is_native);
    std::erase_if(phase.receives, is_native);
    for (const Exchange::Phase& part : CutIntoRounds(exchange, phase, RoundBytesFor(budget))) {
      if (!part.sends.empty() || !part.receives.empty())
        result.rounds.push_back(AsMessages(exchange, part, rank));
    }
  }
  return result;
}

}  // namespace dtensor
