#include "dtensor/checkpoint/internal/reshard_target.h"

#include <algorithm>
#include <filesystem>

#include "absl/strings/match.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/companions.h"
#include "dtensor/checkpoint/internal/formats/other_entries.h"
#include "dtensor/checkpoint/internal/formats/ranks_format.h"
#include "dtensor/checkpoint/internal/formats/readers.h"
#include "dtensor/checkpoint/internal/reading.h"
#include "dtensor/checkpoint/internal/storage/model_files.h"
#include "dtensor/checkpoint/internal/storage/staging.h"
#include "dtensor/models/internal/layout_chooser.h"
#include "dtensor/models/internal/leaders.h"
#include "dtensor/models/internal/transforms.h"
#include "dtensor/redistribute/plan_file.h"

namespace dtensor::checkpoint {
namespace {

absl::StatusOr<CheckpointFormat> ChooseFormat(const ReshardOptions& options, bool is_file) {
  if (options.plan && (options.to || !options.transforms.empty())) {
    return Invalid("--plan has its own layouts and transforms; leave out --to and --transform");
  }
  if (options.max_file_size < 1) return Invalid("--max-file-size is 0; use a size like 5GB");
  if (options.streaming.memory_budget < 1) return Invalid("--memory is 0; use a size like 256MiB");
  const bool has_layout = options.to || options.plan;
  const CheckpointFormat format =
      options.format.value_or(has_layout ? CheckpointFormat::kRanks : CheckpointFormat::kHf);
  if (format == CheckpointFormat::kHf && options.to) {
    return Invalid(
        "hf holds whole tensors, so it takes no --to; leave that out, or use --format ranks or "
        "dcp");
  }
  if (is_file && format != CheckpointFormat::kHf) {
    return Invalid("a destination that ends in .safetensors is one file of whole tensors, and ",
                   ToString(format), " is a folder; give it another name");
  }
  return format;
}

bool IsWithin(const std::string& path, const std::string& folder) {
  return (path + "/").starts_with(folder == "/" ? folder : folder + "/");
}

absl::Status CheckSourceIsSafe(const std::string& source, const std::string& destination,
                               const Contents& contents, const std::vector<Companion>& companions) {
  const std::string real = RealPath(destination);
  if (IsFolder(source) && IsWithin(real, RealPath(source))) {
    return Invalid(Quoted(destination),
                   " is in the source, which is never written to; name a place outside ",
                   Quoted(source));
  }
  std::vector<std::filesystem::path> paths;
  paths.reserve(contents.store->files().size());
  for (int file = 0; file < contents.store->files().size(); ++file)
    paths.emplace_back(contents.store->files().path(file));
  for (const Companion& companion : companions) {
    if (!companion.path.empty()) paths.emplace_back(companion.path);
  }
  for (const std::filesystem::path& path : paths) {
    // Either a link or its target may be there.
    if (IsWithin(RealPath(path), real) ||
        IsWithin(RealPath(path.has_parent_path() ? path.parent_path() : "."), real)) {
      return Invalid(Quoted(destination), " would replace the source's ", Quoted(path.string()),
                     "; name another place");
    }
  }
  return absl::OkStatus();
}

// Plans of format version 1 may list scales that a cast now applies, and state under the name that
// it had before it followed its parameter. Such state keeps its planned layout, unless it was fused
// or split: then it takes its parameter's.
absl::Status MigrateLayouts(std::map<std::string, BoundLayout> old, const Contents& contents,
                            ItemLayouts& layouts) {
  const std::vector<Item>& items = contents.items;
  for (std::vector<std::pair<std::string, BoundLayout>> left(old.begin(), old.end());
       !left.empty();) {
    const auto [name, layout] = std::move(left.back());
    left.pop_back();
    for (auto [next, end] = contents.followed.equal_range(name); next != end; ++next) {
      if (old.emplace(next->second, layout).second) left.emplace_back(next->second, layout);
    }
  }
  for (const auto [index, leader] : LeadersFirst(items)) {
    const auto found = old.find(items[index].name);
    if (layouts[index] || found == old.end()) continue;
    const Shape& shape = items[index].shape;
    if (shape != found->second.shape() && leader && items[*leader].shape == shape) {
      layouts[index] = layouts[*leader];
    } else {
      DT_ASSIGN_OR_RETURN(layouts[index], BoundLayout::Create(found->second.layout(), shape));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<ItemLayouts> LayoutsOfPlan(const PlanFile& plan, const Contents& contents) {
  const std::vector<Item>& items = contents.items;
  ItemLayouts layouts(items.size());
  std::map<std::string, BoundLayout> old;
  for (size_t i = 0; i < plan.plans.size(); ++i) {
    const Item* item = FindItem(items, plan.names[i]);
    const Plan& planned = plan.plans[i];
    if (item == nullptr && contents.followed.contains(plan.names[i])) {
      old.emplace(plan.names[i], planned.to());
      continue;
    }
    if (item == nullptr || !item->is_tensor() || item->shape != planned.to().shape() ||
        item->type->dtype != planned.dtype()) {
      return Invalid("the plan has tensor ", Quoted(plan.names[i]), " of ",
                     TypeToString(planned.dtype(), planned.to().shape()), ", and the checkpoint ",
                     item == nullptr ? "doesn't" : "has " + item->Describe(),
                     "; plan again for this checkpoint");
    }
    layouts[item - items.data()] = planned.to();
  }
  if (!old.empty()) DT_RETURN_IF_ERROR(MigrateLayouts(std::move(old), contents, layouts));
  for (size_t i = 0; i < items.size(); ++i) {
    if (layouts[i] || !items[i].is_tensor()) continue;
    return Invalid("the plan lacks tensor ", Quoted(items[i].name),
                   "; plan again for this checkpoint");
  }
  return layouts;
}

absl::Status KeepWhatCanBeHeld(CheckpointFormat format, Contents& contents) {
  std::vector<std::string> names;
  std::erase_if(contents.items, [&](const Item& item) {
    if (item.is_tensor() || (item.kind == Item::Kind::kOpaque && format == CheckpointFormat::kDcp))
      return false;
    names.push_back(item.name);
    return true;
  });
  if (contents.items.empty()) {
    return Invalid("there are no tensors to write",
                   names.empty() ? "" : ": dtensor finds none in " + ListNames(names));
  }
  for (Item& item : contents.items) {
    DT_RETURN_IF_ERROR(item.problem);
    if (!item.is_tensor() && item.values == nullptr) DT_RETURN_IF_ERROR(EncodeOpaqueEntry(item));
  }
  if (!names.empty()) {
    contents.warnings.push_back(absl::StrCat(
        "left out ",
        Counted(std::ssize(names), "entry that is not a tensor", "entries that are not tensors"),
        ": ", ListNames(names, names.size())));
  }
  if (format == CheckpointFormat::kDcp && !contents.metadata.empty()) {
    contents.warnings.emplace_back("left out the safetensors metadata, which dcp can't hold");
  }
  return absl::OkStatus();
}

absl::Status TakeCompanions(const ReshardSource& source, const std::string& destination,
                            ReshardTarget& target) {
  Contents& contents = target.contents;
  Companions companions;
  if (const auto* path = std::get_if<std::string>(&source)) {
    DT_ASSIGN_OR_RETURN(companions, Companions::Of(*path, contents));
    DT_RETURN_IF_ERROR(CheckSourceIsSafe(*path, destination, contents, companions.files));
  } else {
    for (const auto& [name, text] : contents.made_files)
      companions.files.push_back({name, "", text});
  }
  std::vector<std::string>& left_out = target.report.left_out = companions.left_out;
  if (target.is_file) {
    for (const Companion& file : companions.files) left_out.push_back(file.name);
    return absl::OkStatus();
  }
  if (!contents.ignores_config) DT_RETURN_IF_ERROR(contents.stale_config);
  if (target.report.format == CheckpointFormat::kRanks &&
      std::ranges::count(companions.files, kManifestName, &Companion::name) > 0) {
    return Invalid("the source has a ", Quoted(kManifestName),
                   " of its own, and the result needs that name; rename it");
  }
  const auto optimiser = std::ranges::find_if(companions.files, IsOptimiserFile, &Companion::name);
  if (contents.is_reordered && optimiser != companions.files.end()) {
    return Invalid("the optimiser's state in ", Quoted(optimiser->name),
                   " can't follow a rope or a transpose step; name the weights' file or index, to "
                   "leave it behind");
  }
  contents.weights_name = WeightsNameFor(contents, companions);
  target.companions = std::move(companions.files);
  return absl::OkStatus();
}

absl::Status GiveLayouts(const ItemLayouts& layouts, ReshardTarget& target) {
  const CheckpointFormat format = target.report.format;
  for (size_t index = 0; index < target.contents.items.size(); ++index) {
    Item& item = target.contents.items[index];
    if (!item.is_tensor()) continue;
    const std::optional<Layout> from = item.layout;
    if (format == CheckpointFormat::kHf) {
      item.layout.reset();
    } else if (!layouts.empty()) {
      item.layout = layouts[index]->layout();
    } else if (format == CheckpointFormat::kRanks && !item.layout) {
      return Invalid("--format ranks needs a layout for tensor ", Quoted(item.name),
                     "; give one with --to");
    }
    if (item.layout && item.layout->reduction()) {
      return Invalid(
          "tensor ", Quoted(item.name),
          " would be Partial, but a checkpoint holds values, not addends; use R or S(dim)");
    }
    target.report.tensors.push_back(
        {item.name, item.shape, item.type->name, item.chunks, from, item.layout});
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ReshardTarget> ReshardTarget::Decide(const ReshardSource& source,
                                                    const std::string& destination,
                                                    const ReshardOptions& options) {
  const bool is_file = absl::EndsWithIgnoreCase(destination, ".safetensors");
  if (destination.empty()) return Invalid("the destination is empty; name a folder or a file");
  for (const char* suffix : {".pt", ".pth", ".bin"}) {
    if (!destination.ends_with(suffix)) continue;
    return Invalid("dtensor doesn't write torch.save files; name a folder, or a .safetensors file");
  }
  DT_ASSIGN_OR_RETURN(CheckpointFormat format, ChooseFormat(options, is_file));
  std::optional<LayoutChooser> chooser;
  if (options.to) {
    DT_ASSIGN_OR_RETURN(chooser, LayoutChooser::Load(*options.to, "--to"));
  }
  std::optional<PlanFile> plan;
  std::map<std::string, BoundLayout> planned;
  if (options.plan) {
    DT_ASSIGN_OR_RETURN(plan, PlanFile::Load(*options.plan));
    for (size_t i = 0; i < plan->plans.size(); ++i)
      planned.emplace(plan->names[i], plan->plans[i].from());
  }

  // A plan's layouts are of the tensors after its transforms, so with any they don't describe the
  // files.
  const bool plan_describes_files = plan && plan->transforms.empty();
  // Plans of format version 1 know nothing of the state in a trainer's other files.
  const auto names_state = [](const std::string& text) {
    return absl::StrContains(text, "optimizer");
  };
  const SourceOptions how{
      .open = options.source,
      .planned = plan_describes_files ? &planned : nullptr,
      .leaves_training_files = plan && std::ranges::none_of(plan->names, names_state) &&
                               std::ranges::none_of(plan->transforms, names_state)};
  const auto* path = std::get_if<std::string>(&source);
  DT_ASSIGN_OR_RETURN(Contents contents,
                      path != nullptr ? OpenContents(*path, how) : std::get<Contents>(source));
  DT_RETURN_IF_ERROR(CheckLayoutWasNeeded(options.source, contents));
  DT_RETURN_IF_ERROR(contents.incomplete);
  DT_RETURN_IF_ERROR(plan ? ApplyPlannedSteps(plan->transforms, contents)
                          : ApplyTransforms(options.transforms, contents));
  DT_RETURN_IF_ERROR(contents.unstorable);
  if (contents.is_for_megatron && !options.format && !is_file) format = CheckpointFormat::kDcp;
  DT_RETURN_IF_ERROR(KeepWhatCanBeHeld(format, contents));

  ItemLayouts layouts;
  if (chooser || plan) {
    DT_ASSIGN_OR_RETURN(layouts, chooser ? chooser->Choose(contents.items, contents.usable_config(),
                                                           contents.warnings)
                                         : LayoutsOfPlan(*plan, contents));
  }
  ReshardTarget target{std::move(contents), is_file, {}, {.format = format}};
  target.report.source_format = target.contents.format;
  DT_RETURN_IF_ERROR(GiveLayouts(layouts, target));
  DT_RETURN_IF_ERROR(TakeCompanions(source, destination, target));
  return target;
}

}  // namespace dtensor::checkpoint
