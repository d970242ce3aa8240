#pragma once

#include <optional>

#include "dtensor/dtensor/distributed_tensor.h"

namespace dtensor::ops {

// What errors call them.
enum class IdKind : uint8_t { kToken, kIndex };

// Fails for an id outside 0 to `limit`, in an operator that also takes `other`. No rank could
// otherwise tell it from another rank's.
//
// Ids on the host are checked at once. Those on a GPU are checked by a kernel, so the world fails
// later: at the next check, or when the host next reads from that GPU. Meanwhile the operator must
// give NaN for the id, since other ranks may read what follows from it.
void CheckIds(const DTensor& ids, const DTensor& other, IdKind kind, int64_t limit,
              std::optional<int64_t> ignored = std::nullopt);

}  // namespace dtensor::ops
