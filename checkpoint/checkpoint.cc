#include "dtensor/checkpoint/checkpoint.h"

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/other_entries.h"
#include "dtensor/checkpoint/internal/formats/readers.h"
#include "dtensor/checkpoint/internal/reading.h"

namespace dtensor {

using namespace checkpoint;

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::string& path, const OpenOptions& options) {
  DT_ASSIGN_OR_RETURN(Contents contents, OpenContents(path, {options}));
  DT_RETURN_IF_ERROR(CheckLayoutWasNeeded(options, contents));
  return Checkpoint(std::move(contents));
}

Checkpoint::Checkpoint(Contents contents)
    : contents_(std::make_shared<Contents>(std::move(contents))) {
  std::vector<Entry> entries;
  for (const Item& item : contents_->items) {
    if (!item.is_tensor()) continue;
    entries.push_back({item.name, item.shape, item.type->dtype,
                       item.problem.ok() ? item.type->name : "?", item.layout, item.chunks,
                       item.problem, item.bytes()});
  }
  entries_ = std::make_shared<const std::vector<Entry>>(std::move(entries));
}

const std::string& Checkpoint::format() const { return contents_->format; }
const std::vector<std::string>& Checkpoint::transforms() const { return contents_->transforms; }
const std::vector<std::string>& Checkpoint::warnings() const { return contents_->warnings; }

const std::map<std::string, std::string>& Checkpoint::metadata() const {
  return contents_->metadata;
}

std::vector<std::string> Checkpoint::OtherEntries() const {
  std::vector<std::string> names;
  for (const Item& item : contents_->items) {
    if (!item.is_tensor()) names.push_back(item.name);
  }
  return names;
}

bool Checkpoint::HasChecksums() const {
  for (int extent = 0; extent < contents_->store->extent_count(); ++extent) {
    if (contents_->store->extent(extent).crc) return true;
  }
  return contents_->has_compressed_checksums;
}

absl::Status Checkpoint::CheckWhole() const { return contents_->incomplete; }

absl::StatusOr<Tensor> Checkpoint::Read(std::string_view name, Allocator& allocator) const {
  DT_ASSIGN_OR_RETURN(const Item* item, FindReadable(*contents_, name));
  DT_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(item->shape, item->type->dtype, allocator));
  Checksums checksums(*contents_->store);
  DT_RETURN_IF_ERROR(
      FillTensors(*contents_, {{item, Box::Whole(item->shape), tensor}}, &checksums, {}));
  DT_RETURN_IF_ERROR(checksums.Check());
  return tensor;
}

absl::Status Checkpoint::ReadBox(std::string_view name, const Box& box,
                                 const Tensor& destination) const {
  DT_ASSIGN_OR_RETURN(const Item* item, FindReadable(*contents_, name));
  const DType dtype = item->type->dtype;
  if (!box.FitsIn(item->shape)) {
    return Invalid("the box is outside tensor ", Quoted(name), " of shape ",
                   ShapeToString(item->shape));
  }
  if (destination.shape() != box.sizes || destination.dtype() != dtype ||
      MayOverlapItself(destination)) {
    return Invalid("reading ", box.ToString(), " of tensor ", Quoted(name),
                   " needs a writable tensor of ", TypeToString(dtype, box.sizes));
  }
  return FillTensors(*contents_, {{item, box, destination}}, nullptr, {.threads = 1});
}

absl::StatusOr<std::string> Checkpoint::ReadOtherEntry(std::string_view name) const {
  const Item* found = FindItem(contents_->items, name);
  if (found == nullptr || found->is_tensor() || (!found->values && !found->read_plain))
    return absl::NotFoundError("the checkpoint has no value for entry " + Quoted(name));
  Item item = *found;
  DT_RETURN_IF_ERROR(item.problem);
  if (item.values == nullptr) DT_RETURN_IF_ERROR(EncodeOpaqueEntry(item));
  std::string bytes(item.bytes(), '\0');
  DT_ASSIGN_OR_RETURN(const Tensor view, Tensor::Borrow(bytes.data(), item.shape, DType::kU8));
  Checksums checksums(*contents_->store);
  const absl::Status read =
      FillTensors(*contents_, {{&item, Box::Whole(item.shape), view}}, &checksums, {.threads = 1});
  DT_RETURN_IF_ERROR(UnlessChanged(*contents_, read.ok() ? checksums.Check() : read));
  return bytes;
}

absl::Status Checkpoint::Verify(const StreamingOptions& options) const {
  DT_RETURN_IF_ERROR(CheckWhole());
  DT_RETURN_IF_ERROR(CheckReadable(*contents_));
  std::vector<const Item*> items;
  std::vector<Stream> streams;
  for (const Item& item : contents_->items) {
    if (item.values == nullptr) continue;
    items.push_back(&item);
    streams.push_back(StreamOf(item, Box::Whole(item.shape), 1));
  }
  Checksums checksums(*contents_->store);
  const absl::Status status =
      Streamer(std::move(streams), options, contents_->store->costs())
          .Run([&](int index, const Box& slab, Workspace& workspace) {
            const Item& item = *items[index];
            const Workspace::Buffer buffer(workspace, slab.volume() * item.type->size());
            return item.values->Read(slab, View::Packed(buffer.data(), slab, item.type->size()),
                                     {workspace, &checksums});
          });
  return UnlessChanged(*contents_, status.ok() ? checksums.Check() : status);
}

}  // namespace dtensor
