// Times DTensor::Redistribute, which allocates its result, on the cases of cases.h.

#include <iostream>

#include "dtensor/bench/cases.h"
#include "dtensor/dtensor.h"

namespace dtensor::bench {
namespace {

Layout LayoutOf(Held held) {
  constexpr const char* kLayouts[] = {"x=2:S(0)", "x=2:S(1)", "x=2:R", "x=2:P"};
  return OrThrow(Layout::Parse(kLayouts[static_cast<int>(held)]));
}

void Measure(World& world, const Case& which, int64_t side) {
  const DTensor source =
      OrThrow(DTensor::Empty(world, {side, side}, DType::kF32, LayoutOf(which.from)));
  const Layout target = LayoutOf(which.to);
  std::optional<DTensor> result;
  const std::vector<double> times = TimeCase(
      which, side, world.rank(), source.local().data<float>(),
      [&] { OrThrow(Barrier(world, world.ranks())); },
      [&] {
        result.reset();
        return result.emplace(OrThrow(source.Redistribute(target))).local().data<float>();
      });
  if (times.empty()) {
    throw Error(absl::DataLossError(std::string("wrong result for ") + which.name));
  }
  const Tensor slowest = OrThrow(AllReduce(
      world, world.ranks(), Tensor::FromVector({std::ssize(times)}, times), Reduction::kMax));
  if (world.rank() == 0) Report("dtensor", which, side, slowest.ToVector<double>());
}

void MeasureAll(World& world, int64_t side) {
  for (const Case& which : kCases) Measure(world, which, side);
}

}  // namespace
}  // namespace dtensor::bench

int main(int argc, char** argv) {
  const int64_t side = dtensor::bench::SideFrom(argc, argv);
  const absl::Status status =
      dtensor::RunRanks(2, [&](dtensor::World& world) { dtensor::bench::MeasureAll(world, side); },
                        {.bind_to_cores = true});
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
