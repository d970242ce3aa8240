#include "dtensor/collectives/world.h"

#include <numeric>

#include "absl/strings/str_cat.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/internal/transport.h"

namespace dtensor {

World::World(std::unique_ptr<Transport> transport, WorldOptions options)
    : options_(std::move(options)),
      communicator_(std::move(transport)),
      rank_(communicator_.rank()),
      ranks_(communicator_.size()) {
  std::iota(ranks_.begin(), ranks_.end(), 0);
}

std::string World::ToString() const {
  return absl::StrCat("rank ", rank(), " of ", size(), " on ",
                      Counted(std::ssize(hosts().Partition(ranks_)), "host"), ", with ",
                      dtensor::ToString(backend()), " on ", device().ToString());
}

}  // namespace dtensor
