#include "dtensor/sync/internal/relay.h"

#include <algorithm>

#include "dtensor/base/status_util.h"

namespace dtensor::sync {

Relay::Relay(World& world, const std::vector<Target>& targets) {
  std::vector<const Target*> shared;
  for (const Target& target : targets) {
    if (target.replicas.size() > 1) shared.push_back(&target);
  }
  std::ranges::sort(shared, {},
                    [](const Target* one) { return std::pair(one->twin, one->Fingerprint()); });
  for (const Target* target : shared) {
    Batch& batch = batches_[target->replicas];
    for (size_t position = 0; position < target->replicas.size(); ++position) {
      const Range rows = target->ShareOf(position);
      if (rows.empty()) continue;
      const Tensor share = target->IsSharedOutByRows()
                               ? target->local.Slice(0, rows.begin, rows.end)
                               : target->local;
      const Tensor nothing = Tensor::Empty({0}, share.dtype(), share.allocator());
      const int owner = target->replicas[position];
      std::vector<int> others = target->replicas;
      std::erase(others, owner);
      const auto on = [&](std::vector<int> ranks, bool has_it) {
        return OrThrow(DTensor::FromLocal(world, has_it ? share : nothing,
                                          OrThrow(Layout::Replicated(std::move(ranks))),
                                          share.shape()));
      };
      batch.from.push_back(on({owner}, owner == world.rank()));
      batch.to.push_back(on(std::move(others), owner != world.rank()));
      if (owner != world.rank()) bytes_ += share.num_bytes();
    }
  }
}

absl::Status Relay::Run() const {
  const NoGradScope no_grad;
  for (const auto& [ranks, batch] : batches_)
    DT_RETURN_IF_ERROR(RedistributeInto(batch.from, batch.to));
  return absl::OkStatus();
}

}  // namespace dtensor::sync
