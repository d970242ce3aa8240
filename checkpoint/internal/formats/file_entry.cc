#include "dtensor/checkpoint/internal/formats/file_entry.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/safetensors_header.h"
#include "dtensor/checkpoint/internal/formats/torch_file.h"

namespace dtensor::checkpoint {

absl::StatusOr<FileListing> ListFile(const std::string& path, ExtentStore& store) {
  const int index = store.files().Add(path);
  const auto file = store.files().Open(index);
  if (!file.ok()) return AsDamage(file.status());
  DT_ASSIGN_OR_RETURN(const bool is_torch, IsTorchFile(**file));
  if (!is_torch) return ListSafetensors(index, store);
  DT_ASSIGN_OR_RETURN(
      std::vector<FileEntry> entries,
      WithContext(ListTorchFile(index, {0, (*file)->size()}, "tensor", store), Quoted(path)));
  return FileListing{"torch", std::move(entries)};
}

absl::StatusOr<FileListing> ListSafetensors(int file, ExtentStore& store) {
  DT_ASSIGN_OR_RETURN(const auto opened, store.files().Open(file));
  absl::StatusOr<SafetensorsHeader> header = ReadSafetensorsHeader(*opened);
  if (!header.ok()) return AsDamage(header.status());
  FileListing listing{"safetensors", {}, std::move(header->metadata)};
  for (SafetensorsHeader::Entry& stored : header->entries) {
    FileEntry& entry =
        listing.entries.emplace_back(Item{.name = stored.name, .shape = stored.shape});
    if (stored.type == nullptr) {
      entry.item.problem =
          Invalid("tensor ", Quoted(stored.name), " in ", Quoted(opened->path()), " has dtype ",
                  Quoted(stored.dtype),
                  StoredType::Find(&StoredType::safetensors, stored.dtype) != nullptr
                      ? " in rows that end inside a byte"
                      : "",
                  ", which dtensor can't read; drop it with --transform");
      continue;
    }
    entry.item.type = stored.type;
    entry.part.extent = store.AddExtent(file, stored.name, stored.bytes);
  }
  return listing;
}

Item WholeItem(FileEntry entry, const ExtentStore& store, PartMaps& maps) {
  Item& item = entry.item;
  if (entry.shard != nullptr && entry.shard->global_shape != item.shape) {
    item.problem.Update(Invalid("tensor ", Quoted(item.name), " is only one rank's part of ",
                                ShapeToString(entry.shard->global_shape),
                                "; name the folder with every rank's file"));
  }
  if (item.is_tensor() && item.problem.ok()) {
    item.values = MakeStoredValues(store, *item.type, maps.ForWhole(item.shape), {entry.part});
  }
  return std::move(item);
}

absl::Status AsDamage(const absl::Status& status) {
  return absl::IsInvalidArgument(status) ? absl::DataLossError(status.message()) : status;
}

absl::StatusOr<std::string> PathBeside(const std::string& index, const std::string& name) {
  const std::vector<std::string_view> steps = absl::StrSplit(name, '/');
  if (steps.front().empty() || std::ranges::count(steps, "..") > 0 ||
      absl::StrContains(name, '\0')) {
    return Damaged(Quoted(index), " names the file ", Quoted(name),
                   ", which is outside its folder");
  }
  return index.substr(0, index.rfind('/') + 1) + name;
}

}  // namespace dtensor::checkpoint
