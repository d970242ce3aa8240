#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "dtensor/checkpoint/state_dict.h"
#include "dtensor/models/internal/stored_type.h"
#include "dtensor/sync/tensors.h"

namespace dtensor::sync {

// The ranks of a publisher or of a subscriber, which decide everything together.
class Job {
 public:
  explicit Job(World& world) : world_(&world) {}

  World& world() const { return *world_; }
  int rank() const { return world_->rank(); }
  int size() const { return world_->size(); }

  // The rest are collective. Runs `work`, which may throw Error, and returns the gravest failure of
  // any rank. Even then, each of `votes` becomes the largest that any rank has.
  absl::Status Together(absl::FunctionRef<absl::Status()> work,
                        std::initializer_list<int64_t*> votes = {}) const;
  absl::Status Vote(std::initializer_list<int64_t*> votes) const {
    return Together([] { return absl::OkStatus(); }, votes);
  }
  // `what` is a plural, for the error.
  absl::Status CheckEqual(std::string_view own, std::string_view what) const;
  absl::StatusOr<std::vector<std::string>> Gather(std::string_view own) const;

 private:
  absl::Status GravestOf(const absl::Status& own) const;

  World* world_;
};

// What a subscriber gets over by waiting for the publisher, or for its next version.
inline bool IsPassing(const absl::Status& status) {
  return absl::IsAborted(status) || absl::IsUnavailable(status);
}

// Turns what `work` throws into a status.
absl::Status Caught(absl::FunctionRef<absl::Status()> work);

absl::StatusOr<SyncTensors> TensorsOf(const StateDict& state);
// These two throw Error.
const models::StoredType& TypeOf(const SyncTensor& tensor);
void CheckTensors(const SyncTensors& tensors, const Job& job);

bool AreOneView(const Tensor& a, const Tensor& b);

}  // namespace dtensor::sync
