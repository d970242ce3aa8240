#include "dtensor/redistribute/flat_reshard.h"

#include <algorithm>
#include <numeric>

#include "dtensor/tensor/status_util.h"

namespace dtensor {

absl::StatusOr<Tensor> ReshardFlat(World& world, Group group, const Tensor& local,
                                   absl::Span<const int64_t> from_offsets,
                                   absl::Span<const int64_t> to_offsets, int64_t num_elements) {
  if (from_offsets.size() != group.size()) {
    return Invalid("there are ", from_offsets.size(), " offsets for a group of ", group.size(),
                   "; give one per member");
  }
  const int index = static_cast<int>(std::ranges::find(group, world.rank()) - group.begin());
  if (index == std::ssize(group))
    return world.Poison(Invalid("ReshardFlat: this rank is not in the group"));
  DT_ASSIGN_OR_RETURN(const SplitSizes sizes,
                      FlatSplitSizes(from_offsets, to_offsets, num_elements, index));
  const Shape expected = {
      std::reduce(sizes.input_split_sizes.begin(), sizes.input_split_sizes.end())};
  if (local.shape() != expected) {
    return world.Poison(Invalid("ReshardFlat: the local tensor has shape ",
                                ShapeToString(local.shape()), ", but the offsets give this rank ",
                                ShapeToString(expected)));
  }
  return AllToAllSingle(world, group, local, sizes.input_split_sizes, sizes.output_split_sizes);
}

}  // namespace dtensor
