// Reads our own format: a file for each rank, and a manifest.

#include <algorithm>

#include "absl/strings/match.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/chunks.h"
#include "dtensor/checkpoint/internal/formats/format.h"
#include "dtensor/checkpoint/internal/formats/rank_parts.h"
#include "dtensor/checkpoint/internal/formats/ranks_format.h"
#include "dtensor/placement/internal/layout_json.h"

namespace dtensor::checkpoint {
namespace {

struct Listed {
  Item item;
  BoundLayout layout;
  std::vector<uint32_t> crcs;
  std::vector<Part> parts;
};

absl::StatusOr<Listed> ReadListed(const JsonValue& json) {
  DT_RETURN_IF_ERROR(json.CheckKeys({"name", "shape", "dtype", "layout", "crc32"}));
  Item item;
  DT_ASSIGN_OR_RETURN(item.name, json["name"].AsString());
  DT_ASSIGN_OR_RETURN(const std::string dtype, json["dtype"].AsString());
  item.type = StoredType::Find(&StoredType::name, dtype);
  if (item.type == nullptr) return json["dtype"].Fail("unknown dtype " + Quoted(dtype));
  DT_ASSIGN_OR_RETURN(const Shape shape, ReadShape(json["shape"]));
  DT_ASSIGN_OR_RETURN(const Layout layout, ReadLayout(json["layout"]));
  DT_ASSIGN_OR_RETURN(BoundLayout bound, json.Locate(BoundLayout::Create(layout, shape)));
  DT_ASSIGN_OR_RETURN(const std::vector<int64_t> crcs,
                      json["crc32"].AsListOf(&JsonValue::AsInteger));
  if (crcs.size() != layout.ranks().size())
    return json["crc32"].Fail("there must be one for each rank");
  return Listed{std::move(item),
                std::move(bound),
                {crcs.begin(), crcs.end()},
                std::vector<Part>(crcs.size())};
}

absl::StatusOr<std::map<std::string, Listed>> ParseManifest(const std::string& path,
                                                            Contents& contents) {
  DT_ASSIGN_OR_RETURN(const auto file,
                      contents.store->files().Open(contents.store->files().Add(path)));
  DT_ASSIGN_OR_RETURN(const std::string text, file->ReadText({0, file->size()}));
  DT_ASSIGN_OR_RETURN(const JsonValue json, JsonValue::Parse(text));
  DT_RETURN_IF_ERROR(json.CheckVersion(kRanksVersion));
  DT_RETURN_IF_ERROR(json.CheckKeys({"format", "version", "transforms", "tensors"}));
  if (json["format"].AsString().value_or("") != kRanksFormat)
    return Invalid("this is not a manifest of dtensor's");
  DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> transforms, json["transforms"].AsList());
  for (const JsonValue& step : transforms) contents.transforms.push_back(step.ToText());
  DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> items, json["tensors"].AsList());
  std::map<std::string, Listed> tensors;
  for (const JsonValue& item : items) {
    DT_ASSIGN_OR_RETURN(Listed listed, ReadListed(item));
    if (!tensors.emplace(std::string(listed.item.name), std::move(listed)).second)
      return item.Fail("the name is repeated");
  }
  return tensors;
}

absl::Status ReadRankFile(int rank, const std::string& path, std::map<std::string, Listed>& tensors,
                          Contents& contents) {
  const auto held = std::ranges::find_if(
      tensors, [&](auto& one) { return one.second.layout.layout().mesh().Contains(rank); });
  DT_ASSIGN_OR_RETURN(
      const FileListing listing,
      WithContext(ListFile(path, *contents.store), "the file of tensor " + Quoted(held->first)));
  MergeMetadata(listing, contents);
  for (const FileEntry& entry : listing.entries) {
    const std::string context = absl::StrCat(Quoted(path), ": tensor ", Quoted(entry.item.name));
    const auto found = tensors.find(entry.item.name);
    const auto index =
        found == tensors.end() ? std::nullopt : found->second.layout.layout().mesh().IndexOf(rank);
    if (!index) return Damaged(context, " is not this rank's in the manifest");
    Listed& listed = found->second;
    const Item expected{.type = listed.item.type, .shape = listed.layout.LocalShape(rank)};
    if (entry.part.extent < 0 || entry.item.type != expected.type ||
        entry.item.shape != expected.shape) {
      return Damaged(context, " is ", entry.item.Describe(), ", but the manifest gives ",
                     expected.Describe());
    }
    contents.store->SetCrc(entry.part.extent, listed.crcs[*index]);
    listed.parts[*index] = entry.part;
  }
  for (const auto& [name, listed] : tensors) {
    const std::optional<int> index = listed.layout.layout().mesh().IndexOf(rank);
    if (index && listed.parts[*index].extent < 0)
      return Damaged(Quoted(path), " lacks tensor ", Quoted(name));
  }
  return absl::OkStatus();
}

absl::Status ReadRanks(const FoundFiles& found, const SourceOptions& /*options*/,
                       Contents& contents) {
  if (found.paths.size() > 1)
    return Invalid("there are several manifests; name one, like ", Quoted(found.paths[0]));
  const std::string& manifest = found.paths[0];
  contents.format = "ranks";
  contents.is_own = true;
  auto tensors = WithContext(ParseManifest(manifest, contents), Quoted(manifest));
  if (!tensors.ok()) return AsDamage(tensors.status());
  std::map<std::string, BoundLayout> layouts;
  for (const auto& [name, listed] : *tensors) layouts.emplace(name, listed.layout);
  Links links;
  for (const int rank : RanksOf(layouts)) {
    DT_RETURN_IF_ERROR(
        ReadRankFile(rank, *PathBeside(manifest, RankFileName(rank)), *tensors, contents));
    DT_RETURN_IF_ERROR(links.Add(rank, *contents.store));
  }
  PartMaps maps;
  for (auto& [name, listed] : *tensors) {
    DT_RETURN_IF_ERROR(AssembleFromRanks(listed.item, listed.layout, std::move(listed.parts), links,
                                         *contents.store, maps));
    contents.items.push_back(std::move(listed.item));
  }
  return absl::OkStatus();
}

bool IsOurManifest(const std::string& path) {
  const absl::StatusOr<File> file = File::OpenForReading(path);
  return file.ok() && absl::StrContains(file->ReadStart(256).value_or(""), kRanksFormat);
}

absl::StatusOr<Paths> FindManifest(const Folder& folder, bool /*has_layout*/) {
  const Paths manifest = folder.Find({kManifestName});
  const bool is_ours = !manifest.empty() &&
                       (IsOurManifest(manifest[0]) || !folder.Find({"rank-*.safetensors"}).empty());
  return is_ours ? manifest : Paths();
}

}  // namespace

const Format kRanksWithManifest = {FindManifest, kManifestName, ReadRanks};

}  // namespace dtensor::checkpoint
