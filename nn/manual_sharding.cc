#include "dtensor/nn/manual_sharding.h"

#include "dtensor/collectives/collectives.h"
#include "dtensor/dtensor/cause.h"
#include "dtensor/dtensor/ops/mesh_group.h"

namespace dtensor::nn {

void SyncSharedParameters(Module& module, const ManualSharding& sharding) {
  const OperationScope scope("SyncSharedParameters");
  for (const auto& [name, parameter] : module.Parameters()) {
    if (parameter->layout()) continue;
    const MeshGroup group(module.world(), sharding.mesh, sharding.AxesSharing(*parameter));
    const absl::Status copied =
        Broadcast(module.world(), group.ranks(), parameter->value().local(), group.ranks()[0]);
    OrThrow(WithContext(copied, name));
  }
}

void SumSharedGradients(Module& module, const DeviceMesh& mesh) {
  const OperationScope scope("SumSharedGradients");
  World& world = module.world();
  for (const auto& [name, parameter] : module.Parameters()) {
    if (parameter->layout() || !parameter->is_trainable() ||
        parameter->gradient_summed_over.empty())
      continue;
    // Another rank may have used what this one didn't.
    if (!parameter->grad()) {
      parameter->value().SetGrad(DTensor::Local(
          world, Tensor::Zeros(parameter->shape(), parameter->dtype(), world.allocator())));
    }
    const MeshGroup group(world, mesh, parameter->gradient_summed_over);
    OrThrow(WithContext(AllReduceInPlace(world, group.ranks(), parameter->grad()->local()), name));
  }
}

}  // namespace dtensor::nn
