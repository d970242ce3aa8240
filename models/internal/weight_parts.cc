#include "dtensor/models/internal/weight_parts.h"

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"

namespace dtensor::models {
namespace {

using Axis = WeightPart::Axis;

constexpr std::string_view kUnevenPacks = "its values are packed or grouped unevenly";
constexpr std::string_view kReordered =
    "its groups were made in the order of activations, so every cut parts some";

// The first under this key in a quantization_config, however deep.
std::optional<int64_t> Setting(const JsonValue& json, std::string_view key) {
  if (const std::optional<JsonValue> own = json.Find(key)) return own->AsInteger().value_or(0);
  for (const char* section : {"config_groups", "group_0", "weights"}) {
    if (json.Find(section)) return Setting(json[section], key);
  }
  return std::nullopt;
}

Axis Grouped(int dim, int64_t length, int64_t groups) {
  return groups > 0 && length >= groups && length % groups == 0 ? Axis{dim, length / groups}
                                                                : Axis{dim, 1, kUnevenPacks};
}

// The tensors of one quantised module. Its functions give the axes of [out, in].
class QuantisedModule {
 public:
  QuantisedModule(std::string_view name, const std::vector<Item>& items, const ModelConfig* config)
      : name_(name), items_(items) {
    if (config != nullptr) about_ = config->json().Find("quantization_config");
  }

  // GPTQ packs its weights along the inputs, and AWQ along the outputs.
  std::vector<Axis> OfGptqOrAwq(std::string_view leaf) const {
    const Shape *weight = MatrixOf("qweight"), *zeros = MatrixOf("qzeros"),
                *scales = MatrixOf("scales");
    if (weight == nullptr || zeros == nullptr || scales == nullptr) return {};
    if (about_ &&
        !absl::EqualsIgnoreCase((*about_)["version"].AsString().value_or("gemm"), "gemm") &&
        (*about_)["quant_method"].AsString().value_or("") == "awq")
      return {};
    const Axis packed = Grouped(1, (*scales)[1], (*zeros)[1]);
    const bool is_awq = (*weight)[1] != (*scales)[1];
    Axis groups = ByGroups(0, (*weight)[0] * (is_awq ? 1 : packed.group), (*scales)[0]);
    if (about_ && (*about_)["desc_act"].AsBool().value_or(false) && groups.dim >= 0)
      groups.obstacle = kReordered;
    if (leaf == "qzeros") return {packed, groups};
    if (leaf == "scales") return {{1}, groups};
    if (leaf == "g_idx") return {{}, {0}};
    return is_awq ? std::vector<Axis>{packed, {0}}
                  : std::vector<Axis>{{1}, {0, packed.group, packed.obstacle}};
  }

  // Its 4-bit floats, as MXFP4's and NVFP4's, are in bytes, and its integers in words.
  std::vector<Axis> OfCompressedTensors(std::string_view leaf) const {
    const Item* weight = Find("weight_packed");
    const Shape* scales = MatrixOf("weight_scale");
    if (MatrixOf("weight_packed") == nullptr || scales == nullptr || !about_) return {};
    const Axis packed =
        Grouped(1, 8 * weight->type->size(), Setting(*about_, "num_bits").value_or(0));
    Axis groups = ByGroups(1, weight->shape[1] * packed.group, (*scales)[1]);
    if (Find("weight_g_idx") != nullptr) groups.obstacle = kReordered;
    if (leaf == "weight_packed") return {{0}, packed};
    if (leaf == "weight_scale") return {{0}, groups};
    if (leaf == "weight_g_idx") return {{}, {0}};
    return {{0, packed.group, packed.obstacle}, groups};
  }

 private:
  const Item* Find(std::string_view leaf) const {
    return FindItem(items_, absl::StrCat(name_, leaf));
  }
  const Shape* MatrixOf(std::string_view leaf) const {
    const Item* item = Find(leaf);
    return item != nullptr && item->shape.size() == 2 ? &item->shape : nullptr;
  }

  // One group for all inputs is on every rank.
  Axis ByGroups(int dim, int64_t inputs, int64_t groups) const {
    const int64_t size = about_ ? Setting(*about_, "group_size").value_or(0) : 0;
    return groups == 1 && inputs != size ? Axis{} : Grouped(dim, inputs, groups);
  }

  const std::string_view name_;
  const std::vector<Item>& items_;
  std::optional<JsonValue> about_;
};

// `rest` follows "lora_".
std::vector<Axis> OfLora(std::string_view rest, bool has_inputs_first) {
  if (absl::ConsumePrefix(&rest, "embedding_"))
    return rest.starts_with('A') ? std::vector<Axis>{{1}, {}} : std::vector<Axis>{{}, {0}};
  std::vector<Axis> axes =
      rest.starts_with('A') ? std::vector<Axis>{{}, {1}} : std::vector<Axis>{{0}, {}};
  if (has_inputs_first) std::swap(axes[0], axes[1]);
  return axes;
}

}  // namespace

WeightPart WeightPart::Of(std::string_view name, const std::vector<Item>& items,
                          const ModelConfig* config, bool has_inputs_first) {
  const auto plain = [](std::string_view wrapped) {
    return absl::StrReplaceAll(
        wrapped,
        {{".base_layer.", "."}, {".original_module.", "."}, {".modules_to_save.default.", "."}});
  };
  if (const size_t at = name.find(".lora_"); at != std::string_view::npos) {
    return {absl::StrCat(name.substr(0, at), ".weight"),
            OfLora(name.substr(at + 6), has_inputs_first && !absl::StrContains(name, "lm_head."))};
  }
  // GPT-OSS's MXFP4 experts stand for [experts, in, out], and are [experts, out, groups of 32
  // inputs].
  if (std::string_view weight = name;
      absl::ConsumeSuffix(&weight, "_proj_blocks") || absl::ConsumeSuffix(&weight, "_proj_scales"))
    return {absl::StrCat(weight, "_proj"), {{0}, {2, 32}, {1}}};
  const std::string_view module = name.substr(0, name.rfind('.') + 1),
                         leaf = name.substr(module.size());
  std::vector<Axis> axes;
  if (leaf == "qweight" || leaf == "qzeros" || leaf == "scales" || leaf == "g_idx") {
    axes = QuantisedModule(module, items, config).OfGptqOrAwq(leaf);
  } else if (leaf == "weight_packed" || leaf == "weight_scale" || leaf == "weight_zero_point" ||
             leaf == "weight_g_idx") {
    axes = QuantisedModule(module, items, config).OfCompressedTensors(leaf);
  }
  if (!axes.empty()) return {plain(absl::StrCat(module, "weight")), std::move(axes)};
  return {absl::StrContains(name, "_layer.") || absl::StrContains(name, "module")
              ? plain(name)
              : std::string(name)};
}

}  // namespace dtensor::models
