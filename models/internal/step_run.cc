#include "dtensor/models/internal/step_run.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "absl/strings/numbers.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/models/internal/casting.h"
#include "dtensor/models/internal/following_state.h"
#include "dtensor/models/internal/leaders.h"
#include "dtensor/models/internal/quantising.h"
#include "dtensor/models/internal/reshaping.h"

namespace dtensor::models {
namespace {

using Op = TransformStep::Op;
using Captures = NamePattern::Captures;

// Reading recurses through them.
constexpr int64_t kMostNestedSteps = 1000;
constexpr int64_t kMostGroups = 1 << 16;

class StepRun {
 public:
  StepRun(const TransformStep& step, Model& model, History& history)
      : step_(step),
        model_(model),
        history_(history),
        items_(model.items),
        config_(model.usable_config()) {}

  // Returns whether anything matched.
  absl::StatusOr<bool> Run() {
    DT_ASSIGN_OR_RETURN(const std::set<const Item*> following, FollowingState());
    for (const Item& item : items_) {
      std::optional<Captures> captures = step_.from.front().Match(item.name);
      if (captures && IsExcepted(item)) captures.reset();
      if (following.contains(&item)) captures.emplace();
      if (!captures || !Applies(item)) continue;
      DT_RETURN_IF_ERROR(WithContext(Apply(item, *captures), Quoted(item.name)));
    }
    for (const auto& [name, parts] : stacks_)
      DT_RETURN_IF_ERROR(WithContext(StackNumbered(name, parts), Quoted(name)));
    if (!regroupings_.empty()) {
      DT_ASSIGN_OR_RETURN(auto followed,
                          RegroupState(
                              items_, regroupings_, step_.dim,
                              [&](const Regrouping& state, int dim) {
                                if (fuses_or_splits())
                                  DT_RETURN_IF_ERROR(EvaluateSizes(state.from.front()->name));
                                return Regroup(state, dim);
                              },
                              result_));
      model_.followed.merge(followed);
    }
    RefuseNumberedState(items_, moved_, result_);
    if (step_.op == Op::kFuse && !step_.skips_misfits) DT_RETURN_IF_ERROR(CheckNoPartIsLeft());
    if (!uncast_.empty()) {
      model_.warnings.push_back("only floats are cast to a float by a pattern, which leaves " +
                                ListNames(uncast_) + "; name one to cast it");
    }
    if (result_.taken.empty()) return !uncast_.empty();

    for (const Item& item : result_.made) {
      if (item.values == nullptr || item.values->hints().depth <= kMostNestedSteps) continue;
      return Invalid(Quoted(item.name), " goes through more than ", kMostNestedSteps,
                     " steps; use fewer");
    }
    std::vector<Item> all;
    all.reserve(items_.size() - result_.taken.size() + result_.made.size());
    for (Item& item : model_.items) {
      if (!result_.taken.contains(item.name)) all.push_back(std::move(item));
    }
    const int64_t kept = std::ssize(all);
    absl::Status status = SortItems(result_.made);
    std::ranges::move(result_.made, std::back_inserter(all));
    std::ranges::inplace_merge(all, all.begin() + kept, {}, &Item::name);
    model_.items = std::move(all);
    status.Update(SortItems(model_.items));
    Record();
    return status.ok() ? absl::StatusOr<bool>(true) : status;
  }

 private:
  // The sizes that one tensor was fused or split with.
  struct Use {
    Captures captures;
    std::vector<int64_t> sizes;
    int64_t groups;
  };

  // A plan has sizes as numbers, so a step whose sizes differ among tensors becomes one for each.
  void Record() const {
    const auto is_usual = [&](const Use& use) {
      return use.sizes == uses_.front().sizes && use.groups == uses_.front().groups;
    };
    if (uses_.empty()) return model_.transforms.push_back(step_.ToJson(sizes_, groups_));
    if (std::ranges::all_of(uses_, is_usual))
      return model_.transforms.push_back(step_.ToJson(uses_.front().sizes, uses_.front().groups));
    for (const Use& use : uses_)
      model_.transforms.push_back(step_.ToJson(use.sizes, use.groups, &use.captures));
  }

  bool IsExcepted(const Item& item) const {
    return std::ranges::any_of(step_.except, [&](auto& one) { return one.Matches(item.name); });
  }

  bool Matches(const Item* item) const {
    return item != nullptr &&
           std::ranges::any_of(step_.from, [&](auto& one) { return one.Matches(item->name); }) &&
           !IsExcepted(*item);
  }

  // Optimiser state must keep its parameter's elements in their places.
  absl::StatusOr<std::set<const Item*>> FollowingState() const {
    std::set<const Item*> following;
    const bool transposes = step_.op == Op::kTranspose;
    if (step_.op != Op::kPad && step_.op != Op::kTrim && step_.op != Op::kRope && !transposes)
      return following;
    for (const auto [index, leader] : LeadersFirst(items_)) {
      const Item& item = items_[index];
      if (!leader || !Matches(&items_[*leader])) continue;
      const Shape& shape = items_[*leader].shape;
      if (transposes && item.shape != shape && NumElements(item.shape) > 1 &&
          SoundsLikeOptimiserState(item.name)) {
        return Invalid("the optimiser's ", Quoted(item.name), " of ", item.Describe(),
                       " can't follow ", Quoted(items_[*leader].name),
                       "; drop it in an earlier step");
      }
      const absl::StatusOr<int> dim = ResolveDim(step_.dim, shape);
      // Statistics of rows or columns follow too, if they are of the dim that changes.
      const bool has_dim =
          dim.ok() && (item.shape.size() == shape.size() ||
                       (step_.dim == 0 && !item.shape.empty() && !IsColumnStatistic(item.name)));
      if (has_dim && item.shape[*dim] == shape[*dim] &&
          (item.shape == shape || SoundsLikeOptimiserState(item.name)))
        following.insert(&item);
    }
    return following;
  }

  // Scales that match along with their weight are left to it, unless each is handled alone anyway.
  bool Applies(const Item& item) const {
    if (step_.op == Op::kRename || step_.op == Op::kDrop) return true;
    const Item* weight = WeightOf(item, items_);
    return item.is_tensor() &&
           (!Matches(weight) || (step_.op == Op::kCast && weight->type->size() > 1));
  }

  Family Take(const Item& item) {
    Family family = FamilyOf(item, items_);
    for (const Item& member : family) result_.taken.insert(member.name);
    return family;
  }

  absl::Status Add(absl::StatusOr<Family> family) {
    if (family.ok()) std::ranges::move(*family, std::back_inserter(result_.made));
    return family.status();
  }

  absl::Status EvaluateSizes(std::string_view tensor) {
    sizes_.clear();
    if (step_.sizes.empty() && !step_.groups) return absl::OkStatus();
    const std::optional<ModelConfig> own =
        config_ != nullptr ? std::optional(config_->For(tensor)) : std::nullopt;
    for (const Size& size : step_.sizes) {
      DT_ASSIGN_OR_RETURN(sizes_.emplace_back(), size.Evaluate(own ? &*own : nullptr));
      if (step_.op == Op::kTrim && size.text() == "vocab")
        sizes_.back() = config_->Find(kUnpaddedVocabularyKey).value_or(sizes_.back());
    }
    if (!step_.groups) return absl::OkStatus();
    DT_ASSIGN_OR_RETURN(groups_, step_.groups->Evaluate(own ? &*own : nullptr));
    if (groups_ >= 1 && groups_ <= kMostGroups) return absl::OkStatus();
    return Invalid("groups is ", groups_, "; use 1 to ", kMostGroups);
  }

  bool fuses_or_splits() const { return step_.op == Op::kFuse || step_.op == Op::kUnfuse; }

  absl::Status Apply(const Item& item, const Captures& captures) {
    if (result_.taken.empty() || fuses_or_splits())
      DT_RETURN_IF_ERROR(EvaluateSizes(fuses_or_splits() ? item.name : ""));
    switch (step_.op) {
      case Op::kRename:
      case Op::kFuse:
      case Op::kUnfuse:
        return RegroupByPatterns(item, captures);
      case Op::kCast:
        return CastOne(item);
      case Op::kStack:
        return NoteNumbered(item, captures);
      case Op::kUnstack:
        return UnstackOne(item, captures);
      case Op::kTranspose:
        model_.is_reordered = !history_.is_stored;
        return AddMoved(item, Transpose(Take(item), step_.dim, step_.other_dim, config_));
      case Op::kQuantize:
        return QuantiseOne(item);
      case Op::kPad:
        return AddMoved(item, Pad(Take(item), step_.dim, sizes_.front(), config_));
      case Op::kTrim:
        return AddMoved(item, Trim(Take(item), step_.dim, sizes_.front(), config_));
      case Op::kRope:
        model_.is_reordered = !history_.is_stored;
        return AddMoved(item, Rope(Take(item), sizes_.front(), step_.to_halves, config_));
      default:
        Take(item);
        return absl::OkStatus();
    }
  }

  absl::Status AddMoved(const Item& item, absl::StatusOr<Family> family) {
    if (family.ok() && family->front().values != item.values) moved_.push_back(&item);
    return Add(std::move(family));
  }

  absl::Status RegroupByPatterns(const Item& item, const Captures& captures) {
    Regrouping regrouping{{&item}};
    for (size_t i = 1; i < step_.from.size(); ++i) {
      const std::string name = step_.from[i].Fill(captures);
      const Item* part = regrouping.from.emplace_back(FindItem(items_, name));
      if (part != nullptr && part->is_tensor()) continue;
      if (step_.skips_misfits) return absl::OkStatus();
      return Invalid("there is no tensor ", Quoted(name), " to go with it");
    }
    if (step_.skips_misfits && !AreOfLikeModules(regrouping.from)) return absl::OkStatus();
    if (!HaveTheSizes(regrouping.from)) {
      if (step_.skips_misfits) return absl::OkStatus();
      if (step_.op == Op::kFuse)
        return Invalid("its parts don't have the sizes ", ShapeToString(sizes_), " along dim ",
                       step_.dim);
    }
    if (!step_.sizes.empty() || step_.groups) uses_.push_back({captures, sizes_, groups_});
    for (const NamePattern& pattern : step_.to) regrouping.to.push_back(pattern.Fill(captures));
    if (step_.op != Op::kRename)
      moved_.insert(moved_.end(), regrouping.from.begin(), regrouping.from.end());
    return Regroup(regroupings_.emplace_back(std::move(regrouping)), step_.dim);
  }

  // Whisper's keys have no bias, and the other biases must not stay behind their weights.
  bool AreOfLikeModules(const std::vector<const Item*>& parts) const {
    const std::string& first = parts.front()->name;
    const auto differ =
        std::ranges::mismatch(first | std::views::reverse, parts.back()->name | std::views::reverse)
            .in1.base();
    const size_t dot = first.find('.', differ - first.begin());
    if (parts.size() == 1 || dot == std::string::npos) return true;
    const auto has_bias = [&](const Item* part) {
      return FindItem(items_, part->name.substr(0, part->name.size() - (first.size() - dot)) +
                                  ".bias") != nullptr;
    };
    return std::ranges::all_of(parts, has_bias) || std::ranges::none_of(parts, has_bias);
  }

  bool HaveTheSizes(const std::vector<const Item*>& parts) const {
    for (size_t i = 0; i < parts.size() && !sizes_.empty(); ++i) {
      const absl::StatusOr<int> dim = ResolveDim(step_.dim, parts[i]->shape);
      if (NumElements(parts[i]->shape) == 1 || !dim.ok()) continue;
      int64_t left = parts[i]->shape[*dim];
      for (const int64_t size : parts.size() > 1 ? DimsView(sizes_).subspan(i, 1) : sizes_)
        left = left < size ? -1 : left - size;
      if (left != 0) return false;
    }
    return true;
  }

  absl::Status UnstackOne(const Item& item, Captures captures) {
    constexpr int64_t kMostParts = 1 << 16;
    if (item.shape.empty() || item.shape[0] == 0 || item.shape[0] > kMostParts)
      return Invalid("it is ", item.Describe(), ", and needs a first dim of 1 to ", kMostParts);
    Regrouping& regrouping = regroupings_.emplace_back(std::vector{&item});
    for (int64_t index = 0; index < item.shape[0]; ++index) {
      captures[NamePattern::kNumberCapture] = absl::StrCat(index);
      regrouping.to.push_back(step_.to.front().Fill(captures));
    }
    moved_.push_back(&item);
    return Regroup(regrouping, 0);
  }

  absl::Status NoteNumbered(const Item& item, const Captures& captures) {
    int64_t number = 0;
    if (!absl::SimpleAtoi(captures.at(NamePattern::kNumberCapture), &number))
      return Invalid("its number is too large");
    const auto [known, is_new] = stacks_[step_.to.front().Fill(captures)].emplace(number, &item);
    if (is_new) return absl::OkStatus();
    return Invalid("it and ", Quoted(known->second->name), " would both be part ", number,
                   " of one tensor; keep what tells them apart in the new name");
  }

  absl::Status StackNumbered(const std::string& name, const std::map<int64_t, const Item*>& parts) {
    Regrouping& regrouping = regroupings_.emplace_back(Regrouping{.to = {name}});
    for (const auto& [number, part] : parts) {
      if (number != std::ssize(regrouping.from)) {
        return Invalid("its part ", regrouping.from.size(), " is missing, before ",
                       Quoted(part->name));
      }
      regrouping.from.push_back(part);
      moved_.push_back(part);
    }
    return Regroup(regrouping, 0);
  }

  absl::Status Regroup(const Regrouping& regrouping, int dim) {
    const Item& item = *regrouping.from.front();
    if (step_.op == Op::kRename) {
      for (Item& member : Take(item)) {
        if (member.name != item.name && Matches(&member)) continue;
        member.Rename(regrouping.to.front() + member.name.substr(item.name.size()));
        result_.made.push_back(std::move(member));
      }
      return absl::OkStatus();
    }
    if (step_.op == Op::kFuse || step_.op == Op::kStack) {
      std::vector<Family> parts;
      parts.reserve(regrouping.from.size());
      for (const Item* part : regrouping.from) parts.push_back(Take(*part));
      const std::string& name = regrouping.to.front();
      return Add(step_.op == Op::kStack ? Stack(parts, name)
                                        : Fuse(parts, name, dim, groups_, config_));
    }
    DT_ASSIGN_OR_RETURN(std::vector<Family> parts,
                        step_.op == Op::kUnstack
                            ? Unstack(Take(item), regrouping.to)
                            : Unfuse(Take(item), regrouping.to, dim, sizes_, groups_, config_));
    for (Family& part : parts) DT_RETURN_IF_ERROR(Add(std::move(part)));
    return absl::OkStatus();
  }

  absl::Status CastOne(const Item& item) {
    DT_RETURN_IF_ERROR(item.problem);
    // Step counters, token ids and masks would lose their values to a pattern meant for weights.
    if (IsFloating(step_.dtype) && !IsFloating(item.type->dtype) &&
        !step_.from.front().is_literal()) {
      uncast_.push_back(item.name);
      return absl::OkStatus();
    }
    history_.casts.targets.insert(step_.dtype);
    // From one float8 to the other, the scales still hold.
    const bool stays_quantised =
        item.type->dtype == step_.dtype || (IsFloating(step_.dtype) && SizeOf(step_.dtype) == 1);
    if (item.type->size() == 1 && !stays_quantised) {
      if (FamilyOf(item, items_).size() > 1) return DequantiseOne(Take(item));
      // A stored plan goes on casting each alone, which keeps their product.
      const std::vector<const Item*> scales = PossibleScalesOf(item, items_);
      if (!scales.empty() && !history_.is_stored) {
        return Invalid(Quoted(scales.front()->name),
                       " may be its scales; if they multiply it, rename them to ",
                       Quoted(item.name + "_scale"), " in an earlier step");
      }
    }
    result_.taken.insert(item.name);
    DT_ASSIGN_OR_RETURN(result_.made.emplace_back(), Cast(item, step_.dtype));
    return absl::OkStatus();
  }

  absl::Status DequantiseOne(const Family& family) {
    const Item& weight = family.front();
    const bool has_more = std::ranges::any_of(
        std::array{"_zero_point", "_offset", "_scale_2", "_global_scale"},
        [&](const char* suffix) { return FindItem(items_, weight.name + suffix) != nullptr; });
    if (family.size() > 2 || has_more || !IsFloating(step_.dtype) || !weight.type->is_native() ||
        !(IsFloating(weight.type->dtype) || weight.type->dtype == DType::kI8)) {
      return Invalid(
          "it is ", weight.Describe(), " with the scales ", Quoted(family[1].name),
          ", and only one set of scales can be applied, from float8 or i8 to a float; leave it "
          "out of the step");
    }
    history_.casts.dequantised.push_back(weight.name);
    model_.followed.emplace(family[1].name, "");
    DT_ASSIGN_OR_RETURN(result_.made.emplace_back(),
                        Dequantise(weight, family[1], step_.dtype, config_));
    return absl::OkStatus();
  }

  absl::Status QuantiseOne(const Item& item) {
    const Family family = Take(item);
    if (family.size() > 1) {
      return Invalid("it has the scales ", Quoted(family[1].name),
                     " already; cast it to a wider float in an earlier step");
    }
    return Add(step_.word.empty() ? Quantise(item, step_.dtype, sizes_, model_)
                                  : QuantiseWhole(item, step_.dtype, step_.word == "row", model_));
  }

  absl::Status CheckNoPartIsLeft() const {
    for (const Item& item : items_) {
      if (!item.is_tensor() || result_.taken.contains(item.name) || !Matches(&item)) continue;
      return Invalid(Quoted(item.name), ": there is no tensor ", Quoted(step_.from.front().text()),
                     " to go with it");
    }
    return absl::OkStatus();
  }

  const TransformStep& step_;
  Model& model_;
  History& history_;
  const std::vector<Item>& items_;
  const ModelConfig* const config_;
  std::vector<int64_t> sizes_;
  int64_t groups_ = 1;
  std::vector<Use> uses_;
  StepResult result_;
  std::vector<Regrouping> regroupings_;
  // The parts of each new name, by their numbers.
  std::map<std::string, std::map<int64_t, const Item*>> stacks_;
  // The tensors whose elements have other places now.
  std::vector<const Item*> moved_;
  std::vector<std::string> uncast_;
};

}  // namespace

absl::StatusOr<bool> RunStep(const TransformStep& step, Model& model, History& history) {
  return StepRun(step, model, history).Run();
}

}  // namespace dtensor::models
