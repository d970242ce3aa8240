#include "dtensor/models/internal/following_state.h"

#include <algorithm>

#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/leaders.h"

namespace dtensor::models {
namespace {

// What the optimiser calls `other`, if it calls `parameter` by the end of its name, `known_as`.
std::string NameForOptimiser(std::string_view parameter, std::string_view known_as,
                             std::string_view other) {
  const std::string_view wrapper = parameter.substr(0, parameter.size() - known_as.size());
  if (other.starts_with(wrapper)) return std::string(other.substr(wrapper.size()));
  // Only the wrapper has changed.
  return std::string(absl::StrCat(".", other).ends_with(absl::StrCat(".", known_as)) ? known_as
                                                                                     : other);
}

// Whether it can be joined or split along `dim` as its parameter is.
bool CanFollowAlong(const Item& state, const Item& parameter, int dim) {
  if (state.shape.empty() || state.shape == parameter.shape) return true;
  if (NumElements(state.shape) == 1) return state.name.ends_with(".step");
  const bool has_dim =
      state.shape.size() == parameter.shape.size() || (dim == 0 && !IsColumnStatistic(state.name));
  return has_dim && !parameter.shape.empty() && state.shape[dim] == parameter.shape[dim];
}

// The parameter in a name like "optimizer.state.a.weight.exp_avg", for the `table` "state.".
std::optional<std::string> ParameterIn(std::string_view table, const std::string& name) {
  const size_t at = absl::StrCat(".", name).find(absl::StrCat(".", table));
  const size_t end = name.rfind('.');
  if (at == std::string::npos || end <= at + table.size()) return std::nullopt;
  return name.substr(at + table.size(), end - at - table.size());
}

// A regrouping, as an optimiser names the parameters.
struct NameChange {
  std::vector<std::string> from;
  std::vector<std::string> to;
};

class StateRegrouper {
 public:
  StateRegrouper(const std::vector<Item>& items, RegroupTensors regroup_tensors, StepResult& result)
      : items_(items), state_(items), regroup_tensors_(regroup_tensors), result_(result) {}

  absl::Status Follow(const Regrouping& parameters, int dim) {
    for (const Item* parameter : parameters.from) regrouping_of_[parameter] = &parameters;
    NoteChangeOfState(parameters);
    const Item& first = *parameters.from.front();
    dim = ResolveDim(dim, first.shape).value_or(0);
    const bool is_rename = parameters.from.size() == 1 && parameters.to.size() == 1;
    for (const Item* parameter : parameters.from) {
      const auto entries = state_.of_parameter.find(parameter);
      if (entries == state_.of_parameter.end()) continue;
      for (const OptimiserState::Entry& entry : entries->second) {
        if (!is_rename && entry.item->is_tensor() &&
            !CanFollowAlong(*entry.item, *parameter, dim)) {
          return Invalid("the optimiser's ", Quoted(entry.item->name), " of ",
                         entry.item->Describe(), " can't follow ", Quoted(parameter->name),
                         "; drop it in an earlier step");
        }
        if (result_.taken.contains(entry.item->name)) continue;
        DT_RETURN_IF_ERROR(FollowOne(parameters, *parameter, entry, dim));
      }
    }
    return absl::OkStatus();
  }

  // Such as param_groups.0.params.
  absl::Status RewriteListsOfNames() {
    for (const Item& item : items_) {
      if (!HoldsSettings(item) || !result_.taken.insert(item.name).second) continue;
      Item& kept = result_.made.emplace_back(item);
      if (changes_of_state_.contains(ParameterIn("param_groups.", item.name).value_or(""))) {
        kept.problem.Update(
            Invalid("entry ", Quoted(item.name),
                    " can't follow its parameter, which is not in this checkpoint"));
      }
    }
    for (Item& item : result_.made) {
      if (!HoldsSettings(item)) continue;
      DT_ASSIGN_OR_RETURN(PlainValue value, item.read_plain());
      const PlainValue before = value;
      item.problem.Update(WithContext(Rewrite(value), "entry " + Quoted(item.name)));
      if (value != before) item.values = nullptr;
      item.read_plain = [kept = std::make_shared<const PlainValue>(std::move(value))] {
        return *kept;
      };
    }
    return absl::OkStatus();
  }

  std::multimap<std::string, std::string> followed;

 private:
  static bool HoldsSettings(const Item& item) {
    return item.kind == Item::Kind::kOpaque && SoundsLikeOptimiserState(item.name);
  }

  // An optimiser that is saved apart from its model has only its state to tell of the parameters.
  void NoteChangeOfState(const Regrouping& state) {
    NameChange change;
    for (const Item* item : state.from)
      change.from.push_back(ParameterIn("state.", item->name).value_or(""));
    for (const std::string& name : state.to)
      change.to.push_back(ParameterIn("state.", name).value_or(""));
    if (change.from == change.to || std::ranges::count(change.to, "") > 0) return;
    for (const std::string& name : change.from) {
      if (!name.empty() && !state_.parameters.contains(name))
        changes_of_state_.emplace(name, change);
    }
  }

  std::optional<NameChange> ChangeOf(const std::string& known_as) const {
    if (const auto found = changes_of_state_.find(known_as); found != changes_of_state_.end())
      return found->second;
    const auto known = state_.parameters.find(known_as);
    const auto found =
        regrouping_of_.find(known != state_.parameters.end() ? known->second : nullptr);
    if (found == regrouping_of_.end()) return std::nullopt;
    const auto& [parameter, regrouping] = *found;
    NameChange change;
    for (const Item* part : regrouping->from)
      change.from.push_back(NameForOptimiser(parameter->name, known_as, part->name));
    for (const std::string& name : regrouping->to)
      change.to.push_back(NameForOptimiser(parameter->name, known_as, name));
    return change;
  }

  absl::Status FollowOne(const Regrouping& parameters, const Item& parameter,
                         const OptimiserState::Entry& entry, int dim) {
    const std::string& name = entry.item->name;
    const auto name_for = [&](const std::string& other) {
      return std::string(name).replace(
          entry.parameter_name.data() - name.data(), entry.parameter_name.size(),
          NameForOptimiser(parameter.name, entry.parameter_name, other));
    };
    Regrouping state;
    for (const std::string& made : parameters.to) state.to.push_back(name_for(made));
    for (const Item* part : parameters.from) {
      const Item* like = FindItem(items_, name_for(part->name));
      if (like == nullptr || like->kind != entry.item->kind) {
        return Invalid("the optimiser has ", Quoted(name), ", but no ",
                       Quoted(name_for(part->name)), " to go with it; drop it in an earlier step");
      }
      state.from.push_back(like);
      for (const std::string& made : state.to) followed.emplace(like->name, made);
    }
    if (entry.item->is_tensor()) return WithContext(regroup_tensors_(state, dim), Quoted(name));

    Item made = *state.from.front();
    for (const Item* part : state.from) {
      result_.taken.insert(part->name);
      made.problem.Update(part->problem);
      if (made.kind != Item::Kind::kOpaque || part == state.from.front()) continue;
      DT_ASSIGN_OR_RETURN(const PlainValue first, made.read_plain());
      DT_ASSIGN_OR_RETURN(const PlainValue other, part->read_plain());
      if (first == other) continue;
      made.problem.Update(
          Invalid("fuse: ", Quoted(made.name), " is ", first.ToString(), " and ",
                  Quoted(part->name), " is ", other.ToString(),
                  ", but the fused parameter can have only one; leave them unfused"));
    }
    for (const std::string& new_name : state.to) result_.made.emplace_back(made).Rename(new_name);
    return absl::OkStatus();
  }

  absl::Status Rewrite(PlainValue& value) const {
    for (PlainValue& inner : value.items) DT_RETURN_IF_ERROR(Rewrite(inner));
    if (value.kind == PlainValue::Kind::kDict) return absl::OkStatus();
    std::set<std::string_view> listed;
    for (const PlainValue& one : value.items) listed.insert(one.text);
    std::vector<PlainValue> rewritten;
    for (const PlainValue& one : value.items) {
      const std::optional<NameChange> change =
          one.kind == PlainValue::Kind::kString ? ChangeOf(one.text) : std::nullopt;
      if (!change) {
        rewritten.push_back(one);
        continue;
      }
      for (const std::string& part : change->from) {
        if (listed.contains(part)) continue;
        return Invalid("this parameter group has ", Quoted(one.text), " but not ", Quoted(part),
                       ", which is fused with it; leave them unfused");
      }
      if (one.text != change->from.front()) continue;
      for (const std::string& name : change->to)
        rewritten.push_back({PlainValue::Kind::kString, 0, name});
    }
    value.items = std::move(rewritten);
    return absl::OkStatus();
  }

  const std::vector<Item>& items_;
  const OptimiserState state_;
  const RegroupTensors regroup_tensors_;
  StepResult& result_;
  std::map<const Item*, const Regrouping*> regrouping_of_;
  std::map<std::string, NameChange> changes_of_state_;
};

// As "optimizer.state.3.exp_avg".
bool IsNumberedState(std::string_view name) {
  const std::string dotted = absl::StrCat(".", name);
  const size_t state = dotted.find(".state.");
  if (state == std::string::npos) return false;
  const size_t end = dotted.find_first_not_of("0123456789", state + 7);
  return end > state + 7 && end == dotted.rfind('.');
}

}  // namespace

absl::StatusOr<std::multimap<std::string, std::string>> RegroupState(
    const std::vector<Item>& items, const std::vector<Regrouping>& regroupings, int dim,
    RegroupTensors regroup_tensors, StepResult& result) {
  if (std::ranges::none_of(items, SoundsLikeOptimiserState, &Item::name))
    return std::multimap<std::string, std::string>();
  StateRegrouper regrouper(items, regroup_tensors, result);
  for (const Regrouping& parameters : regroupings)
    DT_RETURN_IF_ERROR(regrouper.Follow(parameters, dim));
  DT_RETURN_IF_ERROR(regrouper.RewriteListsOfNames());
  return std::move(regrouper.followed);
}

void RefuseNumberedState(const std::vector<Item>& items, const std::vector<const Item*>& moved,
                         StepResult& result) {
  std::map<Shape, const Item*> by_shape;
  for (const Item* item : moved) {
    if (NumElements(item->shape) > 1 && !IsNumberedState(item->name))
      by_shape.emplace(item->shape, item);
  }
  for (const Item& item : items) {
    const auto like = by_shape.find(item.shape);
    if (like == by_shape.end() || !item.is_tensor() || !IsNumberedState(item.name) ||
        !result.taken.insert(item.name).second) {
      continue;
    }
    result.made.emplace_back(item).problem.Update(
        Invalid("tensor ", Quoted(item.name), " may be the optimiser's state of ",
                Quoted(like->second->name),
                ", but names it only by a number, so it can't follow; drop it with --transform"));
  }
}

}  // namespace dtensor::models
