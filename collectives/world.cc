#include "dtensor/collectives/world.h"

#include "absl/strings/str_cat.h"
#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/internal/transport.h"

namespace dtensor {

World::World(std::unique_ptr<Transport> transport, WorldOptions options)
    : options_(std::move(options)),
      communicator_(std::move(transport)),
      rank_(communicator_.rank()),
      ranks_(Indices(communicator_.size())) {}

std::string World::ToString() const {
  return absl::StrCat("rank ", rank(), " of ", size(), " on ",
                      Counted(std::ssize(hosts().Partition(ranks_)), "host"), ", with ",
                      dtensor::ToString(backend()), " on ", device().ToString());
}

}  // namespace dtensor
