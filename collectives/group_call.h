#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_join.h"
#include "dtensor/base/hash.h"
#include "dtensor/base/status_util.h"
#include "dtensor/base/text.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/mesh/device_mesh.h"

// How a classic collective builds its exchange, once, and runs it.
namespace dtensor::group_call {

using Collective = Exchange::Collective;

inline constexpr Exchange::SlotId kInput{Exchange::SlotId::kInput, 0};
inline constexpr Exchange::SlotId kOutput{Exchange::SlotId::kOutput, 0};

// Every argument that an exchange depends on.
class CallKey {
 public:
  CallKey(std::string_view name, GroupView group, const Tensor& tensor) : name_(name) {
    Add(group).Add(tensor.shape()).Add(static_cast<int64_t>(tensor.dtype()));
  }

  CallKey& Add(int64_t value) {
    values_.push_back(value);
    return *this;
  }
  CallKey& Add(Reduction reduction) { return Add(static_cast<int64_t>(reduction)); }
  template <typename Values>
    requires requires(const Values& values) { values.begin(); }
  CallKey& Add(const Values& values) {
    values_.insert(values_.end(), values.begin(), values.end());
    return Add(std::ssize(values));
  }

  std::string_view name() const { return name_; }
  uint64_t Hash() const { return Hasher().AddBytes(name_).Add(values_).value(); }
  friend bool operator==(const CallKey&, const CallKey&) = default;

 private:
  std::string_view name_;
  absl::InlinedVector<int64_t, 48> values_;
};

// Builds one member's exchange for a call on a group.
class Builder {
 public:
  Builder(World& world, std::string_view name, GroupView group, DType dtype)
      : world_(world),
        name_(name),
        group_(group),
        dtype_(dtype),
        index_(static_cast<int>(std::ranges::find(group, world.rank()) - group.begin())) {}

  int size() const { return static_cast<int>(group_.size()); }
  // This rank's place in the group.
  int index() const { return index_; }
  Exchange& exchange() { return exchange_; }

  absl::Status CheckGroup() const {
    DT_RETURN_IF_ERROR(CheckRanks(group_));
    if (const int highest = std::ranges::max(group_); highest >= world_.size()) {
      return Invalid("rank ", highest, " is outside the world of ", Counted(world_.size(), "rank"));
    }
    if (index_ < size()) return absl::OkStatus();
    return Poison(Invalid("this rank is not in the group; only members make the call"));
  }

  // For a mistake that the other members can't see.
  absl::Status Poison(const absl::Status& cause) const {
    return world_.Poison(WithContext(cause, name_));
  }

  // Names the call by `details`, which must be the same on every member.
  void Identify(std::string_view details) {
    exchange_.description = absl::StrCat(name_, details, " on ranks ", absl::StrJoin(group_, ","));
    exchange_.fingerprint = Hasher().AddBytes(exchange_.description).value();
  }
  std::string Of(DimsView shape) const {
    return absl::StrCat(" of ", ToString(dtype_), "[", ShapeToString(shape), "]");
  }

  void AddInput(const Shape& shape) { exchange_.inputs.push_back({dtype_, shape}); }
  void AddOutput(const Shape& shape) { exchange_.outputs.push_back({dtype_, shape}); }
  // Says that the whole call is this collective. Comes after the slots, and before the phases.
  void MarkAs(Collective collective) {
    collective.group.assign(group_.begin(), group_.end());
    collective.from = exchange_.inputs.empty() ? kOutput : kInput;
    collective.to = exchange_.outputs.empty() ? kInput : kOutput;
    const auto differ = [](const Box& a, const Box& b) { return a.sizes != b.sizes; };
    if (std::ranges::adjacent_find(collective.parts, differ) != collective.parts.end()) {
      collective.parts.clear();
    }
    exchange_.collectives.push_back(std::move(collective));
  }

  // Members meet even where their counts are zero, so that different calls are always noticed.
  // No member sends or receives more than `most_elements`, if that is known.
  void BeginPhase(int64_t most_elements = 0) {
    exchange_.phases.push_back(
        {.meet = {group_.begin(), group_.end()}, .load_bytes = most_elements * SizeOf(dtype_)});
  }

  void Send(int member, Exchange::SlotId slot, const Box& box) {
    if (member == index_) return;
    exchange_.phases.back().sends.push_back({group_[member], {slot, box}, collective()});
  }
  // `own` is the part of the input that is read if `member` is this rank.
  void Receive(int member, const Box& box, const Box& own = {}) {
    Exchange::Receive& receive = AddReceive(box, {group_[member]});
    if (member == index_) receive.own = {kInput, own};
  }
  void ReduceAll(const Box& box, const Exchange::Region& own, Reduction reduction) {
    Exchange::Receive& receive = AddReceive(box, group_);
    receive.own = own;
    receive.reduction = reduction;
  }

 private:
  int collective() const { return static_cast<int>(exchange_.collectives.size()) - 1; }

  Exchange::Receive& AddReceive(const Box& box, GroupView sources) {
    exchange_.phases.back().receives.push_back({.region = {kOutput, box},
                                                .sources = {sources.begin(), sources.end()},
                                                .collective = collective()});
    return exchange_.phases.back().receives.back();
  }

  World& world_;
  const std::string_view name_;
  const GroupView group_;
  const DType dtype_;
  const int index_;
  Exchange exchange_;
};

using Build = absl::FunctionRef<absl::Status(Builder&)>;

// Runs a call that has one input and makes a new output.
absl::StatusOr<Tensor> RunToNewTensor(World& world, const CallKey& key, GroupView group,
                                      const Tensor& input, Build build);

// Runs a call whose one slot, if it has any, is `tensor`.
absl::Status RunInPlace(World& world, const CallKey& key, GroupView group, const Tensor& tensor,
                        Build build);

}  // namespace dtensor::group_call
