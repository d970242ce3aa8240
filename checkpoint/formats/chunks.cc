#include "dtensor/checkpoint/formats/chunks.h"

#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::checkpoint {

void Chunks::Add(Box box, Part part, int file) {
  boxes.push_back(std::move(box));
  parts.push_back(std::move(part));
  files.push_back(file);
}

absl::Status Chunks::Assemble(Item& item, const Store& store, PartMaps& maps) && {
  if (!item.problem.ok()) return absl::OkStatus();
  const std::string context = "tensor " + Quoted(item.name);
  DT_RETURN_IF_ERROR(WithContext(AsDamage(CheckShape(item.shape, item.type->dtype)), context));
  const auto file_of = [&](int part) { return Quoted(store.files().path(files[part])); };
  DT_ASSIGN_OR_RETURN(auto map, WithContext(maps.ForBoxes(item.shape, boxes, file_of), context));
  item.chunks = map->tiles.size();
  item.values = MakeStoredValues(store, item.type->dtype, std::move(map), std::move(parts));
  return absl::OkStatus();
}

void MergeMetadata(const FileListing& listing, Contents& contents) {
  for (const auto& [key, value] : listing.metadata) {
    if (key != "format" && !key.starts_with("DCP_")) contents.metadata.try_emplace(key, value);
  }
}

}  // namespace dtensor::checkpoint
