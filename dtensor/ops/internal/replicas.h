#pragma once

#include "dtensor/dtensor/distributed_tensor.h"

namespace dtensor::ops {

// Whether some ranks hold the same elements other than along a Replicate or Partial axis.
bool RepeatsShards(const BoundLayout& layout);

// A bit for each mesh axis of several ranks that is Replicate.
uint32_t ReplicatedAxes(const Layout& layout);

// A bit for each mesh axis along which some of `ranks` lie apart.
uint32_t AxesSpanned(const DeviceMesh& mesh, absl::Span<const int> ranks);

// Collective if `x` has replicas. Whether they hold the same floats, but for what rounding
// explains. Every rank of the layout gets the same answer. Throws Error.
bool ReplicasAgree(const DTensor& x);

// For a gradient that ToLocal took to be the same on all replicas, and that isn't.
[[noreturn]] void FailDifferentWork(std::string_view evidence);
inline constexpr std::string_view kPartsComeFromReplica =
    "the ranks' parts come from ToLocal of a replica, whose gradient would be left unsummed";

}  // namespace dtensor::ops
