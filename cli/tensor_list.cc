#include "dtensor/cli/tensor_list.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <set>

#include "absl/strings/match.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/checkpoint/formats/ranks_format.h"
#include "dtensor/checkpoint/formats/readers.h"
#include "dtensor/checkpoint/models/layout_chooser.h"
#include "dtensor/checkpoint/models/transforms.h"
#include "dtensor/checkpoint/reading.h"
#include "dtensor/cli/checkpoint_options.h"
#include "dtensor/placement/layout_json.h"

namespace dtensor::cli {
namespace {

using checkpoint::Item;

absl::StatusOr<Item> ItemWithoutValues(std::string name, Shape shape, DType dtype) {
  DT_RETURN_IF_ERROR(CheckShape(shape, dtype));
  return Item{.name = std::move(name),
              .type = &checkpoint::StoredType::Of(dtype),
              .shape = std::move(shape)};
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

// By its contents, whatever it is called. A safetensors file starts with a length whose upper bytes
// are zero, as no text's are.
bool HoldsJson(const std::string& path) {
  std::error_code error;
  if (std::filesystem::is_directory(path, error) || path.ends_with(".index.json") ||
      std::filesystem::path(path).filename() == checkpoint::kManifestName) {
    return false;
  }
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

absl::Status LoadStateDict(const Arguments& arguments, TensorList& list) {
  const std::string& argument = *arguments.tensors;
  std::vector<Item>& items = list.contents.items;
  std::error_code error;
  if (!std::filesystem::exists(argument, error) && LooksLikeJson(argument)) {
    DT_ASSIGN_OR_RETURN(items, ParseList(argument));
  } else if (HoldsJson(argument)) {
    DT_ASSIGN_OR_RETURN(const std::string text, ReadDocumentFile(argument));
    DT_ASSIGN_OR_RETURN(items, WithContext(ParseList(text), Quoted(argument)));
  } else {
    DT_ASSIGN_OR_RETURN(list.contents,
                        checkpoint::OpenContents(argument, {ReadOpenOptions(arguments)}));
    const auto others = std::ranges::stable_partition(items, &Item::is_tensor);
    list.other_entries.assign(others.begin(), others.end());
    items.erase(others.begin(), others.end());
    list.has_values = true;
    if (!list.contents.incomplete.ok())
      list.contents.warnings.emplace_back(list.contents.incomplete.message());
  }
  for (const Item& item : items) list.places.emplace(item.name, list.places.size());
  return checkpoint::SortItems(items);
}

absl::StatusOr<Item> ReadOneTensor(const Arguments& arguments) {
  if (arguments.shape->empty()) return Invalid("--shape is empty; write it like 8x6, or 'scalar'");
  DT_ASSIGN_OR_RETURN(Shape shape, WithContext(ParseShape(*arguments.shape), "--shape"));
  DT_ASSIGN_OR_RETURN(const DType dtype,
                      WithContext(ParseDType(arguments.dtype.value_or("f32")), "--dtype"));
  return WithContext(ItemWithoutValues("tensor", std::move(shape), dtype), "--shape");
}

}  // namespace

absl::StatusOr<TensorList> TensorList::Load(const Arguments& arguments) {
  if (arguments.shape.has_value() == arguments.tensors.has_value()) {
    return Invalid("give either --shape, like --shape 8x6, or --tensors CHECKPOINT",
                   arguments.shape ? ", not both" : "");
  }
  TensorList list{.is_state_dict = arguments.tensors.has_value()};
  if (arguments.shape) {
    DT_ASSIGN_OR_RETURN(list.contents.items.emplace_back(), ReadOneTensor(arguments));
  } else if (arguments.dtype) {
    return Invalid("--dtype goes with --shape, and --tensors has its own dtypes; leave it out");
  } else {
    DT_RETURN_IF_ERROR(WithContext(DamageIsBadInput(LoadStateDict(arguments, list)), "--tensors"));
  }
  if (!list.has_values && arguments.config.value_or("none") != "none") {
    DT_ASSIGN_OR_RETURN(list.contents.config,
                        WithContext(checkpoint::ModelConfig::Load(*arguments.config), "--config"));
  }
  return list;
}

std::vector<size_t> TensorList::Order() const {
  std::vector<size_t> order(items().size());
  std::iota(order.begin(), order.end(), 0);
  if (is_state_dict && transforms.empty()) {
    std::ranges::sort(order, {}, [&](size_t index) { return places.at(items()[index].name); });
  }
  return order;
}

absl::StatusOr<std::vector<Layout>> TensorList::ChooseLayouts(const std::string& option,
                                                              const std::string& text) {
  DT_ASSIGN_OR_RETURN(const auto chooser, checkpoint::LayoutChooser::Load(text, option));
  const auto chosen = chooser.Choose(items(), contents.model(), contents.warnings);
  // A single tensor is not replicated for lack of a dim, and needs no name in errors.
  if (!is_state_dict && chooser.rules() != nullptr && items().size() == 1) {
    DT_ASSIGN_OR_RETURN(Layout layout, WithContext(chooser.rules()->Find(items()[0].name), option));
    return std::vector{std::move(layout)};
  }
  DT_ASSIGN_OR_RETURN(const checkpoint::ItemLayouts bound, chosen);
  std::vector<Layout> layouts;
  layouts.reserve(bound.size());
  for (const std::optional<BoundLayout>& one : bound) layouts.push_back(one->layout());
  return layouts;
}

absl::Status TensorList::Transform(const std::vector<std::string>& texts, bool are_planned) {
  contents.transforms.clear();
  contents.items.insert(contents.items.end(), other_entries.begin(), other_entries.end());
  DT_RETURN_IF_ERROR(checkpoint::SortItems(contents.items));
  DT_RETURN_IF_ERROR(
      (are_planned ? checkpoint::ApplyPlannedSteps : checkpoint::ApplyTransforms)(texts, contents));
  std::erase_if(contents.items, [](const Item& item) { return !item.is_tensor(); });
  transforms = contents.transforms;
  for (const Item& item : items()) DT_RETURN_IF_ERROR(checkpoint::CheckHasDType(item));
  return checkpoint::CheckReadable(contents);
}

}  // namespace dtensor::cli
