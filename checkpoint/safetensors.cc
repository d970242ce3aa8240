#include "dtensor/checkpoint/safetensors.h"

#include <algorithm>

#include "dtensor/checkpoint/formats/safetensors_header.h"
#include "dtensor/checkpoint/reading.h"
#include "dtensor/checkpoint/storage/strided_read.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor {
namespace {

using namespace checkpoint;

absl::Status AppendTensor(const Tensor& tensor, File& file) {
  if (tensor.is_contiguous()) return file.Append(tensor.bytes(), tensor.num_bytes());
  const int64_t block = (1 << 20) / SizeOf(tensor.dtype());
  for (int64_t begin = 0; begin < tensor.num_elements(); begin += block) {
    absl::Status status;
    ForEachBoxOfRange(Box::Whole(tensor.shape()),
                      {begin, std::min(begin + block, tensor.num_elements())}, [&](const Box& box) {
                        const Tensor packed = tensor.Slice(box).Clone(HeapAllocator());
                        if (status.ok()) status = file.Append(packed.bytes(), packed.num_bytes());
                      });
    DT_RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<SafetensorsFile> SafetensorsFile::Open(const std::string& path) {
  auto store = std::make_shared<Store>(FileSet::Mode::kRead);
  DT_ASSIGN_OR_RETURN(const auto file, store->files().Open(store->files().Add(path)));
  DT_ASSIGN_OR_RETURN(SafetensorsHeader header, ReadSafetensorsHeader(*file));
  SafetensorsFile opened;
  for (const SafetensorsHeader::Entry& entry : header.entries) {
    if (entry.type == nullptr || !entry.type->is_native()) {
      return Invalid(Quoted(path), ": tensor ", Quoted(entry.name), " has dtype ",
                     Quoted(entry.dtype),
                     ", which dtensor lacks; open it as a Checkpoint, which can carry more");
    }
    store->AddExtent({0, store->AddName(entry.name), entry.bytes.begin, entry.bytes.size()});
    opened.entries_.push_back({entry.name, entry.type->dtype, entry.shape, entry.bytes.begin});
  }
  opened.metadata_ = std::move(header.metadata);
  opened.store_ = std::move(store);
  return opened;
}

absl::StatusOr<Tensor> SafetensorsFile::Read(std::string_view name, Allocator& allocator) const {
  DT_ASSIGN_OR_RETURN(const Entry* entry, Find(name));
  DT_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(entry->shape, entry->dtype, allocator));
  DT_RETURN_IF_ERROR(ReadBox(name, Box::Whole(entry->shape), tensor));
  return tensor;
}

absl::Status SafetensorsFile::ReadBox(std::string_view name, const Box& box,
                                      const Tensor& destination) const {
  DT_ASSIGN_OR_RETURN(const Entry* entry, Find(name));
  DT_RETURN_IF_ERROR(CheckBoxRead(name, entry->shape, entry->dtype, box, destination));
  if (!destination.device().is_cpu()) {
    return Invalid("reading tensor ", Quoted(name),
                   " needs a CPU tensor; open the file as a Checkpoint");
  }
  if (box.empty()) return absl::OkStatus();
  const Dims strides = ContiguousStrides(entry->shape);
  const StoredBox stored{static_cast<int>(entry - entries_.data()),
                         DistanceTo(box, Box::Whole(entry->shape), strides), box.sizes, strides};
  Workspace workspace(kReadBufferBytes);
  return ReadStrided(*store_, stored, {destination.bytes(), destination.strides(), entry->dtype},
                     {workspace});
}

absl::StatusOr<const SafetensorsFile::Entry*> SafetensorsFile::Find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(
      entries_, name, {}, [](const Entry& entry) { return std::string_view(entry.name); });
  if (found != entries_.end() && found->name == name) return &*found;
  return absl::NotFoundError(
      absl::StrCat(Quoted(store_->files().path(0)), " has no tensor ", Quoted(name)));
}

absl::Status WriteSafetensors(const std::string& path, absl::Span<const NamedTensor> tensors,
                              SafetensorsMetadata metadata) {
  SafetensorsHeader header{.metadata = std::move(metadata)};
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.device().is_cpu()) {
      return Invalid("tensor ", Quoted(name), " is on ", tensor.device().ToString(),
                     "; copy it to the CPU first");
    }
    header.entries.push_back({name, &StoredType::Of(tensor.dtype()), tensor.shape()});
  }
  DT_ASSIGN_OR_RETURN(const std::string text, LayOutSafetensors(header));
  std::multimap<int64_t, const Tensor*> by_offset;
  for (size_t i = 0; i < tensors.size(); ++i)
    by_offset.emplace(header.entries[i].bytes.begin, &tensors[i].tensor);

  DT_ASSIGN_OR_RETURN(File file, File::CreatePending(path));
  DT_RETURN_IF_ERROR(file.Append(text.data(), std::ssize(text)));
  for (const auto& [offset, tensor] : by_offset) DT_RETURN_IF_ERROR(AppendTensor(*tensor, file));
  return file.Commit();
}

}  // namespace dtensor
