#include "dtensor/checkpoint/internal/formats/chunks.h"

#include <algorithm>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor::checkpoint {

void Chunks::Add(Box box, Part part, int file) {
  boxes.push_back(std::move(box));
  parts.push_back(std::move(part));
  files.push_back(file);
}

absl::Status Chunks::Assemble(Item& item, const ExtentStore& store, PartMaps& maps) && {
  if (!item.problem.ok()) return absl::OkStatus();
  const std::string context = "tensor " + Quoted(item.name);
  DT_RETURN_IF_ERROR(WithContext(AsDamage(item.type->CheckShape(item.shape)), context));
  const auto file_of = [&](int part) { return Quoted(store.files().path(files[part])); };
  DT_ASSIGN_OR_RETURN(auto map, WithContext(maps.ForBoxes(item.shape, boxes, file_of), context));
  item.chunks = map->tiles.size();
  item.stored_as = map;
  item.values = MakeStoredValues(store, *item.type, std::move(map), std::move(parts));
  return absl::OkStatus();
}

absl::StatusOr<Part> PartOfChunk(const std::vector<FileEntry>& found, const StoredType& type,
                                 const Shape& sizes) {
  if (found.size() != 1 || !found[0].item.is_tensor()) return Damaged("its chunk is not a tensor");
  DT_RETURN_IF_ERROR(found[0].item.problem);
  if (found[0].item.type == &type && found[0].item.shape == sizes) return found[0].part;
  return Damaged("its chunk of ", type.name, "[", ShapeToString(sizes), "] is stored as ",
                 found[0].item.Describe());
}

void MergeMetadata(const FileListing& listing, Contents& contents) {
  for (const FileEntry& entry : listing.entries)
    contents.model_parallel_size =
        std::max(contents.model_parallel_size, entry.model_parallel_size);
  for (const auto& [key, value] : listing.metadata) {
    if (key != "format" && !key.starts_with("DCP_")) contents.metadata.try_emplace(key, value);
  }
}

}  // namespace dtensor::checkpoint
