#include "dtensor/placement/flat_offsets.h"

#include <algorithm>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor {
namespace {

absl::Status CheckOffsets(absl::Span<const int64_t> offsets, int64_t num_elements) {
  if (offsets.empty() || offsets.front() != 0 || !std::ranges::is_sorted(offsets)) {
    return Invalid("flat offsets must start at 0 and never decrease");
  }
  if (offsets.back() <= num_elements) return absl::OkStatus();
  return Invalid("flat offset ", offsets.back(), " passes the tensor's ",
                 Counted(num_elements, "element"), "; use offsets up to ", num_elements);
}

}  // namespace

absl::StatusOr<std::vector<int64_t>> FlatOffsets(const FlatSpec& spec, int64_t num_elements) {
  DT_RETURN_IF_ERROR(Layout::Create(spec).status());
  DT_RETURN_IF_ERROR(CheckShape({num_elements}));
  std::vector<int64_t> offsets = spec.offsets;
  for (size_t index = offsets.size(); index < spec.ranks.size(); ++index) {
    offsets.push_back(
        ChunkPart(num_elements, std::ssize(spec.ranks), static_cast<int64_t>(index)).begin);
  }
  DT_RETURN_IF_ERROR(CheckOffsets(offsets, num_elements));
  return offsets;
}

absl::StatusOr<SplitSizes> FlatSplitSizes(absl::Span<const int64_t> from_offsets,
                                          absl::Span<const int64_t> to_offsets,
                                          int64_t num_elements, int index) {
  DT_RETURN_IF_ERROR(CheckOffsets(from_offsets, num_elements));
  DT_RETURN_IF_ERROR(CheckOffsets(to_offsets, num_elements));
  const int count = static_cast<int>(from_offsets.size());
  if (std::ssize(to_offsets) != count) {
    return Invalid("the lists have ", count, " and ", to_offsets.size(),
                   " offsets; give one per rank in both");
  }
  if (index < 0 || index >= count) {
    return Invalid("position ", index, " is outside a group of ", Counted(count, "rank"));
  }
  const auto shared = [&](int sender, int receiver) {
    const int64_t end = std::min(sender + 1 < count ? from_offsets[sender + 1] : num_elements,
                                 receiver + 1 < count ? to_offsets[receiver + 1] : num_elements);
    return std::max<int64_t>(0, end - std::max(from_offsets[sender], to_offsets[receiver]));
  };
  SplitSizes sizes;
  for (int peer = 0; peer < count; ++peer) {
    sizes.input_split_sizes.push_back(shared(index, peer));
    sizes.output_split_sizes.push_back(shared(peer, index));
  }
  return sizes;
}

}  // namespace dtensor
