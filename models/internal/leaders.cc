#include "dtensor/models/internal/leaders.h"

#include <algorithm>
#include <bitset>
#include <unordered_map>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dtensor/models/internal/reshaping.h"

namespace dtensor::models {
namespace {

// A trainer saves its parameters under "model", and their state under their own names.
std::string_view WithoutWrapper(std::string_view name) {
  std::string_view inner = name;
  const bool is_wrapped =
      absl::ConsumePrefix(&inner, "model.") || absl::ConsumePrefix(&inner, "module.");
  return is_wrapped && absl::StrContains(inner, '.') ? inner : name;
}

// The name within a deeper or rarer wrapper, as in "app.model.X" or {"net": {X: ...}}.
std::string_view InnerName(const Item& item) {
  const std::string_view name = item.name;
  const auto* key = item.path.size() > 1 ? std::get_if<std::string>(&item.path.back()) : nullptr;
  if (key != nullptr && name.ends_with(*key)) return name.substr(name.size() - key->size());
  const size_t wrapper = name.find(".model.");
  if (wrapper != std::string_view::npos) return name.substr(wrapper + 7);
  return absl::StripPrefix(name, "model.");
}

// Tensors by the names that may stand for them inside other names.
class KnownNames {
 public:
  struct Known {
    size_t index;
    // An inner name is too likely to occur by chance, outside an optimiser's state.
    bool is_inner;
    bool is_in_model;
  };

  explicit KnownNames(size_t items) { known_.reserve(2 * items); }

  void Add(const Item& item, size_t index) {
    for (const std::string_view name :
         {std::string_view(item.name), WithoutWrapper(item.name), InnerName(item)})
      lengths_.set(name.size() % lengths_.size());
    known_[item.name] = {index, false, true};
    const auto [outer, is_new] =
        known_.try_emplace(WithoutWrapper(item.name), Known{index, false, true});
    if (outer->second.is_inner) outer->second = {index, false, true};
    if (InnerName(item) == outer->first && outer->second.is_in_model) return;
    if (SoundsLikeOptimiserState(item.name)) return;
    // A moving average of the weights has the same inner names.
    const Known inner{index, true, absl::StrContains("." + item.name, ".model")};
    Known& earlier = known_.try_emplace(InnerName(item), inner).first->second;
    if (!earlier.is_in_model && inner.is_in_model) earlier = inner;
  }

  // The longest run of whole words that names a tensor. If it ends the name, the words before it
  // must be an optimiser's: "layers.0.norm.weight" is not state of "norm.weight".
  std::optional<std::pair<size_t, std::string_view>> FindIn(std::string_view name) const {
    constexpr size_t kMostWords = 32;
    std::vector<size_t> starts = {0};
    for (size_t at = 0; at < name.size() && starts.size() < kMostWords; ++at) {
      if (name[at] == '.') starts.push_back(at + 1);
    }
    starts.push_back(name.size() + 1);
    const size_t words = starts.size() - 1;
    for (size_t length = words - 1; length > 0; --length) {
      for (size_t first = 0; first + length <= words; ++first) {
        const std::string_view run =
            name.substr(starts[first], starts[first + length] - starts[first] - 1);
        const auto found = lengths_[run.size() % lengths_.size()] ? known_.find(run) : known_.end();
        if (found == known_.end()) continue;
        if ((first + length < words && !found->second.is_inner) ||
            SoundsLikeOptimiserState(name.substr(0, starts[first]))) {
          return std::pair(found->second.index, run);
        }
      }
    }
    return std::nullopt;
  }

  const std::unordered_map<std::string_view, Known>& all() const { return known_; }

 private:
  std::unordered_map<std::string_view, Known> known_;
  // Most runs of words are ruled out by their length, which saves looking them up.
  std::bitset<256> lengths_;
};

// Only entries that come earlier can lead, so there is no cycle.
std::vector<size_t> ShortestFirst(const std::vector<Item>& items) {
  std::vector<std::tuple<bool, size_t, size_t>> keys;
  keys.reserve(items.size());
  for (const Item& item : items)
    keys.emplace_back(SoundsLikeOptimiserState(item.name), WithoutWrapper(item.name).size(),
                      keys.size());
  std::ranges::sort(keys);
  std::vector<size_t> order;
  order.reserve(keys.size());
  for (const auto& key : keys) order.push_back(std::get<2>(key));
  return order;
}

}  // namespace

bool SoundsLikeOptimiserState(std::string_view name) {
  for (const std::string_view word : absl::StrSplit(name, '.')) {
    if (word == "opt" || word == "state" || word == "step" || word == "param_groups" ||
        word.starts_with("optim") || word.starts_with("opt_") || word.starts_with("momentum") ||
        absl::StrContains(word, "exp_avg")) {
      return true;
    }
  }
  return false;
}

bool IsColumnStatistic(std::string_view name) {
  return absl::StrContains(name.substr(name.rfind('.') + 1), "col");
}

std::vector<std::pair<size_t, std::optional<size_t>>> LeadersFirst(const std::vector<Item>& items) {
  KnownNames known(items.size());
  std::vector<std::pair<size_t, std::optional<size_t>>> pairs;
  for (const size_t index : ShortestFirst(items)) {
    const Item& item = items[index];
    if (!item.is_tensor()) continue;
    std::optional<size_t>& leader = pairs.emplace_back(index, std::nullopt).second;
    if (const Item* weight = WeightOf(item, items)) {
      leader = weight - items.data();
    } else if (const auto found = known.FindIn(item.name)) {
      leader = found->first;
    }
    known.Add(item, index);
  }
  return pairs;
}

OptimiserState::OptimiserState(const std::vector<Item>& items) {
  KnownNames known(items.size());
  for (const size_t index : ShortestFirst(items)) {
    const Item& item = items[index];
    if (WeightOf(item, items) != nullptr) continue;
    if (const auto found =
            SoundsLikeOptimiserState(item.name) ? known.FindIn(item.name) : std::nullopt) {
      of_parameter[&items[found->first]].push_back({&item, found->second});
    } else if (item.is_tensor()) {
      known.Add(item, index);
    }
  }
  for (const auto& [name, parameter] : known.all()) parameters[name] = &items[parameter.index];
}

}  // namespace dtensor::models
