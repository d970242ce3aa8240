#include "dtensor/checkpoint/internal/storage/slab_writer.h"

#include <algorithm>

#include "dtensor/base/status_util.h"
#include "dtensor/checkpoint/internal/storage/strided_read.h"

namespace dtensor::checkpoint {
namespace {

struct Fragment {
  int extent;
  int64_t start;
  Box box;
  const Dims* strides;
};

// Writes fragments that together fill `count` elements of one extent.
absl::Status WriteRun(const SlabWriter& writer, absl::Span<const Fragment> run, int64_t count,
                      const Box& slab, const View& values, Workspace& workspace) {
  const Fragment& first = run.front();
  const int64_t element_bytes = values.element_bytes;
  const int64_t bytes = count * element_bytes;
  const bool is_packed = run.size() == 1 && IsContiguous(first.box.sizes, values.strides.data());
  const Workspace::Buffer buffer(workspace, is_packed ? 0 : bytes);
  for (size_t i = 0; i < run.size() && !is_packed; ++i) {
    View{buffer.data() + (run[i].start - first.start) * element_bytes, *run[i].strides,
         element_bytes}
        .CopyFrom(values.Part(run[i].box, slab), run[i].box.sizes);
  }
  const std::byte* data = is_packed ? values.Part(first.box, slab).data : buffer.data();
  const int64_t offset = first.start * element_bytes;
  if (writer.checksums != nullptr) writer.checksums->Add(first.extent, offset, data, bytes, bytes);
  return writer.store.Write(first.extent, offset, bytes, data, writer.start_syncing);
}

}  // namespace

absl::Status SlabWriter::Write(const Destination& destination, const Box& slab, const View& values,
                               Workspace& workspace) const {
  std::vector<Fragment> fragments;
  destination.map->ForEachSpot(slab, [&](const PartMap::Spot& spot, const Box& box, int64_t start) {
    const int extent = destination.extents[spot.part];
    if (extent >= 0) fragments.push_back({extent, start, box, &spot.strides});
  });
  std::ranges::sort(fragments, {}, [](auto& one) { return std::pair(one.extent, one.start); });

  // The sections of a fused weight interleave in a part's rows, so fragments are gathered until
  // they leave no gap.
  size_t first = 0;
  int64_t count = 0;
  int64_t end = 0;
  for (size_t i = 0; i < fragments.size(); ++i) {
    const Fragment& fragment = fragments[i];
    if (fragment.extent != fragments[first].extent) break;
    count += fragment.box.volume();
    end = std::max(end, fragment.start + SpanOf(fragment.box.sizes, *fragment.strides));
    if (count != end - fragments[first].start) continue;
    DT_RETURN_IF_ERROR(
        WriteRun(*this, {&fragments[first], i + 1 - first}, count, slab, values, workspace));
    first = i + 1;
    count = end = 0;
  }
  if (first == fragments.size()) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("the slab ", slab.ToString(), " of ",
                                          store.TensorOf(fragments[first].extent),
                                          " is not made of whole runs"));
}

}  // namespace dtensor::checkpoint
