#include "dtensor/checkpoint/internal/formats/safetensors_header.h"

#include <algorithm>
#include <bit>

#include "absl/strings/ascii.h"
#include "dtensor/base/internal/json_reader.h"
#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/json_writer.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/little_endian.h"

namespace dtensor::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little,
              "tensors are read and written as they are");

using Entry = SafetensorsHeader::Entry;

constexpr int64_t kLengthBytes = 8;
constexpr uint64_t kLargestHeader = 100'000'000;
constexpr std::string_view kMetadataKey = "__metadata__";

absl::Status Truncated(int64_t size, std::string_view needed) {
  return Invalid("the file is truncated: it has ", Counted(size, "byte"), ", but ", needed,
                 "; download or copy it again");
}

absl::StatusOr<std::string> ReadHeaderText(const File& file) {
  DT_ASSIGN_OR_RETURN(const std::string start, file.ReadStart(32));
  if (start.starts_with("version https://git-lfs")) {
    return Invalid("this is a Git LFS pointer, not the file itself; run git lfs pull");
  }
  if (file.size() < kLengthBytes) {
    return Truncated(file.size(), "a safetensors file starts with an 8-byte length");
  }
  const uint64_t length = FromLittleEndian(start.substr(0, kLengthBytes));
  if (length > kLargestHeader) {
    return Invalid(
        "this is not a safetensors file: its first 8 bytes are no header length (at most ",
        kLargestHeader, "); name a .safetensors file, or one from torch.save");
  }
  const auto end = static_cast<int64_t>(kLengthBytes + length);
  if (end > file.size()) {
    return Truncated(file.size(), absl::StrCat("its header alone needs ", end));
  }
  return file.ReadText({kLengthBytes, end});
}

// Its bytes are still counted from the start of the data.
absl::StatusOr<Entry> ReadEntry(const std::string& name, const JsonValue& json) {
  Entry entry{.name = name};
  DT_ASSIGN_OR_RETURN(entry.dtype, json["dtype"].AsString());
  entry.type = StoredType::Find(&StoredType::safetensors, entry.dtype);
  DT_ASSIGN_OR_RETURN(const std::vector<int64_t> shape,
                      json["shape"].AsListOf(&JsonValue::AsInteger));
  DT_RETURN_IF_ERROR(json.Locate(CheckShape(shape, entry.type ? entry.type->dtype : DType::kU8)));
  entry.shape.assign(shape.begin(), shape.end());
  if (entry.type != nullptr && entry.type->packed > 1) {
    if (shape.empty() || shape.back() % entry.type->packed != 0) {
      entry.type = nullptr;
    } else {
      entry.shape.back() /= entry.type->packed;
    }
  }
  DT_ASSIGN_OR_RETURN(const std::vector<int64_t> offsets,
                      json["data_offsets"].AsListOf(&JsonValue::AsInteger));
  const int64_t needed = NumElements(entry.shape) * (entry.type ? entry.type->size() : 1);
  if (offsets.size() != 2 || offsets[0] < 0 || offsets[1] < offsets[0] ||
      (entry.type != nullptr && offsets[1] - offsets[0] != needed)) {
    return Invalid("the data_offsets of tensor ", Quoted(name), " don't span the ", needed,
                   " bytes that its shape and dtype need; save the file again");
  }
  entry.bytes = {offsets[0], offsets[1]};
  return entry;
}

absl::Status CheckEntriesTileData(const std::vector<Entry>& entries, int64_t data_start,
                                  int64_t file_size) {
  auto by_offset = VectorOf(entries, [](const Entry& entry) { return &entry; });
  std::ranges::sort(by_offset, {}, [](const Entry* entry) {
    return std::pair(entry->bytes.begin, entry->bytes.end);
  });
  int64_t end = 0;
  for (const Entry* entry : by_offset) {
    if (entry->bytes.begin != end) {
      return Invalid(
          "the data of tensor ", Quoted(entry->name),
          entry->bytes.begin < end ? " overlaps the one before it" : " comes after a hole",
          "; save the file again");
    }
    end = entry->bytes.end;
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

absl::StatusOr<SafetensorsHeader> ParseHeader(const File& file) {
  DT_ASSIGN_OR_RETURN(const std::string text, ReadHeaderText(file));
  DT_ASSIGN_OR_RETURN(const JsonValue json,
                      WithContext(JsonValue::ParseMachineWritten(text),
                                  "the safetensors header is damaged (save the file again)"));
  DT_ASSIGN_OR_RETURN(const auto fields, WithContext(json.AsObject(), "the safetensors header"));
  SafetensorsHeader header;
  for (const auto& [name, value] : fields) {
    if (name != kMetadataKey) {
      DT_ASSIGN_OR_RETURN(header.entries.emplace_back(), ReadEntry(name, value));
    } else if (!value.is_null()) {
      DT_ASSIGN_OR_RETURN(const auto pairs, value.AsObject());
      for (const auto& [key, string] : pairs) {
        DT_ASSIGN_OR_RETURN(header.metadata[key], string.AsString());
      }
    }
  }
  const int64_t start = kLengthBytes + std::ssize(text);
  DT_RETURN_IF_ERROR(CheckEntriesTileData(header.entries, start, file.size()));
  for (Entry& entry : header.entries)
    entry.bytes = {start + entry.bytes.begin, start + entry.bytes.end};
  return header;
}

// Text that isn't UTF-8 would be written as something else.
absl::Status CheckUtf8(const std::string& text) {
  if (std::ranges::all_of(text, absl::ascii_isascii) ||
      *JsonValue::ParseMachineWritten(JsonQuoted(text))->AsString() == text) {
    return absl::OkStatus();
  }
  return Invalid(Quoted(text), " is not UTF-8, which safetensors needs");
}

}  // namespace

absl::StatusOr<SafetensorsHeader> ReadSafetensorsHeader(const File& file) {
  return WithContext(ParseHeader(file), Quoted(file.path()));
}

absl::StatusOr<std::string> LayOutSafetensors(SafetensorsHeader& header) {
  header.metadata.try_emplace("format", "pt");
  JsonWriter json;
  json.BeginObject().Key(kMetadataKey).BeginObject();
  for (const auto& [key, value] : header.metadata) {
    DT_RETURN_IF_ERROR(CheckUtf8(key));
    DT_RETURN_IF_ERROR(CheckUtf8(value));
    json.Key(key).String(value);
  }
  json.End();

  auto ordered = VectorOf(header.entries, [](Entry& entry) { return &entry; });
  std::ranges::sort(ordered, {}, &Entry::name);
  for (size_t i = 0; i < ordered.size(); ++i) {
    const std::string& name = ordered[i]->name;
    if (name == kMetadataKey || (i > 0 && name == ordered[i - 1]->name)) {
      return Invalid("the name ", Quoted(name), " is taken; give each tensor its own");
    }
    DT_RETURN_IF_ERROR(CheckUtf8(name));
    const StoredType& type = *ordered[i]->type;
    if (type.safetensors.empty() || (type.packed > 1 && ordered[i]->shape.empty())) {
      return Invalid(
          "tensor ", Quoted(name), " is ", type.name, "[", ShapeToString(ordered[i]->shape),
          "], which safetensors can't hold; use --format dcp, or drop it with --transform");
    }
  }
  // Widest first, so that every tensor is aligned to its elements.
  std::ranges::stable_sort(ordered, {},
                           [](const Entry* entry) { return -SizeOf(entry->type->dtype); });
  int64_t end = 0;
  for (Entry* entry : ordered) {
    entry->bytes = {end, end + NumElements(entry->shape) * entry->type->size()};
    end = entry->bytes.end;
    json.Key(entry->name).BeginObject().Field("dtype", entry->type->safetensors);
    Shape shape = entry->shape;
    if (!shape.empty()) shape.back() *= entry->type->packed;
    json.Field("shape", shape);
    json.Field("data_offsets", Dims{entry->bytes.begin, end}).End();
  }
  std::string text = json.End().text();
  text.append(-text.size() % 8, ' ');
  const uint64_t length = text.size();
  if (length > kLargestHeader) {
    return Invalid("the header would pass the format's limit of ", kLargestHeader,
                   " bytes; write several files");
  }
  text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
  for (Entry* entry : ordered) {
    entry->bytes = {std::ssize(text) + entry->bytes.begin, std::ssize(text) + entry->bytes.end};
  }
  return text;
}

}  // namespace dtensor::checkpoint
