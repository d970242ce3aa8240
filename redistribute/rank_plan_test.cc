// Carries plans out as another transport would, on plain vectors, against the dense reference.

#include "dtensor/redistribute/rank_plan.h"

#include <deque>
#include <map>
#include <numeric>
#include <set>

#include "dtensor/testing/dense_reference.h"
#include "dtensor/testing/layouts.h"
#include "dtensor/testing/matchers.h"

namespace dtensor::testing {
namespace {

using Values = std::vector<double>;
constexpr int kRanks = 8;
constexpr int64_t kBytes = sizeof(double);

struct Rank {
  explicit Rank(RankPlan own) : plan(std::move(own)) {
    for (int role = 0; role < 3; ++role) {
      for (const Exchange::Slot& slot : SlotsOf(role))
        tensors[role].emplace_back(NumElements(slot.shape), -1);
    }
    for (const Exchange::Fill& fill : plan.fills)
      std::ranges::fill(tensors[1][fill.output], fill.value.ToDouble());
  }

  const std::vector<Exchange::Slot>& SlotsOf(int role) const {
    return role == 0 ? plan.inputs : role == 1 ? plan.outputs : plan.scratch;
  }

  std::vector<double*> ElementsIn(const Exchange::Region& region) {
    const auto [role, index] = region.slot;
    std::vector<double*> elements;
    for (int64_t at : ElementsOf(region.strides ? Box::Whole(region.box.sizes) : region.box,
                                 region.strides ? region.box.sizes : SlotsOf(role)[index].shape)) {
      if (region.strides) {
        const Dims position = Box::Whole(region.box.sizes).IndexAt(at);
        at = std::inner_product(position.begin(), position.end(), region.strides->begin(),
                                region.box.offsets[0]);
      }
      elements.push_back(&tensors[role][index].at(at));
    }
    return elements;
  }

  RankPlan plan;
  std::vector<Values> tensors[3];
  size_t rounds_sent = 0;
  size_t rounds_done = 0;
};

using Wires = std::map<std::pair<int, int>, std::deque<Values>>;

// A round ends only once its messages have arrived and its own have been taken, as with large
// sends.
bool Advance(Rank& rank, int number, Wires& wires, std::vector<Values>& received) {
  if (rank.rounds_done == rank.plan.rounds.size()) return false;
  const RankPlan::Round& round = rank.plan.rounds[rank.rounds_done];
  const bool begins = rank.rounds_sent == rank.rounds_done;
  for (size_t i = 0; begins && i < round.sends.size(); ++i) {
    Values& message =
        wires[{number, round.sends[i].peer}].emplace_back(round.sends[i].bytes / kBytes);
    for (auto [region, offset] : round.sends[i].parts) {
      for (const double* element : rank.ElementsIn(region))
        message.at(std::exchange(offset, offset + kBytes) / kBytes) = *element;
    }
  }
  if (begins) received.assign(round.receives.size(), {});
  rank.rounds_sent = rank.rounds_done + 1;
  bool has_moved = begins;
  for (size_t i = 0; i < received.size(); ++i) {
    std::deque<Values>& wire = wires[{round.receives[i].peer, number}];
    if (!received[i].empty() || wire.empty()) continue;
    received[i] = std::move(wire.front());
    wire.pop_front();
    EXPECT_EQ(std::ssize(received[i]) * kBytes, round.receives[i].bytes);
    has_moved = true;
  }
  const auto is_under_way = [&](const RankPlan::Send& send) {
    return !wires[{number, send.peer}].empty();
  };
  if (std::ranges::count(received, Values()) > 0 || std::ranges::any_of(round.sends, is_under_way))
    return has_moved;
  for (const RankPlan::Write& write : round.writes) {
    const std::vector<double*> to = rank.ElementsIn(write.region);
    const std::vector<double*> own = write.own ? rank.ElementsIn(*write.own) : to;
    const bool is_avg = write.reduction == Reduction::kAvg;
    for (size_t i = 0; i < to.size(); ++i) {
      Values operands;
      for (const auto [receive, offset] : write.operands)
        operands.push_back(receive == RankPlan::Operand::kOwn
                               ? *own[i]
                               : received.at(receive).at(offset / kBytes + i));
      *to[i] = ReduceDense(operands, is_avg ? Reduction::kSum : write.reduction) /
               static_cast<double>(is_avg ? write.divisor : 1);
    }
  }
  ++rank.rounds_done;
  return true;
}

void RunRounds(std::vector<Rank>& ranks) {
  Wires wires;
  std::vector<std::vector<Values>> received(kRanks);
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (int rank = 0; rank < kRanks; ++rank)
      has_moved |= Advance(ranks[rank], rank, wires, received[rank]);
  }
  for (const Rank& rank : ranks)
    EXPECT_EQ(rank.rounds_done, rank.plan.rounds.size()) << "a deadlock";
}

// The tensor that the ranks' tensors of one role make up.
Values Whole(const std::vector<Rank>& ranks, int role, int slot, const BoundLayout& layout) {
  const DenseLayout dense(layout.layout(), layout.shape());
  std::vector<std::map<int, double>> addends(dense.num_elements);
  for (const auto& [rank, shard] : dense.by_rank) {
    for (size_t i = 0; i < shard.elements.size(); ++i) {
      const double value = ranks[rank].tensors[role][slot].at(i);
      EXPECT_EQ(addends[shard.elements[i]].try_emplace(shard.addend, value).first->second, value);
    }
  }
  Values whole;
  for (const auto& of_element : addends) {
    Values values;
    for (const auto& [addend, value] : of_element) values.push_back(value);
    whole.push_back(ReduceDense(values, layout.layout().reduction().value_or(Reduction::kSum)));
  }
  return whole;
}

void CheckBatch(const std::vector<Plan>& plans) {
  std::vector<Rank> ranks;
  ranks.reserve(kRanks);
  for (int rank = 0; rank < kRanks; ++rank)
    ranks.emplace_back(OrThrow(RankPlan::Create(plans, rank)));
  for (int slot = 0; slot < std::ssize(plans); ++slot) {
    const Layout& from = plans[slot].from().layout();
    const DenseLayout dense(from, plans[slot].from().shape());
    for (const auto& [rank, shard] : dense.by_rank) {
      // Products and averages stay exact.
      std::ranges::transform(shard.elements, ranks[rank].tensors[0][slot].begin(),
                             [&](int64_t element) {
                               if (shard.addend == 0)
                                 return 840.0 * static_cast<double>(element + slot + 1);
                               return (from.reduction() == Reduction::kProd ? 1.0 : 840.0) *
                                      static_cast<double>(1 + (element + shard.addend) % 3);
                             });
    }
  }
  RunRounds(ranks);
  for (int slot = 0; slot < std::ssize(plans); ++slot)
    ASSERT_EQ(Whole(ranks, 1, slot, plans[slot].to()), Whole(ranks, 0, slot, plans[slot].from()))
        << slot;
}

TEST(RankPlan, BatchesOfRandomMovesArrive) {
  for (int seed = 0; seed < 400; seed += kSweepStride) {
    Generator random(seed);
    const PlanOptions options{random.RandomHosts(kRanks), seed % 2 == 0 ? 1 << 10 : 1 << 20};
    std::vector<Plan> plans;
    std::string moves;
    for (int i = 0; i <= seed % 3; ++i) {
      const Move move = random.RandomMove(kRanks);
      plans.push_back(OrThrow(Plan::Create(move.shape, DType::kF64, move.from, move.to, options)));
      moves += move.ToString() + "\n";
    }
    SCOPED_TRACE(moves);
    CheckBatch(plans);
  }
}

TEST(RankPlan, RoundsKeepToTheBudget) {
  constexpr int64_t kBudget = 1 << 20;
  const std::vector plans(2, OrThrow(Plan::Create({256, 256}, DType::kF64, L("a=4:P"),
                                                  L("b=4@2:S(1)"), {.memory_budget = kBudget})));
  CheckBatch(plans);
  const RankPlan own = OrThrow(RankPlan::Create(plans, 2));
  for (const RankPlan::Round& round : own.rounds) {
    int64_t bytes = 0;
    for (const RankPlan::Send& send : round.sends) bytes += send.bytes;
    for (const RankPlan::Receive& receive : round.receives) bytes += receive.bytes;
    EXPECT_LE(bytes, kBudget / 2);
  }
}

TEST(RankPlan, LeavesNativeCollectivesToTheCallerIfAsked) {
  const auto plan = [](int64_t rows, const char* from, const char* to) {
    return OrThrow(Plan::Create({rows}, DType::kF64, L(from), L(to)));
  };
  const std::vector plans = {plan(5, "a=4:S(0)", "a=4:R"), plan(8, "a=4:P", "a=4:S(0)")};
  const RankPlan own = OrThrow(RankPlan::Create(plans, 1, {.world_size_for_collectives = 4}));
  ASSERT_EQ(own.collectives.size(), 1);
  EXPECT_EQ(own.collectives[0].kind, Exchange::Collective::kReduceScatter);
  EXPECT_EQ(own.collectives[0].to.index, 1);
  // The uneven gather stays messages.
  ASSERT_EQ(own.rounds.size(), 1);
  EXPECT_EQ(own.rounds[0].writes.size(), 3);
  EXPECT_TRUE(FailsWith(RankPlan::Create(plans, -1), "ranks count from 0"));
}

TEST(RankPlan, KeepsReductionsThatALibraryWouldGetWrong) {
  const auto is_native = [](DType dtype, const char* from, const char* to) {
    const std::vector plans = {OrThrow(Plan::Create({8}, dtype, L(from), L(to)))};
    const RankPlan own = OrThrow(RankPlan::Create(plans, 1, {.world_size_for_collectives = 4}));
    EXPECT_NE(own.collectives.empty(), own.rounds.empty());
    return own.rounds.empty();
  };
  using enum DType;
  for (DType dtype : kAllDTypes) {
    SCOPED_TRACE(ToString(dtype));
    const auto is_among = [&](const std::set<DType>& dtypes) { return dtypes.contains(dtype); };
    EXPECT_TRUE(is_native(dtype, "a=4:S(0)", "a=4:R"));
    for (const char* to : {"a=4:R", "a=4:S(0)"}) {
      EXPECT_EQ(is_native(dtype, "a=4:P", to), is_among({kF64, kF32, kBF16, kI64, kI32, kI8, kU8}));
      for (const char* from : {"a=4:P(max)", "a=4:P(min)"})
        EXPECT_EQ(is_native(dtype, from, to), is_among({kI64, kI32, kI8, kU8}));
    }
  }
}

}  // namespace
}  // namespace dtensor::testing
