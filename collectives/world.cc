#include "dtensor/collectives/world.h"

#include <numeric>

#include "dtensor/collectives/transport.h"

namespace dtensor {

World::World(std::unique_ptr<Transport> transport, WorldOptions options)
    : options_(std::move(options)),
      communicator_(std::move(transport)),
      rank_(communicator_.rank()),
      ranks_(communicator_.size()) {
  std::iota(ranks_.begin(), ranks_.end(), 0);
}

}  // namespace dtensor
