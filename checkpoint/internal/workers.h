#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "dtensor/checkpoint/internal/storage/checksums.h"
#include "dtensor/collectives/world.h"

namespace dtensor::checkpoint {

// The ranks that share the work on a checkpoint: all of a world's, or this process alone. Every
// method but the first three is collective.
class Workers {
 public:
  explicit Workers(World* world) : world_(world) {}

  int rank() const { return world_ != nullptr ? world_->rank() : 0; }
  int size() const { return world_ != nullptr ? world_->size() : 1; }
  bool SpansHosts() const;

  absl::StatusOr<std::vector<std::string>> Gather(std::string_view own) const;
  // The first rank's failure, on every rank, so that all stop together and the world stays usable.
  absl::Status Agree(const absl::Status& own) const;
  absl::StatusOr<bool> AreEqual(uint64_t own) const;
  // Only rank 0 runs `work`, however long that takes: each call of its argument tells the others
  // that it has not stalled. All get the result.
  absl::Status OnFirstRank(
      absl::FunctionRef<absl::Status(absl::FunctionRef<absl::Status()>)> work) const;
  // Adds the other ranks' checksums to this one's.
  absl::Status Combine(Checksums& checksums) const;

 private:
  World* world_;
};

}  // namespace dtensor::checkpoint
