#include "dtensor/collectives/internal/host/membership.h"

#include <algorithm>

namespace dtensor {

cpu_set_t CoreShare::Allowed() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) CPU_ZERO(&allowed);
  return allowed;
}

CoreShare CoreShare::Of(const cpu_set_t& own, absl::Span<const cpu_set_t> all) {
  const auto sharers = std::ranges::count_if(all, [&](const cpu_set_t& other) {
    cpu_set_t both;
    CPU_AND(&both, &own, &other);
    return CPU_COUNT(&both) > 0;
  });
  return {std::max(1, CPU_COUNT(&own)), std::max(1, static_cast<int>(sharers))};
}

}  // namespace dtensor
