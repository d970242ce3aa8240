// Reads PyTorch Distributed Checkpoint: a pickled index, and files of torch.save archives end to
// end.

#include <malloc.h>

#include <algorithm>
#include <utility>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/chunks.h"
#include "dtensor/checkpoint/internal/formats/format.h"
#include "dtensor/checkpoint/internal/formats/other_entries.h"
#include "dtensor/checkpoint/internal/formats/output.h"
#include "dtensor/checkpoint/internal/formats/rank_file_names.h"
#include "dtensor/checkpoint/internal/formats/torch_file.h"
#include "dtensor/checkpoint/internal/formats/torch_state.h"
#include "dtensor/checkpoint/internal/formats/zip.h"
#include "dtensor/checkpoint/internal/formats/zstd_chunks.h"

namespace dtensor::checkpoint {
namespace {

using Kind = Pickle::Kind;
using Value = Pickle::Value;

KeyPath ReadPath(const Value& steps) {
  KeyPath path;
  for (size_t i = 0; steps.kind() == Kind::kSequence && i < steps.size(); ++i) {
    const std::optional<int64_t> position = steps[i].integer();
    position ? path.emplace_back(*position) : path.emplace_back(std::string(steps[i].text()));
  }
  return path.size() > 1 ? path : KeyPath();
}

class DcpReader {
 public:
  DcpReader(const SourceOptions& options, Contents& contents)
      : options_(options), contents_(contents), store_(*contents.store) {}

  absl::Status AddMetadata(const std::string& path, bool is_last) {
    path_ = path;
    DT_ASSIGN_OR_RETURN(const auto file, store_.files().Open(store_.files().Add(path)));
    DT_ASSIGN_OR_RETURN(const std::string text, file->ReadStart(1 << 30));
    contents_.is_own = IsOwnDcpMetadata(text);
    const auto pickle = Pickle::Parse(text);
    if (!pickle.ok()) return Damaged(Quoted(path), ": ", pickle.status().message());
    const Value root = (*pickle)->root();
    const Value entries = root["state_dict_metadata"];
    const Value storage = root["storage_data"];
    if (entries.kind() != Kind::kDict || storage.kind() != Kind::kDict) {
      return Damaged(Quoted(path), " is not the metadata of a DCP");
    }
    std::map<std::string_view, std::vector<uint32_t>> storage_keys;
    for (uint32_t i = 0; i < storage.size(); i += 2)
      storage_keys[storage[i]["fqn"].text()].push_back(i);
    for (uint32_t i = 1; i < storage.size() && file->is_remote(); i += 2) {
      const int64_t offset = storage[i]["offset"].integer().value_or(0),
                    length = storage[i]["length"].integer().value_or(0);
      if (std::min(offset, length) < 0 || std::max(offset, length) > int64_t{1} << 60) continue;
      std::vector<int64_t>& edges = chunk_edges_[std::string(storage[i]["relative_path"].text())];
      edges.insert(edges.end(), {offset, offset + length});
    }
    for (size_t i = 0; i < entries.size(); i += 2) {
      const std::string name(entries[i].text());
      Places places;
      for (const uint32_t key : std::exchange(storage_keys[entries[i].text()], {})) {
        places.emplace(storage[key]["offset"].dims().value_or(Dims()), storage[key + 1]);
      }
      const bool is_tensor = entries[i + 1].name() != "BytesStorageMetadata";
      DT_RETURN_IF_ERROR(
          WithContext(is_tensor ? AddTensor(name, entries[i + 1], places) : AddOpaque(name, places),
                      (is_tensor ? "tensor " : "entry ") + Quoted(name)));
      // So that few tensors' boxes are held at once.
      if (is_last) DT_RETURN_IF_ERROR(Assemble(entries_.at(name)));
    }
    const Value paths = root["planner_data"];
    for (size_t i = 0; paths.kind() == Kind::kDict && i < paths.size(); i += 2) {
      const auto found = entries_.find(std::string(paths[i].text()));
      if (found != entries_.end()) found->second.item.path = ReadPath(paths[i + 1]);
    }
    return absl::OkStatus();
  }

  absl::Status Finish() {
    for (auto& [name, entry] : entries_) {
      DT_RETURN_IF_ERROR(Assemble(entry));
      contents_.items.push_back(std::move(entry.item));
    }
    return absl::OkStatus();
  }

 private:
  // Where one entry's chunks are stored, by their offsets.
  using Places = std::map<Dims, Value>;

  struct Entry {
    Item item;
    Chunks chunks = {};
    // Of the members of an opaque entry's archive.
    std::vector<std::optional<uint32_t>> crcs = {};
  };
  struct DataFile {
    int index;
    int64_t size;
    // If it is a safetensors file, in which the metadata's offsets mean nothing.
    std::optional<std::map<std::string, FileEntry>> tensors;
  };
  struct Place {
    const DataFile* file;
    Range bytes;
    bool is_compressed = false;
  };

  absl::Status Assemble(Entry& entry) {
    if (!entry.item.is_tensor() || entry.item.values != nullptr) return absl::OkStatus();
    return WithContext(std::exchange(entry.chunks, {}).Assemble(entry.item, store_, maps_),
                       Quoted(path_));
  }

  absl::StatusOr<const DataFile*> OpenDataFile(const std::string& name) {
    if (const auto known = files_.find(name); known != files_.end()) return &known->second;
    DT_ASSIGN_OR_RETURN(std::string path, PathBeside(path_, name));
    DataFile file{.index = store_.files().Add(std::move(path))};
    const auto opened = store_.files().Open(file.index);
    if (!opened.ok()) return AsDamage(opened.status());
    file.size = (*opened)->size();
    (*opened)->ExpectReadsAround(std::exchange(chunk_edges_[name], {}));
    DT_ASSIGN_OR_RETURN(const std::string start, (*opened)->ReadStart(10));
    if (start.ends_with("{\"")) {
      DT_ASSIGN_OR_RETURN(FileListing listing, ListSafetensors(file.index, store_));
      file.tensors.emplace();
      for (const FileEntry& entry : listing.entries) file.tensors->emplace(entry.item.name, entry);
    }
    return &files_.emplace(name, std::move(file)).first->second;
  }

  absl::StatusOr<Place> Locate(const Places& places, const Dims& offsets) {
    const auto found = places.find(offsets);
    if (found == places.end())
      return Damaged(Quoted(path_), " doesn't say where one of its chunks is");
    const Value info = found->second;
    const Value extensions = info["transform_descriptors"];
    const bool is_compressed = extensions.size() == 1 && extensions[0].text() == "stream.zstd/1";
    if (extensions.size() > 0 && !is_compressed) {
      return Invalid("it is stored through ", Quoted(extensions[extensions.size() - 1].text()),
                     ", which dtensor can't read; save it without that extension");
    }
    DT_ASSIGN_OR_RETURN(const DataFile* file,
                        OpenDataFile(std::string(info["relative_path"].text())));
    if (file->tensors) return Place{file, {}};
    const int64_t offset = info["offset"].integer().value_or(-1);
    const int64_t length = info["length"].integer().value_or(-1);
    if (offset < 0 || length < 0 || length > file->size - offset) {
      return Damaged(PathOf(*file), " is truncated: it has ", Counted(file->size, "byte"), ", but ",
                     length, " of this should start at ", offset, "; download or copy it again");
    }
    return Place{file, {offset, offset + length}, is_compressed};
  }

  std::string PathOf(const DataFile& file) const { return Quoted(store_.files().path(file.index)); }

  absl::Status AddTensor(const std::string& name, const Value& about, const Places& places) {
    // The properties are a tuple, and were a dict before PyTorch 2.3.
    const Value properties = about["properties"].state();
    const Value dtype = properties.kind() == Kind::kDict ? properties["dtype"] : properties[0];
    const std::optional<Dims> shape = about["size"].dims();
    const Value chunks = about["chunks"];
    if (!shape || dtype.name().empty() || chunks.kind() != Kind::kSequence) {
      return Damaged(Quoted(path_), " has no shape, dtype or chunks for it");
    }
    Item described{.name = name, .shape = *shape};
    if (const StoredType* type = TypeOfTorchGlobal(dtype)) {
      described.type = type;
    } else {
      described.problem = Invalid("tensor ", Quoted(name), " has dtype ", Quoted(dtype.name()),
                                  ", which dtensor can't read; drop it with --transform");
    }
    DT_RETURN_IF_ERROR(AsDamage(described.type->CheckShape(*shape)));
    Entry& entry = entries_.try_emplace(name, described).first->second;
    if (!entry.item.is_tensor() || entry.item.type != described.type ||
        entry.item.shape != *shape) {
      return Damaged(Quoted(path_),
                     " gives it another shape or dtype than an earlier rank's metadata");
    }
    for (size_t i = 0; i < chunks.size() && described.problem.ok(); ++i) {
      const Box box{chunks[i]["offsets"].dims().value_or(Dims{-1}),
                    chunks[i]["sizes"].dims().value_or(Dims{-1})};
      if (std::ranges::count(box.sizes, 0) > 0) continue;
      if (box.offsets.size() != box.sizes.size() || !box.FitsIn(*shape)) {
        return Damaged(Quoted(path_), " has a chunk of it outside its shape, ",
                       ShapeToString(*shape));
      }
      DT_ASSIGN_OR_RETURN(const Place place, Locate(places, box.offsets));
      DT_ASSIGN_OR_RETURN(Part part,
                          WithContext(ReadChunk(entry.item, box, place), PathOf(*place.file)));
      entry.chunks.Add(box, std::move(part), place.file->index);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Part> ReadChunk(const Item& item, const Box& box, const Place& place) {
    std::vector<FileEntry> found;
    if (place.file->tensors) {
      const auto named = place.file->tensors->find(item.name);
      if (named != place.file->tensors->end()) found = {named->second};
    } else if (place.is_compressed) {
      contents_.has_compressed_checksums = true;
      const int extent = store_.AddExtent(place.file->index, item.name, place.bytes);
      return Part{.extent = extent, .decoded = zstd_.ValuesOf(extent, item, box.sizes)};
    } else if (options_.will_read && !options_.will_read(item.name, box)) {
      store_.AddExtent(-1, item.name, {});  // So that extents have the same numbers on every rank.
      return Part{};
    } else {
      DT_ASSIGN_OR_RETURN(found, ListTorchFile(place.file->index, place.bytes, item.name, store_));
    }
    return PartOfChunk(found, *item.type, box.sizes);
  }

  absl::Status AddOpaque(const std::string& name, const Places& places) {
    Entry made{{.name = name, .kind = Item::Kind::kLeftOut}};
    if (!options_.will_read || options_.will_read_others) {
      DT_ASSIGN_OR_RETURN(const Place place, Locate(places, {}));
      DT_RETURN_IF_ERROR(WithContext(ReadOpaque(place, made), PathOf(*place.file)));
    }
    const auto [known, is_new] = entries_.try_emplace(name, made);
    if (known->second.item.is_tensor())
      return Damaged("it is a tensor in an earlier rank's metadata");
    if (known->second.crcs != made.crcs && !store_.takes_first_replica) {
      known->second.item.problem =
          Invalid("the ranks saved different values for entry ", Quoted(name),
                  ", and a DCP holds one; drop it with --transform, or keep the first rank's with "
                  "--first-replica");
    }
    return absl::OkStatus();
  }

  absl::Status ReadOpaque(const Place& place, Entry& entry) {
    const std::string& name = entry.item.name;
    ZstdChunks::Expanded stored{place.file->index, place.bytes};
    if (place.is_compressed) {
      DT_ASSIGN_OR_RETURN(stored,
                          zstd_.ExpandEntry(store_.AddExtent(stored.file, name, stored.bytes)));
    }
    const auto [file, bytes] = stored;
    DT_ASSIGN_OR_RETURN(const auto opened, store_.files().Open(file));
    DT_ASSIGN_OR_RETURN(const std::string start,
                        opened->ReadText({bytes.begin, std::min(bytes.begin + 4, bytes.end)}));
    std::vector<int> members;
    // A custom planner may store any bytes.
    if (start == kZipSignature) {
      DT_ASSIGN_OR_RETURN(const ZipArchive archive, ZipArchive::Open(*opened, bytes));
      if (archive.Has("byteorder")) DT_RETURN_IF_ERROR(archive.Find("data.pkl").status());
      for (const auto& [member_name, crc] : archive.Crcs()) {
        const absl::StatusOr<ZipArchive::Member> member = archive.Find(member_name);
        if (absl::IsInvalidArgument(member.status())) continue;
        DT_RETURN_IF_ERROR(member.status());
        members.push_back(store_.AddExtent(file, name, member->bytes, member->crc));
        if (member_name.starts_with("data")) entry.crcs.push_back(member->crc);
      }
    }
    const Part whole{store_.AddExtent(file, name, bytes)};
    Item& item = entry.item;
    item.kind = Item::Kind::kOpaque;
    item.shape = {bytes.size()};
    item.values = MakeStoredValues(store_, *item.type, maps_.ForWhole(item.shape), {whole},
                                   std::move(members));
    item.read_plain = [&files = store_.files(), stored]() -> absl::StatusOr<PlainValue> {
      DT_ASSIGN_OR_RETURN(const auto reopened, files.Open(stored.file));
      return WithContext(ReadOpaqueEntry(*reopened, stored.bytes), Quoted(files.path(stored.file)));
    };
    return absl::OkStatus();
  }

  // By file: where the chunks' ZIP frames lie.
  std::map<std::string, std::vector<int64_t>> chunk_edges_;
  const SourceOptions& options_;
  Contents& contents_;
  ExtentStore& store_;
  PartMaps maps_;
  std::string path_;
  std::map<std::string, DataFile> files_;
  std::map<std::string, Entry> entries_;
  ZstdChunks zstd_{store_};
};

absl::Status ReadDcp(const FoundFiles& found, const SourceOptions& options, Contents& contents) {
  if (found.are_named)
    return Invalid(Quoted(found.paths[0]), " is one file of a DCP; name its folder");
  contents.format = "dcp";
  DcpReader reader(options, contents);
  for (const std::string& path : found.paths)
    DT_RETURN_IF_ERROR(reader.AddMetadata(path, &path == &found.paths.back()));
  // The parsed metadata is many times the size of what is kept of it.
  malloc_trim(0);
  return reader.Finish();
}

// The one metadata file, or each rank's.
absl::StatusOr<Paths> FindDcp(const Folder& folder, bool /*has_layout*/) {
  if (Paths whole = folder.Find({".metadata"}); !whole.empty()) return whole;
  Paths each = folder.Find({"__[0-9]*.metadata"});
  if (each.empty()) {
    if (folder.Find({"*.distcp"}).empty()) return each;
    return Damaged(Quoted(folder.path()),
                   " has .distcp files but no .metadata, which is hidden and "
                   "written last; copy it too, or save again");
  }
  for (const std::string& data : folder.Find({"__[0-9]*_*.distcp"})) {
    const std::string own = data.substr(0, data.rfind('_')) + ".metadata";
    if (!std::ranges::binary_search(each, own)) return Damaged(Quoted(own), " is missing");
  }
  if (const auto gap = FindGap(each, 0)) return Damaged(Quoted(*gap), " is missing");
  return each;
}

}  // namespace

const Format kDistributedCheckpoint = {FindDcp, "@(.metadata|*.metadata|*.distcp)", ReadDcp};

}  // namespace dtensor::checkpoint
