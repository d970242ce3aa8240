#include "dtensor/checkpoint/internal/reading.h"

#include <algorithm>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/ranks_format.h"
#include "dtensor/models/internal/layout_chooser.h"

namespace dtensor::checkpoint {

Stream StreamOf(const Item& item, const Box& box, int buffers) {
  Stream stream{box, item.type->size(), item.values->hints()};
  stream.hints.scratch_bytes += buffers * item.type->size();
  return stream;
}

absl::Status FillTensors(const Contents& contents, const std::vector<Fill>& fills,
                         Checksums* checksums, StreamingOptions options) {
  const FileSet& files = contents.store->files();
  const int64_t earlier_uses = files.uses();
  // Our own replicas were written from one copy, which their checksums vouch for.
  const bool compares_replicas = checksums != nullptr && contents.format != "ranks";
  // The tensors are in memory beyond the budget, and so may the chunks that they come from be.
  const SourceCosts costs = contents.store->costs();
  options.memory_budget = std::max(options.memory_budget, LeastBudgetFor(costs));
  std::vector<Stream> streams;
  streams.reserve(fills.size());
  for (const Fill& fill : fills) {
    const bool is_on_host = fill.to.device().is_cpu();
    // A GPU's current stream belongs to the calling thread.
    if (!is_on_host) options.threads = 1;
    streams.push_back(StreamOf(*fill.item, fill.box, is_on_host ? 0 : 1));
  }
  absl::Status status =
      Streamer(std::move(streams), std::move(options), costs)
          .Run([&](int index, const Box& slab, Workspace& workspace) {
            const Fill& fill = fills[index];
            const Reading reading{workspace, checksums, fill.counts,
                                  compares_replicas && fill.counts};
            const DType dtype = fill.to.dtype();
            if (fill.to.device().is_cpu()) {
              return fill.item->values->Read(
                  slab,
                  View{fill.to.bytes(), fill.to.strides(), SizeOf(dtype)}.Part(slab, fill.box),
                  reading);
            }
            const Workspace::Buffer buffer(workspace, slab.volume() * SizeOf(dtype));
            DT_RETURN_IF_ERROR(fill.item->values->Read(
                slab, View::Packed(buffer.data(), slab, SizeOf(dtype)), reading));
            Box inside = slab;
            for (int dim = 0; dim < slab.ndim(); ++dim)
              inside.offsets[dim] -= fill.box.offsets[dim];
            fill.to.Slice(inside).CopyFrom(
                OrThrow(Tensor::Borrow(buffer.data(), slab.sizes, dtype)));
            return absl::OkStatus();
          });
  DT_RETURN_IF_ERROR(files.CheckUnchanged(earlier_uses));
  return status;
}

absl::Status UnlessChanged(const Contents& contents, const absl::Status& status) {
  DT_RETURN_IF_ERROR(contents.store->files().CheckUnchanged());
  return status;
}

absl::Status CheckHasDType(const Item& item) {
  if (item.type->lanes == 1) return absl::OkStatus();
  return Invalid("tensor ", Quoted(item.name), " is ", item.type->name,
                 ", which only goes from file to file; drop it with --transform");
}

absl::StatusOr<const Item*> FindReadable(const Contents& contents, std::string_view name) {
  const Item* item = FindItem(contents.items, name);
  if (item == nullptr || !item->is_tensor()) {
    return absl::NotFoundError("the checkpoint has no tensor " + Quoted(name));
  }
  DT_RETURN_IF_ERROR(item->problem);
  DT_RETURN_IF_ERROR(contents.unreadable);
  DT_RETURN_IF_ERROR(CheckHasDType(*item));
  return item;
}

absl::Status CheckReadable(const Contents& contents) {
  for (const Item& item : contents.items) {
    if (item.is_tensor()) DT_RETURN_IF_ERROR(item.problem);
  }
  return contents.unreadable;
}

absl::Status CheckLayoutWasNeeded(const OpenOptions& options, const Contents& contents) {
  if (!options.from || options.from_only_if_needed || contents.format == kBareRanksFormat)
    return absl::OkStatus();
  DT_ASSIGN_OR_RETURN(const LayoutChooser chooser, LayoutChooser::Load(*options.from, "--from"));
  if (contents.format != "ranks" && contents.format != "dcp" && !contents.shapes_are_inferred) {
    if (chooser.Ranks().size() == 1) return absl::OkStatus();
    return Invalid("--from describes a file for each of ", chooser.Ranks().size(),
                   " ranks, but the source has whole tensors; leave it out, or name the folder of "
                   "the ranks' files");
  }
  // Beside sharded tensors, a whole one is a buffer or a counter, whatever the layout says.
  const bool has_shards =
      std::ranges::any_of(contents.items, [](auto& one) { return one.chunks > 1; });
  std::vector<Item> items;
  std::ranges::copy_if(contents.items, std::back_inserter(items), [&](const Item& item) {
    return item.is_tensor() && item.problem.ok() && (item.layout || item.chunks > 1 || !has_shards);
  });
  std::vector<std::string> ignored;
  DT_ASSIGN_OR_RETURN(const ItemLayouts layouts,
                      chooser.Choose(items, contents.usable_config(), ignored));
  PartMaps maps;
  for (size_t index = 0; index < items.size(); ++index)
    DT_RETURN_IF_ERROR(CheckGivenLayout(items[index], *layouts[index], maps));
  return absl::OkStatus();
}

}  // namespace dtensor::checkpoint
