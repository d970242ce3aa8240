#include <iostream>

#include "dtensor/dtensor.h"

int main() {
  using namespace dtensor;
  const absl::Status status = RunRanks(2, [](World& world) {
    const Layout rows = OrThrow(Layout::Parse("tp=2:S(0)"));
    const Tensor whole = Tensor::Iota({4, 6}, DType::kF32);
    const DTensor by_rows = OrThrow(DTensor::Distribute(world, whole, rows));
    const DTensor by_columns = OrThrow(by_rows.Redistribute({Shard{1}}));
    if (world.rank() == 1) std::cout << by_columns << '\n';
  });
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
