#include "dtensor/checkpoint/models/transforms.h"

#include <algorithm>
#include <set>

#include "dtensor/checkpoint/models/hugging_face_config.h"
#include "dtensor/checkpoint/models/leaders.h"
#include "dtensor/checkpoint/models/reshaping.h"
#include "dtensor/checkpoint/models/transform_steps.h"
#include "dtensor/checkpoint/models/views.h"
#include "dtensor/tensor/status_util.h"
#include "dtensor/tensor/text.h"

namespace dtensor::checkpoint {
namespace {

using Op = TransformStep::Op;
using Captures = NamePattern::Captures;

// Carries out one step that matches tensors by name.
class StepRun {
 public:
  StepRun(const TransformStep& step, Contents& contents)
      : step_(step), contents_(contents), items_(contents.items), config_(contents.model()) {}

  // Returns whether anything matched.
  absl::StatusOr<bool> Run() {
    const std::set<const Item*> following = FollowingState();
    for (const Item& item : items_) {
      std::optional<Captures> captures = step_.from.front().Match(item.name);
      if (following.contains(&item)) captures.emplace();
      if (!captures || !Applies(item)) continue;
      DT_RETURN_IF_ERROR(WithContext(Apply(item, *captures), Quoted(item.name)));
    }
    if (step_.op == Op::kFuse) DT_RETURN_IF_ERROR(CheckNoPartIsLeft());
    Warn(uncast_, "only floats are cast to a float by a pattern, which leaves ");
    Warn(unscaled_, "a cast doesn't apply scales, so these still need theirs: ");
    if (taken_.empty()) return !uncast_.empty();

    for (const Item& item : items_) {
      if (!taken_.contains(item.name)) made_.push_back(item);
    }
    DT_RETURN_IF_ERROR(SortItems(made_));
    contents_.items = std::move(made_);
    contents_.transforms.push_back(step_.ToJson(sizes_));
    return true;
  }

 private:
  bool Matches(const Item* item) const {
    return item != nullptr && std::ranges::any_of(step_.from, [&](const NamePattern& pattern) {
             return pattern.Match(item->name).has_value();
           });
  }

  // Optimiser state must keep its parameter's elements in their places.
  std::set<const Item*> FollowingState() const {
    std::set<const Item*> following;
    if (step_.op != Op::kPad && step_.op != Op::kTrim && step_.op != Op::kRope) return following;
    for (const auto [index, leader] : LeadersFirst(items_)) {
      const Item& item = items_[index];
      if (!leader || !Matches(&items_[*leader])) continue;
      const Shape& shape = items_[*leader].shape;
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
    return item.is_tensor() && (step_.op == Op::kCast || !Matches(WeightOf(item, items_)));
  }

  Family Take(const Item& item) {
    Family family = FamilyOf(item, items_);
    for (const Item& member : family) taken_.insert(member.name);
    return family;
  }

  absl::Status Add(absl::StatusOr<Family> family) {
    if (family.ok()) std::ranges::move(*family, std::back_inserter(made_));
    return family.status();
  }

  absl::Status Apply(const Item& item, const Captures& captures) {
    while (sizes_.size() < step_.sizes.size()) {
      DT_ASSIGN_OR_RETURN(const int64_t size, step_.sizes[sizes_.size()].Evaluate(config_));
      sizes_.push_back(size);
    }
    switch (step_.op) {
      case Op::kRename:
        return Rename(item, step_.to.front().Fill(captures));
      case Op::kCast:
        return Cast(item);
      case Op::kFuse:
        return FuseGroup(captures);
      case Op::kUnfuse:
        return UnfuseOne(item, captures);
      case Op::kPad:
        return Add(Pad(Take(item), step_.dim, sizes_.front(), config_));
      case Op::kTrim:
        return Add(Trim(Take(item), step_.dim, sizes_.front(), config_));
      case Op::kRope:
        return Add(Rope(Take(item), sizes_.front(), step_.to_halves, config_));
      default:
        Take(item);
        return absl::OkStatus();
    }
  }

  absl::Status Rename(const Item& item, const std::string& name) {
    for (Item& member : Take(item)) {
      if (member.name != item.name && Matches(&member)) continue;
      member.Rename(name + member.name.substr(item.name.size()));
      made_.push_back(std::move(member));
    }
    return absl::OkStatus();
  }

  absl::Status Cast(const Item& item) {
    DT_RETURN_IF_ERROR(item.problem);
    // Step counters, token ids and masks would lose their values to a pattern meant for weights.
    if (IsFloating(step_.dtype) && !IsFloating(item.type->dtype) &&
        !step_.from.front().is_literal()) {
      uncast_.push_back(item.name);
      return absl::OkStatus();
    }
    if (!item.type->is_native()) return Invalid("dtensor can't convert ", item.type->name);
    taken_.insert(item.name);
    Item& cast = made_.emplace_back(item);
    if (item.type->dtype == step_.dtype) return absl::OkStatus();
    if (FamilyOf(item, items_).size() > 1) unscaled_.push_back(item.name);
    cast.values = CastView(item.values, item.type->dtype, step_.dtype);
    cast.type = &StoredType::Of(step_.dtype);
    return CheckShape(cast.shape, step_.dtype);
  }

  absl::Status FuseGroup(const Captures& captures) {
    std::vector<Family> parts;
    for (const NamePattern& pattern : step_.from) {
      const Item* part = FindItem(items_, pattern.Fill(captures));
      if (part == nullptr || !part->is_tensor()) {
        return Invalid("there is no tensor ", Quoted(pattern.Fill(captures)), " to go with it");
      }
      parts.push_back(Take(*part));
    }
    return Add(Fuse(parts, step_.to.front().Fill(captures), step_.dim, config_));
  }

  absl::Status CheckNoPartIsLeft() const {
    for (const Item& item : items_) {
      if (!item.is_tensor() || taken_.contains(item.name) || !Matches(&item)) continue;
      return Invalid(Quoted(item.name), ": there is no tensor ", Quoted(step_.from.front().text()),
                     " to go with it");
    }
    return absl::OkStatus();
  }

  absl::Status UnfuseOne(const Item& item, const Captures& captures) {
    std::vector<std::string> names;
    names.reserve(step_.to.size());
    for (const NamePattern& pattern : step_.to) names.push_back(pattern.Fill(captures));
    DT_ASSIGN_OR_RETURN(std::vector<Family> parts,
                        Unfuse(Take(item), names, step_.dim, sizes_, config_));
    for (Family& part : parts) DT_RETURN_IF_ERROR(Add(std::move(part)));
    return absl::OkStatus();
  }

  void Warn(const std::vector<std::string>& names, std::string_view words) {
    if (!names.empty()) contents_.warnings.push_back(absl::StrCat(words, ListNames(names)));
  }

  const TransformStep& step_;
  Contents& contents_;
  const std::vector<Item>& items_;
  const ModelConfig* const config_;
  std::vector<int64_t> sizes_;
  std::set<std::string> taken_;
  std::vector<Item> made_;
  std::vector<std::string> uncast_;
  std::vector<std::string> unscaled_;
};

absl::Status CheckNames(const TransformStep& step, const Contents& contents) {
  std::vector<std::string> strays;
  for (const Item& item : contents.items) {
    const auto matches = [&](const NamePattern& one) { return one.Match(item.name).has_value(); };
    if (item.is_tensor() && std::ranges::any_of(step.from, matches) == (step.op == Op::kRefuse))
      strays.push_back(item.name);
  }
  if (strays.empty()) return absl::OkStatus();
  return Invalid("it doesn't know ", ListNames(strays),
                 "; rename or drop those in a transform before it, or edit a copy of the preset");
}

absl::Status Apply(const Transform& transform, Contents& contents) {
  bool has_matched = false;
  for (const TransformStep& step : transform.steps) {
    if (step.op == Op::kExpect || step.op == Op::kRefuse) {
      DT_RETURN_IF_ERROR(CheckNames(step, contents));
    } else if (step.op == Op::kConfig) {
      DT_RETURN_IF_ERROR(AddHuggingFaceConfig(contents));
      contents.transforms.push_back(step.ToJson({}));
    } else {
      DT_ASSIGN_OR_RETURN(const bool matched,
                          WithContext(StepRun(step, contents).Run(), step.op_name()));
      has_matched |= matched;
      if (matched || step.optional) continue;
      contents.warnings.push_back(absl::StrCat("the transform ", step.op_name(), " ",
                                               Quoted(step.from.front().text()),
                                               " matches no tensor"));
    }
  }
  if (has_matched || transform.preset.empty()) return absl::OkStatus();
  return Invalid(
      "it matches no tensor; see the names with dtensor inspect, and its patterns with "
      "dtensor preset ",
      transform.preset);
}

}  // namespace

absl::Status ApplyTransforms(const std::vector<std::string>& transforms, Contents& contents) {
  for (const std::string& text : transforms) {
    DT_ASSIGN_OR_RETURN(const Transform transform,
                        WithContext(Transform::Load(text), "--transform"));
    DT_RETURN_IF_ERROR(
        WithContext(Apply(transform, contents),
                    transform.preset.empty() ? "--transform" : "--transform " + transform.preset));
  }
  return absl::OkStatus();
}

}  // namespace dtensor::checkpoint
