#pragma once

#include <string>
#include <vector>

#include "dtensor/nn/module.h"

#pragma GCC visibility push(default)

// For models sharded by hand, whose parameters are local tensors, marked with the mesh axes that
// share them (see Parameter). Parameters with a layout are skipped. These are collective, and throw
// Error.
namespace dtensor::nn {

struct ManualSharding {
  // The axes that share `parameter`.
  const std::vector<std::string>& AxesSharing(const Parameter& parameter) const {
    return parameter.shared_over ? *parameter.shared_over : model_axes;
  }

  DeviceMesh mesh;
  // Those that divide the model, and not the data.
  std::vector<std::string> model_axes;
};

// Overwrites each parameter with that of the first rank among those that share it. Ranks may
// mean an unmarked one as shards, so if its values differ it fails, and overwrites nothing.
void SyncSharedParameters(Module& module, const ManualSharding& sharding);

// Sums each gradient over its parameter's gradient_summed_over, once: a second call fails until the
// gradients are cleared. Then it checks them, as below. The model axes are those that
// SyncSharedParameters was given. Before that call they are "tp", "cp" and those that a mark names,
// or with no marks all axes; but never "dp", "fsdp" or "replica".
void SumSharedGradients(Module& module, const DeviceMesh& mesh);

// Internal. Fails if ranks that share the parameter along the model axes have different gradients,
// which would drive their copies apart.
void CheckSharedGradient(const NamedParameter& named, const ManualSharding& sharding);

}  // namespace dtensor::nn

#pragma GCC visibility pop
