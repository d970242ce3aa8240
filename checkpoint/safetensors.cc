#include "dtensor/checkpoint/safetensors.h"

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/safetensors_header.h"

namespace dtensor {
namespace {

using namespace checkpoint;

absl::Status AppendTensor(const Tensor& tensor, File& file) {
  if (tensor.is_contiguous()) return file.Append(tensor.bytes(), tensor.num_bytes());
  absl::Status status;
  ForEachBlockOf(Box::Whole(tensor.shape()), (1 << 20) / SizeOf(tensor.dtype()),
                 [&](const Box& box) {
                   if (!status.ok()) return;
                   const Tensor packed = tensor.Slice(box).Clone(HeapAllocator());
                   status = file.Append(packed.bytes(), packed.num_bytes());
                 });
  return status;
}

}  // namespace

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
