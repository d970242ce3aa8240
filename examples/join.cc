// Runs unchanged alone, or under dtensor launch, mpirun, torchrun or srun, on CPUs or on GPUs.

#include <iostream>
#include <string>

#include "dtensor/dtensor.h"

int main() try {
  using namespace dtensor;
  const std::unique_ptr<World> world = OrThrow(JoinWorld());
  const Layout addends = OrThrow(Layout::Parse("dp=" + std::to_string(world->size()) + ":P"));
  const Tensor own = Tensor::Full({8}, world->rank() + 1, DType::kF32, world->allocator());
  const DTensor gradient = OrThrow(DTensor::FromLocal(*world, own, addends, {8}));
  const DTensor shards = OrThrow(gradient.Redistribute({Shard{0}}));
  std::cout << shards.local().ValuesToString() + "\n";
  OrThrow(world->Synchronize());
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string(error.what()) + "\n";
  return 1;
}
