#include "dtensor/collectives/store.h"

#include "dtensor/base/internal/deadline.h"
#include "dtensor/base/status_util.h"

namespace dtensor {

absl::Status Store::Wait(absl::Span<const std::string> keys, Timeout timeout) {
  const Deadline deadline(timeout);
  for (const std::string& key : keys) DT_RETURN_IF_ERROR(Get(key, deadline.left()).status());
  return absl::OkStatus();
}

}  // namespace dtensor
