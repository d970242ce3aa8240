#include "dtensor/testing/redistribute_checker.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "dtensor/collectives/collectives.h"
#include "dtensor/redistribute/internal/pattern.h"
#include "dtensor/redistribute/plan_report.h"
#include "dtensor/testing/dense_reference.h"
#include "dtensor/testing/ranks.h"

namespace dtensor::testing {
namespace {

double AddendValue(int64_t element, int addend, Reduction reduction) {
  const auto sign = (element + addend) % 2 == 0 ? 1.0 : -1.0;
  if (reduction == Reduction::kProd) {
    return sign * static_cast<double>(addend == 0 ? element + 1 : 1 + (element + addend) % 3);
  }
  // Every count of addends up to 8 divides 840, so that averages are exact.
  const int64_t scale = reduction == Reduction::kAvg ? 840 : 1;
  return sign *
         static_cast<double>(scale * (1 + element + (element * 7 + addend * 131) % 17 * addend));
}

Reduction ReductionOf(const Layout& layout) { return layout.reduction().value_or(Reduction::kSum); }

}  // namespace

Tensor MakeLocal(World& world, DimsView shape, DType dtype, Memory memory) {
  Allocator& allocator = memory == Memory::kHeap || memory == Memory::kHeapStrided
                             ? HeapAllocator()
                             : world.allocator();
  if (memory == Memory::kArena || memory == Memory::kHeap || shape.empty()) {
    return Tensor::Full(shape, 99, dtype, allocator);
  }
  Shape padded(shape.begin(), shape.end());
  std::swap(padded.front(), padded.back());
  Box inner{Dims(padded.size(), 1), padded};
  for (int64_t& size : padded) size += 2;
  if (shape.size() > 1) {
    return Tensor::Full(padded, 99, dtype, allocator).Slice(inner).Transpose(0, -1);
  }
  const Tensor wide = Tensor::Full({3 * shape[0]}, 99, dtype, allocator);
  return OrThrow(Tensor::Borrow(wide.bytes(), shape, dtype,
                                {.strides = {3}, .device = wide.device(), .release = [wide] {}}));
}

DTensor MakeSource(World& world, const Move& move, DType dtype, Memory memory) {
  const DenseLayout dense(move.from, move.shape);
  const auto held = dense.by_rank.find(world.rank());
  const DenseShard shard =
      held != dense.by_rank.end() ? held->second : DenseShard{.local_shape = {0}};
  std::vector<double> values(shard.elements.size());
  std::ranges::transform(shard.elements, values.begin(), [&](int64_t element) {
    return AddendValue(element, shard.addend, ReductionOf(move.from));
  });
  const Tensor local = MakeLocal(world, shard.local_shape, dtype, memory);
  local.CopyFrom(Tensor::FromVector(shard.local_shape, values).To(dtype));
  return OrThrow(DTensor::FromLocal(world, local, move.from, move.shape));
}

bool HoldsSource(const DTensor& result, const Move& move) {
  World& world = result.world();
  const DenseLayout from(move.from, move.shape);
  const DenseLayout to(move.to, move.shape);
  const auto own = to.by_rank.find(world.rank());
  EXPECT_EQ(result.local().shape(),
            DimsView(own != to.by_rank.end() ? own->second.local_shape : std::vector<int64_t>{0}));
  std::vector<int64_t> counts(world.size());
  for (const auto& [rank, shard] : to.by_rank) counts[rank] = std::ssize(shard.elements);
  const Tensor flat = result.local().To(DType::kF64).Reshape({result.local().num_elements()});
  const std::vector<double> gathered =
      OrThrow(AllGather(world, world.ranks(), flat, 0, counts)).ToVector<double>();

  std::vector<std::map<int, double>> addends(to.num_elements);
  auto next = gathered.begin();
  for (const auto& [rank, shard] : to.by_rank) {
    for (const int64_t element : shard.elements) {
      if (addends[element].try_emplace(shard.addend, *next).first->second != *next) return false;
      ++next;
    }
  }
  for (int64_t element = 0; element < to.num_elements; ++element) {
    std::vector<double> before(from.addends);
    std::vector<double> after(to.addends);
    for (int addend = 0; addend < from.addends; ++addend) {
      before[addend] = AddendValue(element, addend, ReductionOf(move.from));
    }
    for (int addend = 0; addend < to.addends; ++addend) after[addend] = addends[element].at(addend);
    if (ReduceDense(before, ReductionOf(move.from)) != ReduceDense(after, ReductionOf(move.to)))
      return false;
  }
  return true;
}

bool RedistributesCorrectly(World& world, const Move& move, DType dtype, Memory memory) {
  const DTensor source = MakeSource(world, move, dtype, memory);
  const CommunicatorStats before = world.stats();
  const DTensor result = [&] {
    if (memory == Memory::kArena) return OrThrow(source.Redistribute(move.to));
    const Shape local_shape =
        OrThrow(BoundLayout::Create(move.to, move.shape)).LocalShape(world.rank());
    DTensor output = OrThrow(DTensor::FromLocal(world, MakeLocal(world, local_shape, dtype, memory),
                                                move.to, move.shape));
    OrThrow(source.RedistributeInto(output));
    return output;
  }();
  const Tensor own_bytes =
      Tensor::FromVector<int64_t>({2},
                                  {world.stats().bytes_received - before.bytes_received,
                                   world.stats().cross_host_bytes - before.cross_host_bytes},
                                  world.allocator());
  const auto totals = OrThrow(AllReduce(world, world.ranks(), own_bytes)).ToVector<int64_t>();
  const int64_t bytes = totals[0];
  if (!HoldsSource(result, move)) return false;

  const Plan plan =
      OrThrow(Plan::Create(move.shape, dtype, move.from, move.to, {.hosts = world.hosts()}));
  const PlanSummary summary = OrThrow(PlanReport::Create({plan})).summary;
  EXPECT_EQ(bytes, summary.bytes_received) << move.ToString();
  EXPECT_EQ(totals[1], HasNetwork(world) ? summary.cross_host_bytes : 0) << move.ToString();
  const bool has_one_host = world.hosts().Partition(world.ranks()).size() == 1;
  if (!move.to.reduction() &&
      (has_one_host ||
       !(move.from.reduction() || (plan.saves_messages() && plan.pattern().is_all_to_all)))) {
    EXPECT_EQ(bytes,
              BruteForceBound({move.from, move.shape}, {move.to, move.shape}) * SizeOf(dtype))
        << move.ToString();
  }
  return true;
}

}  // namespace dtensor::testing
