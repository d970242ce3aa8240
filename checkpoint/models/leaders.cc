#include "dtensor/checkpoint/models/leaders.h"

#include <algorithm>
#include <unordered_map>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "dtensor/checkpoint/models/reshaping.h"

namespace dtensor::checkpoint {
namespace {

using IndexByName = std::unordered_map<std::string_view, size_t>;

// A trainer saves its parameters under "model", and their state under their own names.
std::string_view WithoutWrapper(std::string_view name) {
  std::string_view inner = name;
  const bool is_wrapped =
      absl::ConsumePrefix(&inner, "model.") || absl::ConsumePrefix(&inner, "module.");
  return is_wrapped && absl::StrContains(inner, '.') ? inner : name;
}

// The longest run of whole words that names a tensor. If it ends the name, the words before it must
// be an optimiser's: "layers.0.norm.weight" is not state of "norm.weight".
std::optional<size_t> FindParameter(std::string_view name, const IndexByName& known) {
  constexpr size_t kMostWords = 32;
  std::vector<size_t> starts = {0};
  for (size_t at = 0; at < name.size() && starts.size() < kMostWords; ++at) {
    if (name[at] == '.') starts.push_back(at + 1);
  }
  starts.push_back(name.size() + 1);
  const size_t words = starts.size() - 1;
  for (size_t length = words - 1; length > 0; --length) {
    for (size_t first = 0; first + length <= words; ++first) {
      const auto found =
          known.find(name.substr(starts[first], starts[first + length] - starts[first] - 1));
      if (found == known.end()) continue;
      if (first + length < words || SoundsLikeOptimiserState(name.substr(0, starts[first]))) {
        return found->second;
      }
    }
  }
  return std::nullopt;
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
  std::vector<size_t> order;
  for (size_t index = 0; index < items.size(); ++index) {
    if (items[index].is_tensor()) order.push_back(index);
  }
  std::ranges::stable_sort(order, {},
                           [&](size_t index) { return WithoutWrapper(items[index].name).size(); });
  // Only tensors that come earlier can lead, so there is no cycle.
  IndexByName known;
  std::vector<std::pair<size_t, std::optional<size_t>>> pairs;
  for (const size_t index : order) {
    const Item& item = items[index];
    const Item* weight = WeightOf(item, items);
    pairs.emplace_back(index,
                       weight != nullptr ? weight - items.data() : FindParameter(item.name, known));
    known[item.name] = index;
    known.emplace(WithoutWrapper(item.name), index);
  }
  return pairs;
}

}  // namespace dtensor::checkpoint
