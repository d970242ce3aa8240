#include <algorithm>
#include <set>

#include "dtensor/checkpoint/file.h"
#include "dtensor/checkpoint/safetensors.h"
#include "dtensor/checkpoint/safetensors_format.h"
#include "dtensor/placement/json_reader.h"
#include "dtensor/placement/json_writer.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor {
namespace {

// Text that isn't UTF-8 would be written as something else.
absl::Status CheckUtf8(const std::string& text) {
  if (*JsonValue::ParseMachineWritten(JsonQuoted(text))->AsString() == text) {
    return absl::OkStatus();
  }
  return Invalid(Quoted(text), " is not UTF-8, which safetensors needs");
}

absl::Status CheckNames(absl::Span<const NamedTensor> tensors,
                        const SafetensorsMetadata& metadata) {
  std::set<std::string_view> names = {safetensors::kMetadataKey};
  for (const auto& [name, tensor] : tensors) {
    if (!names.insert(name).second) {
      return Invalid("the name ", Quoted(name), " is taken; give each tensor its own");
    }
    if (!tensor.device().is_cpu()) {
      return Invalid("tensor ", Quoted(name), " is on ", tensor.device().ToString(),
                     "; copy it to the CPU first");
    }
    DT_RETURN_IF_ERROR(CheckUtf8(name));
  }
  for (const auto& [key, value] : metadata) {
    DT_RETURN_IF_ERROR(CheckUtf8(key));
    DT_RETURN_IF_ERROR(CheckUtf8(value));
  }
  return absl::OkStatus();
}

std::string MakeHeader(const std::vector<const NamedTensor*>& tensors,
                       const SafetensorsMetadata& metadata) {
  JsonWriter json;
  json.BeginObject().Key(safetensors::kMetadataKey).BeginObject();
  for (const auto& [key, value] : metadata) json.Key(key).String(value);
  json.End();
  int64_t offset = 0;
  for (const NamedTensor* named : tensors) {
    const Tensor& tensor = named->tensor;
    json.Key(named->name)
        .BeginObject()
        .Key("dtype")
        .String(SafetensorsName(tensor.dtype()))
        .Key("shape")
        .Integers(tensor.shape());
    json.Key("data_offsets")
        .BeginList()
        .Integer(offset)
        .Integer(offset + tensor.num_bytes())
        .End()
        .End();
    offset += tensor.num_bytes();
  }
  std::string header = json.End().text();
  header.append(-header.size() % 8, ' ');
  return header;
}

absl::Status AppendTensor(const Tensor& tensor, File& file) {
  if (tensor.is_contiguous()) return file.Append(tensor.bytes(), tensor.num_bytes());
  const int64_t block = safetensors::kBufferBytes / SizeOf(tensor.dtype());
  DT_ASSIGN_OR_RETURN(const Tensor buffer, Tensor::Allocate({block}, tensor.dtype()));
  for (int64_t begin = 0; begin < tensor.num_elements(); begin += block) {
    int64_t filled = 0;
    ForEachBoxOfRange(Box::Whole(tensor.shape()),
                      {begin, std::min(begin + block, tensor.num_elements())}, [&](const Box& box) {
                        buffer.Slice(0, filled, filled + box.volume())
                            .Reshape(box.sizes)
                            .CopyFrom(tensor.Slice(box));
                        filled += box.volume();
                      });
    DT_RETURN_IF_ERROR(file.Append(buffer.bytes(), filled * SizeOf(tensor.dtype())));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status WriteSafetensors(const std::string& path, absl::Span<const NamedTensor> tensors,
                              SafetensorsMetadata metadata) {
  DT_RETURN_IF_ERROR(CheckNames(tensors, metadata));
  metadata.try_emplace("format", "pt");
  // Widest first, so that every tensor is aligned to its elements.
  std::vector<const NamedTensor*> ordered;
  for (const NamedTensor& named : tensors) ordered.push_back(&named);
  std::ranges::sort(ordered, {}, [](const NamedTensor* named) {
    return std::pair(-SizeOf(named->tensor.dtype()), std::string_view(named->name));
  });
  const std::string header = MakeHeader(ordered, metadata);
  const uint64_t length = header.size();
  if (length > safetensors::kLargestHeader) {
    return Invalid("the header would pass the format's limit of ", safetensors::kLargestHeader,
                   " bytes; write several files");
  }

  DT_ASSIGN_OR_RETURN(File file, File::CreatePending(path));
  DT_RETURN_IF_ERROR(file.Append(&length, sizeof(length)));
  DT_RETURN_IF_ERROR(file.Append(header.data(), std::ssize(header)));
  for (const NamedTensor* named : ordered) DT_RETURN_IF_ERROR(AppendTensor(named->tensor, file));
  return file.Commit();
}

}  // namespace dtensor
