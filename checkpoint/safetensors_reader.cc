#include <algorithm>

#include "dtensor/checkpoint/file.h"
#include "dtensor/checkpoint/safetensors.h"
#include "dtensor/checkpoint/safetensors_format.h"
#include "dtensor/placement/json_reader.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor {
namespace {

using Entry = SafetensorsFile::Entry;

absl::Status Truncated(int64_t size, std::string_view needed) {
  return Invalid("the file is truncated: it has ", Counted(size, "byte"), ", but ", needed,
                 "; download or copy it again");
}

absl::StatusOr<std::string> ReadHeader(const File& file) {
  std::string start(std::min<int64_t>(file.size(), 32), '\0');
  DT_RETURN_IF_ERROR(file.Read(0, std::ssize(start), start.data()));
  if (start.starts_with("version https://git-lfs")) {
    return Invalid("this is a Git LFS pointer, not the file itself; run git lfs pull");
  }
  if (file.size() < safetensors::kLengthBytes) {
    return Truncated(file.size(), "a safetensors file starts with an 8-byte length");
  }
  uint64_t length = 0;
  start.copy(reinterpret_cast<char*>(&length), sizeof(length));
  if (length > safetensors::kLargestHeader) {
    return Invalid(
        "this is not a safetensors file: its first 8 bytes are no header length (at most ",
        safetensors::kLargestHeader, "); name a .safetensors file");
  }
  const auto end = static_cast<int64_t>(safetensors::kLengthBytes + length);
  if (end > file.size()) {
    return Truncated(file.size(), absl::StrCat("its header alone needs ", end));
  }
  std::string header(length, '\0');
  DT_RETURN_IF_ERROR(file.Read(safetensors::kLengthBytes, std::ssize(header), header.data()));
  return header;
}

int64_t BytesOf(const Entry& entry) { return NumElements(entry.shape) * SizeOf(entry.dtype); }

// The offset is still from the start of the data.
absl::StatusOr<Entry> ReadEntry(const std::string& name, const JsonValue& json) {
  DT_ASSIGN_OR_RETURN(const std::string dtype_name, json["dtype"].AsString());
  const auto* dtype = std::ranges::find(kAllDTypes, dtype_name, SafetensorsName);
  if (dtype == std::end(kAllDTypes)) {
    return Invalid("tensor ", Quoted(name), " has dtype ", Quoted(dtype_name),
                   ", which dtensor lacks; save it as one of F64 F32 F16 BF16 F8_E4M3 F8_E5M2 I64 "
                   "I32 I16 I8 U8 BOOL");
  }
  DT_ASSIGN_OR_RETURN(const std::vector<int64_t> shape,
                      json["shape"].AsListOf(&JsonValue::AsInteger));
  DT_RETURN_IF_ERROR(json.Locate(CheckShape(shape, *dtype)));
  DT_ASSIGN_OR_RETURN(const std::vector<int64_t> offsets,
                      json["data_offsets"].AsListOf(&JsonValue::AsInteger));
  Entry entry{name, *dtype, Shape(shape.begin(), shape.end()),
              offsets.empty() ? 0 : offsets.front()};
  if (offsets.size() != 2 || offsets[0] < 0 || offsets[1] < offsets[0] ||
      offsets[1] - offsets[0] != BytesOf(entry)) {
    return Invalid("the data_offsets of tensor ", Quoted(name), " don't span the ", BytesOf(entry),
                   " bytes that its shape and dtype need; save the file again");
  }
  return entry;
}

absl::Status CheckEntriesTileData(const std::vector<Entry>& entries, int64_t data_start,
                                  int64_t file_size) {
  std::vector<const Entry*> by_offset;
  by_offset.reserve(entries.size());
  for (const Entry& entry : entries) by_offset.push_back(&entry);
  std::ranges::sort(by_offset, {},
                    [](const Entry* entry) { return std::pair(entry->offset, BytesOf(*entry)); });
  int64_t end = 0;
  for (const Entry* entry : by_offset) {
    if (entry->offset != end) {
      return Invalid("the data of tensor ", Quoted(entry->name),
                     entry->offset < end ? " overlaps the one before it" : " comes after a hole",
                     "; save the file again");
    }
    end += BytesOf(*entry);
    if (end > file_size - data_start) {
      return Truncated(file_size, absl::StrCat("tensor ", Quoted(entry->name), " ends at byte ",
                                               static_cast<uint64_t>(end) + data_start));
    }
  }
  if (end == file_size - data_start) return absl::OkStatus();
  return Invalid("the last tensor is followed by ",
                 Counted(file_size - data_start - end, "stray byte"),
                 "; download or save the file again");
}

absl::Status ParseHeader(const File& file, std::vector<Entry>& entries,
                         SafetensorsMetadata& metadata) {
  DT_ASSIGN_OR_RETURN(const std::string header, ReadHeader(file));
  DT_ASSIGN_OR_RETURN(const JsonValue json,
                      WithContext(JsonValue::ParseMachineWritten(header),
                                  "the safetensors header is damaged (save the file again)"));
  DT_ASSIGN_OR_RETURN(const auto fields, WithContext(json.AsObject(), "the safetensors header"));
  for (const auto& [name, value] : fields) {
    if (name != safetensors::kMetadataKey) {
      DT_ASSIGN_OR_RETURN(entries.emplace_back(), ReadEntry(name, value));
    } else if (!value.is_null()) {
      DT_ASSIGN_OR_RETURN(const auto pairs, value.AsObject());
      for (const auto& [key, text] : pairs) {
        DT_ASSIGN_OR_RETURN(metadata[key], text.AsString());
      }
    }
  }
  const int64_t data_start = safetensors::kLengthBytes + std::ssize(header);
  DT_RETURN_IF_ERROR(CheckEntriesTileData(entries, data_start, file.size()));
  for (Entry& entry : entries) entry.offset += data_start;
  return absl::OkStatus();
}

// Reads a box of one tensor. Where the box is strided in the file, or its destination in memory,
// nearby runs are read together through a buffer.
class BoxReader {
 public:
  BoxReader(const File& file, const Entry& entry)
      : file_(file), entry_(entry), strides_(ContiguousStrides(entry.shape)) {}

  absl::Status Read(const Box& box, const Tensor& destination) {
    const int64_t element_bytes = SizeOf(entry_.dtype);
    int64_t first = 0;
    int64_t span = 1;
    for (int dim = 0; dim < box.ndim(); ++dim) {
      first += box.offsets[dim] * strides_[dim];
      span += (box.sizes[dim] - 1) * strides_[dim];
    }
    const int64_t offset = entry_.offset + first * element_bytes;
    if (span == box.volume() && destination.is_contiguous()) {
      return file_.Read(offset, span * element_bytes, destination.bytes());
    }

    // Skipping a gap costs a system call, which is worth it only for a long one.
    constexpr int64_t kLongGapBytes = 16 << 10;
    const int dim = static_cast<int>(
        std::ranges::find_if(box.sizes, [](int64_t size) { return size > 1; }) - box.sizes.begin());
    const int64_t gap = box.sizes[dim] * strides_[dim] - span;  // Between two slices of `dim`.
    if (span * element_bytes <= safetensors::kBufferBytes && gap * element_bytes < kLongGapBytes) {
      buffer_.resize(std::max<size_t>(buffer_.size(), (span * element_bytes + 7) / 8));
      DT_RETURN_IF_ERROR(file_.Read(offset, span * element_bytes, buffer_.data()));
      DT_ASSIGN_OR_RETURN(
          const Tensor buffered,
          Tensor::Borrow(buffer_.data(), box.sizes, entry_.dtype, {.strides = strides_}));
      destination.CopyFrom(buffered);
      return absl::OkStatus();
    }
    const int64_t half = box.sizes[dim] / 2;
    for (const Range part : {Range{0, half}, Range{half, box.sizes[dim]}}) {
      Box smaller = box;
      smaller.offsets[dim] += part.begin;
      smaller.sizes[dim] = part.size();
      DT_RETURN_IF_ERROR(Read(smaller, destination.Slice(dim, part.begin, part.end)));
    }
    return absl::OkStatus();
  }

 private:
  const File& file_;
  const Entry& entry_;
  const Dims strides_;
  std::vector<int64_t> buffer_;  // Aligned for any dtype.
};

}  // namespace

absl::StatusOr<SafetensorsFile> SafetensorsFile::Open(const std::string& path) {
  DT_ASSIGN_OR_RETURN(File file, File::OpenForReading(path));
  SafetensorsFile opened;
  DT_RETURN_IF_ERROR(
      WithContext(ParseHeader(file, opened.entries_, opened.metadata_), Quoted(path)));
  opened.file_ = std::make_shared<const File>(std::move(file));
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
  if (!box.FitsIn(entry->shape)) {
    return Invalid("the box is outside tensor ", Quoted(name), " of shape ",
                   ShapeToString(entry->shape));
  }
  if (destination.shape() != box.sizes || destination.dtype() != entry->dtype ||
      !destination.device().is_cpu() || MayOverlapItself(destination)) {
    return Invalid("reading ", box.ToString(), " of tensor ", Quoted(name),
                   " needs a writable CPU tensor of ", ToString(entry->dtype), "[",
                   ShapeToString(box.sizes), "]");
  }
  return box.empty() ? absl::OkStatus() : BoxReader(*file_, *entry).Read(box, destination);
}

absl::StatusOr<const Entry*> SafetensorsFile::Find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(
      entries_, name, {}, [](const Entry& entry) { return std::string_view(entry.name); });
  if (found != entries_.end() && found->name == name) return &*found;
  return absl::NotFoundError(absl::StrCat(Quoted(file_->path()), " has no tensor ", Quoted(name)));
}

}  // namespace dtensor
