#pragma once

#include <memory>

#include "dtensor/collectives/shm/segment.h"
#include "dtensor/collectives/transport.h"
#include "dtensor/collectives/world.h"

namespace dtensor::shm {

// Joins `segment` as `rank`, from a process or a thread. `cores` are shared by all of its ranks.
std::unique_ptr<Transport> MakeTransport(std::shared_ptr<Segment> segment, int rank, int cores,
                                         const WorldOptions& options);

}  // namespace dtensor::shm
