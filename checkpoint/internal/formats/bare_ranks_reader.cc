// Reads a file for each rank, with no manifest. A saved DTensor or ShardedTensor has its own
// layout, and the caller gives that of plain tensors.

#include <algorithm>

#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/chunks.h"
#include "dtensor/checkpoint/internal/formats/rank_file_names.h"
#include "dtensor/checkpoint/internal/formats/rank_parts.h"
#include "dtensor/checkpoint/internal/formats/ranks_format.h"
#include "dtensor/checkpoint/internal/formats/readers.h"
#include "dtensor/models/internal/stage_layers.h"

namespace dtensor::checkpoint {
namespace {

// A tensor, as the files have it.
struct Gathered {
  const SavedShard* saved() const {
    return shards.empty() ? nullptr : shards.begin()->second.get();
  }

  Item item;
  LocalShapes shapes = {};
  std::map<int, Part> parts = {};
  SavedShards shards = {};
  // Of a ShardedTensor.
  Chunks chunks = {};
  EnumerableSpec boxes = {};
};

absl::StatusOr<BoundLayout> AsReplicas(const LocalShapes& shapes) {
  DT_ASSIGN_OR_RETURN(const Layout layout,
                      Layout::Replicated(VectorOf(shapes, &LocalShapes::value_type::first)));
  DT_ASSIGN_OR_RETURN(BoundLayout bound, BoundLayout::Create(layout, shapes.begin()->second));
  DT_RETURN_IF_ERROR(CheckLocalShapes(bound, shapes));
  return bound;
}

class BareRanksReader {
 public:
  BareRanksReader(const LayoutChooser* chooser, const std::map<std::string, BoundLayout>* planned,
                  Contents& contents)
      : chooser_(chooser), planned_(planned), contents_(contents), store_(*contents.store) {}

  absl::Status Add(int rank, const std::string& path, StageLayers& layers) {
    DT_ASSIGN_OR_RETURN(FileListing listing, ListFile(path, store_));
    DT_RETURN_IF_ERROR(links_.Add(rank, store_));
    MergeMetadata(listing, contents_);
    if (first_path_.empty()) first_path_ = path;
    auto items = VectorOf(listing.entries, [](FileEntry& entry) { return &entry.item; });
    DT_RETURN_IF_ERROR(WithContext(layers.Renumber(rank, items), Quoted(path)));
    for (const FileEntry& entry : listing.entries) DT_RETURN_IF_ERROR(Gather(rank, path, entry));
    return absl::OkStatus();
  }

  absl::Status Finish() {
    const bool has_shards =
        std::ranges::any_of(tensors_, [](auto& one) { return one.second.saved() != nullptr; });
    contents_.shapes_are_inferred = chooser_ != nullptr && !has_shards;
    // Those that the caller's layout is for.
    std::vector<Item> items;
    std::vector<LocalShapes> locals;
    for (auto& [name, tensor] : tensors_) {
      Item& item = tensor.item;
      const bool is_readable = item.is_tensor() && item.problem.ok();
      if (is_readable && has_shards) DT_RETURN_IF_ERROR(AssembleAsSaved(tensor));
      // Among saved shards, a plain tensor is the same on every rank, whatever the layout says.
      if (is_readable &&
          (chooser_ != nullptr ? !has_shards || tensor.saved() != nullptr : planned_ != nullptr)) {
        items.push_back(std::move(item));
        locals.push_back(std::move(tensor.shapes));
      } else {
        contents_.items.push_back(std::move(item));
      }
    }
    const std::string context = "in " + Quoted(first_path_) + " and the other ranks' files";
    DT_ASSIGN_OR_RETURN(const ItemLayouts layouts,
                        WithContext(GivenLayouts(items, locals), context));
    for (size_t index = 0; index < items.size(); ++index) {
      Item& item = contents_.items.emplace_back(std::move(items[index]));
      item.problem = WithContext(item.problem, context);
      if (layouts[index]) DT_RETURN_IF_ERROR(AssembleAsGiven(item, *layouts[index]));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Gather(int rank, const std::string& path, const FileEntry& entry) {
    Gathered& tensor = tensors_.try_emplace(entry.item.name, entry.item).first->second;
    Item& item = tensor.item;
    item.problem.Update(entry.item.problem);
    if (item.problem.ok() && (item.kind != entry.item.kind || item.type != entry.item.type)) {
      return Damaged("tensor ", Quoted(item.name), " is ", entry.item.Describe(), " in ",
                     Quoted(path), ", but ", item.Describe(), " in an earlier rank's file");
    }
    const SavedShard* earlier = tensor.saved();
    const SavedShard* shard = entry.shard.get();
    if (item.problem.ok() && !tensor.shapes.empty() &&
        (earlier == nullptr || shard == nullptr
             ? earlier != shard
             : earlier->global_shape != shard->global_shape ||
                   earlier->is_sharded_tensor != shard->is_sharded_tensor)) {
      return Damaged("tensor ", Quoted(item.name), " is a part of another whole in ", Quoted(path),
                     " than in an earlier rank's file; they are not of one save");
    }
    if (!tensor.shapes.emplace(rank, entry.item.shape).second &&
        (shard == nullptr || !shard->is_sharded_tensor)) {
      return Damaged(Quoted(path), " has two tensors with the name ", Quoted(item.name));
    }
    tensor.parts[rank] = entry.part;
    if (shard == nullptr) return absl::OkStatus();
    if (chooser_ == nullptr && earlier != nullptr && earlier->stage != shard->stage &&
        FindLayer(item.name)) {
      return Invalid(
          "pipeline stages ", earlier->stage, " and ", shard->stage, " both have ",
          Quoted(item.name),
          "; if each numbers its layers from 0, give --from with a pp axis and a preset");
    }
    if (shard->stages > std::ssize(contents_.has_stage)) contents_.has_stage.resize(shard->stages);
    contents_.has_stage[shard->stage] = true;
    tensor.shards[rank] = entry.shard;
    if (shard->offsets && entry.item.bytes() > 0) {
      const Box box{*shard->offsets, entry.item.shape};
      tensor.chunks.Add(box, entry.part, store_.files().size() - 1);
      tensor.boxes.shards.push_back({rank, box});
    }
    return absl::OkStatus();
  }

  absl::Status Assemble(Item& item, const BoundLayout& layout) {
    std::map<int, Part> held = std::move(tensors_.at(item.name).parts);
    auto parts = VectorOf(layout.layout().ranks(), [&](int rank) { return held[rank]; });
    return AssembleFromRanks(item, layout, std::move(parts), links_, store_, maps_);
  }

  // It leaves a DTensor that is not understood to the caller's layout.
  absl::Status AssembleAsSaved(Gathered& tensor) {
    const SavedShard* saved = tensor.saved();
    if (saved != nullptr && saved->is_sharded_tensor) return AssembleShardedTensor(tensor);
    const std::string context = "tensor " + Quoted(tensor.item.name);
    if (saved != nullptr &&
        std::ranges::any_of(tensor.shards, [](auto& one) { return one.second->axes.empty(); })) {
      if (chooser_ != nullptr) return absl::OkStatus();
      return Invalid(context,
                     " has a kind of mesh or placement that dtensor doesn't know; give --from");
    }
    const absl::StatusOr<BoundLayout> layout =
        WithContext(saved == nullptr ? AsReplicas(tensor.shapes)
                                     : LayoutOfDTensor(tensor.shards, tensor.shapes),
                    context);
    if (layout.ok()) return Assemble(tensor.item, *layout);
    // Each rank's own state, which can be dropped.
    if (saved == nullptr) tensor.item.problem = layout.status();
    return saved == nullptr ? absl::OkStatus() : layout.status();
  }

  absl::Status AssembleShardedTensor(Gathered& tensor) {
    Item& item = tensor.item;
    item.shape = tensor.saved()->global_shape;
    DT_RETURN_IF_ERROR(std::move(tensor.chunks).Assemble(item, store_, maps_));
    // It is none if a rank has several shards.
    if (const auto layout = Layout::Create(tensor.boxes); layout.ok()) item.layout = *layout;
    // A rank with no shard gives no shape.
    Shape empty = item.shape;
    for (const auto& [rank, box] : tensor.boxes.shards) {
      for (int dim = 0; dim < box.ndim(); ++dim) {
        if (box.sizes[dim] != item.shape[dim]) empty[dim] = 0;
      }
    }
    if (empty == item.shape && !empty.empty()) empty[0] = 0;
    for (auto& [rank, shape] : tensor.shapes) {
      if (NumElements(shape) == 0) shape = empty;
    }
    return absl::OkStatus();
  }

  absl::StatusOr<ItemLayouts> GivenLayouts(std::vector<Item>& items,
                                           const std::vector<LocalShapes>& locals) const {
    if (chooser_ != nullptr)
      return chooser_->Infer(items, locals, contents_.usable_config(), contents_.warnings);
    ItemLayouts layouts(items.size());
    for (size_t index = 0; index < items.size(); ++index) {
      const auto found = planned_->find(items[index].name);
      if (found == planned_->end()) {
        return Invalid("the plan lacks tensor ", Quoted(items[index].name),
                       "; plan again, or give --from too");
      }
      DT_RETURN_IF_ERROR(WithContext(CheckLocalShapes(found->second, locals[index]),
                                     "tensor " + Quoted(found->first)));
      layouts[index] = found->second;
    }
    return layouts;
  }

  absl::Status AssembleAsGiven(Item& item, const BoundLayout& layout) {
    const SavedShard* saved = tensors_.at(item.name).saved();
    if (saved == nullptr) return Assemble(item, layout);
    const std::string kind = saved->is_sharded_tensor ? "ShardedTensor" : "DTensor";
    if (saved->global_shape != layout.shape()) {
      return Invalid("tensor ", Quoted(item.name), " was saved as a ", kind, " of ",
                     ShapeToString(saved->global_shape), ", but its parts make ",
                     ShapeToString(layout.shape()), " on ", layout.layout().ToString(),
                     "; leave out --from, or give the layout that it was saved in");
    }
    return item.values == nullptr ? Assemble(item, layout) : CheckGivenLayout(item, layout, maps_);
  }

  const LayoutChooser* const chooser_;
  const std::map<std::string, BoundLayout>* const planned_;
  Contents& contents_;
  ExtentStore& store_;
  std::string first_path_;
  std::map<std::string, Gathered> tensors_;
  Links links_;
  PartMaps maps_;
};

}  // namespace

bool HoldsSavedShards(const std::string& file) {
  if (file.ends_with(".safetensors")) return false;
  ExtentStore scratch(FileSet::Mode::kRead);
  const absl::StatusOr<FileListing> listing = ListFile(file, scratch);
  return listing.ok() &&
         std::ranges::any_of(listing->entries, [](auto& one) { return one.shard != nullptr; });
}

absl::Status ReadBareRanks(const std::vector<std::string>& files, const SourceOptions& options,
                           Contents& contents) {
  std::optional<LayoutChooser> chooser;
  std::vector<int> ranks = Indices(files.size());
  std::vector<std::string> ordered = files;
  if (options.open.from) {
    DT_ASSIGN_OR_RETURN(chooser, LayoutChooser::Load(*options.open.from, "--from"));
  }
  if (chooser || options.planned != nullptr) {
    ranks = chooser ? chooser->Ranks() : RanksOf(*options.planned);
    if (!chooser && ranks.size() == 1) return ReadFiles(files, "", contents);
    DT_ASSIGN_OR_RETURN(ordered, OrderRankFiles(files, ranks));
  } else {
    DT_ASSIGN_OR_RETURN(ordered, SortRankFiles(files));
  }
  contents.format = kBareRanksFormat;
  BareRanksReader reader(chooser ? &*chooser : nullptr, options.planned, contents);
  StageLayers layers(chooser ? &*chooser : nullptr);
  std::vector<int> order = Indices(ranks.size());
  std::ranges::stable_sort(order, {}, [&](size_t index) { return layers.StageOf(ranks[index]); });
  for (const size_t index : order)
    DT_RETURN_IF_ERROR(reader.Add(ranks[index], ordered[index], layers));
  return reader.Finish();
}

}  // namespace dtensor::checkpoint
