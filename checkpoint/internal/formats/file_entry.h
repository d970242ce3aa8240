#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/formats/contents.h"
#include "dtensor/checkpoint/internal/formats/saved_shards.h"
#include "dtensor/checkpoint/internal/storage/stored_values.h"

namespace dtensor::checkpoint {

// An entry of one file. The item has no values yet.
struct FileEntry {
  Item item;
  Part part = {};
  // If it was saved as one rank's part of a tensor.
  std::shared_ptr<const SavedShard> shard = nullptr;
  // See SavedEntry.
  int64_t model_parallel_size = 1;
};

struct FileListing {
  // "safetensors" or "torch".
  std::string_view format;
  std::vector<FileEntry> entries;
  std::map<std::string, std::string> metadata = {};
};

// Lists a safetensors or torch.save file, whatever it is called, and adds it and its extents to the
// store.
absl::StatusOr<FileListing> ListFile(const std::string& path, ExtentStore& store);
// For a file that is in the store already.
absl::StatusOr<FileListing> ListSafetensors(int file, ExtentStore& store);

// The entry as a whole tensor.
Item WholeItem(FileEntry entry, const ExtentStore& store, PartMaps& maps);

// A failure in a file's contents is a DataLoss, so that it can be told from a wrong argument.
absl::Status AsDamage(const absl::Status& status);

// The path of a file that `index` names. It must stay in the index's folder, though it may be a
// link.
absl::StatusOr<std::string> PathBeside(const std::string& index, const std::string& name);

}  // namespace dtensor::checkpoint
