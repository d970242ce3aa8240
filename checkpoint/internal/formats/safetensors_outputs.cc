// The two formats that are made of safetensors files: hf and ranks.

#include <algorithm>
#include <cstring>
#include <set>

#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/status_util.h"
#include "dtensor/checkpoint/internal/formats/output.h"
#include "dtensor/checkpoint/internal/formats/ranks_format.h"
#include "dtensor/checkpoint/internal/formats/safetensors_header.h"
#include "dtensor/placement/internal/layout_json.h"

namespace dtensor::checkpoint {
namespace {

class SafetensorsOutput : public Output {
 public:
  absl::Status ForEachFrame(int file, Range bytes, const Checksums& /*checksums*/,
                            VisitFrame visit) const override {
    if (bytes.begin >= header_bytes_.at(file)) return absl::OkStatus();
    if (file == last_file_) return visit(0, last_header_);
    SafetensorsHeader header = HeaderOf(HeldBy(file));
    DT_ASSIGN_OR_RETURN(const std::string text, LayOutSafetensors(header));
    return visit(0, text);
  }

 protected:
  struct Held {
    size_t item;
    int part;
  };

  SafetensorsOutput(const Contents& contents, OutputPlace place)
      : Output(contents.items, std::move(place)), contents_(contents) {}

  virtual std::vector<Held> HeldBy(int file) const = 0;

  // Gives the file its size, and its parts their extents.
  absl::Status LayOutFile(int file) {
    const std::vector<Held> held = HeldBy(file);
    SafetensorsHeader header = HeaderOf(held);
    DT_ASSIGN_OR_RETURN(last_header_, LayOutSafetensors(header));
    last_file_ = file;
    files_[file].bytes = header_bytes_[file] = std::ssize(last_header_);
    for (size_t i = 0; i < held.size(); ++i) {
      const auto& entry = header.entries[i];
      files_[file].bytes += entry.bytes.size();
      destinations_[held[i].item].extents[held[i].part] =
          store_.AddExtent(file, entry.name, entry.bytes);
    }
    return absl::OkStatus();
  }

  const Contents& contents_;

 private:
  // Headers but the last are made twice, so that those of thousands of files aren't held.
  SafetensorsHeader HeaderOf(const std::vector<Held>& held) const {
    SafetensorsHeader header{.metadata = contents_.metadata};
    for (const auto [item, part] : held) {
      header.entries.push_back(
          {items_[item].name, items_[item].type, destinations_[item].map->part_shapes[part]});
    }
    return header;
  }

  std::map<int, int64_t> header_bytes_;
  int last_file_ = -1;
  std::string last_header_;
};

class HfOutput final : public SafetensorsOutput {
 public:
  HfOutput(const Contents& contents, OutputPlace place)
      : SafetensorsOutput(contents, std::move(place)) {}

  absl::Status LayOut(int64_t max_file_size) {
    // Layer 2 comes before layer 10, so that a layer's tensors are usually in one file.
    std::vector<int> order = Indices(items_.size());
    std::ranges::stable_sort(order, [&](size_t a, size_t b) {
      return strverscmp(items_[a].name.c_str(), items_[b].name.c_str()) < 0;
    });
    SafetensorsHeader empty{.metadata = contents_.metadata};
    DT_ASSIGN_OR_RETURN(const std::string empty_header, LayOutSafetensors(empty));
    const int64_t digits = std::ssize(absl::StrCat(max_file_size));
    int64_t filled = 0;
    for (const size_t index : order) {
      const Item& item = items_[index];
      destinations_[index] = {maps_.ForWhole(item.shape), {-1}};
      // Its part of the header is at most this.
      const int64_t bytes = item.bytes() + std::ssize(JsonQuoted(item.name)) +
                            2 * std::ssize(ShapeToString(item.shape)) + 2 * digits + 64;
      if (!place_.is_file && filled > 0 &&
          filled + bytes > max_file_size - std::ssize(empty_header) - 8) {
        groups_.emplace_back();
        filled = 0;
      }
      groups_.back().push_back({index, 0});
      filled += bytes;
    }
    for (size_t group = 0; group < groups_.size(); ++group) {
      DT_RETURN_IF_ERROR(
          LayOutFile(AddFile({groups_.size() == 1 ? contents_.weights_name + ".safetensors"
                                                  : absl::StrFormat("%s-%05d-of-%05d.safetensors",
                                                                    contents_.weights_name,
                                                                    group + 1, groups_.size())})));
    }
    return absl::OkStatus();
  }

  bool has_checksums() const override { return false; }

  std::vector<Companion> MakeIndex(const Checksums& /*checksums*/) const override {
    // The loaders of adapters and of diffusion models don't expect an index beside one file.
    if (place_.is_file || (groups_.size() == 1 && contents_.weights_name != "model")) return {};
    int64_t total = 0;
    for (const Item& item : items_) total += item.bytes();
    JsonWriter json;
    json.BeginObject(JsonWriter::kLinePerItem);
    json.Key("metadata").BeginObject().Field("total_size", total).End();
    json.Key("weight_map").BeginObject(JsonWriter::kLinePerItem);
    for (size_t file = 0; file < groups_.size(); ++file) {
      for (const Held& held : groups_[file])
        json.Key(items_[held.item].name).String(files_[file].name);
    }
    return {
        {contents_.weights_name + ".safetensors.index.json", "", json.End().End().text() + "\n"}};
  }

 private:
  std::vector<Held> HeldBy(int file) const override { return groups_[file]; }

  std::vector<std::vector<Held>> groups_ = {{}};
};

class RanksOutput final : public SafetensorsOutput {
 public:
  RanksOutput(const Contents& contents, OutputPlace place)
      : SafetensorsOutput(contents, std::move(place)) {}

  absl::Status LayOut(Duplicates duplicates) {
    // Two ranks' files are the same if every layout gives them the same.
    std::map<int, std::vector<std::pair<const PartMap*, size_t>>> shares_of_rank;
    std::set<const PartMap*> seen;
    for (size_t index = 0; index < items_.size(); ++index) {
      const Item& item = items_[index];
      DT_ASSIGN_OR_RETURN(const BoundLayout bound, BoundLayout::Create(*item.layout, item.shape));
      destinations_[index] = {maps_.ForLayout(bound), std::vector(item.layout->ranks().size(), -1)};
      for (int part = 0; const int rank : item.layout->ranks())
        held_by_rank_[rank].push_back({index, part++});
      const PartMap* map = destinations_[index].map.get();
      if (!seen.insert(map).second) continue;
      std::map<Dims, size_t> shares;
      for (const int rank : item.layout->ranks()) {
        shares_of_rank[rank].emplace_back(
            map, shares.emplace(Signature(bound, rank), shares.size()).first->second);
      }
    }
    std::map<std::vector<std::pair<const PartMap*, size_t>>, int> first_file;
    for (const auto& [rank, shares] : shares_of_rank) {
      const int file = AddFile({.name = RankFileName(rank), .rank = rank});
      const int first = duplicates == Duplicates::kWritten
                            ? file
                            : first_file.emplace(shares, file).first->second;
      written_rank_[rank] = files_[first].rank;
      if (first == file) {
        DT_RETURN_IF_ERROR(LayOutFile(file));
      } else {
        files_[file].same_as = first;
        files_[file].is_link = duplicates == Duplicates::kLinked;
        files_[file].bytes = files_[first].bytes;
      }
    }
    return absl::OkStatus();
  }

  bool has_checksums() const override { return true; }

  std::vector<Companion> MakeIndex(const Checksums& checksums) const override {
    JsonWriter json;
    json.BeginObject(JsonWriter::kLinePerItem);
    json.Field("format", kRanksFormat).Field("version", kRanksVersion);
    json.Key("transforms").Verbatim(contents_.transforms);
    json.Key("tensors").BeginList(JsonWriter::kLinePerItem);
    for (size_t index = 0; index < items_.size(); ++index) {
      const Item& item = items_[index];
      json.BeginObject().Field("name", item.name).Field("shape", item.shape);
      WriteLayout(*item.layout, json.Field("dtype", item.type->name).Key("layout"));
      json.Key("crc32").BeginList();
      for (const int rank : item.layout->ranks()) {
        const int part = *item.layout->mesh().IndexOf(written_rank_.at(rank));
        json.Integer(checksums.CrcOf(destinations_[index].extents[part]));
      }
      json.End().End();
    }
    return {{kManifestName, "", json.End().End().text() + "\n"}};
  }

 private:
  static Dims Signature(const BoundLayout& layout, int rank) {
    Dims signature = layout.LocalShape(rank);
    for (const Piece& piece : layout.Pieces(rank)) {
      signature.insert(signature.end(), piece.box.offsets.begin(), piece.box.offsets.end());
      signature.insert(signature.end(), piece.box.sizes.begin(), piece.box.sizes.end());
    }
    return signature;
  }

  std::vector<Held> HeldBy(int file) const override { return held_by_rank_.at(files_[file].rank); }

  std::map<int, std::vector<Held>> held_by_rank_;
  // The rank whose file each rank's is, or is a duplicate of.
  std::map<int, int> written_rank_;
};

}  // namespace

bool IsOwnHfIndex(std::string_view text) {
  // Python puts either every key on a line of its own, or none.
  return text.starts_with("{\n  \"metadata\": {\"total_size\": ");
}

absl::StatusOr<std::unique_ptr<Output>> LayOutHf(const Contents& contents, OutputPlace place,
                                                 int64_t max_file_size) {
  auto output = std::make_unique<HfOutput>(contents, std::move(place));
  DT_RETURN_IF_ERROR(output->LayOut(max_file_size));
  return output;
}

absl::StatusOr<std::unique_ptr<Output>> LayOutRanks(const Contents& contents, OutputPlace place,
                                                    Duplicates duplicates) {
  auto output = std::make_unique<RanksOutput>(contents, std::move(place));
  DT_RETURN_IF_ERROR(output->LayOut(duplicates));
  return output;
}

}  // namespace dtensor::checkpoint
