#include "dtensor/checkpoint/reading.h"

#include "dtensor/checkpoint/formats/ranks_format.h"
#include "dtensor/checkpoint/models/layout_chooser.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::checkpoint {

Stream StreamOf(const Item& item, const Box& box, int buffers) {
  Stream stream{box, item.type->size(), item.values->hints()};
  stream.hints.scratch_bytes += buffers * item.type->size();
  return stream;
}

absl::Status FillTensors(const std::vector<Fill>& fills, Tally* tally, StreamingOptions options) {
  std::vector<Stream> streams;
  streams.reserve(fills.size());
  for (const Fill& fill : fills) {
    const bool is_on_host = fill.to.device().is_cpu();
    // A GPU's current stream belongs to the calling thread.
    if (!is_on_host) options.threads = 1;
    streams.push_back(StreamOf(*fill.item, fill.box, is_on_host ? 0 : 1));
  }
  return Streamer(std::move(streams), std::move(options))
      .Run([&](int index, const Box& slab, Workspace& workspace) {
        const Fill& fill = fills[index];
        const Reading reading{workspace, tally, fill.counts, /*compares_replicas=*/false};
        const DType dtype = fill.to.dtype();
        if (fill.to.device().is_cpu()) {
          return fill.item->values->Read(
              slab, View{fill.to.bytes(), fill.to.strides(), dtype}.Part(slab, fill.box), reading);
        }
        const Workspace::Buffer buffer(workspace, slab.volume() * SizeOf(dtype));
        DT_RETURN_IF_ERROR(
            fill.item->values->Read(slab, View::Packed(buffer.data(), slab, dtype), reading));
        Box inside = slab;
        for (int dim = 0; dim < slab.ndim(); ++dim) inside.offsets[dim] -= fill.box.offsets[dim];
        fill.to.Slice(inside).CopyFrom(OrThrow(Tensor::Borrow(buffer.data(), slab.sizes, dtype)));
        return absl::OkStatus();
      });
}

absl::StatusOr<const Item*> FindReadable(const Contents& contents, std::string_view name) {
  const Item* item = FindItem(contents.items, name);
  if (item == nullptr || !item->is_tensor()) {
    return absl::NotFoundError("the checkpoint has no tensor " + Quoted(name));
  }
  DT_RETURN_IF_ERROR(item->problem);
  return item;
}

absl::Status CheckReadable(const Contents& contents) {
  for (const Item& item : contents.items) DT_RETURN_IF_ERROR(item.problem);
  return absl::OkStatus();
}

absl::Status CheckLayoutWasNeeded(const OpenOptions& options, Contents& contents) {
  if (!options.from || contents.format == kBareRanksFormat) return absl::OkStatus();
  DT_ASSIGN_OR_RETURN(const LayoutChooser chooser, LayoutChooser::Load(*options.from, "--from"));
  if (contents.format == "ranks" || contents.format == "dcp" || contents.shapes_are_inferred) {
    contents.warnings.emplace_back(
        "--from is not used, since the checkpoint records where its parts go");
  } else if (chooser.Ranks().size() > 1) {
    return Invalid("--from describes a file for each of ", chooser.Ranks().size(),
                   " ranks, but the source has whole tensors; leave it out, or name the folder of "
                   "the ranks' files");
  }
  return absl::OkStatus();
}

}  // namespace dtensor::checkpoint
