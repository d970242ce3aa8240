#include "dtensor/redistribute/flat_reshard.h"

#include <algorithm>
#include <numeric>

#include "dtensor/base/status_util.h"
#include "dtensor/collectives/internal/shared_error.h"

namespace dtensor {

absl::StatusOr<Tensor> ReshardFlat(World& world, GroupView group, const Tensor& local,
                                   absl::Span<const int64_t> from_offsets,
                                   absl::Span<const int64_t> to_offsets, int64_t num_elements) {
  const int index = static_cast<int>(std::ranges::find(group, world.rank()) - group.begin());
  if (index == std::ssize(group)) {
    return world.Poison(Invalid("ReshardFlat: this rank is not in the group"));
  }
  const absl::StatusOr<SplitSizes> sizes =
      from_offsets.size() == group.size()
          ? FlatSplitSizes(from_offsets, to_offsets, num_elements, index)
          : Invalid("there are ", from_offsets.size(), " offsets for a group of ", group.size(),
                    "; give one per member");
  if (!sizes.ok()) return FailTogether(world, {group.begin(), group.end()}, sizes.status());
  const Shape expected = {
      std::reduce(sizes->input_split_sizes.begin(), sizes->input_split_sizes.end())};
  if (local.shape() != expected) {
    return world.Poison(Invalid("ReshardFlat: the local tensor has shape ",
                                ShapeToString(local.shape()), ", but the offsets give this rank ",
                                ShapeToString(expected)));
  }
  return AllToAllSingle(world, group, local, sizes->input_split_sizes, sizes->output_split_sizes);
}

}  // namespace dtensor
