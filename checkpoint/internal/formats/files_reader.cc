// Reads Hugging Face folders, single files, and PyTorch's sharded safetensors.

#include <algorithm>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/chunks.h"
#include "dtensor/checkpoint/internal/formats/output.h"
#include "dtensor/checkpoint/internal/formats/readers.h"
#include "dtensor/placement/internal/layout_json.h"

namespace dtensor::checkpoint {
namespace {

struct Index {
  static absl::StatusOr<Index> Load(const std::string& path) {
    DT_ASSIGN_OR_RETURN(const std::string text, ReadDocumentFile(path));
    DT_ASSIGN_OR_RETURN(const JsonValue json, WithContext(JsonValue::Parse(text), Quoted(path)));
    DT_ASSIGN_OR_RETURN(const auto pairs, WithContext(json["weight_map"].AsObject(), Quoted(path)));
    Index index{.path = path,
                .is_own = IsOwnHfIndex(text),
                .total_size = json["metadata"]["total_size"].AsInteger().value_or(-1)};
    for (const auto& [name, value] : pairs) {
      DT_ASSIGN_OR_RETURN(const std::string file, WithContext(value.AsString(), Quoted(path)));
      DT_ASSIGN_OR_RETURN(index.file_of[name],
                          WithContext(PathBeside(path, file), "tensor " + Quoted(name)));
    }
    return index;
  }

  std::string path;
  bool is_own = false;
  int64_t total_size = -1;
  std::map<std::string, std::string> file_of = {};
};

class FilesReader {
 public:
  FilesReader(Index index, Contents& contents) : index_(std::move(index)), contents_(contents) {}

  absl::Status Add(const std::string& path) {
    DT_ASSIGN_OR_RETURN(FileListing listing, ListFile(path, *contents_.store));
    const int file = contents_.store->files().size() - 1;
    MergeMetadata(listing, contents_);
    contents_.format = index_.path.empty() ? listing.format : "hf";
    const auto info = listing.metadata.find("DCP_SHARDING_INFO");
    if (info != listing.metadata.end()) {
      return WithContext(AsDamage(AddShards(listing.entries, info->second, file)), Quoted(path));
    }
    for (FileEntry& entry : listing.entries) {
      const auto indexed = index_.file_of.find(entry.item.name);
      if (indexed != index_.file_of.end() && indexed->second != path) continue;
      const auto [known, is_new] = file_of_.emplace(entry.item.name, path);
      if (!is_new && entry.item.is_tensor() && known->second != path) {
        return Invalid("tensor ", Quoted(entry.item.name), " is in both ", Quoted(known->second),
                       " and ", Quoted(path),
                       "; if each file is a rank's, give their layout with --from, "
                       "and otherwise name the files to read");
      }
      if (is_new || entry.item.is_tensor()) {
        contents_.items.push_back(WholeItem(std::move(entry), *contents_.store, maps_));
      }
    }
    return absl::OkStatus();
  }

  absl::Status Finish() {
    int64_t sharded_bytes = 0;
    for (auto& [name, tensor] : sharded_) {
      DT_RETURN_IF_ERROR(std::move(tensor.chunks).Assemble(tensor.item, *contents_.store, maps_));
      sharded_bytes += tensor.item.bytes();
      contents_.items.push_back(std::move(tensor.item));
    }
    for (const auto& [name, file] : index_.file_of) {
      if (file_of_.contains(name) || sharded_.contains(name)) continue;
      return Damaged(Quoted(index_.path), " puts tensor ", Quoted(name), " in ", Quoted(file),
                     ", which lacks it");
    }
    if (sharded_.empty()) return absl::OkStatus();
    contents_.format = "sharded-safetensors";
    contents_.shapes_are_inferred = true;
    // Ranks that save without save_distributed overwrite each other's file.
    if (!file_of_.empty() || sharded_bytes >= index_.total_size) return absl::OkStatus();
    return Damaged(Quoted(index_.path), " counts ", index_.total_size,
                   " bytes, but its files have only ", sharded_bytes,
                   ": shards are missing; save again with save_distributed=True");
  }

 private:
  struct Sharded {
    Item item;
    Chunks chunks = {};
  };

  // No global shape is stored, so it is that of the furthest shard.
  absl::Status AddShards(std::vector<FileEntry>& entries, const std::string& info, int file) {
    DT_ASSIGN_OR_RETURN(const JsonValue json,
                        WithContext(JsonValue::ParseMachineWritten(info), "DCP_SHARDING_INFO"));
    for (FileEntry& entry : entries) {
      Box box{.sizes = entry.item.shape};
      DT_ASSIGN_OR_RETURN(box.offsets, ReadDims(json[entry.item.name]["saved_offsets"]));
      auto& [item, chunks] = sharded_.try_emplace(entry.item.name, entry.item).first->second;
      if (item.type != entry.item.type || item.shape.size() != box.sizes.size() ||
          box.offsets.size() != box.sizes.size()) {
        return Damaged("tensor ", Quoted(item.name),
                       " has another dtype or number of dims than its other shards");
      }
      for (int dim = 0; dim < box.ndim(); ++dim) {
        int64_t end = 0;
        if (__builtin_add_overflow(box.offsets[dim], box.sizes[dim], &end)) {
          return Damaged("the offsets of tensor ", Quoted(item.name), " overflow");
        }
        item.shape[dim] = std::max(item.shape[dim], end);
      }
      chunks.Add(std::move(box), entry.part, file);
    }
    return absl::OkStatus();
  }

  const Index index_;
  Contents& contents_;
  PartMaps maps_;
  std::map<std::string, std::string> file_of_;
  std::map<std::string, Sharded> sharded_;
};

}  // namespace

absl::Status ReadFiles(const std::vector<std::string>& files, const std::string& index_path,
                       Contents& contents) {
  // With a tensor that each holds, if the index says.
  std::map<std::string, std::string> to_read;
  for (const std::string& file : files) to_read[file];
  Index index;
  if (!index_path.empty()) {
    // So that a change to it is noticed.
    DT_RETURN_IF_ERROR(
        contents.store->files().Open(contents.store->files().Add(index_path)).status());
    absl::StatusOr<Index> loaded = Index::Load(index_path);
    if (!loaded.ok()) return AsDamage(loaded.status());
    index = *std::move(loaded);
    contents.is_own = index.is_own;
    for (const auto& [name, file] : index.file_of) to_read.emplace(file, name);
    contents.format = "hf";
  }
  FilesReader reader(std::move(index), contents);
  for (const auto& [file, tensor] : to_read) {
    const absl::Status status = reader.Add(file);
    if (status.ok()) continue;
    return index_path.empty() ? status
                              : WithContext(status, "the file of tensor " + Quoted(tensor));
  }
  return reader.Finish();
}

}  // namespace dtensor::checkpoint
