// Reads a file for each rank: with our manifest, or bare, with a layout from the caller.

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "dtensor/checkpoint/formats/chunks.h"
#include "dtensor/checkpoint/formats/rank_file_names.h"
#include "dtensor/checkpoint/formats/ranks_format.h"
#include "dtensor/checkpoint/formats/readers.h"
#include "dtensor/checkpoint/models/layout_chooser.h"
#include "dtensor/placement/infer_layout.h"
#include "dtensor/placement/layout_json.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::checkpoint {
namespace {

// Tells which ranks' files are links to one file, whose bytes need be read only once.
class Links {
 public:
  // For the file that the store got last.
  absl::Status Add(int rank, const Store& store) {
    DT_ASSIGN_OR_RETURN(const auto file, store.files().Open(store.files().size() - 1));
    const int first = first_rank_.try_emplace(file->version(), rank).first->second;
    if (first != rank) same_as_[rank] = first;
    return absl::OkStatus();
  }

  bool IsRepeat(int rank, const BoundLayout& layout) const {
    const auto same = same_as_.find(rank);
    return same != same_as_.end() && layout.Pieces(rank) == layout.Pieces(same->second);
  }

 private:
  std::map<File::Version, int> first_rank_;
  std::map<int, int> same_as_;
};

// `parts` are in the order of the layout's mesh.
absl::Status Assemble(Item& item, const BoundLayout& layout, std::vector<Part> parts,
                      const Links& links, const Store& store, PartMaps& maps) {
  if (layout.layout().reduction()) {
    return Invalid("tensor ", Quoted(item.name),
                   " has a Partial layout, but a checkpoint holds "
                   "values, not addends; reduce it first");
  }
  DT_RETURN_IF_ERROR(CheckShape(layout.shape(), item.type->dtype));
  for (size_t index = 0; index < parts.size(); ++index) {
    if (links.IsRepeat(layout.layout().ranks()[index], layout)) parts[index] = {};
  }
  auto map = maps.ForLayout(layout);
  item.shape = layout.shape();
  item.layout = layout.layout();
  item.chunks = map->tiles.size();
  if (item.problem.ok())
    item.values = MakeStoredValues(store, item.type->dtype, std::move(map), std::move(parts));
  return absl::OkStatus();
}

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

// A tensor, as the bare files have it.
struct Gathered {
  Item item;
  LocalShapes shapes = {};
  std::map<int, Part> parts = {};
  std::optional<Shape> global_shape = std::nullopt;
};

absl::Status Gather(int rank, const std::string& path, std::map<std::string, Gathered>& tensors,
                    Contents& contents) {
  DT_ASSIGN_OR_RETURN(const FileListing listing, ListFile(path, *contents.store));
  MergeMetadata(listing, contents);
  for (const FileEntry& entry : listing.entries) {
    auto& [item, shapes, parts, global_shape] =
        tensors.try_emplace(entry.item.name, entry.item).first->second;
    item.problem.Update(entry.item.problem);
    if (item.problem.ok() && (item.kind != entry.item.kind || item.type != entry.item.type)) {
      return Damaged("tensor ", Quoted(item.name), " is ", entry.item.Describe(), " in ",
                     Quoted(path), ", but ", item.Describe(), " in an earlier rank's file");
    }
    if (!shapes.emplace(rank, entry.item.shape).second) {
      return Damaged(Quoted(path), " has two tensors with the name ", Quoted(item.name));
    }
    parts[rank] = entry.part;
    if (entry.global_shape) global_shape = entry.global_shape;
  }
  return absl::OkStatus();
}

absl::StatusOr<ItemLayouts> PlannedLayouts(const std::vector<Item>& items,
                                           const std::vector<LocalShapes>& locals,
                                           const std::map<std::string, BoundLayout>& planned) {
  ItemLayouts layouts(items.size());
  for (size_t index = 0; index < items.size(); ++index) {
    const auto found = planned.find(items[index].name);
    if (found == planned.end()) {
      return Invalid("the plan lacks tensor ", Quoted(items[index].name),
                     "; plan again, or give --from too");
    }
    DT_RETURN_IF_ERROR(WithContext(CheckLocalShapes(found->second, locals[index]),
                                   "tensor " + Quoted(found->first)));
    layouts[index] = found->second;
  }
  return layouts;
}

absl::StatusOr<BoundLayout> AsReplicas(const LocalShapes& shapes) {
  std::vector<int> ranks;
  for (const auto& [rank, shape] : shapes) ranks.push_back(rank);
  DT_ASSIGN_OR_RETURN(const Layout layout, Layout::Replicated(std::move(ranks)));
  DT_ASSIGN_OR_RETURN(BoundLayout bound, BoundLayout::Create(layout, shapes.begin()->second));
  DT_RETURN_IF_ERROR(CheckLocalShapes(bound, shapes));
  return bound;
}

std::vector<int> RanksOf(const std::map<std::string, BoundLayout>& layouts) {
  std::set<int> ranks;
  for (const auto& [name, layout] : layouts)
    ranks.insert(layout.layout().ranks().begin(), layout.layout().ranks().end());
  return {ranks.begin(), ranks.end()};
}

}  // namespace

absl::Status ReadRanks(const std::string& manifest, Contents& contents) {
  contents.format = "ranks";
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
    DT_RETURN_IF_ERROR(Assemble(listed.item, listed.layout, std::move(listed.parts), links,
                                *contents.store, maps));
    contents.items.push_back(std::move(listed.item));
  }
  return absl::OkStatus();
}

absl::Status ReadBareRanks(const std::vector<std::string>& files, const SourceOptions& options,
                           Contents& contents) {
  std::optional<LayoutChooser> chooser;
  if (options.open.from) {
    DT_ASSIGN_OR_RETURN(chooser, LayoutChooser::Load(*options.open.from, "--from"));
  }
  const std::vector<int> ranks = chooser ? chooser->Ranks() : RanksOf(*options.planned);
  if (!chooser && ranks.size() == 1) return ReadFiles(files, "", contents);
  contents.format = kBareRanksFormat;
  contents.shapes_are_inferred = chooser.has_value();
  DT_ASSIGN_OR_RETURN(const std::vector<std::string> ordered, OrderRankFiles(files, ranks));
  std::map<std::string, Gathered> tensors;
  Links links;
  for (size_t index = 0; index < ranks.size(); ++index) {
    DT_RETURN_IF_ERROR(Gather(ranks[index], ordered[index], tensors, contents));
    DT_RETURN_IF_ERROR(links.Add(ranks[index], *contents.store));
  }

  // Among DTensors, a plain tensor is the same on every rank, whatever the layout says of the rest.
  const bool has_dtensors =
      std::ranges::any_of(tensors, [](auto& one) { return one.second.global_shape.has_value(); });
  std::vector<Item> items;
  std::vector<LocalShapes> locals;
  PartMaps maps;
  const auto assemble = [&](Item& item, const BoundLayout& layout) {
    Gathered tensor = std::move(tensors.at(item.name));
    if (tensor.global_shape.value_or(layout.shape()) != layout.shape()) {
      return Invalid("tensor ", Quoted(item.name), " was saved as a DTensor of ",
                     ShapeToString(*tensor.global_shape), ", but its parts make ",
                     ShapeToString(layout.shape()), " on ", layout.layout().ToString(),
                     "; give the layout that it was saved in");
    }
    std::vector<Part> parts;
    for (const int rank : layout.layout().ranks()) parts.push_back(tensor.parts[rank]);
    return Assemble(item, layout, std::move(parts), links, *contents.store, maps);
  };
  for (auto& [name, tensor] : tensors) {
    if (!tensor.item.is_tensor() || !tensor.item.problem.ok()) {
      contents.items.push_back(std::move(tensor.item));
    } else if (has_dtensors && !tensor.global_shape) {
      DT_ASSIGN_OR_RETURN(const BoundLayout layout,
                          WithContext(AsReplicas(tensor.shapes), "tensor " + Quoted(name)));
      DT_RETURN_IF_ERROR(assemble(contents.items.emplace_back(std::move(tensor.item)), layout));
    } else {
      items.push_back(std::move(tensor.item));
      locals.push_back(std::move(tensor.shapes));
    }
  }

  const std::string context =
      absl::StrCat("in ", Quoted(ordered.front()), " and the other ranks' files");
  DT_ASSIGN_OR_RETURN(
      const ItemLayouts layouts,
      WithContext(chooser ? chooser->Infer(items, locals, contents.model(), contents.warnings)
                          : PlannedLayouts(items, locals, *options.planned),
                  context));
  for (size_t index = 0; index < items.size(); ++index) {
    Item& item = contents.items.emplace_back(std::move(items[index]));
    if (layouts[index]) DT_RETURN_IF_ERROR(assemble(item, *layouts[index]));
    item.problem = WithContext(item.problem, context);
  }
  return absl::OkStatus();
}

}  // namespace dtensor::checkpoint
