#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "dtensor/base/hash.h"
#include "dtensor/collectives/collectives.h"
#include "dtensor/placement/layout.h"

// How a classic collective builds its exchange, once, and runs it.
namespace dtensor::group_call {

using Collective = Exchange::Collective;

inline constexpr Exchange::SlotId kInput{Exchange::SlotId::kInput, 0};
inline constexpr Exchange::SlotId kOutput{Exchange::SlotId::kOutput, 0};

// Up to this size, an all-reduce in place on a CPU reads a copy of its tensor. The copy costs less
// than the second step, which a result that overwrites its addend would need.
inline constexpr int64_t kMostCopiedBytes = 8 << 10;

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
  Builder(World& world, std::string_view name, GroupView group, DType dtype);

  int size() const { return static_cast<int>(group_.size()); }
  // This rank's place in the group.
  int index() const { return index_; }
  Exchange& exchange() { return exchange_; }

  absl::Status CheckGroup() const;
  // For a mistake that the other members can't see.
  absl::Status Poison(const absl::Status& cause) const;

  // Names the call by `details`, which must be the same on every member.
  void Identify(std::string_view details);
  // " of f32[4x2]".
  std::string Of(DimsView shape) const;

  // A layout over the group, on one axis.
  Layout Over(Placement placement) const;
  // Makes the exchange from the plan for this move, which amounts to `collective`. The members all
  // meet, even where no data passes, so that different calls are always noticed.
  absl::Status Move(DimsView shape, const Layout& from, const Layout& to, Collective collective,
                    bool is_in_place = false);

 private:
  World& world_;
  const std::string_view name_;
  const GroupView group_;
  const DType dtype_;
  const int index_;
  Exchange exchange_;
};

// Valid until the world's next collective.
struct Prepared {
  // Runs a call that has one input and makes a new output.
  absl::StatusOr<Tensor> RunToNewTensor(const Tensor& input) const;
  // Runs a call whose slots, if it has any, are `tensor`.
  absl::Status RunInPlace(const Tensor& tensor) const;
  absl::Status RunInto(const Tensor& input, const Tensor& output) const;
  // Starts any kind.
  Handle Start(const Tensor& input, const Tensor& output) const;

  World& world;
  GroupView group;
  absl::StatusOr<const std::shared_ptr<const PreparedExchange>*> found;
};

Prepared FindOrBuild(World& world, const CallKey& key, GroupView group, DType dtype,
                     absl::FunctionRef<absl::Status(Builder&)> build);

}  // namespace dtensor::group_call
