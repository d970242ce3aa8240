#pragma once

#include "dtensor/dtensor/distributed_tensor.h"

namespace dtensor::ops {

// Whether some ranks hold the same elements other than along a Replicate or Partial axis.
bool RepeatsShards(const BoundLayout& layout);

// A bit for each mesh axis of several ranks that is Replicate.
uint32_t ReplicatedAxes(const Layout& layout);

// Collective if `x` has replicas. Whether they hold the same floats, but for what rounding
// explains. Every rank of the layout gets the same answer. Throws Error.
bool ReplicasAgree(const DTensor& x);

}  // namespace dtensor::ops
