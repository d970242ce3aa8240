#include "dtensor/models/internal/lora.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "dtensor/base/internal/paths.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/casting.h"
#include "dtensor/models/internal/json_edit.h"
#include "dtensor/models/internal/leaders.h"
#include "dtensor/models/internal/views.h"
#include "dtensor/tensor/internal/cpu/float_rows.h"

namespace dtensor::models {
namespace {

// Values of the adapter's files, which it keeps open. They were checked when it was opened.
class OfAdapter final : public DerivedValues {
 public:
  OfAdapter(std::shared_ptr<const Model> adapter, SharedValues values)
      : adapter_(std::move(adapter)), values_(std::move(values)) {
    AddSource(values_, 0);
  }

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    return values_->Read(box, to, {reading.workspace});
  }

 private:
  const std::shared_ptr<const Model> adapter_;
  const SharedValues values_;
};

// weight + scale * left * right, all in f32.
class Merged final : public DerivedValues {
 public:
  Merged(SharedValues weight, SharedValues left, SharedValues right, int64_t rank, float scale)
      : weight_(std::move(weight)),
        left_(std::move(left)),
        right_(std::move(right)),
        rank_(rank),
        scale_(scale) {
    // With that many rows in a slab, reading `right` again for each costs less than the slab.
    AddSource(weight_, 2 * sizeof(float), 2 * rank);
  }

  absl::Status Read(const Box& box, const View& to, const Reading& reading) const override {
    constexpr int64_t kMostFactors = 64 << 10;
    const bool is_packed = IsContiguous(box.sizes, to.strides.data());
    const Workspace::Buffer copy(reading.workspace,
                                 is_packed ? 0 : box.volume() * int64_t{sizeof(float)});
    const View sums = View::Packed(is_packed ? to.data : copy.data(), box, sizeof(float));
    DT_RETURN_IF_ERROR(weight_->Read(box, sums, reading));
    const int64_t rows = box.sizes[0], columns = box.sizes[1];
    DT_ASSIGN_OR_RETURN(std::vector<float> left,
                        Factors(*left_, {{box.offsets[0], 0}, {rows, rank_}}, reading));
    for (float& factor : left) factor *= scale_;
    // A band of `right` stays in the cache while all the rows pass.
    const int64_t band = std::max<int64_t>(kMostFactors / rank_ / 64, 1) * 64;
    for (int64_t at = 0; at < columns; at += band) {
      const int64_t width = std::min(band, columns - at);
      DT_ASSIGN_OR_RETURN(const std::vector<float> right,
                          Factors(*right_, {{0, box.offsets[1] + at}, {rank_, width}}, reading));
      cpu::AddProduct(reinterpret_cast<float*>(sums.data) + at, columns, left.data(), right.data(),
                      rows, rank_, width);
    }
    if (!is_packed) to.CopyFrom(sums, box.sizes);
    return absl::OkStatus();
  }

 private:
  static absl::StatusOr<std::vector<float>> Factors(const Values& matrix, const Box& box,
                                                    Reading reading) {
    std::vector<float> values(box.volume());
    reading.counts = false;
    DT_RETURN_IF_ERROR(matrix.Read(
        box, View::Packed(reinterpret_cast<std::byte*>(values.data()), box, sizeof(float)),
        reading));
    return values;
  }

  const SharedValues weight_, left_, right_;
  const int64_t rank_;
  const float scale_;
};

// The name that the model has without PEFT.
std::string Unwrapped(std::string_view name) {
  const size_t wrapper = name.find("base_model.model.");
  const std::string inner = wrapper == std::string_view::npos
                                ? std::string(name)
                                : absl::StrCat(name.substr(0, wrapper), name.substr(wrapper + 17));
  return absl::StrReplaceAll(inner, {{".base_layer.", "."}, {".original_module.", "."}});
}

// The two factors of one module.
struct Pair {
  const Item* a = nullptr;
  const Item* b = nullptr;
  bool is_embedding = false;
};

class Merger {
 public:
  Merger(const ModelConfig& about, std::vector<Item>& items)
      : about_(about.json()), items_(items) {}

  absl::Status Run(const std::vector<Item>& adapter) {
    std::map<std::string, Pair> pairs;
    for (const Item& item : adapter) {
      DT_RETURN_IF_ERROR(item.problem);
      const size_t at = item.name.find(".lora_");
      if (at == std::string::npos) {
        DT_RETURN_IF_ERROR(WithContext(Replace(item), Quoted(item.name)));
        continue;
      }
      std::string_view rest = std::string_view(item.name).substr(at + 6);
      Pair& pair = pairs[item.name.substr(0, at)];
      pair.is_embedding = absl::ConsumePrefix(&rest, "embedding_");
      const Item*& factor = rest.starts_with('A') ? pair.a : pair.b;
      if (factor != nullptr || item.shape.size() != 2 ||
          (!rest.starts_with('A') && !rest.starts_with('B'))) {
        return Invalid(
            Quoted(item.name),
            " is not one of the two matrices of a plain LoRA, of one adapter; merge it with PEFT");
      }
      factor = &item;
    }
    if (pairs.empty()) return Invalid("there is no lora_A or lora_B; name the adapter's folder");
    for (const auto& [module, pair] : pairs)
      DT_RETURN_IF_ERROR(WithContext(Add(module, pair), Quoted(module)));
    return absl::OkStatus();
  }

 private:
  // transformers gives some models' layers another prefix in memory than on disk.
  absl::StatusOr<Item*> BaseOf(const std::string& name) const {
    const Item* found = FindItem(items_, name);
    const auto layer = FindLayer(name);
    const size_t start = layer ? layer->first.size() : name.rfind('.', name.rfind('.') - 1) + 1;
    const std::string ending = "." + name.substr(start);
    for (int count = 0; const Item& item : found == nullptr ? items_ : absl::Span<const Item>()) {
      if (("." + item.name).ends_with(ending) && IsOfATower(item.name) == IsOfATower(name))
        found = ++count == 1 ? &item : nullptr;
    }
    if (found != nullptr && found->is_tensor()) return &items_[found - items_.data()];
    return Invalid("the model has no ", Quoted(name),
                   "; merge into the adapter's own base, in the first step");
  }

  // A module that was trained whole, or a bias.
  absl::Status Replace(Item trained) const {
    DT_ASSIGN_OR_RETURN(Item * base, BaseOf(trained.name));
    DT_ASSIGN_OR_RETURN(trained, Cast(trained, base->type->dtype));
    if (trained.shape != base->shape) {
      // Tokens may have been added.
      if (trained.shape.size() != base->shape.size() ||
          DimsView(trained.shape).subspan(1) != DimsView(base->shape).subspan(1))
        return Invalid("it is ", trained.Describe(), ", and the model has ", base->Describe());
      base->resized = {0, base->shape[0]};
      base->layout.reset();
    }
    base->shape = trained.shape;
    base->values = trained.values;
    return absl::OkStatus();
  }

  // PEFT takes a key for a regular expression, but writes the ends of names.
  absl::StatusOr<double> AlphaOf(const std::string& module) const {
    std::optional<double> alpha;
    for (const auto& [key, value] : about_["alpha_pattern"].AsObject().value_or(
             std::vector<std::pair<std::string, JsonValue>>())) {
      if (key.find_first_of("*+?[](){}|\\^$") != std::string::npos)
        return Invalid("alpha_pattern has the expression ", Quoted(key),
                       "; write the modules' names in its place");
      if (!("." + module).ends_with("." + key)) continue;
      DT_ASSIGN_OR_RETURN(const double own, value.AsNumber());
      if (alpha.value_or(own) != own)
        return Invalid("alpha_pattern gives it two values; leave one");
      alpha = own;
    }
    return alpha ? *alpha : about_["lora_alpha"].AsNumber();
  }

  absl::Status Add(const std::string& module, const Pair& pair) const {
    if (pair.a == nullptr || pair.b == nullptr)
      return Invalid("one of lora_A and lora_B is missing");
    DT_ASSIGN_OR_RETURN(Item * base, BaseOf(module + ".weight"));
    const int64_t rank = pair.a->shape[0];
    Shape shape = {pair.b->shape[0], pair.a->shape[1]};
    // GPT-2 keeps its weights as [in, out], though not its head.
    const bool is_transposed =
        pair.is_embedding ||
        (about_["fan_in_fan_out"].AsBool().value_or(false) && !module.ends_with("lm_head"));
    if (is_transposed) std::swap(shape[0], shape[1]);
    if (base->shape != shape || rank != pair.b->shape[1] || rank == 0 || base->type->size() == 1 ||
        !IsFloating(base->type->dtype)) {
      return Invalid("factors of ", pair.a->Describe(), " and ", pair.b->Describe(),
                     " can't be added to the model's ", base->Describe(),
                     "; merge into the adapter's own base, in floats wider than a byte");
    }
    DT_ASSIGN_OR_RETURN(const double alpha, AlphaOf(module));
    const double scale =
        alpha / (about_["use_rslora"].AsBool().value_or(false) ? std::sqrt(rank)
                                                               : static_cast<double>(rank));
    DT_ASSIGN_OR_RETURN(const Item a, Cast(*pair.a, DType::kF32));
    DT_ASSIGN_OR_RETURN(const Item b, Cast(*pair.b, DType::kF32));
    DT_ASSIGN_OR_RETURN(Item wide, Cast(*base, DType::kF32));
    wide.values = std::make_shared<Merged>(
        wide.values, is_transposed ? TransposedView(a.values, 0, 1) : b.values,
        is_transposed ? TransposedView(b.values, 0, 1) : a.values, rank, scale);
    DT_ASSIGN_OR_RETURN(*base, Cast(wide, base->type->dtype));
    return absl::OkStatus();
  }

  const JsonValue& about_;
  std::vector<Item>& items_;
};

absl::Status CheckIsPlainLora(const ModelConfig& about) {
  const std::string type = about.json()["peft_type"].AsString().value_or("");
  if (type != "LORA") return Invalid(Quoted(about.path()), " is not the config of a LoRA adapter");
  // The last kinds of start have changed the base too.
  const std::string start = about.json()["init_lora_weights"].AsString().value_or("");
  for (const char* key :
       {"use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "arrow_config",
        "layer_replication", "pissa", "olora", "corda", "loftq", "lora_ga"}) {
    const std::optional<JsonValue> value = about.json().Find(key);
    if (!start.starts_with(key) && (!value || value->is_null() || !value->AsBool().value_or(true)))
      continue;
    return Invalid(Quoted(about.path()), " has ", key,
                   ", which is more than a sum; merge it with PEFT");
  }
  return absl::OkStatus();
}

// An adapter changes an embedding or a head alone, so those can't stay tied.
absl::Status Untie(const std::vector<Item>& adapter, Model& model) {
  const auto is_embedding = [](const Item& item) {
    return absl::StrContains(item.name, "embed_tokens.") || absl::StrContains(item.name, "wte.");
  };
  const auto is_head = [](const Item& item) { return absl::StrContains(item.name, "lm_head."); };
  const auto embedding = std::ranges::find_if(model.items, is_embedding);
  const bool has_head = std::ranges::any_of(model.items, is_head);
  if (embedding == model.items.end() || (has_head && !model.Is("tie_word_embeddings")) ||
      (std::ranges::none_of(adapter, is_embedding) && std::ranges::none_of(adapter, is_head)))
    return absl::OkStatus();
  if (!has_head) model.items.emplace_back(Item(*embedding)).Rename("lm_head.weight");
  if (model.config) {
    std::string text = model.config->text();
    SetJsonMember(text, {"tie_word_embeddings"}, "false");
    model.made_files[model.config_name] = text;
    DT_ASSIGN_OR_RETURN(model.config, ModelConfig::Parse(text, model.config->path()));
  }
  return SortItems(model.items);
}

// Takes the adapter's tensors out of a model that PEFT has wrapped.
std::vector<Item> TakeAdapter(std::vector<Item>& items) {
  std::vector<Item> adapter, rest;
  for (Item& item : items) {
    std::string name = Unwrapped(item.name);
    const size_t saved = name.find(".modules_to_save.");
    if (saved != std::string::npos) name.erase(saved, name.find('.', saved + 17) - saved);
    item.Rename(std::move(name));
    const bool is_adapters = saved != std::string::npos || absl::StrContains(item.name, ".lora_");
    (is_adapters ? adapter : rest).push_back(std::move(item));
  }
  items = std::move(rest);
  return adapter;
}

}  // namespace

absl::Status MergeAdapter(const std::string& path, Model& model) {
  const bool is_folder = IsFolder(path);
  DT_ASSIGN_OR_RETURN(const ModelConfig about,
                      ModelConfig::Load(is_folder ? path + "/adapter_config.json" : path));
  DT_RETURN_IF_ERROR(CheckIsPlainLora(about));
  if (std::ranges::any_of(model.items, [](const Item& item) {
        return absl::StrContains(item.name, ".lora_") && SoundsLikeOptimiserState(item.name);
      }))
    return Invalid(
        "the optimiser's state of the adapter can't be merged; drop it in an earlier step");
  std::vector<Item> adapter;
  if (!is_folder) {
    adapter = TakeAdapter(model.items);
    DT_RETURN_IF_ERROR(SortItems(model.items));
    model.outdated_files.emplace_back("adapter_config.json");
  } else if (model.open_adapter == nullptr) {
    return Invalid("no file can be read here, so the adapter must be among the tensors");
  } else {
    DT_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> opened, model.open_adapter(path));
    adapter = opened->items;
    for (Item& item : adapter) {
      item.Rename(Unwrapped(item.name));
      item.values = std::make_shared<OfAdapter>(opened, item.values);
    }
  }
  DT_RETURN_IF_ERROR(Untie(adapter, model));
  return Merger(about, model.items).Run(adapter);
}

}  // namespace dtensor::models
