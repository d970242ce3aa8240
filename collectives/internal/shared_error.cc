#include "dtensor/collectives/internal/shared_error.h"

#include <algorithm>

#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"

namespace dtensor {

absl::Status FailTogether(World& world, std::vector<int> ranks, const absl::Status& error) {
  DT_RETURN_IF_ERROR(world.status());
  if (std::ranges::find(ranks, world.rank()) == ranks.end()) return error;
  std::erase_if(ranks, [&](int rank) { return rank < 0 || rank >= world.size(); });
  // Members' messages may quote their own shapes, so only the kind of error is compared.
  DT_ASSIGN_OR_RETURN(
      const auto meeting,
      world.communicator().Prepare(
          {.description = absl::StrCat("a call that failed (", error.message(), ")"),
           .fingerprint = Hasher().AddBytes("failure").Add(error.code()).value(),
           .phases = {{.meet = std::move(ranks)}}}));
  DT_RETURN_IF_ERROR(world.communicator().Run(*meeting, {}, {}));
  return error;
}

}  // namespace dtensor
