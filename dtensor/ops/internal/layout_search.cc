#include "dtensor/dtensor/ops/internal/layout_search.h"

#include <algorithm>
#include <map>

#include "dtensor/base/internal/vectors.h"
#include "dtensor/dtensor/internal/graph.h"
#include "dtensor/dtensor/ops/internal/signature.h"
#include "dtensor/redistribute/internal/traffic.h"

namespace dtensor::ops {
namespace {

using Change = Sharding::Change;

// What one mesh axis does.
struct AxisRole {
  friend bool operator==(const AxisRole&, const AxisRole&) = default;

  // The label that it cuts, and how, in the label's own elements.
  int label = Signature::Dim::kNeverCut;
  Shard shard = {};
  // Or the entry of `linear_in` whose inputs are Partial.
  int linear_set = -1;
};

// How a dim's shard cuts its label. Ranks that repeat a unit would count it twice in a sum.
Shard InLabelElements(Shard shard, int64_t multiple, bool must_be_contiguous) {
  Shard fallback{.split = shard.split == SplitRule::kEven ? shard.split : SplitRule::kChunk};
  if (must_be_contiguous && (shard.sections.size() > 1 || shard.split == SplitRule::kZigzag))
    return fallback;
  shard.dim = 0;
  shard.repeat.clear();
  if (multiple == 1) return shard;
  for (std::vector<int64_t>* lengths : {&shard.sizes, &shard.sections, &shard.unit}) {
    for (int64_t& length : *lengths) {
      if (length % multiple != 0) return fallback;
      length /= multiple;
    }
  }
  if (shard.unit == std::vector<int64_t>{1}) shard.unit.clear();
  return shard;
}

Shard InDimElements(Shard shard, int64_t multiple) {
  if (multiple == 1) return shard;
  if (shard.sizes.empty() && shard.unit.empty()) shard.unit = {1};
  for (std::vector<int64_t>* lengths : {&shard.sizes, &shard.sections, &shard.unit}) {
    for (int64_t& length : *lengths) length *= multiple;
  }
  return shard;
}

class LayoutSearch {
 public:
  LayoutSearch(const ShardingRule& rule, absl::Span<const DTensor> inputs)
      : rule_(rule),
        inputs_(inputs),
        signature_(rule, inputs),
        mesh_(MeshOf(inputs)),
        roles_(mesh_.ndim()) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (const MeshSpec* spec = SpecOf(i)) AddOnce(orders_, spec->order);
    }
    AddOnce(orders_, mesh_order_);
    for (int axis = 0; axis < mesh_.ndim(); ++axis) options_.push_back(RolesOf(axis));
  }

  ChosenLayouts Run() {
    Visit(0);
    // Replicating everything is always allowed, unless the planner refuses the inputs.
    if (best_.inputs.empty()) throw Error(refusal_);
    return best_;
  }

 private:
  struct Cost {
    friend auto operator<=>(const Cost&, const Cost&) = default;

    int64_t bytes = 0;
    int changed = 0;
  };

  template <typename T>
  static void AddOnce(std::vector<T>& values, const T& value) {
    if (std::ranges::count(values, value) == 0) values.push_back(value);
  }

  static DeviceMesh MeshOf(absl::Span<const DTensor> inputs) {
    for (const DTensor& input : inputs) {
      if (input.layout().mesh_spec() != nullptr) return input.layout().mesh();
    }
    return inputs[0].layout().mesh();
  }

  // Null if it is laid out in another way, or on another mesh.
  const MeshSpec* SpecOf(size_t input) const {
    const MeshSpec* spec = inputs_[input].layout().mesh_spec();
    return spec != nullptr && spec->mesh.SameArrangement(mesh_) ? spec : nullptr;
  }

  bool Has(int input, int axis, const Placement& placement) const {
    return SpecOf(input) != nullptr && SpecOf(input)->placements[axis] == placement;
  }

  // Whether it holds an infinity can't decide the layouts, since only some ranks would know.
  bool HasFloatFactor(const ShardingRule::Inputs& linear) const {
    for (int i = 0; i < std::ssize(inputs_); ++i) {
      if (i != rule_.added && std::ranges::count(linear, i) == 0 && IsFloating(inputs_[i].dtype()))
        return true;
    }
    return false;
  }

  // Those that the inputs have come first.
  std::vector<AxisRole> RolesOf(int axis) const {
    std::vector<AxisRole> roles;
    bool is_replicated = true;
    for (int i = 0; i < std::ssize(inputs_); ++i) {
      is_replicated &= Has(i, axis, Replicate{});
      const Shard* shard =
          SpecOf(i) != nullptr ? std::get_if<Shard>(&SpecOf(i)->placements[axis]) : nullptr;
      if (shard == nullptr) continue;
      const Signature::Dim& dim = signature_.inputs[i].dims[shard->dim];
      if (dim.label == Signature::Dim::kNeverCut) continue;
      AddOnce(roles, {dim.label, InLabelElements(*shard, dim.multiple,
                                                 signature_.labels[dim.label].is_contiguous)});
    }
    for (int set = 0; set < std::ssize(rule_.linear_in); ++set) {
      const auto is_partial = [&](int input) { return Has(input, axis, Partial{}); };
      // From a shard, Partial moves nothing now, but leaves more to reduce later.
      const auto may_be = [&](int input) {
        return is_partial(input) || Has(input, axis, Replicate{});
      };
      if (std::ranges::any_of(rule_.linear_in[set], is_partial) &&
          std::ranges::all_of(rule_.linear_in[set], may_be) &&
          !HasFloatFactor(rule_.linear_in[set])) {
        roles.push_back({.linear_set = set});
      }
    }
    roles.emplace_back();
    if (is_replicated || mesh_.shape()[axis] == 1) return roles;
    for (const Signature::Operand& input : signature_.inputs) {
      for (const Signature::Dim& dim : input.dims) {
        const bool may_cut = dim.label != Signature::Dim::kNeverCut;
        if (may_cut && signature_.labels[dim.label].length >= mesh_.shape()[axis])
          AddOnce(roles, {dim.label});
      }
    }
    return roles;
  }

  bool is_settled() const { return !best_.inputs.empty() && best_cost_ == Cost{}; }

  void Visit(int axis) {
    if (axis == mesh_.ndim()) {
      for (const std::vector<int>& order : orders_) Consider(order);
      return;
    }
    for (const AxisRole& role : options_[axis]) {
      if (is_settled()) return;
      roles_[axis] = &role;
      Visit(axis + 1);
    }
  }

  // Then a plain shard of a dim cuts it where the label is cut.
  bool CutsEvenly(int label) const {
    int64_t parts = 1;
    for (int axis = 0; axis < mesh_.ndim(); ++axis) {
      if (roles_[axis]->label != label) continue;
      if (!roles_[axis]->shard.is_plain()) return false;
      parts *= mesh_.shape()[axis];
    }
    return signature_.labels[label].length % parts == 0;
  }

  // `input` is -1 for an output.
  Placement PlacementOf(const Signature::Operand& operand, int input, const AxisRole& role) const {
    if (role.linear_set >= 0) {
      const bool is_linear = input < 0 || input == rule_.added ||
                             std::ranges::count(rule_.linear_in[role.linear_set], input) > 0;
      return is_linear ? Placement(Partial{}) : Replicate{};
    }
    if (role.label == Signature::Dim::kNeverCut) return Replicate{};
    if (const int dim = operand.Find(role.label); dim >= 0) {
      Shard shard =
          CutsEvenly(role.label) ? Shard{} : InDimElements(role.shard, operand.dims[dim].multiple);
      shard.dim = dim;
      return shard;
    }
    const bool is_summed =
        input < 0 || (input == rule_.added && signature_.outputs[0].Find(role.label) < 0);
    return is_summed && !rule_.reduces_itself ? Placement(Partial{}) : Replicate{};
  }

  absl::StatusOr<BoundLayout> LayoutOf(const Signature::Operand& operand, int input,
                                       const std::vector<int>& order) const {
    MeshSpec spec{mesh_, {}, mesh_order_};
    std::vector<bool> is_cut(operand.shape.size());
    for (const AxisRole* role : roles_) {
      spec.placements.push_back(PlacementOf(operand, input, *role));
      const auto* shard = std::get_if<Shard>(&spec.placements.back());
      if (shard == nullptr) continue;
      // The order matters only where two axes cut one dim.
      if (is_cut[shard->dim]) spec.order = order;
      is_cut[shard->dim] = true;
    }
    const absl::StatusOr<Layout> layout = Layout::Create(std::move(spec));
    return layout.ok() ? BoundLayout::Create(*layout, operand.shape) : layout.status();
  }

  // Negative if the planner refuses it.
  int64_t BytesToMove(int input, const BoundLayout& to) {
    const auto [known, is_new] = bytes_.try_emplace({input, to.hash()}, -1);
    if (!is_new) return known->second;
    const absl::StatusOr<Plan> plan =
        Plan::Create(inputs_[input].dtype(), inputs_[input].bound_layout(), to);
    if (!plan.ok()) {
      refusal_ = plan.status();
      return -1;
    }
    known->second = 0;
    for (const StageTraffic& stage : CountTraffic(*plan).stages) known->second += stage.Total();
    return known->second;
  }

  bool IsAddedOnce(int input, const BoundLayout& to) const {
    return input == rule_.added &&
           HoldTheSame(inputs_[input].bound_layout(), autograd::WithoutPartials(to));
  }

  void Consider(const std::vector<int>& order) {
    ChosenLayouts chosen;
    Cost cost;
    for (int i = 0; i < std::ssize(inputs_); ++i) {
      const absl::StatusOr<BoundLayout> layout = LayoutOf(signature_.inputs[i], i, order);
      if (!layout.ok()) return;
      chosen.inputs.push_back(*layout);
      if (HoldTheSame(inputs_[i].bound_layout(), *layout)) {
        chosen.changes.push_back(inputs_[i].bound_layout() == *layout ? Change::kNone
                                                                      : Change::kRelabel);
      } else if (IsAddedOnce(i, *layout)) {
        chosen.changes.push_back(Change::kAddOnce);
      } else {
        const int64_t bytes = BytesToMove(i, *layout);
        if (bytes < 0) return;
        chosen.changes.push_back(bytes > 0 ? Change::kCommunicate : Change::kLocal);
        cost = {cost.bytes + bytes, cost.changed + 1};
      }
      if (!best_.inputs.empty() && cost >= best_cost_) return;
    }
    for (const Signature::Operand& output : signature_.outputs) {
      const absl::StatusOr<BoundLayout> layout = LayoutOf(output, -1, order);
      if (!layout.ok()) return;
      chosen.outputs.push_back(*layout);
    }
    best_ = std::move(chosen);
    best_cost_ = cost;
  }

  const ShardingRule& rule_;
  const absl::Span<const DTensor> inputs_;
  const Signature signature_;
  const DeviceMesh mesh_;
  const std::vector<int> mesh_order_ = Indices(mesh_.ndim());
  std::vector<std::vector<int>> orders_;
  // By axis.
  std::vector<std::vector<AxisRole>> options_;
  std::vector<const AxisRole*> roles_;
  std::map<std::pair<int, uint64_t>, int64_t> bytes_;
  ChosenLayouts best_;
  Cost best_cost_;
  absl::Status refusal_;
};

}  // namespace

ChosenLayouts SearchLayouts(const ShardingRule& rule, absl::Span<const DTensor> inputs) {
  return LayoutSearch(rule, inputs).Run();
}

}  // namespace dtensor::ops
