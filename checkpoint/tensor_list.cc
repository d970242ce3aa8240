#include "dtensor/checkpoint/tensor_list.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "dtensor/base/internal/paths.h"
#include "dtensor/base/internal/vectors.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/internal/formats/ranks_format.h"
#include "dtensor/checkpoint/internal/formats/readers.h"
#include "dtensor/checkpoint/internal/reading.h"
#include "dtensor/models/internal/layout_chooser.h"
#include "dtensor/models/internal/transforms.h"
#include "dtensor/placement/internal/layout_json.h"
#include "dtensor/redistribute/batch.h"

namespace dtensor {
namespace {

using models::Item;

absl::StatusOr<Item> ItemWithoutValues(std::string name, Shape shape, DType dtype) {
  DT_RETURN_IF_ERROR(CheckShape(shape, dtype));
  return Item{
      .name = std::move(name), .type = &models::StoredType::Of(dtype), .shape = std::move(shape)};
}

absl::StatusOr<std::vector<Item>> ParseList(std::string_view text) {
  DT_ASSIGN_OR_RETURN(JsonValue json, JsonValue::Parse(text));
  if (json.is_object()) {
    DT_RETURN_IF_ERROR(json.CheckKeys({"$schema", "tensors"}));
    json = json["tensors"];
  }
  DT_ASSIGN_OR_RETURN(const std::vector<JsonValue> entries, json.AsList());
  std::vector<Item> items;
  std::set<std::string> names;
  for (const JsonValue& entry : entries) {
    DT_RETURN_IF_ERROR(entry.CheckKeys({"name", "shape", "dtype"}));
    DT_ASSIGN_OR_RETURN(const std::string name, entry["name"].AsString());
    DT_ASSIGN_OR_RETURN(const Shape shape, ReadShape(entry["shape"]));
    DT_ASSIGN_OR_RETURN(const DType dtype, ReadDType(entry["dtype"]));
    DT_ASSIGN_OR_RETURN(items.emplace_back(), entry.Locate(ItemWithoutValues(name, shape, dtype)));
    if (!names.insert(name).second) {
      return entry.Fail("the name " + Quoted(name) + " is repeated; give each tensor its own");
    }
  }
  return items;
}

std::vector<Item> TakeOtherEntries(std::vector<Item>& items) {
  const auto others = std::ranges::stable_partition(items, &Item::is_tensor);
  std::vector<Item> taken(others.begin(), others.end());
  items.erase(others.begin(), others.end());
  return taken;
}

// By its contents, whatever it is called. A safetensors file starts with a length whose upper bytes
// are zero, as no text's are.
bool HoldsJson(const std::string& path) {
  std::error_code error;
  if (IsFolder(path) || path.ends_with(".index.json") ||
      std::filesystem::path(path).filename() == checkpoint::kManifestName) {
    return false;
  }
  if (s3::IsUrl(path)) return absl::EndsWithIgnoreCase(path, ".json");
  if (std::filesystem::is_fifo(path, error)) return true;  // Looking would use it up.
  std::string start(4096, '\0');
  std::ifstream file(path, std::ios::binary);
  start.resize(file.read(start.data(), std::ssize(start)).gcount());
  if (start.size() < 8) {
    return absl::EndsWithIgnoreCase(path, ".json") ||
           (LooksLikeJson(start) && !absl::StrContains(start, '\0'));
  }
  return start.compare(4, 4, std::string(4, '\0')) != 0 &&
         (LooksLikeJson(start) || absl::EndsWithIgnoreCase(path, ".json"));
}

}  // namespace

struct TensorList::Data {
  // Takes the items in their given order, and gives them the layout of `options.from`.
  static absl::StatusOr<TensorList> Finish(std::unique_ptr<Data> data, const OpenOptions& options);

  std::vector<int> Order() const;
  absl::StatusOr<std::vector<Layout>> ChooseLayouts(const std::string& text,
                                                    const std::string& option);
  absl::Status Transform(const std::vector<std::string>& texts, bool are_planned);
  absl::Status CheckTensors() const;
  absl::Status About(const Item& item, const absl::Status& status) const {
    return is_single ? status : WithContext(status, "tensor " + Quoted(item.name));
  }

  // Only tensors.
  checkpoint::Contents contents;
  // A checkpoint's entries that aren't tensors, which a step may name too.
  std::vector<Item> other_entries;
  bool is_single = false;
  bool has_values = false;
  // The steps that have matched.
  std::vector<std::string> transforms;
  // The place that each name was given in.
  std::map<std::string, size_t> places;
};

absl::StatusOr<TensorList> TensorList::Data::Finish(std::unique_ptr<Data> data,
                                                    const OpenOptions& options) {
  checkpoint::Contents& contents = data->contents;
  for (const Item& item : contents.items) data->places.emplace(item.name, data->places.size());
  DT_RETURN_IF_ERROR(SortItems(contents.items));
  if (!data->has_values && options.config.value_or("none") != "none") {
    DT_ASSIGN_OR_RETURN(contents.config,
                        WithContext(models::ModelConfig::Load(*options.config), "--config"));
  }
  // It is of the tensors as they are stored. Transforms keep a layout where it still fits.
  if (options.from && contents.format != checkpoint::kBareRanksFormat) {
    DT_ASSIGN_OR_RETURN(const std::vector<Layout> layouts,
                        data->ChooseLayouts(*options.from, "--from"));
    for (size_t i = 0; i < layouts.size(); ++i) contents.items[i].layout = layouts[i];
  }
  return TensorList(std::move(data));
}

std::vector<int> TensorList::Data::Order() const {
  std::vector<int> order = Indices(contents.items.size());
  if (!transforms.empty() || has_values) return order;
  // With no step that matched, it has the same names as the items, in the same order.
  int index = 0;
  for (const auto& [name, place] : places) order[place] = index++;
  return order;
}

absl::StatusOr<std::vector<Layout>> TensorList::Data::ChooseLayouts(const std::string& text,
                                                                    const std::string& option) {
  DT_ASSIGN_OR_RETURN(const auto chooser, models::LayoutChooser::Load(text, option));
  const auto chosen = chooser.Choose(contents.items, contents.usable_config(), contents.warnings);
  // A single tensor is not replicated for lack of a dim.
  if (is_single && chooser.rules() != nullptr && contents.items.size() == 1) {
    DT_ASSIGN_OR_RETURN(Layout layout,
                        WithContext(chooser.rules()->Find(contents.items[0].name), option));
    return std::vector{std::move(layout)};
  }
  DT_ASSIGN_OR_RETURN(const models::ItemLayouts bound, chosen);
  return VectorOf(bound, [](const std::optional<BoundLayout>& one) { return one->layout(); });
}

absl::Status TensorList::Data::Transform(const std::vector<std::string>& texts, bool are_planned) {
  std::vector<Item>& items = contents.items;
  contents.transforms = transforms;
  items.insert(items.end(), other_entries.begin(), other_entries.end());
  DT_RETURN_IF_ERROR(SortItems(items));
  DT_RETURN_IF_ERROR(
      (are_planned ? models::ApplyPlannedSteps : models::ApplyTransforms)(texts, contents));
  other_entries = TakeOtherEntries(items);
  transforms = contents.transforms;
  return CheckTensors();
}

absl::Status TensorList::Data::CheckTensors() const {
  for (const Item& item : contents.items) DT_RETURN_IF_ERROR(checkpoint::CheckHasDType(item));
  return checkpoint::CheckReadable(contents);
}

absl::StatusOr<TensorList> TensorList::Open(const std::string& source, const OpenOptions& options) {
  auto data = std::make_unique<Data>();
  checkpoint::Contents& contents = data->contents;
  const auto load = [&]() -> absl::Status {
    if (std::error_code error; !std::filesystem::exists(source, error) && LooksLikeJson(source)) {
      DT_ASSIGN_OR_RETURN(contents.items, ParseList(source));
    } else if (HoldsJson(source)) {
      DT_ASSIGN_OR_RETURN(const std::string text, ReadDocumentFile(source));
      DT_ASSIGN_OR_RETURN(contents.items, WithContext(ParseList(text), Quoted(source)));
    } else {
      DT_ASSIGN_OR_RETURN(contents, checkpoint::OpenContents(source, {options}));
      data->other_entries = TakeOtherEntries(contents.items);
      data->has_values = true;
      if (!contents.incomplete.ok()) contents.warnings.emplace_back(contents.incomplete.message());
    }
    return absl::OkStatus();
  };
  DT_RETURN_IF_ERROR(WithContext(load(), "--tensors"));
  return Data::Finish(std::move(data), options);
}

absl::StatusOr<TensorList> TensorList::Create(const std::vector<TensorDescription>& tensors,
                                              const OpenOptions& options) {
  auto data = std::make_unique<Data>();
  for (const auto& [name, shape, dtype] : tensors) {
    DT_ASSIGN_OR_RETURN(
        data->contents.items.emplace_back(),
        WithContext(ItemWithoutValues(name, shape, dtype), "tensor " + Quoted(name)));
  }
  return Data::Finish(std::move(data), options);
}

absl::StatusOr<TensorList> TensorList::Single(Shape shape, DType dtype,
                                              const OpenOptions& options) {
  auto data = std::make_unique<Data>();
  data->is_single = true;
  DT_ASSIGN_OR_RETURN(data->contents.items.emplace_back(),
                      WithContext(ItemWithoutValues("tensor", std::move(shape), dtype), "--shape"));
  return Data::Finish(std::move(data), options);
}

TensorList::TensorList(std::unique_ptr<Data> data) : data_(std::move(data)) {}
TensorList::TensorList(TensorList&&) noexcept = default;
TensorList& TensorList::operator=(TensorList&&) noexcept = default;
TensorList::~TensorList() = default;

std::vector<TensorDescription> TensorList::Tensors() const {
  std::vector<TensorDescription> tensors;
  for (const size_t index : data_->Order()) {
    const Item& item = data_->contents.items[index];
    tensors.push_back({item.name, item.shape, item.type->dtype});
  }
  return tensors;
}

const std::vector<std::string>& TensorList::warnings() const { return data_->contents.warnings; }

std::optional<std::string> TensorList::config_path() const {
  const models::ModelConfig* config = data_->contents.usable_config();
  return config != nullptr ? std::optional(config->path()) : std::nullopt;
}

bool TensorList::has_values() const { return data_->has_values; }

std::optional<Checkpoint> TensorList::Values() const {
  return data_->has_values ? std::optional(Checkpoint(data_->contents)) : std::nullopt;
}

absl::Status TensorList::Transform(const std::vector<std::string>& transforms) {
  return data_->Transform(transforms, /*are_planned=*/false);
}

absl::StatusOr<std::vector<BoundLayout>> TensorList::LayOut(const std::string& layout,
                                                            const std::string& option) {
  DT_RETURN_IF_ERROR(data_->CheckTensors());
  DT_ASSIGN_OR_RETURN(const std::vector<Layout> chosen, data_->ChooseLayouts(layout, option));
  std::vector<BoundLayout> layouts;
  for (const size_t index : data_->Order()) {
    const Item& item = data_->contents.items[index];
    absl::StatusOr<BoundLayout> bound = BoundLayout::Create(chosen[index], item.shape);
    DT_RETURN_IF_ERROR(
        data_->About(item, bound.ok() ? CheckDType(*bound, item.type->dtype) : bound.status()));
    layouts.push_back(*std::move(bound));
  }
  return layouts;
}

absl::StatusOr<PlanFile> TensorList::PlanTo(const std::string& layout, const PlanOptions& options) {
  DT_RETURN_IF_ERROR(data_->CheckTensors());
  DT_ASSIGN_OR_RETURN(const std::vector<Layout> to, data_->ChooseLayouts(layout, "--to"));
  DT_ASSIGN_OR_RETURN(const Layout whole, Layout::Replicated({0}));
  PlanFile file{.options = options, .transforms = data_->transforms};
  const auto order = data_->Order();
  BatchPlanner planner(options, order.size());
  for (const size_t index : order) {
    const Item& item = data_->contents.items[index];
    absl::StatusOr<Plan> plan =
        planner.PlanFor(item.shape, item.type->dtype, item.layout.value_or(whole), to[index]);
    DT_RETURN_IF_ERROR(data_->About(item, plan.status()));
    file.names.push_back(item.name);
    file.plans.push_back(*std::move(plan));
  }
  return file;
}

absl::Status TensorList::Follow(const PlanFile& plan) {
  DT_RETURN_IF_ERROR(data_->Transform(plan.transforms, /*are_planned=*/true));
  std::map<std::string_view, const Item*> unplanned;
  for (const Item& item : data_->contents.items) unplanned[item.name] = &item;
  for (size_t i = 0; i < plan.plans.size(); ++i) {
    const auto given = unplanned.extract(plan.names[i]);
    const Plan& move = plan.plans[i];
    if (!given || given.mapped()->shape != move.from().shape() ||
        given.mapped()->type->dtype != move.dtype()) {
      return Invalid("the plan has tensor ", Quoted(plan.names[i]), " of ",
                     TypeToString(move.dtype(), move.from().shape()),
                     ", which is not among those given; plan again for these tensors");
    }
  }
  if (unplanned.empty()) return absl::OkStatus();
  return Invalid("the plan lacks tensor ", Quoted(unplanned.begin()->first),
                 "; plan again for these tensors");
}

}  // namespace dtensor
