// DTensor::Redistribute on the cases of cases.h.

#include <hwy/targets.h>

#include "dtensor/bench/cases.h"
#include "dtensor/bench/suites.h"

namespace dtensor::bench {
namespace {

Layout LayoutOf(Held held) {
  constexpr const char* kLayouts[] = {"x=2:S(0)", "x=2:S(1)", "x=2:R", "x=2:P"};
  return OrThrow(Layout::Parse(kLayouts[static_cast<int>(held)]));
}

// The call allocates its result.
std::vector<double> TimeInArena(World& world, const Case& which, int64_t side) {
  const DTensor source =
      OrThrow(DTensor::Empty(world, {side, side}, DType::kF32, LayoutOf(which.from)));
  const Layout target = LayoutOf(which.to);
  std::optional<DTensor> result;
  return TimeCase(
      which, side, world.rank(), source.local().data<float>(), BarrierOf(world),
      [&] { return result.emplace(OrThrow(source.Redistribute(target))).local().data<float>(); },
      [&] { result.reset(); });
}

std::vector<double> TimePrepared(World& world, const Case& which, int64_t side) {
  const auto empty = [&](Held held) {
    return OrThrow(DTensor::Empty(world, {side, side}, DType::kF32, LayoutOf(held)));
  };
  const DTensor source = empty(which.from), result = empty(which.to);
  const PreparedMove move = OrThrow(PreparedMove::Create(source, result));
  const float* const values = result.local().data<float>();
  return TimeCase(which, side, world.rank(), source.local().data<float>(), BarrierOf(world), [&] {
    OrThrow(move.Run());
    return values;
  });
}

// From one std::vector to another, as Open MPI has them.
template <bool kIsPrepared>
std::vector<double> TimeInVectors(World& world, const Case& which, int64_t side) {
  std::vector<float> from(side * side), to(side * side);
  const auto borrowed = [&](std::vector<float>& values, Held held) {
    const Part part(held, side, world.rank());
    const Tensor local =
        OrThrow(Tensor::Borrow(values.data(), {part.rows, part.columns}, DType::kF32));
    return OrThrow(DTensor::FromLocal(world, local, LayoutOf(held), {side, side}));
  };
  const DTensor source = borrowed(from, which.from), result = borrowed(to, which.to);
  const PreparedMove move = OrThrow(PreparedMove::Create(source, result));
  return TimeCase(which, side, world.rank(), from.data(), BarrierOf(world), [&] {
    OrThrow(kIsPrepared ? move.Run() : source.RedistributeInto(result));
    return to.data();
  });
}

void MeasureEachCase(const std::vector<int64_t>& sides, decltype(TimeInArena) time,
                     const char* contender) {
  OnRanks(2, [&](World& world) {
    for (const int64_t side : sides) {
      for (const Case& which : kCases) {
        ReportSlowest(world, MeasurementOf(which, side, contender), time(world, which, side));
      }
    }
  });
}

}  // namespace

void MeasureCases(const std::vector<int64_t>& sides) {
  MeasureEachCase(sides, TimeInArena, "dtensor");
}

void MeasurePreparedCases(const std::vector<int64_t>& sides) {
  MeasureEachCase(sides, TimePrepared, "dtensor, prepared");
  MeasureEachCase(sides, TimeInVectors<true>, "dtensor, caller's memory, prepared");
}

void MeasureCasesOnCallersMemory(const std::vector<int64_t>& sides) {
  MeasureEachCase(sides, TimeInVectors<false>, "dtensor, caller's memory");
}

void MeasureCasesWithAvx2(const std::vector<int64_t>& sides) {
  // Better targets have lower bits.
  hwy::DisableTargets(HWY_AVX2 - 1);
  MeasureEachCase(sides, TimeInArena, "dtensor, AVX2");
}

}  // namespace dtensor::bench
