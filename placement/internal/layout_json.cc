#include "dtensor/placement/internal/layout_json.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"

namespace dtensor {
namespace {

// In the order of SplitRule.
constexpr std::string_view kSplitNames[] = {"chunk", "even", "nonempty", "zigzag"};

template <typename T>
absl::StatusOr<std::vector<T>> ReadNonEmptyList(const JsonValue& json,
                                                absl::StatusOr<T> (JsonValue::*read)() const) {
  DT_ASSIGN_OR_RETURN(std::vector<T> values, json.AsListOf(read));
  if (values.empty()) return json.Fail("the list is empty; fill it in");
  return values;
}

template <typename T>
absl::StatusOr<std::vector<T>> ReadOneOrList(const JsonValue& json,
                                             absl::StatusOr<T> (JsonValue::*read)() const) {
  if (json.is_list()) return ReadNonEmptyList(json, read);
  DT_ASSIGN_OR_RETURN(const T value, (json.*read)());
  return std::vector<T>{value};
}

absl::StatusOr<std::vector<int64_t>> ReadIntegers(const JsonValue& json) {
  return ReadNonEmptyList(json, &JsonValue::AsInteger);
}

absl::StatusOr<SplitRule> ReadSplit(const JsonValue& json) {
  DT_ASSIGN_OR_RETURN(const std::string name, json.AsString());
  for (size_t split = 0; split < std::size(kSplitNames); ++split) {
    if (absl::EqualsIgnoreCase(name, kSplitNames[split])) return static_cast<SplitRule>(split);
  }
  return json.Fail("unknown split " + Quoted(name) + "; use chunk, even, nonempty or zigzag");
}

absl::StatusOr<Shard> ReadShard(const JsonValue& json) {
  DT_RETURN_IF_ERROR(json.CheckKeys({"shard", "split", "sizes", "sections", "unit", "repeat"}));
  Shard shard;
  DT_ASSIGN_OR_RETURN(shard.dim, json["shard"].AsInt());
  DT_RETURN_IF_ERROR(json.ReadIfPresent("split", shard.split, ReadSplit));
  DT_RETURN_IF_ERROR(json.ReadIfPresent("sizes", shard.sizes, ReadIntegers));
  DT_RETURN_IF_ERROR(json.ReadIfPresent("sections", shard.sections, ReadIntegers));
  DT_RETURN_IF_ERROR(
      json.ReadIfPresent("unit", shard.unit, ReadOneOrList<int64_t>, &JsonValue::AsInteger));
  DT_RETURN_IF_ERROR(
      json.ReadIfPresent("repeat", shard.repeat, ReadOneOrList<bool>, &JsonValue::AsBool));
  return shard;
}

absl::StatusOr<std::vector<Placement>> ReadPlacements(const JsonValue& json) {
  if (json.is_string()) return json.Locate(ParsePlacements(*json.AsString()));
  DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> items, json.AsList());
  std::vector<Placement> placements;
  for (const JsonValue& item : items) {
    if (item.is_object()) {
      DT_ASSIGN_OR_RETURN(placements.emplace_back(), ReadShard(item));
      continue;
    }
    DT_ASSIGN_OR_RETURN(const std::string text, item.AsString());
    DT_ASSIGN_OR_RETURN(const std::vector<Placement> parsed, item.Locate(ParsePlacements(text)));
    if (parsed.size() != 1) {
      return item.Fail(Quoted(text) + " is not one placement; give each axis its own entry");
    }
    placements.push_back(parsed.front());
  }
  return placements;
}

absl::StatusOr<Layout::Spec> ReadChunkSpec(const JsonValue& json) {
  DT_RETURN_IF_ERROR(json.CheckKeys({"dim", "ranks"}));
  ChunkSpec spec;
  DT_ASSIGN_OR_RETURN(spec.dim, json["dim"].AsInt());
  DT_ASSIGN_OR_RETURN(spec.ranks, json["ranks"].AsListOf(&JsonValue::AsInt));
  return spec;
}

absl::StatusOr<Layout::Spec> ReadEnumerableSpec(const JsonValue& json) {
  DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> items, json.AsList());
  EnumerableSpec spec;
  for (const JsonValue& item : items) {
    DT_RETURN_IF_ERROR(item.CheckKeys({"rank", "offsets", "sizes"}));
    EnumerableSpec::Entry& entry = spec.shards.emplace_back();
    DT_ASSIGN_OR_RETURN(entry.rank, item["rank"].AsInt());
    DT_ASSIGN_OR_RETURN(entry.box, ReadBox(item));
  }
  return spec;
}

absl::StatusOr<Layout::Spec> ReadFlatSpec(const JsonValue& json) {
  DT_RETURN_IF_ERROR(json.CheckKeys({"ranks", "offsets"}));
  FlatSpec spec;
  DT_ASSIGN_OR_RETURN(spec.ranks, json["ranks"].AsListOf(&JsonValue::AsInt));
  DT_RETURN_IF_ERROR(json.ReadIfPresent("offsets", spec.offsets, ReadIntegers));
  return spec;
}

void WriteSpec(const MeshSpec& spec, JsonWriter& json) {
  const DeviceMesh& mesh = spec.mesh;
  json.Key("mesh");
  if (mesh.is_consecutive()) {
    json.String(mesh.ToString());
  } else {
    json.BeginObject().Field("names", mesh.names()).Field("shape", mesh.shape());
    json.Field("ranks", mesh.ranks()).End();
  }
  json.Key("placements").BeginList();
  for (const Placement& placement : spec.placements) WritePlacement(placement, json);
  json.End();
  if (std::ranges::is_sorted(spec.order)) return;
  json.Key("order").BeginList();
  for (const int axis : spec.order) json.String(mesh.names()[axis]);
  json.End();
}

void WriteSpec(const ChunkSpec& spec, JsonWriter& json) {
  json.Key("chunk").BeginObject().Field("dim", spec.dim).Field("ranks", spec.ranks).End();
}

void WriteSpec(const EnumerableSpec& spec, JsonWriter& json) {
  json.Key("shards").BeginList();
  for (const auto& [rank, box] : spec.shards) {
    WriteBox(box, json.BeginObject().Field("rank", rank));
    json.End();
  }
  json.End();
}

void WriteSpec(const FlatSpec& spec, JsonWriter& json) {
  json.Key("flat").BeginObject().Field("ranks", spec.ranks);
  if (!spec.offsets.empty()) json.Field("offsets", spec.offsets);
  json.End();
}

}  // namespace

absl::StatusOr<DeviceMesh> ReadMesh(const JsonValue& json) {
  if (!json.is_object()) {
    DT_ASSIGN_OR_RETURN(const std::string text, json.AsString());
    return json.Locate(DeviceMesh::Parse(text));
  }
  DT_RETURN_IF_ERROR(json.CheckKeys({"names", "shape", "ranks"}));
  DT_ASSIGN_OR_RETURN(const auto names, json["names"].AsListOf(&JsonValue::AsString));
  DT_ASSIGN_OR_RETURN(const Dims shape, ReadDims(json["shape"]));
  if (names.size() != shape.size()) {
    return json.Fail(absl::StrCat("it has ", Counted(std::ssize(names), "name"), " and ",
                                  Counted(std::ssize(shape), "size"),
                                  "; give one of each per axis"));
  }
  std::vector<DeviceMesh::Axis> axes;
  axes.reserve(names.size());
  for (size_t axis = 0; axis < names.size(); ++axis) axes.push_back({names[axis], shape[axis]});
  std::vector<int> ranks;
  DT_RETURN_IF_ERROR(json.ReadIfPresent("ranks", ranks, ReadNonEmptyList<int>, &JsonValue::AsInt));
  return json.Locate(DeviceMesh::Create(axes, std::move(ranks)));
}

absl::StatusOr<LayoutKeys> LayoutKeys::Read(const JsonValue& object) {
  LayoutKeys keys;
  DT_RETURN_IF_ERROR(object.ReadIfPresent("mesh", keys.mesh, ReadMesh));
  DT_RETURN_IF_ERROR(object.ReadIfPresent("placements", keys.placements, ReadPlacements));
  DT_RETURN_IF_ERROR(object.ReadIfPresent("order", keys.order, &JsonValue::AsListOf<std::string>,
                                          &JsonValue::AsString));
  for (const auto& [key, read] : {std::pair{"chunk", &ReadChunkSpec},
                                  {"shards", &ReadEnumerableSpec},
                                  {"flat", &ReadFlatSpec}}) {
    const std::optional<JsonValue> json = object.Find(key);
    if (!json) continue;
    if (keys.mesh || keys.placements || keys.order || keys.sharding_spec) {
      return json->Fail(
          "a layout is a mesh with placements, or one of chunk, shards and flat; keep only one");
    }
    DT_ASSIGN_OR_RETURN(Layout::Spec spec, read(*json));
    DT_ASSIGN_OR_RETURN(keys.sharding_spec, json->Locate(Layout::Create(std::move(spec))));
  }
  return keys;
}

LayoutKeys LayoutKeys::Over(const LayoutKeys& defaults) const {
  if (sharding_spec) return *this;
  if (!mesh && !placements && !order) return defaults;
  return {.mesh = mesh ? mesh : defaults.mesh,
          .placements = placements ? placements : defaults.placements,
          .order = order ? order : defaults.order};
}

absl::StatusOr<Layout> LayoutKeys::Assemble() const {
  if (sharding_spec) return *sharding_spec;
  if (!mesh || !placements) {
    return Invalid("the layout has no \"", mesh ? "placements" : "mesh",
                   "\"; give mesh and placements, or one of chunk, shards and flat");
  }
  return Layout::Create(*mesh, *placements, order.value_or(std::vector<std::string>()));
}

absl::StatusOr<Layout> ReadLayout(const JsonValue& json) {
  if (json.is_string()) return json.Locate(Layout::Parse(*json.AsString()));
  DT_RETURN_IF_ERROR(json.CheckVersion(kLayoutVersion));
  if (json.Find("tensors")) {
    return json.Fail("this is a layout for one tensor, so it can't have rules; remove \"tensors\"");
  }
  DT_RETURN_IF_ERROR(json.CheckKeys(
      {"$schema", "version", "mesh", "placements", "order", "chunk", "shards", "flat"}));
  DT_ASSIGN_OR_RETURN(const LayoutKeys keys, LayoutKeys::Read(json));
  return json.Locate(keys.Assemble());
}

absl::StatusOr<Dims> ReadDims(const JsonValue& json) {
  DT_ASSIGN_OR_RETURN(const std::vector<int64_t> values, json.AsListOf(&JsonValue::AsInteger));
  return Dims(values.begin(), values.end());
}

absl::StatusOr<Shape> ReadShape(const JsonValue& json) {
  if (json.is_string()) return json.Locate(ParseShape(*json.AsString()));
  DT_ASSIGN_OR_RETURN(Shape shape, ReadDims(json));
  DT_RETURN_IF_ERROR(json.Locate(CheckShape(shape)));
  return shape;
}

absl::StatusOr<DType> ReadDType(const JsonValue& json) {
  DT_ASSIGN_OR_RETURN(const std::string name, json.AsString());
  return json.Locate(ParseDType(name));
}

absl::StatusOr<Box> ReadBox(const JsonValue& object) {
  Box box;
  DT_ASSIGN_OR_RETURN(box.offsets, ReadDims(object["offsets"]));
  DT_ASSIGN_OR_RETURN(box.sizes, ReadDims(object["sizes"]));
  return box;
}

void WriteLayout(const Layout& layout, JsonWriter& json) {
  json.BeginObject();
  std::visit([&](const auto& spec) { WriteSpec(spec, json); }, layout.spec());
  json.End();
}

void WritePlacement(const Placement& placement, JsonWriter& json) {
  const auto* shard = std::get_if<Shard>(&placement);
  if (shard == nullptr || shard->is_plain()) {
    json.String(ToString(placement));
    return;
  }
  json.BeginObject().Field("shard", shard->dim);
  if (shard->split != SplitRule::kChunk) {
    json.Field("split", kSplitNames[static_cast<int>(shard->split)]);
  }
  if (!shard->sizes.empty()) json.Field("sizes", shard->sizes);
  if (!shard->sections.empty()) json.Field("sections", shard->sections);
  if (shard->unit.size() == 1) json.Field("unit", shard->unit.front());
  if (shard->unit.size() > 1) json.Field("unit", shard->unit);
  if (shard->repeat.size() == 1) json.Field("repeat", shard->repeat.front());
  if (shard->repeat.size() > 1) {
    json.Key("repeat").BeginList();
    for (const bool repeat : shard->repeat) json.Bool(repeat);
    json.End();
  }
  json.End();
}

void WriteBox(const Box& box, JsonWriter& json) {
  json.Field("offsets", box.offsets).Field("sizes", box.sizes);
}

void WritePieces(const BoundLayout& layout, JsonWriter& json) {
  std::vector<int> ranks = layout.layout().ranks();
  std::ranges::sort(ranks);
  json.BeginList(JsonWriter::kLinePerItem);
  for (const int rank : ranks) {
    json.BeginObject().Field("rank", rank).Field("local_shape", layout.LocalShape(rank));
    if (layout.layout().reduction()) json.Field("addend", layout.layout().AddendOf(rank));
    json.Key("pieces").BeginList();
    for (const Piece& piece : layout.Pieces(rank)) {
      WriteBox(piece.box, json.BeginObject());
      json.Field("local_offsets", piece.local_offsets).End();
    }
    json.End().End();
  }
  json.End();
}

}  // namespace dtensor
