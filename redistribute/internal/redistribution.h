#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "dtensor/collectives/world.h"
#include "dtensor/placement/bound_layout.h"

namespace dtensor {

// One rank's share of the plans for a batch of tensors, as one exchange that is ready to run.
struct Redistribution : std::enable_shared_from_this<Redistribution> {
  struct Request {
    const BoundLayout* from;
    const Layout* to;
    DType dtype;
  };

  struct Item {
    BoundLayout from;
    Layout requested;
    DType dtype;
    BoundLayout to;
    // Its input and output in the exchange, or kShared if the result is the source itself.
    int slot;
  };
  static constexpr int kShared = -1;

  // Plans on first use, and afterwards answers from the world's cache without allocating.
  // With `may_share`, tensors that stay as they are get no slot.
  static absl::StatusOr<std::shared_ptr<const Redistribution>> Find(
      World& world, absl::Span<const Request> requests, bool may_share);

  // Null if it isn't cached. Valid until the next Find.
  static const Redistribution* FindCached(World& world, absl::Span<const Request> requests,
                                          bool may_share);

  std::vector<Item> items;
  bool may_share = false;
  std::shared_ptr<const PreparedExchange> exchange;
};

// Refuses a layout that names a rank outside the world.
absl::Status CheckRanksInWorld(const Layout& layout, const World& world);

}  // namespace dtensor
